"""What a trace needs to say what its memory holds.

torch records only addresses and sizes, and on the CPU nothing of what is older than the trace. So
this takes a census of the weights, the gradients and the optimizers' state around each step.
"""

import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from runner_pkg.analysis.traces.memory import (
    BATCH,
    GRADIENTS,
    OPTIMIZER_STATE,
    WEIGHTS,
    memory_usage,
)
from runner_pkg.analysis.traces.reader import read_trace
from runner_pkg.analysis.traces.trace import CENSUS, CPU, Census, NamedTensor
from runner_pkg.compat.autograd import storages_of
from runner_pkg.logs.stored import encodable
from runner_pkg.profiling.line_clock import LineClock
from runner_pkg.profiling.trace_file import Export

Owners = tuple[list[nn.Module], list[Optimizer]]

CURVE_STRETCHES = 2000
LISTED_IN_THE_VIEWER = 20


class MemoryWatch:
    """`owners` gives the models and the optimizers, which a resume or a hook may replace."""

    def __init__(self, owners: Callable[[], Owners]) -> None:
        self._owners = owners
        self._in_step = ExitStack()
        self._clear()

    def _clear(self) -> None:
        self._seen: list[NamedTensor] = []
        self._batch: list[NamedTensor] = []
        # By the storage's id and address. A reference calls back when the storage is freed.
        self._alive: dict[tuple[int, int], weakref.ref[Any]] = {}
        self._stepped: dict[Optimizer, None] = {}
        self._parameters: dict[torch.Tensor, str] = {}
        self._lines = LineClock()

    def begin_step(self, batch: Any) -> None:
        self._in_step.close()  # the step before may have failed, and been skipped
        if not self._seen:
            self._count_all()
        self._count_batch(batch)
        self._in_step.enter_context(register_optimizer_step_pre_hook(self._before_update))
        self._in_step.enter_context(self._lines.running())

    def end_step(self) -> None:
        self._in_step.close()
        self._count_all()

    def collect(self) -> Callable[[Export], None]:
        """At the end of a recording. It gives a function that adds to its trace."""
        self._in_step.close()
        add = partial(_add_memory, self._seen, self._lines)
        self._clear()
        return add

    def _before_update(self, optimizer: Optimizer, *_: Any) -> None:
        """The gradients are gone by the end of the step. This also finds inner optimizers."""
        self._stepped[optimizer] = None
        self._count(GRADIENTS, self._gradients())

    def _gradients(self) -> Iterator[tuple[str, Any]]:
        return ((name, weight.grad) for weight, name in self._parameters.items() if weight.is_leaf)

    def _count_all(self) -> None:
        models, optimizers = self._owners()
        optimizers = [*optimizers, *self._stepped]
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        self._parameters = {weight: '' for group in groups for weight in group['params']}
        for model in reversed(models):
            self._parameters |= {weight: name for name, weight in model.named_parameters()}
        self._count(WEIGHTS, ((name, weight) for weight, name in self._parameters.items()))
        self._count(WEIGHTS, (pair for model in models for pair in model.named_buffers()))
        self._count(GRADIENTS, self._gradients())
        for optimizer in optimizers:
            for weight, state in optimizer.state.items():
                name = self._parameters.get(weight, '')
                self._count(OPTIMIZER_STATE, ((name, leaf) for leaf in tree_leaves(state)))

    def _count(self, role: str, named: Iterable[tuple[str, Any]]) -> None:
        for name, value in named:
            for storage in storages_of(value):
                key = id(storage), storage.data_ptr()
                if key not in self._alive:
                    seen = _seen_now(role, name, storage)
                    self._seen.append(seen)
                    self._alive[key] = weakref.ref(storage, partial(self._freed, key, seen))

    def _freed(self, key: tuple[int, int], seen: NamedTensor, _: object) -> None:
        seen.freed_ns = time.time_ns()
        self._alive.pop(key, None)

    def _count_batch(self, batch: Any) -> None:
        """One from a worker or from numpy has passed no allocator. It counts until the next.

        A slice of a dataset that lies in memory takes none of its own.
        """
        for seen in self._batch:
            seen.freed_ns = time.time_ns()
        storages = {
            storage: None
            for leaf in tree_leaves(batch)
            for storage in storages_of(leaf)
            if leaf.numel() * leaf.element_size() >= storage.nbytes()
        }
        self._batch = [_seen_now(BATCH, 'the batch', storage) for storage in storages]
        self._seen += self._batch


def _seen_now(role: str, name: str, storage: torch.UntypedStorage) -> NamedTensor:
    """Its times are Unix times, until `_add_memory` puts them on the trace's clock."""
    device = CPU if storage.device.type == 'cpu' else storage.device.index or 0
    return NamedTensor(
        role, encodable(name), device, storage.data_ptr(), storage.nbytes(), time.time_ns(), None
    )


def _add_memory(seen: list[NamedTensor], lines: LineClock, export: Export) -> None:
    """The census and the operators' lines are for `analyze`, and the rest for a viewer."""
    if not export.steps:
        return
    lines.mark_operators(export)
    track, base_ns = export.track_of(export.steps[0]), export.base_ns
    first_ns, last_ns = export.span_ns(export.steps[0])[0], export.span_ns(export.steps[-1])[1]
    tensors = [
        replace(
            tensor,
            seen_ns=tensor.seen_ns - base_ns,
            freed_ns=tensor.freed_ns and tensor.freed_ns - base_ns,
        )
        for tensor in seen
    ]
    for start in range(0, len(tensors), 10_000):  # `analyze` has a limit on the size of an event
        census = msgspec.to_builtins(Census(tensors[start : start + 10_000]))
        export.add(first_ns, ph='M', name=CENSUS, **track, args=census)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, 'trace.json')
        path.write_bytes(export.to_bytes())
        usages = memory_usage(read_trace(path, origins=True))
    for usage in usages:
        peak, name = usage.peak, f'memory on {usage.peak.device}'
        for row in usage.thinned(first_ns - base_ns, last_ns - base_ns, CURVE_STRETCHES):
            by_role = dict(zip(peak.by_role, usage.size_bytes[row].tolist(), strict=True))
            export.add(int(usage.time_ns[row]) + base_ns, ph='C', name=name, **track, args=by_role)
        args = {**asdict(peak), 'tensors': asdict(peak)['tensors'][:LISTED_IN_THE_VIEWER]}
        export.add(usage.peak_ns + base_ns, ph='i', s='p', name=f'peak {name}', **track, args=args)
