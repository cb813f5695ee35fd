"""Finding every object that can be reached from some roots, each once and under one name."""

import enum
import gc
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runner_pkg.compat.machinery import per_class
from runner_pkg.logs.redact import is_secret
from runner_pkg.snapshot import arrays, contents, generators, kinds, states
from runner_pkg.snapshot.contents import Content
from runner_pkg.snapshot.kinds import ATOMS, CONTAINERS, GENERATORS, Kind, kind_of_class
from runner_pkg.snapshot.tables import Table, table_of

FEW_ITEMS, FEW_OBJECTS = 64, 1024
_LONGEST_NAME, _AT_ONCE = 300, 4096
_NUMBERS = (bool, int, float, np.number, np.ndarray, torch.Tensor, type(None), *CONTAINERS)


class Mode(enum.Enum):
    """What counts as state in an object, and in all that it holds."""

    ALL = 'all plain data'
    COUNTERS = 'numbers that are attributes, orders of samples, state_dicts and generators'
    GENERATORS = 'generators'


@dataclass(frozen=True)
class Scope:
    """Which objects to go through.

    Attributes:
        roots: Gives them by name.
        elsewhere: Gives objects that are saved in another way. They may be referred to.
        weights: Gives tensors whose content is saved in another way, and the layers that have them.
        caches: Gives containers that loading has filled with samples, whoever else holds them.
        keepers: Only objects of this class are stood for by their `state_dict`.
        of_a_stream: The `state_dict` of an iterable is a place in the data, and is left alone.
        holds_numbers: With Mode.COUNTERS, containers of numbers are indices, and so state.
    """

    roots: Callable[[], Mapping[str, object]]
    elsewhere: Callable[[], Mapping[str, object]] = dict
    weights: Callable[[], Iterable[object]] = tuple
    caches: Callable[[], Iterable[object]] = tuple
    mode: Mode = Mode.ALL
    keepers: type = object
    of_a_stream: bool = False
    holds_numbers: bool = False


@dataclass(slots=True)
class Node:
    """`owner` names the nearest object around it that is no container, or else itself."""

    name: str
    value: Any
    kind: Kind
    mode: Mode
    owner: str
    content: Content | None = None
    state: Any = None  # what `state_dict()` gave


_Visit = tuple[str, Any, Mode, str, bool]  # path, object, mode, owner, and whether it is an item


@dataclass
class Graph:
    nodes: dict[int, Node] = field(default_factory=dict)  # by the id of each object
    paths: dict[str, Any] = field(default_factory=dict)  # all the ways in which each was reached
    elsewhere: dict[int, str] = field(default_factory=dict)
    weights: set[int] = field(default_factory=set)
    tables: dict[int, Table] = field(default_factory=dict)  # those that have not changed


class Walker:
    """It remembers which large containers hold only data, so that it looks into each once."""

    def __init__(self, scope: Scope, tables: dict[int, Table] | None = None) -> None:
        self.scope = scope
        # By the id of its container. One that has not changed is not gone into.
        self.tables = {} if tables is None else tables
        self.finds_tables = False
        self._scanned: dict[int, tuple[Any, Kind | None]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {'scope': self.scope, 'tables': {}, 'finds_tables': False, '_scanned': {}}

    def walk(self, known: Mapping[int, str] | None = None, taken: Container[str] = ()) -> Graph:
        """`known` names objects by their ids. Any other gets its path, unless that is `taken`."""
        roots = {name: root for name, root in self.scope.roots().items() if root is not None}
        elsewhere = self.scope.elsewhere()
        graph = Graph(paths=dict(elsewhere), weights=set(map(id, self.scope.weights())))
        graph.elsewhere = {id(value): name for name, value in elsewhere.items()}
        names = {**{id(root): name for name, root in reversed(roots.items())}, **(known or {})}
        self._graph, self._earlier, self._scanned = graph, self._scanned, {}
        self._known, self._clients, searched = known, dict[type, bool](), set[object]()
        self._caches = set(map(id, self.scope.caches()))
        functions = (name for name, root in roots.items() if type(root) in kinds.FUNCTIONS)
        self._functions = set(functions) if self.scope.mode is Mode.ALL else set()
        # An object that is reached in two modes must get the one that keeps more.
        stacks: dict[Mode, list[_Visit]] = {mode: [] for mode in Mode}
        for name, root in reversed(roots.items()):
            stacks[self.scope.mode].append((name, root, self.scope.mode, name, False))
        nodes, paths, (first, second, third) = graph.nodes, graph.paths, stacks.values()
        while stack := first or second or third:
            path, value, mode, owner, is_item = stack.pop()
            paths.setdefault(path, value)
            if id(value) in nodes or id(value) in graph.elsewhere:
                continue
            name = names.get(id(value), '')
            if not name:
                name = path if len(path) < _LONGEST_NAME else f'{owner[:200]}...{len(nodes)}'
                name += "'" * (name in taken)
            node = nodes[id(value)] = Node(name, value, Kind.OPAQUE, mode, owner)
            try:
                self._look_into(node, is_item, is_root=path in roots)
            except Exception:  # such as a dict that a thread is changing
                node.kind, node.content = Kind.OPAQUE, None
            if node.content:
                stacks[node.mode] += self._children(node, node.content)[::-1]
                source = value.__module__ if type(value) is FunctionType else type(value)
                if source not in searched:
                    searched.add(source)
                    third += [(p, g, Mode.GENERATORS, p, False) for p, g in _generators_of(source)]
        del self._graph, self._earlier, self._known
        new = nodes.keys() - known if known is not None else set()
        opened = [k for k, t in self.tables.items() if k in graph.tables and new & t.objects.keys()]
        if not opened:
            return graph
        # Something else has come to refer to an object in these, and must still after a resume.
        closed = {key: table for key, table in self.tables.items() if key not in opened}
        return Walker(self.scope, closed).walk(known, taken)

    def _look_into(self, node: Node, is_item: bool, *, is_root: bool) -> None:
        value, kind = node.value, type(node.value)
        node.kind = Kind.SERVICE if id(value) in self._caches else kind_of_class(kind)
        if kinds.keeps_state(value) and (is_root or node.kind is Kind.HOLDER):
            if self._stands_for_itself(node):
                node.content, node.mode = contents.read(value), Mode.GENERATORS
                return
        elif node.kind is Kind.GENERATOR and not generators.is_own(value):
            node.kind = Kind.SERVICE
        elif node.kind is Kind.ARRAY and not arrays.has_readable_bytes(value):
            is_of_objects = kind is np.ndarray and node.mode is Mode.ALL
            node.kind = Kind.HOLDER if is_of_objects else Kind.OPAQUE
        if node.kind not in (Kind.HOLDER, Kind.ARRAY):
            return
        is_container = issubclass(kind, CONTAINERS)
        if is_container and not is_root and _holds_a_secret(node):
            node.kind = Kind.SERVICE
        elif node.mode is Mode.ALL:
            if kinds.loads_data(kind):
                node.mode = Mode.COUNTERS
            elif is_container and len(value) > FEW_ITEMS and self._is_a_table(value):
                node.kind = Kind.TABLE
        elif is_container or is_item or node.kind is Kind.ARRAY:
            self._sort_out_data(node)
        if node.kind is not Kind.HOLDER:
            return
        is_a_stream = node.mode is not Mode.ALL and hasattr(kind, '__iter__')
        if (
            not (is_root or is_a_stream)
            and kinds.may_be_a_client(kind)
            and self._is_a_client(value)
        ):
            node.kind = Kind.HANDLE
            return
        # A closure belongs to the script, unless the function is all that a loss or a step is.
        if kind is FunctionType and not (
            node.name.partition('.')[0] in self._functions and kinds.is_own_function(value)
        ):
            node.mode = Mode.GENERATORS
        node.content = contents.read(value)
        node.owner = node.owner if is_container else node.name

    def _stands_for_itself(self, node: Node) -> bool:
        """Whether its `state_dict` counts, in place of its attributes."""
        value, scope = node.value, self.scope
        if node.mode is Mode.GENERATORS or not isinstance(value, scope.keepers):
            return False
        if scope.of_a_stream and hasattr(type(value), '__iter__'):
            return True
        # A new one must be made again from its attributes. Those of torch's hold live references.
        is_new = self._known is not None and id(value) not in self._known
        # A scheduler's has its settings too, which must stay as the config has them.
        is_a_scheduler = isinstance(getattr(value, '__dict__', {}).get('optimizer'), Optimizer)
        is_torchs = isinstance(value, Optimizer | LRScheduler)
        if node.mode is Mode.ALL and (is_new or is_torchs or is_a_scheduler):
            return False
        try:
            node.state = node.value.state_dict()
        except Exception:  # it wants arguments, or is only declared
            return False
        if node.mode is Mode.ALL and node.kind is Kind.HOLDER and not states.is_plain(node.state):
            return False
        node.kind = Kind.STATEFUL
        return True

    def _is_a_table(self, value: object) -> bool:
        table, graph = self.tables.get(id(value)), self._graph
        if table is None or table.has_changed():
            table = table_of(value, {*graph.nodes, *graph.elsewhere}) if self.finds_tables else None
        if table:
            self.tables[id(value)] = graph.tables[id(value)] = table
        return table is not None

    def _is_a_client(self, value: object) -> bool:
        if type(value) not in self._clients:
            self._clients[type(value)] = kinds.has_a_handle(value)
        return self._clients[type(value)]

    def _sort_out_data(self, node: Node) -> None:
        """Of a container in a dataset, or of what is in one."""
        value = node.value
        if kinds.takes_part_in_loading(type(value)):
            return
        is_small = node.kind is Kind.HOLDER and (
            not issubclass(type(value), CONTAINERS) or len(value) <= FEW_ITEMS
        )
        if is_small or id(value) not in self._earlier:
            found = self._scan(node)
        else:
            found = self._earlier[id(value)][1]
        if not is_small and (found or node.kind is Kind.ARRAY):
            self._scanned[id(value)] = value, found
        if found is None:
            node.mode = Mode.ALL
        else:
            node.kind = found

    def _scan(self, node: Node) -> Kind | None:
        """HOLDER if there may be state inside it, DATA if not, and None if all of it is state."""
        counts = node.mode is Mode.COUNTERS
        takes_numbers = counts and self.scope.holds_numbers
        if node.kind is Kind.ARRAY:
            is_state = takes_numbers or (counts and arrays.is_an_order(node.value))
            is_state = is_state or (
                counts and node.name[-1] != ']' and arrays.is_a_count(node.value)
            )
            return None if is_state else Kind.DATA
        if counts and arrays.is_an_order(node.value):
            return None
        met: set[type] = {type(node.value)}
        pending, seen = [node.value], {id(node.value), *self._graph.elsewhere}
        while pending:
            level = pending[-_AT_ONCE:]
            del pending[-_AT_ONCE:]
            if not takes_numbers:
                level = [value for value in level if not _is_a_row_of_values(value)]
            inner = gc.get_referents(*level)
            met |= (types := set(map(type, inner)))
            parts = {kind for kind in types if _may_have_state(kind)}
            if parts and any(type(x) in parts and self._is_unmet(x) for x in inner):
                return Kind.HOLDER
            if deeper := {kind for kind in types - parts if kind_of_class(kind) is Kind.HOLDER}:
                new = {id(x): x for x in inner if type(x) in deeper and id(x) not in seen}
                seen.update(new)
                pending += new.values()
        if takes_numbers and all(issubclass(kind, _NUMBERS) for kind in met):
            return None
        is_few = len(seen) - len(self._graph.elsewhere) <= FEW_OBJECTS
        return Kind.HOLDER if is_few and any(map(_has_methods, met)) else Kind.DATA

    def _is_unmet(self, value: object) -> bool:
        """A sample may refer back to its dataset."""
        is_met = id(value) in self._graph.nodes or id(value) in self._graph.elsewhere
        return not (is_met and kinds.loads_data(type(value)))

    def _children(self, node: Node, content: Content) -> list[_Visit]:
        name, mode, owner = node.name, node.mode, node.owner
        found: list[_Visit] = [
            (f'{name}.{key}', value, mode, owner, False)
            for key, value in content.attributes.items()
            if type(value) not in ATOMS and not kinds.is_value(value)
        ]
        for index, (key, value) in enumerate(content.entries.items() if content.entries else ()):
            if type(key) not in ATOMS and not kinds.is_value(key):
                found.append((f'{name}.keys[{index}]', key, mode, owner, True))
                key = index
            if type(value) not in ATOMS and not kinds.is_value(value):
                found.append((f'{name}[{key!r}]', value, mode, owner, True))
        if content.items and not ATOMS.issuperset(map(type, content.items)):
            for index, value in enumerate(content.items):
                if not kinds.is_value(value):
                    found.append((f'{name}[{index}]', value, mode, owner, True))
        return found


def _holds_a_secret(node: Node) -> bool:
    """Such as `self.cookies`, whose own keys say nothing."""
    value = node.value
    if not is_secret(node.name.rpartition('.')[2]):
        return False
    return any(type(item) is str for item in (value.values() if isinstance(value, dict) else value))


def _is_a_row_of_values(value: object) -> bool:
    """Such as a text's tokens. To read them all would take as long as an epoch."""
    return type(value) is list and len(value) > FEW_ITEMS and type(value[0]) in ATOMS


@per_class
def _may_have_state(kind: type) -> bool:
    return issubclass(kind, GENERATORS) or kinds.takes_part_in_loading(kind)


@per_class
def _has_methods(kind: type) -> bool:
    return kind_of_class(kind) is Kind.HOLDER and any(
        type(member) is FunctionType and (name == '__iter__' or not name.startswith('__'))
        for base in (() if issubclass(kind, CONTAINERS) else kind.__mro__)
        if kinds.package_of(base) not in sys.stdlib_module_names
        for name, member in vars(base).items()
    )


def _generators_of(source: type | str) -> Iterator[tuple[str, Any]]:
    """Those of a module; or of a class, its bases and their modules."""
    holders: dict[str, object] = {}
    for base in source.__mro__ if isinstance(source, type) else ():
        holders[f'{base.__module__}.{base.__qualname__}'] = base
        holders[base.__module__] = sys.modules.get(base.__module__)
    if isinstance(source, str):
        holders[source] = sys.modules.get(source)
    for name, holder in holders.items():
        package = name.partition('.')[0]
        if package not in sys.stdlib_module_names and package not in ('torch', 'mmengine'):
            for key, value in list(getattr(holder, '__dict__', {}).items()):
                if issubclass(type(value), GENERATORS):
                    yield f'{name}.{key}', value
