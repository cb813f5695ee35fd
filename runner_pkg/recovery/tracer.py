"""Following each NaN and infinity of a step back to the operation that made it.

Many are harmless, as in a mask. So each tensor carries the origin of its own, and only the one that
reaches the loss, a gradient or a weight is asked for.
"""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch

from runner_pkg.compat.autograd import (
    last_node_number,
    memory_of,
    number_of_node,
    wrapping_backward,
    written_arguments,
)
from runner_pkg.compat.modules import TorchDispatchMode, pytree
from runner_pkg.distributed.fsdp import local_part
from runner_pkg.profiling.places import Place, frames_up_to, place_in
from runner_pkg.recovery.check_finite import is_finite, local_values

Stage = Literal['input', 'weights', 'forward', 'backward', 'update']
STAGES: tuple[Stage, ...] = ('input', 'weights', 'forward', 'backward', 'update')
_OVERWRITING = ('copy_', 'fill_', 'zero_', 'normal_', 'uniform_', 'bernoulli_')
_UNFILLED = ('empty', 'resize', 'set_')


@dataclass(frozen=True)
class Origin:
    """`value` is 'NaN' or 'infinite'. An `intended` infinity was written as such, as in a mask.
    A `vague` value came from outside the step's operations, such as from another rank."""

    stage: Stage
    value: str = 'NaN'
    operation: str = ''
    place: Place = Place()
    number: int = -1
    intended: bool = False
    vague: bool = False


class Tracer(TorchDispatchMode):
    """`paths` names the layers, and `known` has the origins of tensors from before the step."""

    def __init__(
        self,
        paths: Mapping[int, str],
        known: Mapping[int, Origin],
        is_updating: Callable[[], bool] = bool,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.first: Origin | None = None
        self._paths, self._origins, self._is_updating = paths, dict(known), is_updating
        self._has_bad_input = any(each.stage == 'input' for each in known.values())
        self._count = 0
        self._node: int | None = None  # whose backward is running
        self._places: dict[int, Place] = {}  # of each node's forward
        self._users: dict[int, set[int]] = {}  # the nodes that may have saved a piece of memory
        self._overwriters: dict[int, Place] = {}  # what has changed such a piece later, by node

    def origin_of(self, value: object) -> Origin | None:
        """Of a value that is not finite."""
        if isinstance(value, torch.Tensor):
            origin = self._origins.get(memory_of(local_part(value)))
            if origin and not (origin.vague and self.first):
                return origin
        return self.first

    def place_of_failed_backward(self) -> tuple[Place | None, Place | None]:
        """The forward of the node that raised, and what changed its tensors in place since."""
        node = -2 if self._node is None else self._node
        return self._places.get(node), self._overwriters.get(node)

    def run(self, function: Callable[[], Any]) -> Any:
        with wrapping_backward(lambda run: partial(self._backward, run)), self:
            return function()

    def _backward(
        self, backward: Callable[..., None], tensors: Any, *args: Any, **more: Any
    ) -> None:
        roots = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        nodes: set[Any] = {each.grad_fn for each in roots} - {None}
        handles = []
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            handles.append(node.register_prehook(partial(self._enter_node, number_of_node(node))))
            new = {each for each, _ in node.next_functions} - nodes - {None}
            nodes |= new
            waiting += new
        outer, self._node = self._node, -1
        try:
            backward(tensors, *args, **more)
        finally:
            for handle in handles:
                handle.remove()
        self._node = outer  # after an error it stays, for `place_of_failed_backward`

    def _enter_node(self, number: int | None, gradients: object) -> None:
        if number in self._places:  # else it adds up a weight's gradient, which is no new place
            self._node = number

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(each, 'to_local') for each in types):  # its local operations come here next
            return NotImplemented
        kwargs, name = kwargs or {}, func.__name__.partition('.')[0]
        leaves = pytree.tree_flatten((args, kwargs))[0]
        inputs, written = _floats(leaves), _floats(written_arguments(func, args, kwargs))
        kept = [] if name in _OVERWRITING else [each for each in written if not is_finite(each)]
        result = func(*args, **kwargs)
        outputs = [*_floats(result), *written]
        self._count += 1
        if self._node is None:
            self._note_forward(inputs, outputs, written)
        if func.is_view:
            return result
        bad = (
            []
            if any(map(name.__contains__, _UNFILLED))
            else [t for t in outputs if not is_finite(t)]
        )
        if 'attention' in name and 'backward' not in name:
            # Its other results are for its own backward, and CUDA pads them with infinity.
            bad = [tensor for tensor in bad if tensor is outputs[0]]
        for memory in set(map(memory_of, outputs)) - set(map(memory_of, inputs)):
            self._origins.pop(memory, None)  # of a tensor that is gone
        if bad:
            read = [
                t for t in inputs if not any(t is each for each in written) and not is_finite(t)
            ]
            has_infinity = any(type(each) is float and math.isinf(each) for each in leaves)
            origin = self._origin(name, bad, [*kept, *read], has_infinity)
            if func.namespace == 'c10d' and not (kept or read):
                origin = replace(origin, vague=True)
            self._origins.update(dict.fromkeys(map(memory_of, bad), origin))
            self.first = self.first or (None if origin.intended or origin.vague else origin)
        return result

    def _note_forward(
        self, inputs: list[torch.Tensor], outputs: list[torch.Tensor], written: list[torch.Tensor]
    ) -> None:
        node, place = last_node_number(), self._place()
        for memory in map(memory_of, written):
            for user in self._users.get(memory, set()) - {node}:
                self._overwriters.setdefault(user, place)
        for memory in set(map(memory_of, outputs)) - set(map(memory_of, inputs)):
            self._users.pop(memory, None)
        self._places.setdefault(node, place)
        for memory in map(memory_of, (*inputs, *outputs)):
            self._users.setdefault(memory, set()).add(node)

    def _place(self) -> Place:
        stops = (Tracer.run.__code__, Tracer._backward.__code__)
        here = place_in(frames_up_to(sys._getframe(1), stops), self._paths)
        forward = self._places.get(self._node) if self._node is not None else None
        if forward and here.line:  # a backward that is written in Python
            return replace(forward, line=here.line, own_line=here.own_line or forward.own_line)
        return forward or here

    def _origin(
        self, name: str, bad: list[torch.Tensor], sources: list[torch.Tensor], has_infinity: bool
    ) -> Origin:
        parents = [self._origins.get(memory_of(each)) or self._outside(each) for each in sources]
        if real := [each for each in parents if each and not each.intended]:
            return min(real, key=lambda each: (each.vague, each.number))
        is_nan = any(map(_has_nan, bad))
        if not is_nan and (intended := next(filter(None, parents), None)):
            return intended
        stage: Stage = 'update' if self._is_updating() else 'forward'
        return Origin(
            stage if self._node is None else 'backward',
            'NaN' if is_nan else 'infinite',
            name,
            self._place(),
            self._count,
            intended=not is_nan and (has_infinity or bool(sources)),
            vague=any(map(_has_nan, sources)),
        )

    def _outside(self, tensor: torch.Tensor) -> Origin | None:
        """It may have come from the batch by way of numpy."""
        return Origin('input') if self._has_bad_input and _has_nan(tensor) else None


def _has_nan(tensor: torch.Tensor) -> bool:
    return bool(local_values(tensor).isnan().any())


def _floats(values: Any) -> list[torch.Tensor]:
    return [
        each
        for each in pytree.tree_flatten(values)[0]
        if isinstance(each, torch.Tensor)
        and (each.is_floating_point() or each.is_complex())
        and each.layout in (torch.strided, torch.sparse_coo)
        and not (each.is_meta or each.is_nested)
    ]
