"""The time and the calls of each phase, layer, operator and kernel, step by step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from runner_pkg.analysis.traces.call_tree import NONE, CallTree, call_tree
from runner_pkg.analysis.traces.device_use import blocking_calls
from runner_pkg.analysis.traces.intervals import covered_by
from runner_pkg.analysis.traces.kinds import DEVICE, HOST, Kind
from runner_pkg.analysis.traces.operators import sum_by
from runner_pkg.analysis.traces.trace import LOADER_PREFIX, STEP_PREFIX, Ints, Mask, Trace

PartKind = Literal['phase', 'layer', 'operator', 'kernel']
Floats = NDArray[np.float64]

WHOLE_STEP = 'the whole step'
WAITING = 'waiting for the device'


@dataclass(frozen=True)
class Part:
    """Each array has one entry for each step.

    `host_us` and `device_us` are the part's own time. A phase's leaves out the ranges, layers and
    operators inside it. A layer's leaves out its child layers, and takes in its operators, in
    forward and in backward. `total_us` is the length of its events, with all inside them.
    `faults_us` and `total_faults_us` are the most that page faults can have added to `host_us` and
    to `total_us`.
    """

    kind: PartKind
    name: str
    calls: Floats
    operators: Floats  # the number of them in its own time
    host_us: Floats
    device_us: Floats
    total_us: Floats
    faults_us: Floats
    total_faults_us: Floats

    @property
    def own_us(self) -> Floats:
        return self.host_us + self.device_us


@dataclass(frozen=True)
class Steps:
    """The steps that have work in them. A trace that marks none counts as one step."""

    start_ns: Ints
    end_ns: Ints

    @property
    def duration_us(self) -> Floats:
        return (self.end_ns - self.start_ns) / 1000

    def at(self, time_ns: Ints) -> Ints:
        """The step of each moment, or NONE."""
        step = np.searchsorted(self.start_ns, time_ns, side='right') - 1
        return np.where(time_ns <= np.append(self.end_ns, 0)[step], step, NONE)


def steps_of(trace: Trace) -> Steps:
    start_ns, end_ns = trace.start_ns[trace.steps], trace.end_ns[trace.steps]
    work_ns = np.sort(trace.start_ns[trace.of_kind(Kind.OPERATOR, *DEVICE)])
    # A profiler that is stopped just after `step()` leaves an empty last step.
    has_work = np.searchsorted(work_ns, end_ns) > np.searchsorted(work_ns, start_ns, side='right')
    if has_work.any():
        return Steps(start_ns[has_work], end_ns[has_work])
    whole = covered_by(trace, trace.of_kind(*HOST, *DEVICE)).hull()
    return Steps(whole.start_ns, whole.end_ns)


def parts_of(trace: Trace, *, with_layers: bool = True) -> list[Part]:
    """Of a trace that was read with its origins. A kernel is in the step that launched it."""
    tree, steps = call_tree(trace, with_layers=with_layers), steps_of(trace)
    event, count = tree.event, len(tree.event)
    is_runtime = trace.of_kind(Kind.RUNTIME)[event]
    is_wait = np.logical_or(*blocking_calls(trace))[event]
    is_phase = trace.ranges(STEP_PREFIX, LOADER_PREFIX, 'Optimizer.') | trace.of_kind(Kind.RANGE)
    is_phase = is_phase[event] & ~tree.is_layer
    step = steps.at(trace.start_ns[event])
    length_ns = trace.end_ns[event] - trace.start_ns[event]
    own_ns = _own_ns(tree, is_phase, is_wait)
    faults_ns = trace.in_faults_ns(trace.start_ns[event], trace.end_ns[event])
    own_faults_ns = _outside_children(tree, faults_ns).clip(0, own_ns)

    kernels = np.flatnonzero(trace.of_kind(*DEVICE))
    kernel_ns = trace.end_ns[kernels] - trace.start_ns[kernels]
    calls = np.flatnonzero(is_runtime & (trace.launch[event] > 0))
    node_by_launch = np.full(int(trace.launch.max()) + 1, NONE)
    node_by_launch[trace.launch[event[calls]]] = calls
    launcher = node_by_launch[trace.launch[kernels]]
    launched_ns = sum_by(launcher + 1, kernel_ns, count + 1)[1:]
    kernel_step = steps.at(trace.start_ns[kernels])
    kernel_step[launcher != NONE] = step[launcher[launcher != NONE]]

    nodes, name = np.arange(count), trace.name[event]
    work_ns = own_ns * ~is_wait
    is_operator = ~(is_phase | tree.is_layer | is_runtime)
    operator = np.where(is_operator, nodes, NONE)
    # A launch is the work of the operator that makes it.
    operator[is_runtime] = np.append(operator, NONE)[tree.parent[is_runtime]]
    operator = np.where(is_runtime & ~is_wait & (operator == NONE), nodes, operator)
    # An operator that dispatches to itself is one call.
    is_call = np.append(name, NONE)[tree.parent] != name

    labels = [_label(text) for text in trace.names]
    tally = _Tally(labels, len(steps.start_ns))
    parts: list[Part] = []
    owners: dict[PartKind, tuple[Ints, Ints, Ints]] = {
        'phase': (np.where(is_phase | is_wait, nodes, NONE), own_ns, launched_ns * 0),
        'layer': (tree.layer, work_ns, launched_ns),
        'operator': (operator, work_ns, launched_ns),
    }
    for kind, (owner, host_ns, device_ns) in owners.items():
        label = np.where(owner == NONE, NONE, np.append(name, NONE)[owner])
        if kind == 'phase':
            label[is_wait] = tally.waiting
        counted = (owner == nodes) & is_call
        times_ns = host_ns, device_ns, length_ns * counted, own_faults_ns, faults_ns * counted
        parts += tally.parts(kind, label, step, (counted, is_operator), times_ns)
    none = kernel_ns * 0
    counts, times_ns = (none == 0, none > 0), (none, kernel_ns, kernel_ns, none, none)
    return [*parts, *tally.parts('kernel', trace.name[kernels], kernel_step, counts, times_ns)]


def _label(name: str) -> str:
    if name.startswith(STEP_PREFIX):
        return WHOLE_STEP
    return name.removeprefix('module: ').removeprefix('nn.Module: ')


def _outside_children(tree: CallTree, values: Ints) -> Ints:
    result: Ints = values - sum_by(tree.parent + 1, values, len(values) + 1)[1:]
    return result


def _own_ns(tree: CallTree, is_phase: Mask, is_wait: Mask) -> Ints:
    """Each node's time outside its children.

    Time in which a node only waits is left to whoever works: the device for a sync, and autograd's
    thread for the range around backward.
    """
    trace, event = tree.trace, tree.event
    start_ns, end_ns, thread = trace.start_ns[event], trace.end_ns[event], trace.thread[event]
    own_ns = _outside_children(tree, end_ns - start_ns)
    own_ns -= covered_by(trace, trace.of_kind(*DEVICE)).within_ns(start_ns, end_ns) * is_wait
    for number in np.unique(thread[is_phase]):
        elsewhere = covered_by(trace, (trace.sequence < 0) & (trace.thread != number))
        waited_ns = _outside_children(tree, elsewhere.within_ns(start_ns, end_ns))
        own_ns -= waited_ns * (is_phase & (thread == number))
    return np.maximum(own_ns, 0)


class _Tally:
    """Sums by label and step. Names with the same label count as one."""

    def __init__(self, labels: list[str], steps: int) -> None:
        self.waiting = len(labels)
        self._labels, self._steps = [*labels, WAITING], steps
        first = {label: number for number, label in enumerate(self._labels)}
        self._same = np.array([first[label] for label in self._labels])

    def parts(
        self,
        kind: PartKind,
        label: Ints,
        step: Ints,
        counts: Sequence[Mask],
        times_ns: Sequence[Ints],
    ) -> Iterator[Part]:
        kept = (label != NONE) & (step != NONE)
        used, row = np.unique(self._same[label[kept]], return_inverse=True)
        cell, cells = row * self._steps + step[kept], len(used) * self._steps
        columns = [count[kept] * 1.0 for count in counts] + [ns[kept] / 1000 for ns in times_ns]
        sums = [np.bincount(cell, column, cells).astype(float) for column in columns]
        for number, name in enumerate(used.tolist()):
            own = slice(number * self._steps, (number + 1) * self._steps)
            yield Part(kind, self._labels[name], *(column[own] for column in sums))
