"""What torch knows of an operation: its node in the graph, and the memory that it writes to."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from runner_pkg.compat import private
from runner_pkg.compat.patching import wrapping


def last_node_number() -> int:
    """A node is made before its kernel runs, so inside a kernel this is that node's."""
    read = getattr(torch.autograd, '_get_sequence_nr', None)
    return read() - 1 if read else -1


def number_of_node(node: Any) -> int | None:
    return node._sequence_nr() if hasattr(node, '_sequence_nr') else None


def result_of(node: Any, index: int = 0) -> tuple[torch.Size, torch.dtype] | None:
    """The shape and type of what its operation gave. No saved tensor is read, which could set off
    a recomputation."""
    results = getattr(node, '_input_metadata', ())
    if index >= len(results) or results[index].is_nested_tensor:
        return None
    return torch.Size(results[index].shape), results[index].dtype


_SCALINGS = ('Mul', 'Div', 'Mean', 'Sum', 'Add', 'ToCopy', 'View', 'Clone', 'Alias')
_SMOOTHING = (*_SCALINGS, 'Neg', 'MaskedFill')
_ON_A_NUMBER = ('Mul', 'Neg', 'ToCopy', 'View', 'Clone', 'Alias')
_MEAN, _SUM = 1, 2  # torch's reductions


def weight_of_cross_entropy(loss: torch.Tensor) -> torch.Tensor | None:
    """What it is a mean over, if its graph shows torch's mean cross-entropy and no other term."""
    node = _past(loss.grad_fn, _SCALINGS)
    if _name_of(node) == 'Add':  # label smoothing adds a term over the same log-probabilities
        node, other = (_past(branch, _SCALINGS) for branch in _inputs_of(node))
        if not _inputs_of(node) or _past(other, _SMOOTHING) is not _past(
            _inputs_of(node)[0], _SCALINGS
        ):
            return None
    if _name_of(node) in ('NllLoss', 'NllLoss2D') and getattr(node, '_saved_reduction', 0) == _MEAN:
        weight: torch.Tensor = node._saved_total_weight.detach()
        return weight
    return None


def divisors_of_terms(loss: torch.Tensor) -> list[list[float]]:
    """For each term that a loss adds up, what its graph divides it by. It waits for the device.

    A mean over a number that the graph does not hold has NaN among them, and a plain sum has none.
    """
    terms, branches = [], [(loss.grad_fn, list[float]())]
    while branches:
        node: Any
        node, divisors = branches.pop()
        name, inputs = _name_of(node), _inputs_of(node)
        if name == 'Div' and len(inputs) == 1:
            branches.append((inputs[0], [*divisors, float(node._saved_other)]))
        elif name in ('Add', 'Sub') or (_passes_a_number_on(node) and len(inputs) == 1):
            branches += [(branch, divisors) for branch in inputs]
        elif name == 'Sum' or getattr(node, '_saved_reduction', None) == _SUM:
            terms.append(divisors)
        elif name in ('NllLoss', 'NllLoss2D') and node._saved_reduction == _MEAN:
            terms.append([*divisors, float(node._saved_total_weight)])
        else:
            terms.append([*divisors, math.nan])
    return terms


def _passes_a_number_on(node: Any) -> bool:
    if _name_of(node) in ('Mean', 'Sum'):
        return not node._saved_self_sym_sizes
    return _name_of(node) in _ON_A_NUMBER


def _name_of(node: Any) -> str:
    return str(node.name().partition('Backward')[0]) if node else ''


def _inputs_of(node: Any) -> list[Any]:
    return [other for other, _ in node.next_functions if other is not None] if node else []


def _past(node: Any, names: tuple[str, ...]) -> Any:
    """The first node that is not one of those with a single input."""
    while _name_of(node) in names and len(inputs := _inputs_of(node)) == 1:
        node = inputs[0]
    return node


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Those that an operator changes in place."""
    given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False))
    return [
        {**given, **kwargs}.get(each.name)
        for each in operator._schema.arguments
        if each.alias_info is not None and each.alias_info.is_write
    ]


def memory_of(tensor: torch.Tensor) -> int:
    """The same for all its views, while any of them lives."""
    return int((tensor._values() if tensor.is_sparse else tensor).untyped_storage()._cdata)


def storages_of(value: object) -> list[torch.UntypedStorage]:
    """The memory behind a tensor, also a sparse or a sharded one. Any other value has none."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return []
    if hasattr(value, '__tensor_flatten__'):
        inner = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    elif value.is_sparse:
        inner = [value._indices(), value._values()]
    elif value.layout != torch.strided or value.is_meta or not value.data_ptr():
        inner = []
    else:
        return [value.untyped_storage()]
    return [storage for tensor in inner for storage in storages_of(tensor)]


def is_used_elsewhere(tensor: torch.Tensor) -> bool:
    """Whether another tensor shows its memory. It and Python's storage object are two users."""
    return bool(private.USES) and torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def wrapping_backward(wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Put `wrap(torch.autograd.backward)`, which `Tensor.backward` calls, in its place."""
    return wrapping(torch.autograd, 'backward', wrap)
