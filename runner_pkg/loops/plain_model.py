"""How a plain module is called with a batch, and what is made of its output."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from runner_pkg.data.batches import as_arguments, is_stacked
from runner_pkg.evaluation.samples import Sample
from runner_pkg.logs.history import is_scalar
from runner_pkg.logs.names import is_loss

_TOTALS = ('loss', 'total_loss', 'loss_total')
_A_TOTAL = re.compile(r'total(?!_?var)|/loss$', re.IGNORECASE)
_THE_WORD = re.compile(r'(?<![a-z])loss(es)?(?![a-z])', re.IGNORECASE)  # not `gloss_logits`
_SUM_DEPTH = 8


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
    if not isinstance(output, Mapping):
        loss = getattr(output, 'loss', None)
        return loss.mean() if isinstance(loss, torch.Tensor) else None
    for name in _TOTALS:
        if (total := _term(output.get(name))) is not None:
            return total
    terms = list(_terms_in(output).values())
    return sum(terms[1:], terms[0]) if terms else None


def _term(value: object) -> torch.Tensor | None:
    """As in mmengine: the mean of a tensor, and the sum of those in a list or a dict."""
    if isinstance(value, torch.Tensor):
        return value.mean() if value.is_floating_point() else None
    parts = list(value.values()) if isinstance(value, Mapping) else value
    if not isinstance(parts, list | tuple):
        return None
    terms = [term for term in map(_term, parts) if term is not None]
    return sum(terms[1:], terms[0]) if terms else None


def _with_gradients(output: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    numbers = numbers_in(output).items()
    return {key: value for key, value in numbers if getattr(value, 'requires_grad', False)}


def _terms_in(output: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Of a dict with no total: the values named as losses, and the numbers with a gradient."""
    found = {
        key: _term(value)
        for key, value in output.items()
        if (is_loss(str(key)) if is_scalar(value) else _THE_WORD.search(str(key)))
    }
    named = {key: term for key, term in found.items() if term is not None}
    if torch.is_grad_enabled():  # a mask may have such a name too
        named = {k: term for k, term in named.items() if term.requires_grad or is_scalar(output[k])}
    numbers = _with_gradients(output)
    if not named and len(numbers) < len(output):  # RetinaNet's has nothing but terms
        return {}
    return {**named, **numbers}


def doubtful_terms(output: object) -> list[str]:
    """Numbers with a gradient beside those named as losses. Each is a term, or only for the log."""
    if not isinstance(output, Mapping) or any(output.get(name) is not None for name in _TOTALS):
        return []
    others = [key for key in _with_gradients(output) if not is_loss(str(key))]
    return others if len(others) < len(_terms_in(output)) else []


def totals_among_terms(output: object) -> list[str]:
    """In a dict that is summed: what is named as a total, or made from another of its terms; and
    what has a value but no gradient, so that it can be there only for the log."""
    if not isinstance(output, Mapping) or any(output.get(name) is not None for name in _TOTALS):
        return []
    terms, numbers = _with_gradients(output), numbers_in(output)
    named = [key for key in terms if _A_TOTAL.search(str(key))]
    if len(terms) > 1 and len(named) == 1:
        return named
    nodes = {term.grad_fn for term in terms.values()}
    made = [key for key, term in terms.items() if len(nodes & _nodes_of(term, _SUM_DEPTH)) > 1]
    logged = (key for key in numbers if terms and key not in terms and is_loss(str(key)))
    return made or [
        key for key in logged if isinstance(numbers[key], torch.Tensor) and numbers[key]
    ]


def terms_beside(total: torch.Tensor, output: object) -> list[str]:
    """Numbers named as losses that would train a parameter which `total` does not reach."""
    numbers = _with_gradients(output) if isinstance(output, Mapping) else {}
    named = {k: v for k, v in numbers.items() if is_loss(str(k)) and k not in _TOTALS}
    reached = _leaves_of(total) if named else set()
    return [key for key, term in named.items() if _leaves_of(term) - reached]


def _nodes_of(tensor: torch.Tensor, depth: float = math.inf) -> set[Any]:
    level = found = {tensor.grad_fn} - {None}
    while level and depth:
        inputs = {following for node in level if node for following, _ in node.next_functions}
        level, depth = inputs - found - {None}, depth - 1
        found |= level
    return found


def _leaves_of(tensor: torch.Tensor) -> set[int]:
    leaves = (getattr(node, 'variable', None) for node in _nodes_of(tensor))
    return {id(leaf) for leaf in leaves if isinstance(leaf, torch.nn.Parameter)}


def prediction_in(output: Any) -> Any:
    """Of a model that makes its own loss."""
    if isinstance(output, Mapping) and 'pred' in output:
        return output['pred']
    return output if loss_in(output) is None else _field(output, ('pred', 'logits'))


def as_samples(output: Any, prediction: Any, target: Any, count: int) -> list[Sample]:
    """A dict for each sample, which is what metrics take. `count` is the batch's number of them.

    A model that returns both `pred` and `target` says itself what a sample is, such as a node.
    """
    if isinstance(output, Mapping) and output.get('pred') is not None:
        prediction = output['pred']
        if output.get('target') is not None:
            target = output['target']
            lengths = {_length_of(prediction), _length_of(target)}
            if len(lengths) == 1 and (rows := lengths.pop()) is not None:
                count = rows
    elif count > 1 and type(prediction) is list and all(is_stacked(p, count) for p in prediction):
        prediction = tuple(prediction)  # several outputs, even if they are as many as the samples
    columns = {'pred': rows_of(prediction, count)}
    if target is not None:
        columns['target'] = rows_of(target, count)
    for key, value in output.items() if isinstance(output, Mapping) else ():
        if _has_rows(value, count):
            columns[key] = rows_of(value, count)
    return [Sample(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _field(holder: Any, names: tuple[str, ...]) -> Any:
    get: Any = (
        holder.get if isinstance(holder, Mapping) else lambda name: getattr(holder, name, None)
    )
    return next((get(name) for name in names if get(name) is not None), None)


def _length_of(value: Any) -> int | None:
    axes: int = getattr(value, 'ndim', 0)
    return len(value) if isinstance(value, list) or axes else None


def _has_rows(value: Any, count: int) -> bool:
    return _length_of(value) == count


def rows_of(value: Any, count: int) -> list[Any]:
    if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16:
        value = value.float()  # metrics call .numpy(), which refuses bf16
    if _has_rows(value, count):
        return list(value)
    if isinstance(value, Mapping) and any(_has_rows(part, count) for part in value.values()):
        columns = {key: rows_of(part, count) for key, part in value.items()}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if isinstance(value, tuple) and all(_has_rows(part, count) for part in value):
        return list(zip(*value, strict=True))
    if isinstance(value, tuple) and len(value) == count:  # from a collate function of zip(*batch)
        return list(value)
    return [None] * count
