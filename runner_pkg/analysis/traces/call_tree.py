"""Which event holds which, and so the layer and the source line that each works for."""

from dataclasses import dataclass

import numpy as np

from runner_pkg.analysis.traces.kinds import Kind
from runner_pkg.analysis.traces.operators import ASYNC_PREFIXES, parents_of
from runner_pkg.analysis.traces.trace import LAYER_PREFIXES, STEP_PREFIX, Ints, Mask, Trace

NONE = -1


@dataclass(frozen=True)
class CallTree:
    """The host's events in order of their start. `event` has their positions in the trace.

    `parent`, `layer` and `forward` are positions in the tree, or NONE. A node of backward, with all
    inside it, has the `layer` of the operator that made it, and that operator as its `forward`.
    """

    trace: Trace
    event: Ints
    parent: Ints
    is_layer: Mask
    layer: Ints
    forward: Ints

    def name_of(self, node: int) -> str:
        return self.trace.name_of(self.event[node])

    def layer_of(self, node: int) -> str:
        if self.layer[node] == NONE:
            return ''
        return self.name_of(self.layer[node]).partition(': ')[2]

    def line_of(self, node: int) -> str:
        source = node if self.forward[node] == NONE else self.forward[node]
        return self.trace.lines[int(self.trace.line[self.event[source]])]

    def operator_of(self, node: int) -> str:
        """The outermost operator around it, which is the one that the model has called."""
        kinds, name = self.trace.kind, ''
        while node != NONE and kinds[self.event[node]] in (Kind.OPERATOR, Kind.RUNTIME):
            if self.name_of(node).startswith(('Optimizer.', 'enumerate(', STEP_PREFIX)):
                break
            name, node = self.name_of(node), self.parent[node]
        return name.removeprefix('autograd::engine::evaluate_function: ')

    def innermost(self, time_ns: Ints, thread: Ints) -> Ints:
        """The node under way at each of these moments, on its thread, or NONE."""
        found = np.full(len(time_ns), NONE)
        start_ns, end_ns = self.trace.start_ns[self.event], self.trace.end_ns[self.event]
        for number in np.unique(thread):
            nodes = np.flatnonzero(self.trace.thread[self.event] == number)
            begun = np.searchsorted(start_ns[nodes], time_ns[thread == number], side='right')
            found[thread == number] = np.append(NONE, nodes)[begun]
        while len(known := np.flatnonzero(found != NONE)):
            ended = known[end_ns[found[known]] < time_ns[known]]
            if not len(ended):
                break
            found[ended] = self.parent[found[ended]]
        return found


def layers_in(trace: Trace) -> Mask:
    """Ours where there are any, since `with_stack` has the same layers under other names."""
    ours = trace.ranges(LAYER_PREFIXES[0])
    if ours.any():
        return ours
    return trace.of_kind(Kind.PYTHON) & trace.named(lambda name: name.startswith(LAYER_PREFIXES))


def call_tree(trace: Trace, *, with_layers: bool = True) -> CallTree:
    """Of a trace that was read with its origins."""
    layers = layers_in(trace)
    kept = trace.of_kind(Kind.OPERATOR, Kind.RANGE, Kind.RUNTIME) & ~layers
    if with_layers:
        kept |= layers
    # A collective's range on the calling thread ends when another thread is done with it.
    event = np.flatnonzero(kept & ~trace.named(lambda name: name.startswith(ASYNC_PREFIXES)))
    event = event[np.lexsort((-trace.end_ns[event], trace.start_ns[event]))]
    parent = parents_of(trace, event, np.ones(len(event), dtype=bool))

    layer, forward = [NONE] * (len(event) + 1), [NONE] * (len(event) + 1)  # the last is for NONE
    # Operators share a sequence number until one of them makes a node, so the last is its maker.
    makers: dict[int, int] = {}
    columns = parent.tolist(), layers[event].tolist(), trace.sequence[event].tolist()
    for node, (above, is_layer, sequence) in enumerate(zip(*columns, strict=True)):
        if is_layer:
            layer[node] = node
        elif sequence < 0 and -sequence in makers:
            forward[node] = makers[-sequence]
            layer[node] = layer[forward[node]]
        else:
            layer[node], forward[node] = layer[above], forward[above]
        if sequence > 0 and forward[node] == NONE:
            makers[sequence] = node
    origins = (np.array(column[:-1], dtype=np.int64) for column in (layer, forward))
    return CallTree(trace, event, parent, layers[event], *origins)
