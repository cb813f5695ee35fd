"""Which fields of a batch go to a plain model, which is its target, and which are extra."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.logging import MMLogger
from torch import nn

from runner_pkg.compat.modules import uncompiled
from runner_pkg.data.batches import TARGET_KEYS
from runner_pkg.errors import ConfigError


class Feeder:
    """It goes by the arguments of the model's `forward`, and logs once what it leaves out."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        try:
            parameters = list(inspect.signature(uncompiled(model).forward).parameters.values())
        except ValueError:  # TorchScript
            parameters = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        kinds = {each.kind for each in parameters}
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        positional = [
            p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        self._names = {each.name for each in named}
        self._any_name = inspect.Parameter.VAR_KEYWORD in kinds
        self._required = max(1, sum(each.default is each.empty for each in positional))
        self._most = None if inspect.Parameter.VAR_POSITIONAL in kinds else len(positional)
        self._positional = [parameter.name for parameter in positional]
        self._has_told = False

    def arguments(self, batch: Any) -> Any:
        """For a model that makes its own loss: the batch, less what `forward` cannot take."""
        if isinstance(batch, (list, tuple)):
            if self._most is None or len(batch) <= self._most:
                return batch
            self._tell(f'the fields after the first {self._most}')
            return batch[: self._most]
        if isinstance(batch, Mapping) and not self._any_name and batch.keys() - self._names:
            self._tell(', '.join(repr(key) for key in batch if key not in self._names))
            return {key: value for key, value in batch.items() if key in self._names}
        return batch

    def inputs_and_target(self, batch: Any) -> tuple[Any, Any]:
        """For a `loss` in the config."""
        if isinstance(batch, (list, tuple)) and len(batch) == 2:
            return batch[0], batch[1]
        if isinstance(batch, (list, tuple)) and len(batch) > 2:
            count = self._input_fields(batch)
            named = [name for name in getattr(batch, '_fields', ())[count:] if name in TARGET_KEYS]
            if len(named) == 1:
                place = batch._fields.index(named[0])  # type: ignore[union-attr]
                inputs = batch[: max(count, min(place, self._most or 0))]
                return inputs[0] if len(inputs) == 1 else inputs, batch[place]
            if len(batch) > count + 1:
                self._refuse_optional_inputs(batch, count)
                self._tell(f'the fields after the target, which is field {count + 1},')
            if len(batch) > count:
                return batch[0] if count == 1 else batch[:count], batch[count]
        if isinstance(batch, Mapping) and (keys := self._target_keys(batch)):
            if len(keys) > 1:
                raise ConfigError(
                    f"loss: either of the batch's keys {keys} could be the target. Rename one."
                )
            others = {key: value for key, value in batch.items() if key != keys[0]}
            return self._inputs_by_name(others), batch[keys[0]]
        size = f' of {len(batch)}' if isinstance(batch, list | tuple) else ''
        raise ConfigError(
            'loss: with a loss in the config a batch must be (inputs, target), or a dict with '
            f"'labels' or 'target', but the loader gave a {type(batch).__name__}{size}."
        )

    def target(self, batch: Any) -> Any:
        """For a model that makes its own loss. None unless only one field can be it."""
        if isinstance(batch, list | tuple):
            named = dict(zip(self._positional, batch, strict=False))
            if not set(fields := getattr(batch, '_fields', ())).isdisjoint(TARGET_KEYS):
                named = dict(zip(fields, batch, strict=True))
            is_a_pair = len(batch) == 2 or (len(batch) > 2 and self._most == 2)
            if is_a_pair and named.keys().isdisjoint(TARGET_KEYS):
                return batch[1]
            batch = named
        if not isinstance(batch, Mapping):
            batch = {key: getattr(batch, key, None) for key in TARGET_KEYS}
        keys = [key for key in TARGET_KEYS if batch.get(key) is not None]
        keys = [key for key in keys if key in self._names] or keys
        return batch[keys[0]] if len(keys) == 1 else None

    def _target_keys(self, batch: Mapping[str, Any]) -> list[str]:
        """Beside a `loss`, one that `forward` takes is an input, unless there is no other."""
        keys = [key for key in TARGET_KEYS if key in batch]
        return [key for key in keys if key not in self._names] or keys

    def _refuse_optional_inputs(self, batch: Sequence[Any], count: int) -> None:
        is_nested = isinstance(batch[0], list | tuple | Mapping)
        takes_more = self._most is None or self._most > count
        if takes_more and not is_nested and hasattr(batch[count + 1], 'shape'):  # not a file name
            raise ConfigError(
                f'loss: of a batch of {len(batch)} fields, field {count + 1} could be the target '
                f'or an optional input of {type(self.model).__name__}.forward. Nest the inputs in '
                'each sample, as in ((x, mask), target) or ((x,), target, index).'
            )

    def inputs(self, batch: Any, *, own_loss: bool) -> Any:
        """For a prediction. The batch may have a target or not."""
        if own_loss or not isinstance(batch, (list, tuple, Mapping)):
            return self.arguments(batch)
        if isinstance(batch, Mapping):
            targets = self._target_keys(batch)
            return self._inputs_by_name({k: v for k, v in batch.items() if k not in targets})
        count = self._input_fields(batch)
        return batch[0] if count == 1 else batch[:count]

    def _input_fields(self, batch: Sequence[Any]) -> int:
        """Several inputs are either nested in the first field, or fields of their own."""
        return 1 if isinstance(batch[0], list | tuple | Mapping) else self._required

    def _inputs_by_name(self, fields: dict[str, Any]) -> Any:
        if self._any_name or fields.keys() & self._names:
            return self.arguments(fields)
        # An index has one axis, and a file name none.
        inputs = [key for key, value in fields.items() if getattr(value, 'ndim', 0) > 1]
        if len(inputs) != 1:
            raise ConfigError(
                f"loss: the batch's keys {list(fields)} do not say which is the model's input. "
                f'Name it as forward does: {", ".join(sorted(self._names))}.'
            )
        return fields[inputs[0]]

    def _tell(self, left_out: str) -> None:
        if not self._has_told:
            self._has_told = True
            MMLogger.get_current_instance().info(
                f'{type(self.model).__name__}.forward does not take {left_out} of a batch, so only '
                'hooks and metrics see that.'
            )
