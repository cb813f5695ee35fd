"""Following the data through a watched step: which call made each tensor, and from which others.

It has only what needs a gradient, since it is read from the autograd graph.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from runner_pkg.analysis.timeline import Growth, Inflation, Site
from runner_pkg.profiling.watched_step import Input, Key, Operation, Tally

# Against its inputs together. A product that feeds a softmax pays for less.
LEAST_INFLATION, LEAST_FOR_ATTENTION = 8, 2
LEAST_JOINS = 8
MOST_FOUND = 5
_VIEWS = frozenset(
    ('View', 'UnsafeView', 'ReshapeAlias', 'T', 'Transpose', 'Permute', 'Expand', 'Unsqueeze')
    + ('Squeeze', 'Select', 'Slice', 'Alias', 'Unbind', 'Split', 'SplitWithSizes', 'Unfold')
    + ('Diagonal', 'AsStrided')
)
_LOOKUPS = ('Index', 'IndexSelect', 'Gather')
_COPIES = frozenset(('Repeat', 'Clone', 'Cat', 'Stack', 'ToCopy', *_LOOKUPS))
_PRODUCTS = frozenset(('Mm', 'Bmm', 'Addmm', 'Baddbmm', 'Mv', 'Addmv'))
_LAYERS_BY_ROW = ('linear', 'conv', 'multi_head_attention')
_LAYERS = (*_LAYERS_BY_ROW, 'scaled_dot', 'embedding', 'lstm', 'gru', 'rnn', 'interpolate', 'grid_')
_GATHERING = frozenset(('Add', 'Sub', 'Cat', 'Stack', 'Maximum', 'Minimum', 'Where', *_VIEWS))
_WRITES = ('CopySlices', 'IndexPut')
_COPYING_CALLS = ('repeat', 'repeat_interleave', 'tile')
LoopId = tuple[str, int]  # its file and its first line


@dataclass(eq=False)
class _Region:
    """An inflated tensor, and those of its size that are computed from it."""

    source: Operation
    size: int
    operations: list[Operation] = field(default_factory=list)
    ends: list[Operation] = field(default_factory=list)  # they shrink it
    layers: list[Operation] = field(default_factory=list)  # they take it as their input


class Flow:
    """`operations` are in the order in which they ran. `tallies` have each call's seconds."""

    def __init__(self, operations: Sequence[Operation], tallies: Mapping[Key, Tally]) -> None:
        self._operations, self._tallies = operations, tallies
        self._by_number = {operation.number: operation for operation in operations}
        self._memory: dict[int, int] = {}  # in elements; that of a view is its base's at most
        self._weights: set[int] = set()  # views and casts of a parameter
        self._work_of_call: Counter[Key] = Counter()
        self._site_of = cache(_site_of)
        self._of_call: defaultdict[int, list[Operation]] = defaultdict(list)
        for operation in operations:
            inputs, size = operation.inputs, math.prod(operation.shape)
            if operation.name in _VIEWS and inputs:
                size = min(size, self._memory_of(inputs[0]))
            self._memory[operation.number] = size
            if operation.name in (*_VIEWS, 'ToCopy') and any(map(self._is_weight, inputs)):
                self._weights.add(operation.number)
            self._work_of_call[operation.key] += self._work(operation)
            self._of_call[operation.call].append(operation)

    def _memory_of(self, given: Input) -> int:
        size = math.prod(given.shape)
        return min(size, self._memory.get(given.maker, size))

    def _is_weight(self, given: Input) -> bool:
        return given.is_weight or given.maker in self._weights

    def _work(self, operation: Operation) -> int:
        if operation.name in _VIEWS:
            return 1
        return max([self._memory[operation.number], *map(self._memory_of, operation.inputs)])

    def _seconds(self, operations: Iterable[Operation]) -> tuple[float, float]:
        """Forward and backward. A call's time is shared among its operations by their sizes."""
        forward_s = backward_s = 0.0
        for operation in operations:
            tally = self._tallies[operation.key]
            part = self._work(operation) / (self._work_of_call[operation.key] or 1)
            forward_s += part * tally.forward_s
            backward_s += part * tally.backward_s
        return forward_s, backward_s

    def _lines(self, keys: Iterable[Key]) -> list[tuple[str, int]]:
        frames = (frame for key in dict.fromkeys(keys) for frame in self._site_of(key).frames[-1:])
        return sorted({(frame.file, frame.line) for frame in frames})

    def _before_views(self, given: Input) -> Operation | None:
        maker = self._by_number.get(given.maker)
        while maker and maker.name in _VIEWS and maker.inputs:
            maker = self._by_number.get(maker.inputs[0].maker)
        return maker

    # Tensors that are inflated, and shrink again

    def inflations(self) -> list[Inflation]:
        by_line: defaultdict[object, list[_Region]] = defaultdict(list)
        regions = self._regions()
        inside = {operation.number for region in regions for operation in region.operations}
        largest = max((n for number, n in self._memory.items() if number not in inside), default=0)
        for region in regions:
            if self._is_waste(region, largest):
                by_line[region.source.key.path].append(region)
        found = [self._inflation(regions) for regions in by_line.values()]
        return sorted(found, key=lambda each: -each.forward_s - each.backward_s)[:MOST_FOUND]

    def _is_layer(self, operation: Operation) -> bool:
        """A product of an activation and a weight, which is what a model is for."""
        if operation.name in _VIEWS:
            return False
        weights = sum(map(self._is_weight, operation.inputs))
        is_of_weights_alone = weights == len(operation.inputs) and not operation.has_data
        with_a_weight = operation.name in _PRODUCTS and weights > 0 and not is_of_weights_alone
        return with_a_weight or operation.key.op.startswith(_LAYERS)

    def _inflation_of(self, operation: Operation) -> float:
        return self._memory[operation.number] / (sum(map(self._memory_of, operation.inputs)) or 1)

    def _regions(self) -> list[_Region]:
        regions: list[_Region] = []
        region_of: dict[int, _Region] = {}
        for operation in self._operations:
            size, inputs = self._memory[operation.number], operation.inputs
            fed_by = list(dict.fromkeys(region_of[x.maker] for x in inputs if x.maker in region_of))
            others = [self._memory_of(x) for x in inputs if x.maker not in region_of]
            region = max(fed_by, key=lambda each: each.size, default=None)
            least = LEAST_FOR_ATTENTION if operation.name in _PRODUCTS else LEAST_INFLATION
            if self._is_layer(operation):
                # Addmm's first input is only added to its product.
                factors = inputs[1:] if operation.name == 'Addmm' and inputs[2:] else inputs
                if region and any(given.maker in region_of for given in factors):
                    region.layers.append(operation)
            elif inputs and self._inflation_of(operation) >= least and not _joins_data(operation):
                regions.append(region := _Region(operation, size, [operation]))
                region_of[operation.number] = region
            elif region and 2 * size <= region.size and operation.name not in ('Unbind', 'Split'):
                region.ends.append(operation)
            # Beside another large input that size is needed, and a far larger result is not its.
            elif region and max(4 * max(others, default=0), size / 3) <= region.size:
                for other in fed_by:
                    if other is not region:
                        _merge(other, region, region_of)
                        regions.remove(other)
                region.operations.append(operation)
                region_of[operation.number] = region
        return regions

    def _is_waste(self, region: _Region, largest_elsewhere: int) -> bool:
        source = region.source
        if source.key.path is None or not (region.ends or region.layers):
            return False
        if source.has_data and source.name not in _COPIES:
            # An input with no gradient has no shape in the graph, and may be as large itself.
            return bool(self._copy_before(source)) or region.size >= 4 * largest_elsewhere
        has_softmax = any(operation.name == 'Softmax' for operation in region.operations)
        return has_softmax or self._inflation_of(source) >= LEAST_INFLATION

    def _copy_before(self, source: Operation) -> Key | None:
        """A costly copy with no gradient, which the same function has made before it."""
        tally, path = self._tallies[source.key], source.key.path
        for key, other in self._tallies.items():
            if key == source.key or path is None:
                break
            is_near = key.path and [f[0] for f in key.path.frames] == [f[0] for f in path.frames]
            is_a_copy = key.op in _COPYING_CALLS and key not in self._work_of_call
            if is_a_copy and is_near and 4 * other.forward_s >= tally.forward_s:
                return key
        return None

    def _inflation(self, regions: list[_Region]) -> Inflation:
        """Of all that one line inflates, in any layer."""
        largest = max(regions, key=lambda region: region.size)
        source, steps = largest.source, [*largest.operations, *largest.ends]
        copy = self._copy_before(source) if source.has_data else None
        is_copy = bool(copy) or source.name in _COPIES
        ends = [x for r in regions for x in r.ends if not (is_copy and self._would_stay(x, r))]
        charged = [*(operation for region in regions for operation in region.operations), *ends]
        # A layer gives each copy of a row the same result.
        is_linear = all(x.name in (*_COPIES, *_VIEWS, 'Add', 'Sub') for x in largest.operations)
        is_of_weights = source.name in _PRODUCTS and all(map(self._is_weight, source.inputs))
        layers = [x for r in regions for x in r.layers if _works_row_by_row(x)]
        if is_linear or is_of_weights:
            charged += layers
        kind = 'Repeat' if is_copy else source.name
        if source.name in _LOOKUPS and source.key.op not in _COPYING_CALLS:
            kind = 'Index'
        forward_s, backward_s = self._seconds(charged)
        copy_s = self._tallies[copy].forward_s if copy else 0.0
        last = (largest.ends or largest.layers)[0]
        return Inflation(
            site=self._site_of(copy or source.key),
            inputs=[self._shape_before_views(given) for given in self._inputs_of_call(source)[:3]],
            shape=self._shape_in_code(source),
            shrunk=self._shape_in_code(last),
            source='Weights' if is_of_weights and not source.has_data else kind,
            operations=list(dict.fromkeys(x.name for x in steps if x.name not in _VIEWS)),
            calls=list(dict.fromkeys(_call_of(x) for x in steps if x.name not in _VIEWS)),
            end='Layer' if is_linear and layers else last.name,
            ends=list(dict.fromkeys(x.name for x in (*largest.ends, *largest.layers))),
            source_s=copy_s + sum(self._seconds(x for x in charged if x.name in _COPIES)),
            lines=self._lines([*filter(None, [copy]), *(operation.key for operation in charged)]),
            forward_s=forward_s + copy_s,
            backward_s=backward_s,
        )

    def _would_stay(self, end: Operation, region: _Region) -> bool:
        """Without the copy. So it is for a product whose other side is large too."""
        sizes = sorted(map(self._memory_of, end.inputs))
        return end.name in _PRODUCTS and 4 * sum(sizes[:-1]) > region.size

    def _inputs_of_call(self, operation: Operation) -> list[Input]:
        inside = self._of_call[operation.call]
        numbers = {each.number for each in inside}
        entering = (given for each in inside for given in each.inputs if given.maker not in numbers)
        return list(entering) if inside[1:] else operation.inputs

    def _shape_in_code(self, operation: Operation) -> tuple[int, ...]:
        """A call such as matmul folds its axes, and unfolds them again at its end."""
        last = self._of_call[operation.call][-1].shape
        return last if math.prod(last) == math.prod(operation.shape) else operation.shape

    def _shape_before_views(self, given: Input) -> tuple[int, ...]:
        """That of an expanded tensor says nothing of its size."""
        while self._memory_of(given) < math.prod(given.shape):
            given = self._by_number[given.maker].inputs[0]
        return given.shape

    # Tensors that grow

    def growths(self) -> list[Growth]:
        chains: dict[int, tuple[int, Operation]] = {}  # each join's length so far, and its first
        by_line: defaultdict[object, list[Operation]] = defaultdict(list)
        for join in self._operations:
            if join.name == 'Cat' and join.key.path:
                makers = filter(None, map(self._before_views, join.inputs))
                earlier = [chains[m.number] for m in makers if (m.key, m.name) == (join.key, 'Cat')]
                length, first = max(earlier, key=lambda chain: chain[0], default=(0, join))
                chains[join.number] = length + 1, first
                by_line[join.key.path].append(join)
        read = Counter(m.number for x in self._operations for m in self._makers_of(x))
        found = []
        for joins in by_line.values():
            last = max(joins, key=lambda join: chains[join.number][0])
            length, first = chains[last.number]
            if length >= LEAST_JOINS and math.prod(last.shape) >= 2 * math.prod(first.shape):
                is_read = 2 * sum(read[join.number] > 1 for join in joins) > len(joins)
                site, seconds = self._site_of(last.key), self._seconds(joins)
                found.append(Growth(site, first.shape, last.shape, length, is_read, *seconds))
        return found[:MOST_FOUND]

    def _makers_of(self, operation: Operation) -> Iterable[Operation]:
        inputs = () if operation.name in _VIEWS else operation.inputs
        return filter(None, map(self._before_views, inputs))

    # Loops

    def recurrences(self) -> tuple[list[LoopId], set[Key]]:
        """The loops in which a result goes on to the next turn, and the calls that wait for one."""
        keys_in: defaultdict[LoopId, set[Key]] = defaultdict(set)
        for key in self._work_of_call:
            for frame in self._site_of(key).frames:
                for loop in frame.loops:
                    keys_in[frame.file, loop.first].add(key)
        loops, carried = [], set[Key]()
        for loop_id in sorted(keys_in, key=lambda each: (len(keys_in[each]), -each[1])):
            keys = keys_in[loop_id]
            if max(self._tallies[key].calls for key in keys) > 1:
                recurring, waiting = self._carried_among(keys)
                if recurring - carried:  # or an inner loop has explained them
                    loops.append(loop_id)
                    carried |= waiting
        return loops, carried

    def _carried_among(self, keys: set[Key]) -> tuple[set[Key], set[Key]]:
        """The calls that need their own earlier result, and all that need one of those."""
        bits = {key: 1 << index for index, key in enumerate(keys)}
        behind: dict[int, int] = {}  # for each operation, the calls that it needs
        recurring, waiting, recurring_bits = set(), set(), 0
        for operation in self._operations:
            if operation.key not in keys or operation.name in _WRITES:  # as of another row
                continue
            needs = 0
            for given in operation.inputs:
                if given.maker in behind:
                    maker = self._by_number[given.maker]
                    needs |= behind[given.maker] | bits[maker.key] * (maker.call != operation.call)
            behind[operation.number] = needs
            if needs & bits[operation.key] and operation.name not in _GATHERING:
                recurring.add(operation.key)
                recurring_bits |= bits[operation.key]
            if needs & recurring_bits:
                waiting.add(operation.key)
        return recurring, waiting


def _site_of(key: Key) -> Site:
    return key.path.described() if key.path else Site([], '', [])


def _joins_data(operation: Operation) -> bool:
    """Its size is then that of inputs which the graph does not show."""
    return operation.has_data and operation.name in ('Cat', 'Stack')


def _call_of(operation: Operation) -> str:
    """torch wraps a few operators, such as `**`, in a function that has no name of theirs."""
    return operation.name.lower() if operation.key.op in ('', 'wrapped') else operation.key.op


def _works_row_by_row(layer: Operation) -> bool:
    op = layer.key.op
    return op.startswith(_LAYERS_BY_ROW) or not op.startswith(_LAYERS)


def _merge(other: _Region, region: _Region, region_of: dict[int, _Region]) -> None:
    region.source = min(region.source, other.source, key=lambda source: source.number)
    region.operations += other.operations
    region.ends += other.ends
    region.layers += other.layers
    region_of.update(dict.fromkeys((each.number for each in other.operations), region))
