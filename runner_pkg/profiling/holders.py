"""Finding what holds memory that keeps growing, among all that the training code can name."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from types import FrameType, FunctionType, ModuleType

import torch
from torch import nn

from runner_pkg.analysis.timeline import Holder
from runner_pkg.profiling import stacks
from runner_pkg.profiling.graphs import nodes_behind

MAX_OBJECTS, MAX_DEPTH, MAX_NODES = 20_000, 4, 20_000
_CONTAINERS = (list, dict, set, deque)
_LEAST_ITEMS = 4
_COPIED_ITEMS = 20_000


def _own_variables() -> Iterator[tuple[str, object]]:
    """Of the user's functions that are running now, and of the user's modules."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if stacks.is_own(frame.f_code.co_filename, str(frame.f_globals.get('__name__'))):
            yield from list(frame.f_locals.items())
        frame = frame.f_back
    for name, _, module in stacks.own_modules():
        yield from ((f'{name}.{key}', each) for key, each in list(vars(module).items()))


def _parts(name: str, value: object) -> Iterable[tuple[str, object]]:
    """It reads `__dict__` and plain containers alone, so none of the user's code runs."""
    kind = type(value)
    if isinstance(value, dict) and issubclass(kind, dict):
        return [
            (f'{name}[{k!r:.30}]', v) for k, v in islice(dict.items(value), 32) if type(k) is str
        ]
    if isinstance(value, list | tuple) and kind in (list, tuple):
        return [(f'{name}[{index}]', each) for index, each in enumerate(value[:8])]
    if issubclass(kind, (ModuleType, FunctionType, type, torch.Tensor, torch.optim.Optimizer)):
        return []
    if not kind.__dictoffset__:
        return []
    own = {**vars(kind), **object.__getattribute__(value, '__dict__')}
    return [(f'{kind.__name__}.{key}', each) for key, each in own.items() if key[:2] != '__']


def _reachable(roots: Iterable[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    queue = deque((name, value, 0) for name, value in roots if not name.endswith('__'))
    seen: set[int] = set()
    while queue and len(seen) < MAX_OBJECTS:
        name, value, depth = queue.popleft()
        if id(value) not in seen and type(value) not in (int, float, str, bool, type(None)):
            seen.add(id(value))
            yield name, value
            if depth < MAX_DEPTH:
                queue.extend((*part, depth + 1) for part in _parts(name, value))


def _weigh(value: object, depth: int = 2) -> tuple[int, bool]:
    """Its bytes, and whether it holds a graph."""
    if isinstance(value, torch.Tensor):
        dense = type(value) is torch.Tensor and value.layout == torch.strided
        return value.untyped_storage().nbytes() if dense else 0, value.grad_fn is not None
    if depth and isinstance(value, (*_CONTAINERS, tuple)) and len(value):
        items = value.values() if isinstance(value, dict) else value
        weights = [_weigh(each, depth - 1) for each in islice(items, 8)]
        return sum(w for w, _ in weights) * len(value) // len(weights), any(g for _, g in weights)
    is_array = type(value).__module__ == 'numpy'
    return getattr(value, 'nbytes', 0) if is_array else sys.getsizeof(value), False


class LeakTracker:
    """Each `take` compares with the first, and returns what has grown since, largest first."""

    def __init__(self) -> None:
        self._first: Mapping[str, int] | None = None

    def take(self, objects: Sequence[object]) -> list[Holder]:
        modules = [m for root in objects if isinstance(root, nn.Module) for m in root.modules()]
        roots = [(type(each).__name__, each) for each in (*objects, *modules)]
        found: dict[str, Holder] = {}
        for name, value in _reachable([*_own_variables(), *roots]):
            kind = type(value)
            if issubclass(kind, torch.Tensor) and isinstance(value, torch.Tensor):
                size_bytes, has_graph = _weigh(value)
                items = (
                    len(nodes_behind([value.grad_fn], MAX_NODES)) if has_graph else value.numel()
                )
                holder = Holder(name, 'graph' if has_graph else 'tensor', items, size_bytes / 2**20)
            elif issubclass(kind, _CONTAINERS) and isinstance(value, _CONTAINERS):
                size_bytes, has_graph = _weigh(value, 3)
                holder = Holder(
                    name, 'graphs' if has_graph else 'items', len(value), size_bytes / 2**20
                )
            else:
                continue
            if name not in found or found[name].items < holder.items:
                found[name] = holder
        first = self._first = self._first or {name: each.items for name, each in found.items()}
        grown = [
            each
            for name, each in found.items()
            if name in first and each.items >= max(1.25 * first[name], first[name] + _LEAST_ITEMS)
        ]
        return sorted(grown, key=lambda each: (not each.kind.startswith('graph'), -each.size_mb))[
            :3
        ]


def copied_by_workers(dataset: object) -> Holder | None:
    """The dataset's longest list or dict. A forked worker that reads an item changes its reference
    count, and so copies its page of memory."""
    found = [
        Holder(name, 'items', len(value), 0.0)
        for name, value in _reachable([('dataset', dataset)])
        if type(value) in (list, dict, tuple) and isinstance(value, list | dict | tuple)
    ]
    longest = max(found, key=lambda each: each.items, default=None)
    return longest if longest and longest.items >= _COPIED_ITEMS else None
