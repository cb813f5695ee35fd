"""The memory in use over a trace, by what it holds, and the tensors alive at its peak."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from runner_pkg.analysis.traces.call_tree import NONE, CallTree, call_tree
from runner_pkg.analysis.traces.intervals import covered_by
from runner_pkg.analysis.traces.kinds import HOST
from runner_pkg.analysis.traces.trace import CPU, STEP_PREFIX, Ints, NamedTensor, Trace

WEIGHTS, OPTIMIZER_STATE, GRADIENTS = 'weights', 'optimizer state', 'gradients'
ACTIVATIONS, OTHER = 'activations', 'other'
ROLES = (WEIGHTS, OPTIMIZER_STATE, GRADIENTS, ACTIVATIONS, OTHER)
BATCH = 'batch'  # a role in the census. It counts with the activations.
ALLOCATED = 'allocated'  # the only role in a trace that has no census
MAX_TENSORS = 200
_NEVER_NS = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Tensors:
    """Those alive at the peak that have one origin. What the trace does not say is ''."""

    role: str
    layer: str
    line: str
    operator: str
    size_bytes: int
    count: int


@dataclass(frozen=True)
class Peak:
    device: str
    step: str | None
    size_bytes: int
    by_role: dict[str, int]
    tensors: list[Tensors]


@dataclass(frozen=True)
class Usage:
    """`size_bytes` has a row for each of `time_ns`, and a column for each role of the peak."""

    peak: Peak
    peak_ns: int
    time_ns: Ints
    size_bytes: Ints

    def thinned(self, start_ns: int, end_ns: int, stretches: int) -> Ints:
        """The rows to draw for that time: the highest and the last of each stretch."""
        first = max(int(np.searchsorted(self.time_ns, start_ns, side='right')) - 1, 0)
        rows = np.arange(first, np.searchsorted(self.time_ns, end_ns, side='right'))
        stretch = (self.time_ns[rows] - start_ns) // ((end_ns - start_ns) // stretches + 1)
        totals, kept = self.size_bytes.sum(axis=1), {first}
        for group in np.split(rows, np.flatnonzero(np.diff(stretch)) + 1):
            if len(group):
                kept |= {int(group[np.argmax(totals[group])]), int(group[-1])}
        return np.array(sorted(kept), dtype=np.int64)


@dataclass
class _Block:
    """`event` is the position of its allocation among the memory events, if that was recorded."""

    size_bytes: int
    start_ns: int
    end_ns: int = _NEVER_NS
    event: int | None = None
    role: str = ACTIVATIONS
    name: str = ''


def memory_usage(trace: Trace) -> list[Usage]:
    """One for each device of a trace that was read with its origins. The largest comes first."""
    devices = {*trace.memory.device.tolist(), *(tensor.device for tensor in trace.tensors)}
    if not devices or not trace.of_kind(*HOST).any():
        return []
    tree = call_tree(trace)
    usages = [_usage(tree, device) for device in sorted(devices)]
    usages = [usage for usage in usages if usage.peak.size_bytes > 0]
    return sorted(usages, key=lambda usage: -usage.peak.size_bytes)


def _blocks(trace: Trace, device: int) -> list[_Block]:
    """Each allocation with its release. Tensors of the census that have none are older."""
    memory, events = trace.memory, np.flatnonzero(trace.memory.device == device)
    by_address: defaultdict[int, list[_Block]] = defaultdict(list)
    columns = (memory.time_ns, memory.size_bytes, memory.address)
    rows = zip(events.tolist(), *(column[events].tolist() for column in columns), strict=True)
    alive: list[int] = []  # their addresses, in order
    for event, time_ns, size_bytes, address in rows:
        # The CPU's allocator records no release on another thread. It shows when the memory is
        # used again, so an allocation ends each block that it overlaps.
        first, last = bisect_left(alive, address), bisect_left(alive, address + max(size_bytes, 1))
        if size_bytes > 0 and first:
            below = alive[first - 1]
            first -= below + by_address[below][-1].size_bytes > address
        for ended in alive[first:last]:
            by_address[ended][-1].end_ns = time_ns
        del alive[first:last]
        if size_bytes > 0 and address:
            alive.insert(first, address)
            by_address[address].append(_Block(size_bytes, time_ns, event=event))
    blocks = [block for same in by_address.values() for block in same]
    if not trace.tensors:
        return blocks
    _mark_the_optimizers_temporaries(trace, blocks)
    first_ns = int(trace.start_ns[trace.of_kind(*HOST)].min())
    for tensor in trace.tensors:
        if tensor.device == device:
            block = _block_of(tensor, by_address[tensor.address])
            if block is None:
                start_ns = tensor.seen_ns if tensor.role == BATCH else first_ns
                block = _Block(tensor.size_bytes, start_ns, tensor.freed_ns or _NEVER_NS)
                blocks.append(block)
            block.role = ACTIVATIONS if tensor.role not in ROLES else tensor.role
            block.name = tensor.name
    return blocks


def _block_of(tensor: NamedTensor, at_its_address: list[_Block]) -> _Block | None:
    begun = bisect_right(at_its_address, tensor.seen_ns, key=lambda block: block.start_ns)
    if begun and at_its_address[begun - 1].end_ns > tensor.seen_ns:
        return at_its_address[begun - 1]
    return None


def _mark_the_optimizers_temporaries(trace: Trace, blocks: list[_Block]) -> None:
    """What autograd records during an update, as in L-BFGS's closure, is not the optimizer's."""
    updating = covered_by(trace, trace.ranges('Optimizer.step#'))
    own = updating - covered_by(trace, trace.sequence != 0)
    start_ns = np.array([block.start_ns for block in blocks], dtype=np.int64)
    for position in np.flatnonzero(own.within_ns(start_ns, start_ns + 1)).tolist():
        blocks[position].role = OTHER


def _curve_by_role(trace: Trace, device: int, blocks: list[_Block]) -> tuple[Ints, Ints]:
    changes = [(block.start_ns, ROLES.index(block.role), block.size_bytes) for block in blocks]
    changes += [
        (block.end_ns, ROLES.index(block.role), -block.size_bytes)
        for block in blocks
        if block.end_ns != _NEVER_NS
    ]
    memory, is_here = trace.memory, trace.memory.device == device
    # A device's allocator gives its own total, so what no block explains can be shown too.
    has_total = device != CPU and memory.allocated_bytes[is_here].any()
    moments_ns, role, change_bytes = np.array(changes, dtype=np.int64).reshape(-1, 3).T
    time_ns = np.unique(memory.time_ns[is_here] if has_total else moments_ns)
    size_bytes = np.zeros((len(time_ns) + 1, len(ROLES)), dtype=np.int64)
    np.add.at(size_bytes, (np.searchsorted(time_ns, moments_ns), role), change_bytes)
    size_bytes = size_bytes[:-1].cumsum(axis=0)
    if has_total:
        last = np.searchsorted(memory.time_ns[is_here], time_ns, side='right') - 1
        unexplained = memory.allocated_bytes[is_here][last] - size_bytes.sum(axis=1)
        size_bytes[:, ROLES.index(OTHER)] += np.maximum(unexplained, 0)
    return time_ns, size_bytes


def _curve_of_the_total(trace: Trace, device: int) -> tuple[Ints, Ints]:
    memory, is_here = trace.memory, trace.memory.device == device
    total_bytes = memory.allocated_bytes[is_here]
    if not total_bytes.any():  # old traces lack the allocator's own total
        total_bytes = memory.size_bytes[is_here].cumsum()
        total_bytes -= min(total_bytes.min(), 0)
    return memory.time_ns[is_here], total_bytes[:, None]


def _usage(tree: CallTree, device: int) -> Usage:
    trace, blocks = tree.trace, _blocks(tree.trace, device)
    if trace.tensors:
        roles, (time_ns, size_bytes) = list(ROLES), _curve_by_role(trace, device, blocks)
    else:
        roles, (time_ns, size_bytes) = [ALLOCATED], _curve_of_the_total(trace, device)
    if not len(time_ns):
        time_ns, size_bytes = np.zeros(1, np.int64), np.zeros((1, len(roles)), np.int64)
    totals = size_bytes.sum(axis=1)
    if trace.tensors:  # a validation between two of our steps is no part of the window
        steps = covered_by(trace, trace.ranges(STEP_PREFIX))
        totals = totals * (steps.within_ns(time_ns, time_ns + 1) > 0)
    row = int(np.argmax(totals))
    peak_ns = int(time_ns[row])
    begun = trace.steps[trace.start_ns[trace.steps] <= peak_ns]
    peak = Peak(
        device='cpu' if device == CPU else f'device {device}',
        step=trace.name_of(begun[-1]) if len(begun) else None,
        size_bytes=int(size_bytes[row].sum()),
        by_role=dict(zip(roles, size_bytes[row].tolist(), strict=True)),
        tensors=_by_origin(tree, [b for b in blocks if b.start_ns <= peak_ns < b.end_ns]),
    )
    return Usage(peak, peak_ns, time_ns, size_bytes)


def _by_origin(tree: CallTree, alive: list[_Block]) -> list[Tensors]:
    trace, memory = tree.trace, tree.trace.memory
    events = np.array([block.event for block in alive if block.event is not None], dtype=np.int64)
    nodes = tree.innermost(memory.time_ns[events], memory.thread[events])
    node_of: dict[int | None, int] = dict(zip(events.tolist(), nodes.tolist(), strict=True))
    sizes: defaultdict[tuple[str, str, str, str], list[int]] = defaultdict(list)
    for block in alive:
        layer, line, operator = block.name, '', ''
        node = node_of.get(block.event, NONE)
        if node != NONE and block.role not in (WEIGHTS, OPTIMIZER_STATE):
            layer = layer or tree.layer_of(node)
            line, operator = tree.line_of(node), tree.operator_of(node)
        role = block.role if trace.tensors else ALLOCATED
        sizes[role, layer, line, operator].append(block.size_bytes)
    groups = [Tensors(*origin, sum(same), len(same)) for origin, same in sizes.items()]
    return sorted(groups, key=lambda group: -group.size_bytes)[:MAX_TENSORS]
