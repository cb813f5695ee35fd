"""Which variable, if any, a turn of a loop takes from the turn before.

It follows assignments and reads, so it works for numpy and Python's numbers as for tensors. A sum
or a list that the loop only adds to does not count: all turns could be done first.
"""

import ast
import linecache
from collections.abc import Iterable, Iterator
from functools import lru_cache

from runner_pkg.analysis.timeline import Loop

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_GATHERING_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.BitOr, ast.BitAnd)
_JOINS = ('cat', 'concat', 'concatenate', 'append', 'hstack', 'vstack')
_GATHERING_CALLS = (*_JOINS, 'max', 'min', 'maximum', 'minimum', 'where')
_VIEWS = (
    *('view', 'reshape', 'flatten', 'ravel', 'squeeze', 'unsqueeze', 'transpose', 'permute'),
    *('narrow', 'select', 'detach', 'numpy'),
)
_OF_THE_LAYOUT = ('shape', 'size', 'ndim', 'dim', 'dtype', 'device')


class _File:
    def __init__(self, path: str) -> None:
        try:
            nodes = list(ast.walk(ast.parse(''.join(linecache.getlines(path)))))
        except (SyntaxError, ValueError):  # it has been edited since it was run
            nodes = []
        self.loops = [node for node in nodes if isinstance(node, _LOOPS)]
        self.assignments = [node for node in nodes if isinstance(node, ast.Assign)]
        self.functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
        aliases = (node for node in nodes if isinstance(node, ast.alias))
        self.imports = {(alias.asname or alias.name).partition('.')[0] for alias in aliases}


_file = lru_cache(maxsize=32)(_File)


def loops_around(path: str, line: int, first_line: int) -> tuple[Loop, ...]:
    """The innermost first, in the function that begins at `first_line`."""
    file = _file(path)
    nodes = [node for node in file.loops if first_line <= node.lineno <= line <= _end_of(node)]
    return tuple(_described(node, file) for node in reversed(nodes))


@lru_cache(maxsize=512)
def state_kept_by(path: str, first_line: int) -> str:
    """What the function that begins there takes from its last call, such as `self.voltage`."""
    file = _file(path)
    for function in file.functions:
        if first_line in (function.lineno, *(each.lineno for each in function.decorator_list)):
            outer = (n for n in ast.walk(function) if isinstance(n, ast.Global | ast.Nonlocal))
            shared = {name for node in outer for name in node.names}
            carried = _Turn([], function.body, file.imports).carried()
            of_its_object = tuple(f'{first.arg}.' for first in function.args.args[:1])
            return next((x for x in carried if x.startswith(of_its_object) or x in shared), '')
    return ''


def is_invariant(path: str, line: int, first_line: int) -> bool:
    """Whether the assignment there reads nothing that the loop around it changes."""
    file = _file(path)
    loops = [x for x in file.loops if first_line <= x.lineno <= line <= _end_of(x)][-1:]
    values = [x.value for x in file.assignments if x.lineno <= line <= _end_of(x)]
    if not (values and loops and isinstance(loop := loops[0], ast.For | ast.While)):
        return False
    # A method may read any attribute of its object.
    turn = _turn_of(loop, file)
    changed, written = (
        {x.partition('.')[0] for x in each} for each in (turn.changed, turn.written)
    )
    for earlier in sorted(file.assignments, key=lambda node: -node.lineno):
        if first_line <= earlier.lineno < loop.lineno and _name_of(earlier.targets[0]) in written:
            written.add(_viewed_by(earlier.value))
    names = {node.id for node in ast.walk(values[0]) if isinstance(node, ast.Name)}
    return not names & {*changed, *written, 'next'}


def joins_to_itself(path: str, line: int) -> bool:
    """Whether the statement there is like `seen = cat([seen, new])`."""
    for node in _file(path).assignments:
        if node.lineno <= line <= _end_of(node) and _callee_of(node.value) in _JOINS:
            return _own_operand(node) is not None
    return False


@lru_cache(maxsize=512)
def _described(node: ast.stmt | ast.expr, file: _File) -> Loop:
    carried = _turn_of(node, file).carried() if isinstance(node, ast.For | ast.While) else iter(())
    return Loop(node.lineno, _end_of(node), next(carried, ''))


def _turn_of(loop: ast.For | ast.While, file: _File) -> '_Turn':
    return _Turn([loop.target if isinstance(loop, ast.For) else loop.test], loop.body, file.imports)


def _end_of(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno


def _name_of(node: ast.AST) -> str:
    """Such as `state` or `self.state`; '' for any other expression."""
    if isinstance(node, ast.Attribute) and (owner := _name_of(node.value)):
        return f'{owner}.{node.attr}'
    return node.id if isinstance(node, ast.Name) else ''


def _callee_of(node: ast.AST) -> str:
    return _name_of(node.func).rpartition('.')[2] if isinstance(node, ast.Call) else ''


def _indexed(node: ast.AST) -> tuple[str, list[str]]:
    """The variable and the indices of `table[row][:, column]`."""
    if not isinstance(node, ast.Subscript):
        return _name_of(node), []
    name, indices = _indexed(node.value)
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    return name, [*indices, *map(ast.unparse, parts)]


def _operands(node: ast.expr) -> Iterator[ast.expr]:
    """Of a sum, a product or a join, in whose result they only stand side by side."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, _GATHERING_OPERATORS):
        for side in (node.left, node.right):
            is_alike = isinstance(side, ast.BinOp) and type(side.op) is type(node.op)
            yield from _operands(side) if is_alike else [side]
    elif isinstance(node, ast.Call) and _callee_of(node) in _GATHERING_CALLS:
        for argument in node.args:
            yield from argument.elts if isinstance(argument, ast.List | ast.Tuple) else [argument]


def _own_operand(node: ast.Assign) -> ast.expr | None:
    name = _name_of(node.targets[0])
    return next((part for part in _operands(node.value) if name and _name_of(part) == name), None)


def _viewed_by(node: ast.expr) -> str:
    """The variable whose memory it may share, as `rows` for `rows[0].view(-1)`."""
    if isinstance(node, ast.Attribute | ast.Subscript):
        return _viewed_by(node.value)
    if isinstance(node, ast.Call) and getattr(node.func, 'attr', '') in _VIEWS:
        return _viewed_by(node.func)
    return _name_of(node)


def _arguments_and_owner(node: ast.AST) -> list[ast.AST]:
    if not isinstance(node, ast.Call):
        return list(ast.iter_child_nodes(node))
    return [*node.args, *([node.func.value] if isinstance(node.func, ast.Attribute) else [])]


def _best_so_far(node: ast.If) -> ast.expr | None:
    """`best`, in `if score > best: best = score`."""
    if not isinstance(node.test, ast.Compare):
        return None
    targets = (t for x in node.body if isinstance(x, ast.Assign) for t in ast.walk(x.targets[0]))
    assigned = {_name_of(target) for target in targets} - {''}
    sides = [node.test.left, *node.test.comparators]
    values = (v for x in node.body if isinstance(x, ast.Assign) for v in ast.walk(x.value))
    is_kept = {*map(ast.dump, sides)} & {*map(ast.dump, values)}
    return next((side for side in sides if is_kept and _name_of(side) in assigned), None)


def _changed_in_place(call: ast.Call) -> ast.expr | None:
    """torch's methods that do so end in an underscore."""
    method = call.func
    is_in_place = isinstance(method, ast.Attribute) and method.attr.endswith('_')
    return method.value if isinstance(method, ast.Attribute) and is_in_place else None


class _Turn:
    """Goes through a loop's head and body, or a function's body, in the order in which they run."""

    def __init__(self, heads: list[ast.expr], body: list[ast.stmt], imports: set[str]) -> None:
        self._imports = imports
        self._assigned: set[str] = set()  # so far in this turn, on each way here
        self._rebound: set[str] = set()
        # Each with its indices, for variables that this turn has not assigned yet.
        self._reads: list[tuple[str, list[str]]] = []
        self._writes: list[tuple[str, list[str]]] = []
        self._shown: list[tuple[str, list[str]]] = []  # the reads that only give a number or text
        self._counted: set[str] = set()
        self._visit_all(heads)
        self._counters = set(self._assigned)
        self._visit_all(body)

    @property
    def changed(self) -> set[str]:
        return self._rebound | self._counted

    @property
    def written(self) -> set[str]:
        """In place."""
        return {name for name, _ in self._writes}

    def carried(self) -> Iterator[str]:
        yield from (name for name, _ in self._shown if name in self._rebound)
        for name, indices in self._reads:
            owners = {name.rsplit('.', depth)[0] for depth in range(name.count('.') + 1)}
            yield from sorted(owners & self._rebound)
            for written, places in self._writes:
                if written in owners and not self._is_own_slice(indices, places):
                    yield written

    def _is_own_slice(self, read: list[str], written: list[str]) -> bool:
        """As in `rows[i] = f(rows[i])`, where each turn has its own row."""
        pairs = zip(read, written, strict=False)
        return any(one == other and one in self._counters for one, other in pairs)

    def _visit_all(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            self._visit(node)

    def _visit(self, node: ast.AST) -> None:
        if isinstance(node, ast.Assign):
            if own := _own_operand(node):
                self._visit_all(part for part in _operands(node.value) if part is not own)
                self._gather_into(node.targets[0])
            else:
                self._visit_all([node.value, *node.targets])
        elif isinstance(node, ast.AugAssign):
            self._visit(node.value)
            if isinstance(node.value, ast.Constant) and isinstance(node.target, ast.Name):
                self._counted.add(node.target.id)  # which is known ahead
            else:
                self._gather_into(node.target)
        elif isinstance(node, ast.JoinedStr) or _callee_of(node) in ('item', 'print'):
            before = len(self._reads)  # to show a running sum does not make a recurrence
            self._visit_all(_arguments_and_owner(node))
            self._shown += self._reads[before:]
            del self._reads[before:]
        elif isinstance(node, ast.Expr) and _callee_of(node.value) == 'print':
            self._visit(node.value)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            self._visit_call_for_its_effect(node.value)
        elif isinstance(node, ast.If):
            self._visit_branches(node)
        elif isinstance(node, ast.For | ast.comprehension):
            self._visit_all([node.iter, node.target, *getattr(node, 'body', ())])
        elif isinstance(node, ast.ListComp | ast.SetComp | ast.GeneratorExp):
            self._visit_all([*node.generators, node.elt])
        elif isinstance(node, ast.DictComp):
            self._visit_all([*node.generators, node.key, node.value])
        elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
            return  # `if total is None`
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            self._visit_variable(node)
        else:
            self._visit_all(ast.iter_child_nodes(node))
            if isinstance(node, ast.Call) and (changed := _changed_in_place(node)):
                self._gather_into(changed)

    def _visit_branches(self, node: ast.If) -> None:
        best = _best_so_far(node)
        parts = ast.iter_child_nodes(node.test) if best else [node.test]
        self._visit_all(part for part in parts if part is not best)
        before, outcomes = self._assigned, []
        for branch in (node.body, node.orelse):
            self._assigned = set(before)
            self._visit_all(branch)
            outcomes.append(self._assigned)
        # What one branch alone assigns is nearly always read under the same condition.
        self._assigned = outcomes[0] | outcomes[1]

    def _visit_call_for_its_effect(self, call: ast.Call) -> None:
        """As `rows.append(row)` or `env.step(action)`, which can only be meant to change it."""
        self._visit_all([*call.args, *call.keywords])
        if isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Call):
            self._visit_call_for_its_effect(call.func.value)  # as in `mean.mul_(a).add_(b)`
        elif isinstance(call.func, ast.Attribute) and _name_of(call.func.value) != 'self':
            self._gather_into(call.func.value)

    def _gather_into(self, target: ast.expr) -> None:
        name, indices = _indexed(target)
        if name and name not in self._assigned and name.partition('.')[0] not in self._imports:
            self._writes.append((name, indices))

    def _visit_variable(self, node: ast.Name | ast.Attribute | ast.Subscript) -> None:
        name, indices = _indexed(node)
        inner: ast.expr = node
        while isinstance(inner, ast.Subscript):
            self._visit(inner.slice)
            inner = inner.value
        if not name:
            self._visit_all(ast.iter_child_nodes(inner))
        elif isinstance(node.ctx, ast.Store) and indices:
            self._gather_into(node)
        elif isinstance(node.ctx, ast.Store):
            self._assigned.add(name)
            self._rebound.add(name)
        elif name.rpartition('.')[2] not in _OF_THE_LAYOUT and not self._is_assigned(name):
            self._reads.append((name, indices))

    def _is_assigned(self, name: str) -> bool:
        return any(f'{name}.'.startswith(f'{known}.') for known in self._assigned)
