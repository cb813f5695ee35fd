"""Totals for each operator, by the rules of torch's `key_averages()`."""

from dataclasses import dataclass

import numpy as np

from runner_pkg.analysis.traces.kinds import DEVICE, Kind
from runner_pkg.analysis.traces.trace import STEP_PREFIX, Ints, Mask, Trace

_UNLISTED = frozenset(
    {
        'profiler::_record_function_enter',
        'profiler::_record_function_enter_new',
        'profiler::_record_function_exit',
        'aten::is_leaf',
        'aten::output_nr',
        'aten::_version',
    }
)
# These end on another thread than they start on, so they have no children and no self time.
ASYNC_PREFIXES = ('gloo:', 'nccl:')


@dataclass(frozen=True)
class Operator:
    name: str
    calls: int
    input_shapes: str = ''
    is_top_level: bool = True
    is_kernel: bool = False
    cpu_us: float = 0.0
    self_cpu_us: float = 0.0
    device_us: float = 0.0
    self_device_us: float = 0.0
    cpu_memory_bytes: int = 0
    self_cpu_memory_bytes: int = 0
    device_memory_bytes: int = 0
    self_device_memory_bytes: int = 0


def host_operators(trace: Trace, selected: Mask) -> list[Operator]:
    """One row for each name and input shape among the selected events, in order of first use."""
    at = np.flatnonzero(selected & ~trace.named(_UNLISTED.__contains__))
    at = at[np.lexsort((-trace.end_ns[at], trace.start_ns[at]))]
    is_sync = ~trace.named(lambda name: name.startswith(ASYNC_PREFIXES))[at]
    parent = parents_of(trace, at, is_sync)
    launched_ns = _launched_ns(trace, at)
    kept, parent, launched_ns = _merge_repeats(trace.name[at], parent, launched_ns)
    at, is_sync = at[kept], is_sync[kept]

    def own(total: Ints) -> Ints:
        result: Ints = (total - sum_by(parent + 1, total, len(at) + 1)[1:]) * is_sync
        return result

    cpu_ns = trace.end_ns[at] - trace.start_ns[at]
    cpu_bytes = _memory_within(trace, at, ~trace.memory.on_device)
    device_bytes = _memory_within(trace, at, trace.memory.on_device)
    times = (cpu_ns, own(cpu_ns), _with_descendants(launched_ns, parent), launched_ns)
    sizes = (cpu_bytes, own(cpu_bytes), device_bytes, own(device_bytes))

    labels = ['ProfilerStep*' if name.startswith(STEP_PREFIX) else name for name in trace.names]
    number_of = {label: number for number, label in enumerate(labels)}
    label = np.array([number_of[label] for label in labels])[trace.name[at]]
    _, first, row, calls = np.unique(
        label * len(trace.shapes) + trace.shape[at],
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    times_us = (np.array([sum_by(row, time, len(first)) for time in times]).T / 1000).tolist()
    sizes_bytes = np.array([sum_by(row, size, len(first)) for size in sizes]).T.tolist()
    return [
        Operator(
            labels[label[first[n]]],
            int(calls[n]),
            trace.shapes[trace.shape[at[first[n]]]],
            bool(parent[first[n]] < 0),
            False,
            *times_us[n],
            *sizes_bytes[n],
        )
        for n in np.argsort(first).tolist()
    ]


def kernels(trace: Trace) -> list[Operator]:
    """One row for each name among the device's kernels, copies and memsets."""
    on_device = trace.of_kind(*DEVICE)
    name = trace.name[on_device]
    calls = np.bincount(name)
    total_us = sum_by(name, (trace.end_ns - trace.start_ns)[on_device], len(calls)) / 1000
    return [
        Operator(trace.names[n], count, is_kernel=True, device_us=time, self_device_us=time)
        for n, (count, time) in enumerate(zip(calls.tolist(), total_us.tolist(), strict=True))
        if count
    ]


def stray_memory(trace: Trace, selected: Mask) -> list[Operator]:
    """The `[memory]` row, if anything was allocated or released outside the selected events."""
    memory = trace.memory
    started = np.searchsorted(np.sort(trace.start_ns[selected]), memory.time_ns, side='right')
    ended = np.searchsorted(np.sort(trace.end_ns[selected]), memory.time_ns, side='left')
    stray = started == ended
    if not stray.any():
        return []
    cpu_bytes = int(memory.size_bytes[stray & ~memory.on_device].sum())
    device_bytes = int(memory.size_bytes[stray & memory.on_device].sum())
    row = Operator(
        '[memory]',
        int(stray.sum()),
        cpu_memory_bytes=cpu_bytes,
        self_cpu_memory_bytes=cpu_bytes,
        device_memory_bytes=device_bytes,
        self_device_memory_bytes=device_bytes,
    )
    return [row]


def sum_by(group: Ints, values: Ints, size: int) -> Ints:
    sums = np.zeros(size, dtype=np.int64)
    np.add.at(sums, group, values)
    return sums


def parents_of(trace: Trace, at: Ints, is_sync: Mask) -> Ints:
    """For events sorted by start, the innermost one on the same thread that holds each, or -1."""
    starts, ends = trace.start_ns[at].tolist(), trace.end_ns[at].tolist()
    parents = [-1] * len(at)
    latest: dict[int, int] = {}
    positions = np.flatnonzero(is_sync)
    for event, thread in zip(positions.tolist(), trace.thread[at[positions]].tolist(), strict=True):
        # The ancestors of the thread's latest event are its stack of open events.
        parent = latest.get(thread, -1)
        while parent >= 0 and (starts[event] >= ends[parent] or ends[event] > ends[parent]):
            parent = parents[parent]
        parents[event] = parent
        latest[thread] = event
    return np.array(parents, dtype=np.int64)


def _merge_repeats(name: Ints, parent: Ints, launched_ns: Ints) -> tuple[Mask, Ints, Ints]:
    """Fold an only child into a parent of the same name: it is one call, dispatched twice."""
    children = np.bincount(parent + 1, minlength=len(parent) + 1)
    repeats = (parent >= 0) & (children[parent + 1] == 1) & (name[parent] == name)
    owner = np.arange(len(parent))
    for event in np.flatnonzero(repeats).tolist():
        owner[event] = owner[parent[event]]
        launched_ns[owner[event]] = launched_ns[event]
    kept = ~repeats
    position = np.cumsum(kept) - 1
    return kept, np.where(parent >= 0, position[owner[parent]], -1)[kept], launched_ns[kept]


def _launched_ns(trace: Trace, at: Ints) -> Ints:
    """The device time of the kernels that each event launched itself."""
    linked = trace.of_kind(*DEVICE) & (trace.link > 0)
    duration_ns = trace.end_ns[linked] - trace.start_ns[linked]
    by_link = sum_by(trace.link[linked], duration_ns, int(trace.link.max()) + 1)
    # A launch call carries the same link as the operator that made it.
    result: Ints = by_link[trace.link[at]] * trace.of_kind(Kind.OPERATOR, Kind.RANGE)[at]
    return result


def _with_descendants(values: Ints, parent: Ints) -> Ints:
    if not values.any():
        return values
    totals, parents = values.tolist(), parent.tolist()
    for event in reversed(range(len(totals))):
        if parents[event] >= 0:
            totals[parents[event]] += totals[event]
    return np.array(totals, dtype=np.int64)


def _memory_within(trace: Trace, at: Ints, counted: Mask) -> Ints:
    """Bytes allocated less bytes released during each event, on any thread, as torch counts."""
    time_ns = trace.memory.time_ns[counted]
    running = np.concatenate(([0], np.cumsum(trace.memory.size_bytes[counted])))
    before = running[np.searchsorted(time_ns, trace.start_ns[at], side='left')]
    result: Ints = running[np.searchsorted(time_ns, trace.end_ns[at], side='right')] - before
    return result
