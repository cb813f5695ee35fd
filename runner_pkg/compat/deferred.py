"""Building a model without memory for its large tensors.

Each is a stand-in, and what is done to it is recorded. Playing the record back gives one tensor
at a time, with the very bits that an ordinary build would have given it. torch's meta device would
instead lose whatever a constructor does, such as its own initialisation.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from runner_pkg.compat import heap
from runner_pkg.compat.autograd import written_arguments
from runner_pkg.compat.modules import TorchDispatchMode, pytree

_LARGE = 1 << 14  # elements
_Memory = torch.UntypedStorage
_Tensors = list[torch.Tensor]


class _WantedNow(Exception):
    """The operator needs the values, or its result is small."""


class Deferred(torch.Tensor):
    """To all who look, a tensor on the host. `meta` has its layout, and names its memory."""

    meta: torch.Tensor
    tape: 'Tape'
    __torch_function__ = getattr(torch._C, '_disabled_torch_function_impl', None)  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, meta: torch.Tensor, tape: 'Tape') -> Any:
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            meta.shape,
            meta.stride(),
            meta.storage_offset(),
            dtype=meta.dtype,
            device=torch.device('cpu'),
        )
        vars(self).update(meta=meta, tape=tape)
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _stand_ins((args, kwargs))[0].tape.run(op, args, kwargs or {})

    def __setattr__(self, name: str, value: Any) -> None:
        if name == 'data':  # which is no operator
            value = value if isinstance(value, Deferred) else self.tape.take_in(value)
            self.meta = value.meta
        super().__setattr__(name, value)

    def __deepcopy__(self, snapshot: dict[int, Any]) -> torch.Tensor:
        return _dressed_as(self, self.detach().clone())

    def data_ptr(self) -> int:
        """Libraries compare these, to find tied weights."""
        return id(self.meta.untyped_storage()) + int(self.meta.storage_offset()) * self.itemsize

    def made(self) -> torch.Tensor:
        return _dressed_as(self, self.tape.play(self.meta))


def _dressed_as(stand_in: Deferred, value: torch.Tensor) -> torch.Tensor:
    if isinstance(stand_in, nn.Parameter):
        value = nn.Parameter(value, stand_in.requires_grad)
    ours = ('meta', 'tape', '_is_param')
    vars(value).update({key: each for key, each in vars(stand_in).items() if key not in ours})
    return value


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _stand_ins(tree: Any) -> list[Deferred]:
    return [each for each in _tensors(tree) if isinstance(each, Deferred)]


def _memories(tree: Any) -> set[_Memory]:
    return {each.untyped_storage() for each in _tensors(tree) if each.is_meta}


def _view(memory: _Memory, meta: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(0, dtype=meta.dtype, device='cpu')
    return empty.set_(memory, meta.storage_offset(), meta.shape, meta.stride())


@dataclass(frozen=True)
class _Step:
    """One operator. Its stand-ins are given by their meta tensors."""

    op: Any
    arguments: Any
    results: list[torch.Tensor]
    reads: set[_Memory]
    writes: set[_Memory]
    default_dtype: torch.dtype
    random_state: torch.Tensor | None

    def play(self, real: dict[_Memory, _Memory]) -> None:
        args, kwargs = pytree.tree_map_only(
            torch.Tensor,
            lambda each: _view(real[each.untyped_storage()], each) if each.is_meta else each,
            self.arguments,
        )
        with self._as_it_was(kwargs.get('generator') or torch.default_generator):
            results = _tensors(self.op(*args, **kwargs))
        for meta, result in zip(self.results, results, strict=False):
            if meta.untyped_storage() not in self.reads:
                if result.stride() != meta.stride() or result.storage_offset():
                    result = torch.empty_like(meta, device='cpu').copy_(result)
                real[meta.untyped_storage()] = result.untyped_storage()

    @contextmanager
    def _as_it_was(self, generator: torch.Generator) -> Iterator[None]:
        dtype, state = torch.get_default_dtype(), generator.get_state()
        torch.set_default_dtype(self.default_dtype)
        generator.set_state(state if self.random_state is None else self.random_state)
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)
            generator.set_state(state)


class Tape(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Inside `with`, large new tensors are stand-ins. It raises at what it cannot record."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._steps: list[_Step] = []
        self._kept: dict[_Memory, _Memory] | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(op, args, kwargs or {})

    def close(self) -> None:
        """From now on a stand-in that is still somewhere, as in a closure, acts as its tensor."""
        self._kept = {}

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors, stand_ins = _tensors((args, kwargs)), _stand_ins((args, kwargs))
        written = _tensors(written_arguments(op, args, kwargs))
        changes_one = bool(_stand_ins(written))
        if op is torch.ops.aten.set_.source_Tensor and changes_one and _are_alike(*args):
            args[0].meta = _meta_of(args[1])  # as a parametrization does
            return args[0]
        if changes_one and torch.Tag.inplace_view in op.tags and op.__name__ != 'detach_.default':
            raise NotImplementedError(f'{op} changes the layout of a tensor in place')
        places = [torch.device(kwargs.get('device') or 'cpu'), *(each.device for each in tensors)]
        can_wait = changes_one if written else stand_ins or (not tensors and 'device' in kwargs)
        if self._kept is None and can_wait and all(each.type == 'cpu' for each in places):
            with suppress(_WantedNow):
                return self._deferred(op, args, kwargs, written)
        if changes_one and self._kept is None:
            raise NotImplementedError(f'{op} cannot be recorded')
        return self._now(op, args, kwargs) if stand_ins else op(*args, **kwargs)

    def _now(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = pytree.tree_map_only(Deferred, lambda t: self.play(t.meta), (args, kwargs))
        return op(*args, **kwargs)

    def _deferred(self, op: Any, args: Any, kwargs: dict[str, Any], written: _Tensors) -> Any:
        shapes, options = pytree.tree_map_only(torch.Tensor, _meta_of, (args, kwargs))
        if 'device' in options:
            options['device'] = 'meta'
        try:
            metas = op(*shapes, **options)
            made = _memories(metas)
        except RuntimeError:
            raise _WantedNow from None
        reads = _memories([each.meta for each in _stand_ins((args, kwargs))])
        if not (written or made & reads or any(t.numel() >= _LARGE for t in _tensors(metas))):
            raise _WantedNow
        if writes := (made - reads) | _memories(list(map(_meta_of, written))):
            kept = pytree.tree_map_only(torch.Tensor, _as_recorded, (args, kwargs))
            dtype, state = torch.get_default_dtype(), self._draw(op, args, kwargs, written)
            self._steps.append(_Step(op, kept, _tensors(metas), reads, writes, dtype, state))
        given = {id(each.meta): each for each in _stand_ins(written)}

        def stand_in(meta: torch.Tensor) -> Deferred:
            return given[id(meta)] if id(meta) in given else Deferred(meta, self)

        return pytree.tree_map_only(torch.Tensor, stand_in, metas)

    def _draw(self, op: Any, args: Any, kwargs: dict[str, Any], written: _Tensors) -> Any:
        """A random operator is run and its result dropped, so that the generator moves on."""
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return None
        state = (kwargs.get('generator') or torch.default_generator).get_state()
        if written and args and (target := args[0]) is written[0]:
            scratch = torch.empty_strided(target.shape, target.stride(), dtype=target.dtype)
            args = (scratch, *args[1:])
        heap.give_back_what_is_freed()  # the last one's
        self._now(op, args, kwargs)
        return state

    def take_in(self, tensor: torch.Tensor) -> Deferred:
        with self:
            empty = torch.empty(max(_LARGE, tensor.numel()), dtype=tensor.dtype)
            result: Deferred = empty[: tensor.numel()].view(tensor.shape).copy_(tensor.detach())  # type: ignore[assignment]
        return result

    def play(self, meta: torch.Tensor) -> torch.Tensor:
        """Only the steps that this tensor's memory depends on."""
        memory = meta.untyped_storage()
        if self._kept and memory in self._kept:
            return _view(self._kept[memory], meta)
        needed, steps, real = {memory}, [], dict[_Memory, _Memory]()
        for step in reversed(self._steps):
            if step.writes & needed:
                steps.append(step)
                needed |= step.reads
        heap.give_back_what_is_freed()
        for step in reversed(steps):
            step.play(real)
        if self._kept is not None:
            self._kept[memory] = real[memory]
        return _view(real[memory], meta)


def _are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    layouts = [(t.shape, t.stride(), t.storage_offset(), t.dtype) for t in (first, second)]
    return isinstance(second, Deferred) and layouts[0] == layouts[1]


def _meta_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.meta if isinstance(tensor, Deferred) else tensor.to('meta')


def _as_recorded(tensor: torch.Tensor) -> torch.Tensor:
    """A real one may be changed before the record is played."""
    return tensor.meta if isinstance(tensor, Deferred) else tensor.detach().clone()
