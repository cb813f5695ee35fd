"""What training has changed in some objects, and putting that into newly built ones.

Only changes are saved, so a setting that the config has altered since stays as the config has it.
"""

from collections.abc import Callable, Collection, Mapping
from operator import length_hint
from queue import Queue
from types import FunctionType
from typing import Any

import torch

from runner_pkg.errors import ResumeWarning, a_few
from runner_pkg.snapshot import arrays, generators, kinds, recording, records, states
from runner_pkg.snapshot.kinds import Kind
from runner_pkg.snapshot.records import LEFT_OUT, REFERENCE, Changes, Record, mark_of, no_changes
from runner_pkg.snapshot.restoring import Restoration
from runner_pkg.snapshot.walk import Graph, Mode, Node, Scope, Walker


def warnings_about(paths: Collection[str]) -> list[ResumeWarning]:
    names = a_few(list(dict.fromkeys(path.replace("'.", '.').rstrip("'") for path in paths)))
    text = f'{names} changed in training, and no checkpoint can hold that'
    return [ResumeWarning(text, certain=False)] if paths else []


class Tracker:
    """It compares the objects of `scope` with how `note_as_built` found them.

    `outside` gives what hooks have set up beyond these objects, by name.
    """

    def __init__(self, scope: Scope, device: torch.device | None = None) -> None:
        self.walker, self.device = Walker(scope), device
        self.walker.finds_tables = True
        self.outside: Callable[[], Mapping[str, object]] = dict
        # Whether to hold on to objects that training has dropped, for going back to them.
        self.keeps_all = scope.mode is not Mode.ALL
        self.built: dict[str, Record] = {}
        self._objects: dict[str, Any] | None = None  # those of `built` that are still there
        self._lists: dict[str, list[Any]] = {}  # a dataset's, as they were built
        # What the last look found changed inside a dataset, and why it is left out.
        self.left_out: dict[str, tuple[str, Any]] = {}
        self._checked: Collection[str] = ()
        self.waiting: Changes | None = None
        self._looks = 0
        self._seen: dict[str, tuple[int, int, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """For a worker that is spawned, whose objects are copies and may lack their handles."""
        return {**vars(self), '_objects': None, '_lists': {}, '_seen': {}, 'left_out': {}}

    @property
    def has_begun(self) -> bool:
        return bool(self.built)

    def walk(self) -> Graph:
        if self._objects is None and self.built:
            nodes = self.walker.walk().nodes.values()
            self._objects = {node.name: node.value for node in nodes if node.name in self.built}
        if self._objects is None:
            return self.walker.walk()
        return self.walker.walk({id(v): name for name, v in self._objects.items()}, self.built)

    def values(self) -> list[Any]:
        return [node.value for node in self.walk().nodes.values()]

    def note_as_built(
        self,
        is_state: Callable[[Node], bool] = lambda node: False,
        is_checked: Callable[[Node], bool] = lambda node: False,
    ) -> None:
        """Later calls do nothing.

        Args:
            is_state: Whether to save an array even if it does not change.
            is_checked: Whether a resume should say so if it builds an array with other values.
        """
        if self.has_begun:
            return
        graph = self.walk()
        self._objects = {node.name: node.value for node in graph.nodes.values()}
        self.built = {node.name: recording.record_of(node, graph) for node in graph.nodes.values()}
        self.walker.tables, self.walker.finds_tables = graph.tables, False
        fixed = [node for node in _arrays_in(graph) if not is_state(node)]
        for node, digest in zip(fixed, arrays.digests_of([n.value for n in fixed]), strict=True):
            self.built[node.name]['digest'] = digest
        self._checked = {node.name for node in fixed if is_checked(node)}
        for node in graph.nodes.values():
            if node.kind is Kind.DATA and type(node.value) is list and node.mode is Mode.COUNTERS:
                self._lists[node.name] = list(node.value)

    # Looking

    def look(self) -> Changes:
        """The changes, less all that would take reading an array or a state.

        By when each was first and last seen, a resume tells which of them belong together.
        """
        return self._look(self.walk(), reads_data=True)

    def _is_known(self, node: Node) -> bool:
        return self._objects is not None and node.name in self._objects

    def _look(self, graph: Graph, *, reads_data: bool) -> Changes:
        found, tokens, roots = no_changes(), dict[str, Any](), self.walker.scope.roots()
        self.left_out = {}
        for node in graph.nodes.values() if self.has_begun else ():
            if not (self._is_known(node) or roots.get(node.name.rstrip("'")) is node.value):
                continue
            edit = self._edit_of(node, graph, reads_data=reads_data)
            if edit and node.content:
                for key in edit.get('attributes', ()):
                    tokens[f'{node.name}.{key}'] = _token_of(node.content.attributes[key], node)
            if edit.keys() - {'attributes', 'removed_attributes'}:
                tokens[node.name] = length_hint(node.value)
            if edit and node.mode is not Mode.ALL:
                edit = self._less_samples(edit, node, graph)
            if edit:
                found['edits'][node.name] = {**edit, 'type': kinds.type_name(node.value)}
                found['edits'][node.name]['owner'] = node.owner
        outside = {path: id(value) for path, value in self.outside().items()}
        self._note_seen({**tokens, **outside})
        found['seen'] = {path: (first, last) for path, (first, last, _) in self._seen.items()}
        found['outside'], found['unheld'] = list(outside), list(self.left_out)
        if self.walker.scope.mode is Mode.ALL:  # a hook's own dataset fills its cache again
            caches = {node.name for node in graph.nodes.values() if type(node.value) is dict}
            found['unheld'] = [path for path in found['unheld'] if path not in caches]
        if self._objects is not None and not self.keeps_all:
            self._objects = {n: v for n, v in self._objects.items() if id(v) in graph.nodes}
        return found

    def _note_seen(self, tokens: dict[str, Any]) -> None:
        self._looks += 1
        seen = {}
        for path, token in tokens.items():
            first, last, before = self._seen.get(path, (self._looks, self._looks, token))
            is_same = before is token or (kinds.is_value(token) and states.is_same(before, token))
            seen[path] = first, last if is_same else self._looks, token
        self._seen = seen

    def _edit_of(self, node: Node, graph: Graph, *, reads_data: bool) -> Record:
        then = self.built.get(node.name, {})
        if node.kind is Kind.DATA and node.mode is Mode.COUNTERS and reads_data:
            if node.name not in self._lists:
                return {} if recording.record_of(node, graph) == then else {'item_order': None}
            if not _is_same_list(as_built := self._lists[node.name], node.value):
                return {'item_order': recording.order_of(as_built, node.value)}
        if not node.content:
            return {}
        if then.get('kind') == Kind.TABLE.value:  # it has changed, and is saved whole
            return {**recording.record_of(node, graph), 'is_whole': True}
        edit = recording.difference(then, recording.record_of(node, graph))
        for key in list(edit.get('attributes', ())) if node.mode is not Mode.ALL else ():
            # An endless sampler's, which a seek starts anew.
            if self._built_as(then, key).get('kind') == Kind.ITERATOR.value:
                del edit['attributes'][key]
        if id(node.value) in graph.weights:  # the model's state dict says which weights it has
            for key in list(edit.get('attributes', ())):
                value = node.content.attributes[key]
                is_weight = id(value) in graph.weights and issubclass(type(value), torch.Tensor)
                if is_weight and key not in vars(node.value):
                    del edit['attributes'][key]
            for key in list(edit.get('removed_attributes', ())):
                if self._built_as(then, key).get('digest') == '':
                    edit['removed_attributes'].remove(key)
        return edit if any(edit.values()) or 'items' in edit else {}

    def _built_as(self, holder: Record, key: str) -> Record:
        item: Any = holder.get('attributes', {}).get(key)
        return self.built[item[1]] if mark_of(item) == REFERENCE and item[1] in self.built else {}

    def _less_samples(self, edit: Record, node: Node, graph: Graph) -> Record:
        """What a checkpoint may hold of an edit in a dataset."""
        kept: Record = {}
        content, counts = node.content, node.mode is Mode.COUNTERS
        for key, item in edit.get('attributes', {}).items():
            assert content is not None
            value = content.attributes[key]
            is_as_built = mark_of(item) == REFERENCE and item[1] in self.built
            why = '' if is_as_built else recording.why_left_out(value, graph)
            if counts and why not in ('', records.HANDLE):
                self.left_out[f'{node.name}.{key}'] = why, value
            if counts or issubclass(type(value), kinds.GENERATORS):
                kept.setdefault('attributes', {})[key] = (LEFT_OUT, why) if why else item
        rest: Any = {k: v for k, v in edit.items() if k not in ('attributes', 'removed_attributes')}
        items = [*rest.get('entries', {}).values(), *rest.get('items', ())]
        are_as_built = items and all(mark_of(x) == REFERENCE and x[1] in self.built for x in items)
        is_harmless = content and (are_as_built or not recording.why_left_out(node.value, graph))
        if rest.get('item_order') is not None or (is_harmless and counts):
            kept.update(rest)
        elif rest and counts:
            is_code = content or recording.lists_code(node.value)
            self.left_out[node.name] = records.CODE if is_code else records.DATA, node.value
        return kept

    # Saving

    def changes(self, *, quickly: bool = False) -> Changes:
        """A dataset's are a copy. Any other's arrays are the live ones, to be copied at once.

        `quickly` leaves out the orders of samples, which take as long to read as they are.
        """
        return self.waiting or self._live_changes(quickly=quickly)

    def _live_changes(self, *, quickly: bool = False) -> Changes:
        graph = self.walk()
        found = self._look(graph, reads_data=not quickly)
        by_name = {node.name: node for node in graph.nodes.values()}
        pending = [
            name for edit in found['edits'].values() for name in recording.references_in(edit)
        ]
        while pending:
            node = by_name.get(name := pending.pop())
            if node and not self._is_known(node) and name not in found['new']:
                found['new'][name] = self._record_of_new(node, graph)
                pending += recording.references_in(found['new'][name])
        self._add_arrays(found, graph, of_known=not quickly)
        for table in (found['edits'], found['new']):
            for name, record in table.items():
                made = [found['new'].get(other, {}) for other in recording.references_in(record)]
                left_out = (LEFT_OUT, records.HANDLE) in record.get('attributes', {}).values()
                is_fresh = left_out or any(r.get('kind') in ('generator', 'handle') for r in made)
                table[name] = recording.with_marks(record, has_noticed_a_fork=is_fresh)
        for name, node in by_name.items():
            if node.kind is Kind.GENERATOR:
                state = generators.state_of(node.value)
                found['generators'][name] = generators.kind_of(node.value), state
            elif node.kind is Kind.STATEFUL:
                found['states'][name] = states.host_copy(node.state)
            elif node.kind is Kind.ITERATOR and node.mode is Mode.ALL and self._is_known(node):
                found['unheld'].append(name)
            elif (
                issubclass(type(node.value), Queue) and node.mode is Mode.ALL and node.value.qsize()
            ):
                found['unheld'].append(name)  # a thread may be taking from it
        return found

    def _record_of_new(self, node: Node, graph: Graph) -> Record:
        record: Record = {**recording.record_of(node, graph), 'detail': recording.detail_of(node)}
        if node.mode is not Mode.ALL and recording.why_left_out(node.value, graph):
            kind = Kind.OPAQUE if node.content else node.kind
            detail = record['detail'] if type(node.value) is FunctionType else None
            record = {'type': record['type'], 'kind': kind.value, 'detail': detail}
        if recording.is_code(node.value):
            record['is_code'] = True
        return record

    def _add_arrays(self, found: Changes, graph: Graph, *, of_known: bool) -> None:
        every = [node for node in graph.nodes.values() if node.kind is Kind.ARRAY]
        wanted = [n for n in every if n.name in found['new'] or self._is_known(n)]
        recording.note_views(found['new'], wanted if found['new'] else [])
        recording.note_aliases(found['new'], wanted if found['new'] else [])
        nodes = [
            node
            for node in _arrays_in(graph)
            if (of_known and self._is_known(node))
            or 'view' not in found['new'].get(node.name, {'view': None})
        ]
        for node, digest in zip(nodes, arrays.digests_of([n.value for n in nodes]), strict=True):
            if not self._is_known(node):
                found['new'][node.name]['digest'] = digest
            else:
                then, now = self.built[node.name], recording.record_of(node, graph)
                now['digest'] = digest
                if now == then:
                    found['built'].update({node.name: digest} if node.name in self._checked else {})
                    continue
                found['edits'][node.name] = {**now, 'detail': recording.detail_of(node)}
                found['edits'][node.name]['resized'] = now['form'] != then.get('form')
            is_live = self.walker.scope.mode is Mode.ALL
            content = arrays.plain_view(node.value) if is_live else arrays.host_copy(node.value)
            if not isinstance(content, torch.Tensor):
                content = torch.from_numpy(content.copy().reshape(-1).view('uint8'))
            found['arrays'][digest] = content

    # Restoring

    def load(self, changes: Changes) -> None:
        """`begin` puts them back, since `before_train` may set any of them."""
        self.waiting = changes

    def begin(self, *, undo_others: bool = False, **options: Any) -> Restoration:
        """Just before the first step. `options` are those of `Restoration`."""
        self.note_as_built()
        waiting, self.waiting = self.waiting, None
        return self.restore(waiting or no_changes(), undo_others=undo_others, **options)

    def restore(
        self, changes: Changes, *, undo_others: bool = False, **options: Any
    ) -> Restoration:
        """With `undo_others`, what has changed and is not in `changes` goes back to as built."""
        left = self._undo(changes) if undo_others and self.has_begun else []
        restoration = Restoration(self, changes, **options)
        restoration.missed += left
        if any(changes.values()):
            restoration.made = self._as_they_should_be(changes)
            restoration.run()
            self.look()
            for path, (first, last) in changes['seen'].items():
                if path in self._seen:
                    self._seen[path] = first, last, self._seen[path][2]
                self._looks = max(self._looks, last)
        return restoration

    def _as_they_should_be(self, changes: Changes) -> dict[str, Any]:
        """The new objects of `changes` that are there already, and need not be made."""
        if not (changes['new'] and self.has_begun):
            return {}
        there, wanted = self._live_changes()['new'], changes['new']
        right = {name for name, record in wanted.items() if there.get(name) == record}
        inside = {name: wanted.keys() & recording.references_in(wanted[name]) for name in right}
        while wrong := {name for name in right if not inside[name] <= right}:
            right -= wrong
        unknown = (Kind.DATA.value, Kind.ITERATOR.value)
        objects = self.live_objects() if right else {}
        return {name: objects[name] for name in right if wanted[name].get('kind') not in unknown}

    def live_objects(self) -> dict[str, Any]:
        graph = self.walk()
        named = {node.name: node.value for node in graph.nodes.values()}
        return {**graph.paths, **(self._objects or {}), **named}

    def list_as_built(self, name: str) -> list[Any] | None:
        return self._lists.get(name)

    def _undo(self, kept: Changes) -> list[str]:
        for table in self.walker.tables.values():
            table.restore()
        now, reverse = self._live_changes(), no_changes()
        for name, edit in now['edits'].items():
            then, other = self.built.get(name), kept['edits'].get(name, {})
            if then is not None and (undone := self._reverse(edit, then, other)):
                reverse['edits'][name] = undone
        there = self._objects or {}
        reverse['new'] = {name: then for name, then in self.built.items() if name not in there}
        restoration = Restoration(self, reverse)
        restoration.run()
        there.update(restoration.made)
        return restoration.missed + [loss.path for loss in restoration.losses]

    def _reverse(self, edit: Record, then: Record, kept: Record) -> Record:
        """An edit that undoes what `edit` does, and `kept` does not."""
        if then['kind'] == Kind.TABLE.value:
            return {}
        if 'digest' in edit:
            return {} if kept else then
        undone: Record = {}
        keys = {*edit.get('attributes', ()), *edit.get('removed_attributes', ())}
        for key in keys - {*kept.get('attributes', ()), *kept.get('removed_attributes', ())}:
            # Reading a stream again rebuilds what it holds beside numbers.
            if self.walker.scope.of_a_stream and any(
                mark_of(record.get('attributes', {}).get(key)) for record in (edit, then)
            ):
                continue
            if key in then.get('attributes', {}):
                undone.setdefault('attributes', {})[key] = then['attributes'][key]
            else:
                undone.setdefault('removed_attributes', []).append(key)
        if 'entries' in edit or 'key_order' in edit:
            undone['entries'] = then.get('entries', {})
            undone['key_order'] = list(undone['entries'])
            undone['removed_entries'] = [
                key for key in edit.get('entries', ()) if key not in undone['entries']
            ]
        elif 'item_order' in edit and 'item_order' not in kept:
            undone['item_order'] = range(len(edit['item_order']))
        elif 'items' in edit and 'items' not in kept:
            undone['items'] = then.get('items', [])
        return undone


def _arrays_in(graph: Graph) -> list[Node]:
    return [
        node
        for key, node in graph.nodes.items()
        if node.kind is Kind.ARRAY and key not in graph.weights
    ]


def _token_of(value: Any, holder: Node) -> Any:
    """By which a later look sees that an attribute was set again. An id holds no tensor alive, and
    can come again, which a dataset's next shard must not."""
    return value if kinds.is_value(value) or holder.mode is not Mode.ALL else id(value)


def _is_same_list(then: list[Any], now: list[Any]) -> bool:
    try:
        return then == now  # quick, since it looks at no item that is the same object
    except Exception:
        return False
