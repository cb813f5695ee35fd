"""How a plain module is called with a batch, and what is made of its output."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from runner_pkg.data.batches import TARGET_KEYS, as_arguments, is_stacked
from runner_pkg.logs.history import is_scalar
from runner_pkg.logs.names import is_loss

_TOTALS = ('total_loss', 'loss_total')


def call_model(model: Callable[..., Any], data: Any) -> Any:
    args, kwargs = as_arguments(data)
    return model(*args, **kwargs)


def named_losses(output: Any) -> dict[str, Any] | None:
    """The loss, and any other single numbers that came with it. None if there is no loss."""
    if type(output) is torch.Tensor and not output.ndim:
        return {'loss': output}
    loss = loss_in(output)
    if loss is None:
        return None
    return {
        'loss': loss,
        **{key: value for key, value in numbers_in(output).items() if key != 'loss'},
    }


def numbers_in(output: object) -> dict[str, Any]:
    """A prediction for a batch of one has one element too, but it has a dimension."""
    fields = output.items() if isinstance(output, Mapping) else ()
    return {key: each for key, each in fields if is_scalar(each) and not getattr(each, 'ndim', 0)}


def loss_in(output: object) -> torch.Tensor | None:
    if isinstance(output, torch.Tensor):
        return output.reshape(()) if output.numel() == 1 else None
    loss = output.get('loss') if isinstance(output, Mapping) else getattr(output, 'loss', None)
    if isinstance(loss, torch.Tensor):
        return loss.mean()
    return _sum_of_losses(output) if isinstance(output, Mapping) else None


def _sum_of_losses(output: Mapping[str, Any]) -> torch.Tensor | None:
    terms = [output[key] for key in _terms_in(output)]
    return sum(terms[1:], terms[0]) if terms else None


def _terms_in(output: Mapping[str, Any]) -> list[str]:
    """A total; or those named as losses; or all, as in RetinaNet's, if each has a gradient."""
    numbers = {k: v for k, v in numbers_in(output).items() if isinstance(v, torch.Tensor)}
    named = [key for key in numbers if key in _TOTALS][:1]
    named = named or [key for key in numbers if is_loss(str(key))]
    if not named and len(numbers) == len(output) and all(v.requires_grad for v in numbers.values()):
        return list(numbers)
    return named


def left_out_of_the_loss(output: object) -> list[str]:
    """Numbers that have a gradient, in a dict of losses whose sum passes over them."""
    if not isinstance(output, Mapping) or output.keys() & {'loss', *_TOTALS}:
        return []
    terms, numbers = _terms_in(output), numbers_in(output)
    return [k for k, v in numbers.items() if k not in terms and getattr(v, 'requires_grad', False)]


def prediction_in(output: Any) -> Any:
    """Of a model that makes its own loss."""
    return output if loss_in(output) is None else _field(output, ('pred', 'logits'))


def target_in(batch: Any) -> Any:
    return batch[-1] if isinstance(batch, list | tuple) else _field(batch, TARGET_KEYS)


def as_samples(output: Any, prediction: Any, target: Any, count: int) -> list[dict[str, Any]]:
    """A dict for each of the batch's `count` samples, which is what metrics take."""
    if count > 1 and type(prediction) is list and all(is_stacked(p, count) for p in prediction):
        prediction = tuple(prediction)  # several outputs, even if they are as many as the samples
    columns = {'pred': _rows(prediction, count), 'target': _rows(target, count)}
    for key, value in output.items() if isinstance(output, Mapping) else ():
        if _has_rows(value, count):
            columns[key] = _rows(value, count)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _field(holder: Any, names: tuple[str, ...]) -> Any:
    get: Any = (
        holder.get if isinstance(holder, Mapping) else lambda name: getattr(holder, name, None)
    )
    return next((get(name) for name in names if get(name) is not None), None)


def _has_rows(value: Any, count: int) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim > 0 and len(value) == count
    return isinstance(value, list) and len(value) == count


def _rows(value: Any, count: int) -> list[Any]:
    if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16:
        value = value.float()  # metrics call .numpy(), which refuses bf16
    if _has_rows(value, count):
        return list(value)
    if isinstance(value, tuple) and all(_has_rows(part, count) for part in value):
        return list(zip(*value, strict=True))
    if isinstance(value, tuple) and len(value) == count:  # from a collate function of zip(*batch)
        return list(value)
    return [None] * count
