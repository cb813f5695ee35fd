"""A track in the trace for each loader worker.

torch's profiler does not see other processes. So a batch that is wanted carries an order to its
worker, which times it, samples its stack, and appends the result to a temporary file. The result
cannot come back with the batch: most of what workers make during a window is handed over after it.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import msgspec
import psutil
from torch.utils.data import get_worker_info

from runner_pkg.analysis.traces.kinds import LOADER_WORKER
from runner_pkg.analysis.traces.trace import LOAD_BATCH
from runner_pkg.compat.loader_tasks import around_the_next_fetch, following_batches
from runner_pkg.profiling.trace_file import Event, Export
from runner_pkg.profiling.worker_stacks import Function, StackSampler

LEAST_SHARE = 0.03  # of a batch's time, for a function to get a range
_MARGIN_NS = 1000

_Calls = list[tuple[list[Function], int]]  # stacks from the dataset inwards, with nanoseconds


@dataclass(frozen=True)
class _Batch:
    """One line of the file. A worker writes it as it begins, and again with `end_ns`."""

    number: int
    worker: int
    pid: int
    start_ns: int
    end_ns: int | None = None
    calls: _Calls = field(default_factory=list)
    has_failed: bool = False  # or its stream has ended


@dataclass(frozen=True)
class _Order:
    """Stands for a batch's indices. Unpickling it in the worker gives them back."""

    indices: Any
    number: int
    path: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _obey, (self.indices, self.number, self.path)


def _obey(indices: Any, number: int, path: str) -> Any:
    around_the_next_fetch(partial(_load_batch, number, path))
    return indices


def _load_batch(number: int, path: str, fetch: Callable[[], Any]) -> Any:
    sampler = StackSampler(_load_batch.__code__)
    worker = getattr(get_worker_info(), 'id', 0)
    start_ns = time.time_ns()
    begun = partial(_Batch, number, worker, os.getpid(), start_ns)
    _append(path, begun())
    has_failed = True
    try:
        with sampler:
            batch = fetch()
        has_failed = False
        return batch
    finally:
        end_ns, total_ns = time.time_ns(), sum(sampler.times_ns.values())
        calls = [
            (list(functions), (end_ns - start_ns) * time_ns // total_ns)
            for functions, time_ns in sampler.times_ns.items()
        ]
        _append(path, begun(end_ns, calls, has_failed))


def _append(path: str, batch: _Batch) -> None:
    with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), 'wb', 0) as file:
        file.write(msgspec.json.encode(batch) + b'\n')  # the file is gone once the profile is over


class WorkerTracks:
    """`is_wanted(ahead)` says whether any of that many coming steps is recorded."""

    def __init__(self, is_wanted: Callable[[int], bool]) -> None:
        self._is_wanted = is_wanted
        self._open: ExitStack | None = None
        self._path = ''
        self._read_bytes = 0
        self._numbers = count()
        self._batches: dict[int, _Batch] = {}
        self._taken_ns: dict[int, int] = {}

    def open(self) -> None:
        if self._open is None:
            self._open = ExitStack()
            self._open.enter_context(following_batches(self._send, self._take))

    def close(self) -> None:
        if self._open is not None:
            self._open.close()
        self._open, self._path, self._read_bytes = None, '', 0
        self._batches, self._taken_ns = {}, {}

    def _send(self, indices: Any, ahead: int) -> tuple[_Order, int] | None:
        if self._open is None or not self._is_wanted(ahead):
            return None
        if not self._path:
            descriptor, self._path = tempfile.mkstemp(prefix='runner_pkg_workers_')
            os.close(descriptor)
            self._open.callback(_remove, self._path)
        number = next(self._numbers)
        return _Order(indices, number, self._path), number

    def _take(self, number: int) -> None:
        self._taken_ns[number] = time.time_ns()

    def collect(self) -> Callable[[Export], None]:
        """At the end of a recording. It gives a function that adds the tracks to its trace."""
        with suppress(OSError), open(self._path, 'rb') as file:
            file.seek(self._read_bytes)
            for line in file:
                if line.endswith(b'\n'):
                    self._read_bytes += len(line)
                    with suppress(msgspec.DecodeError):  # a full disk cuts lines short
                        batch = msgspec.json.decode(line, type=_Batch)
                        self._batches[batch.number] = batch
        add = partial(_add_tracks, list(self._batches.values()), self._taken_ns)
        self._batches = {n: b for n, b in self._batches.items() if n not in self._taken_ns}
        self._taken_ns = {}
        return add


def _remove(path: str) -> None:
    with suppress(OSError):
        os.remove(path)


def _add_tracks(batches: list[_Batch], taken_ns: dict[int, int], export: Export) -> None:
    """The batches that were made during the steps, or handed over in one."""
    if not export.steps:
        return
    first_ns, last_ns = export.span_ns(export.steps[0])[0], export.span_ns(export.steps[-1])[1]
    first_flow = 1 + max((e['id'] for e in export.events if type(e.get('id')) is int), default=0)
    workers, newest = {}, {batch.pid: batch for batch in sorted(batches, key=lambda b: b.start_ns)}
    for batch in batches:
        step = export.step_at(taken_ns[batch.number]) if batch.number in taken_ns else None
        end_ns = batch.end_ns or last_ns
        is_abandoned = batch.end_ns is None and (
            newest[batch.pid] is not batch or not psutil.pid_exists(batch.pid)
        )
        is_outside = step is None and (end_ns < first_ns or batch.start_ns > last_ns)
        if batch.has_failed or is_abandoned or is_outside:
            continue
        workers[batch.pid] = batch.worker
        track = {'cat': LOADER_WORKER, 'pid': batch.pid, 'tid': batch.pid}
        name = LOAD_BATCH if batch.end_ns else f'{LOAD_BATCH} (unfinished)'
        args = {'used in': step['name']} if step else {}
        export.add_range(batch.start_ns, end_ns, **track, name=name, args=args)
        for start_ns, stop_ns, (function, where) in _ranges(batch.calls, batch.start_ns, end_ns):
            if stop_ns - start_ns >= LEAST_SHARE * (end_ns - batch.start_ns):
                args = {'defined at': where} if where else {}
                export.add_range(start_ns, stop_ns, **track, name=function, args=args)
        if step:
            flow: Event = {'cat': LOADER_WORKER, 'name': 'batch', 'id': first_flow + batch.number}
            # A viewer draws it from the batch's range to the next range that begins in the step.
            export.add(batch.start_ns + _MARGIN_NS // 2, **(track | flow), ph='s')
            export.add(taken_ns[batch.number], **flow, **export.track_of(step), ph='f')
    for pid, worker in workers.items():
        about = {'ph': 'M', 'pid': pid, 'tid': pid}
        for what in ('process', 'thread'):
            export.add(
                first_ns, **about, name=f'{what}_name', args={'name': f'loader worker {worker}'}
            )
        export.add(first_ns, **about, name='process_sort_index', args={'sort_index': pid})


def _ranges(calls: _Calls, start_ns: int, end_ns: int) -> Iterator[tuple[int, int, Function]]:
    """A flame graph: each function once, as long as all its calls, and the costliest first.

    Each keeps a margin from its neighbours, so that rounding cannot make two of them cross.
    """
    callees: dict[Function, _Calls] = {}
    for functions, time_ns in calls:
        if functions:
            callees.setdefault(functions[0], []).append((functions[1:], time_ns))
    times_ns = {function: sum(ns for _, ns in own) for function, own in callees.items()}
    for function in sorted(times_ns, key=lambda function: -times_ns[function]):
        first_ns = start_ns + _MARGIN_NS
        start_ns = min(start_ns + times_ns[function], end_ns - _MARGIN_NS)
        if start_ns > first_ns:
            yield first_ns, start_ns, function
            yield from _ranges(callees[function], first_ns, start_ns)
