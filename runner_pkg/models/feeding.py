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
            if len(batch) > count + 1:
                self._tell(f'the fields after the target, which is field {count + 1},')
            if len(batch) > count:
                return batch[0] if count == 1 else batch[:count], batch[count]
        if isinstance(batch, Mapping) and (
            key := next((k for k in TARGET_KEYS if k in batch), None)
        ):
            return self._inputs_by_name({k: v for k, v in batch.items() if k != key}), batch[key]
        size = f' of {len(batch)}' if isinstance(batch, list | tuple) else ''
        raise ConfigError(
            'loss: with a loss in the config a batch must be (inputs, target), or a dict with '
            f"'labels' or 'target', but the loader gave a {type(batch).__name__}{size}."
        )

    def inputs(self, batch: Any, *, own_loss: bool) -> Any:
        """For a prediction. The batch may have a target or not."""
        if own_loss or not isinstance(batch, (list, tuple, Mapping)):
            return self.arguments(batch)
        if isinstance(batch, Mapping):
            return self._inputs_by_name({k: v for k, v in batch.items() if k not in TARGET_KEYS})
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
