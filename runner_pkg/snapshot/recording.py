"""The record of each object that a walk has found, and how it differs from an earlier one."""

import os
from collections import defaultdict, deque
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from runner_pkg.compat.modules import layout_of_parts
from runner_pkg.compat.optim import arguments_of_averaging, changes_to
from runner_pkg.distributed.transfer import is_dense
from runner_pkg.logs.redact import is_secret, redact_text
from runner_pkg.snapshot import arrays, generators, kinds, records
from runner_pkg.snapshot.kinds import ATOMS, Kind
from runner_pkg.snapshot.records import LEFT_OUT, REFERENCE, Item, Record, mark_of
from runner_pkg.snapshot.walk import Graph, Mode, Node

_MOST_NUMBERS = 4  # in a tuple that is a setting of a dataset, such as an image's size
_COLUMN_BYTES = 1 << 20
_SHORTEST_ACCESS_TOKEN = 12
_UNSET = ('\0unset',)


def item_of(value: Any, graph: Graph) -> Item:
    if type(value) in ATOMS:
        return value
    if node := graph.nodes.get(id(value)):
        return REFERENCE, node.name
    if id(value) in graph.elsewhere:
        return REFERENCE, graph.elsewhere[id(value)]
    return records.item_of_value(value)


def record_of(node: Node, graph: Graph) -> Record:
    """Whole, but for an array's digest."""
    value, content = node.value, node.content
    record: Record = {'type': kinds.type_name(value), 'kind': node.kind.value}
    if content:
        attributes = {key: item_of(item, graph) for key, item in content.attributes.items()}
        if id(value) in graph.weights:
            attributes.pop('training', None)
        record['attributes'] = attributes
        if content.entries is not None:
            pairs = content.entries.items()
            record['entries'] = {item_of(k, graph): item_of(v, graph) for k, v in pairs}
        elif content.items is not None:
            is_flat = ATOMS.issuperset(map(type, content.items))
            record['items'] = (
                content.items if is_flat else [item_of(x, graph) for x in content.items]
            )
    elif node.kind is Kind.ARRAY:
        record.update({'form': arrays.form_of(value), 'digest': ''})
        if isinstance(value, torch.Tensor):
            record.update({'on_device': not value.is_cpu})
            record.update({'requires_grad': value.requires_grad and value.is_leaf})
    elif node.kind is Kind.DATA and node.mode is Mode.COUNTERS:
        record['detail'] = _sign_of_change(value)
    return record


def _sign_of_change(data: Any) -> Any:
    """Of what a dataset holds. It is never saved, and is only named if a hook has changed it."""
    if issubclass(type(data), kinds.CONTAINERS):
        return len(data)
    if type(data) is torch.Tensor and not data.is_inference():
        return changes_to(data)
    is_column = type(data) is np.ndarray and data.ndim == 1 and data.nbytes <= _COLUMN_BYTES
    return arrays.digests_of([data]) if is_column else None


def detail_of(node: Node) -> Any:
    """What it takes to make it, beside its content."""
    value = node.value
    if node.kind is Kind.GENERATOR:
        return generators.kind_of(value)
    if type(value) is FunctionType:
        return arguments_of_averaging(value)
    if issubclass(type(value), nn.Module):
        return layout_of_parts(value)
    if issubclass(type(value), np.ndarray):
        return value.shape, np.lib.format.dtype_to_descr(value.dtype)
    if node.kind is Kind.ARRAY and not isinstance(value, torch.Tensor):
        return getattr(value, 'typecode', None)
    return value.maxlen if issubclass(type(value), deque) else None


def _are_equal(first: Item, second: Item) -> bool:
    return first is second or (type(first) is type(second) and first == second)


def _table_edit(then: dict[Any, Item], now: dict[Any, Item]) -> tuple[dict[Any, Item], list[Any]]:
    changed = {k: item for k, item in now.items() if not _are_equal(then.get(k, _UNSET), item)}
    return changed, [key for key in then if key not in now]


def difference(then: Record, now: Record) -> Record:
    """Of a holder. It is empty if nothing has changed."""
    edit: Record = {}
    entries, earlier = now.get('entries'), then.get('entries', {})
    if then == now and list(earlier) == list(entries or ()):
        return edit
    changed, removed = _table_edit(then.get('attributes', {}), now.get('attributes', {}))
    if changed or removed:
        edit.update({'attributes': changed, 'removed_attributes': removed})
    if entries is not None:
        changed, removed = _table_edit(earlier, entries)
        if changed or removed:
            edit.update({'entries': changed, 'removed_entries': removed})
        if [key for key in {**earlier, **entries} if key in entries] != list(entries):
            edit['key_order'] = list(entries)
    elif now.get('items') != then.get('items'):
        edit['items'] = now['items']
    return edit


def references_in(record: Record) -> list[str]:
    entries = record.get('entries', {})
    items = (*record.get('attributes', {}).values(), *entries, *entries.values())
    names = [record['view'][0]] if 'view' in record else []
    names += [record['alias_of']] if 'alias_of' in record else []
    every = (*items, *record.get('items', ()))
    return names + [item[1] for item in every if type(item) is tuple and mark_of(item) == REFERENCE]


def order_of(then: list[Any], now: list[Any]) -> Any:
    """The place that each item had, if the list was only shuffled; or else None."""
    places = defaultdict(list)
    for place, item in enumerate(then if len(then) == len(now) else ()):
        places[id(item)].append(place)
    try:
        return np.array([places[id(item)].pop() for item in now], np.int64) if now else None
    except IndexError:
        return None


def is_a_counter(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return len(value) <= _MOST_NUMBERS and all(map(is_a_counter, value))
    is_number = type(value) in (bool, int, float) or issubclass(type(value), np.number | np.bool_)
    return value is None or is_number


def why_left_out(value: Any, graph: Graph) -> str:
    """Of what a dataset has come to hold. '' if it can be saved."""
    node = graph.nodes.get(id(value))
    if node is None:
        return '' if is_a_counter(value) or id(value) in graph.elsewhere else records.DATA
    if node.kind is Kind.GENERATOR or (node.mode is Mode.ALL and node.kind is not Kind.OPAQUE):
        return ''
    if node.kind in (Kind.HANDLE, Kind.SERVICE):
        return records.HANDLE
    if node.content and issubclass(type(value), kinds.CONTAINERS):
        inner = [*(node.content.entries or {}).values(), *(node.content.items or ())]
        if all(issubclass(type(item), kinds.GENERATORS) for item in inner):
            return ''
        return records.CODE if any(map(is_code, inner)) else records.DATA
    return records.CODE if is_code(value) or lists_code(value) else records.DATA


def is_code(value: object) -> bool:
    return callable(value) and not hasattr(type(value), '__getitem__')


def lists_code(value: Any) -> bool:
    """A walk takes a list of plain functions for data, since it has no state inside."""
    return type(value) in (list, tuple) and any(map(is_code, value[-1:]))


def with_marks(record: Record, *, has_noticed_a_fork: bool) -> Record:
    """Less its secrets, and what holds only in this process."""

    def marked(key: Any, item: Item) -> Item:
        if type(item) is str and (redact_text(item) != item or _is_named_a_secret(key, item)):
            return LEFT_OUT, records.SECRET
        if type(item) is tuple and not mark_of(item) and is_secret(key) and str in map(type, item):
            return LEFT_OUT, records.SECRET
        if clock := records.clock_read_by(item):
            return records.CLOCK, clock
        if has_noticed_a_fork and type(item) is int and item == os.getpid():
            return (records.PID,)
        return _masked(item)

    result = record.copy()
    if 'attributes' in record:
        result['attributes'] = {key: marked(key, x) for key, x in record['attributes'].items()}
    if 'entries' in record:
        result['entries'] = {_masked(key): marked(key, x) for key, x in record['entries'].items()}
    if 'items' in record and {str, tuple} & set(map(type, record['items'])):
        result['items'] = list(map(_masked, record['items']))
    return result


def _is_named_a_secret(key: Any, text: str) -> bool:
    """A language model's token is a short piece of text, and a service's never is."""
    subject = str(key).lower().removesuffix('_token')
    is_of_a_model = subject != str(key).lower() and not is_secret(f'{subject}_key')
    is_a_word_piece = is_of_a_model and len(text) < _SHORTEST_ACCESS_TOKEN
    return bool(text) and is_secret(key) and not is_a_word_piece


def _masked(item: Item) -> Item:
    if type(item) is tuple and not mark_of(item):
        return tuple(map(_masked, item))
    return redact_text(item) if type(item) is str else item


def note_views(new: dict[str, Record], nodes: list[Node]) -> None:
    """A new tensor that lies in another's memory is saved as a view of it."""
    by_memory = defaultdict(list)
    for node in nodes:
        if type(node.value) in (torch.Tensor, nn.Parameter) and is_dense(node.value):
            by_memory[node.value.untyped_storage()].append(node)
    for storage, sharing in by_memory.items():
        spanning = [
            node
            for node in (sharing if len(sharing) > 1 else ())
            if node.value.is_contiguous() and node.value.nbytes == storage.nbytes() > 0
        ]
        base = min(spanning, key=lambda node: node.name in new, default=None)
        for node in sharing if base else ():
            view = node.value
            if base and node is not base and node.name in new and view.dtype == base.value.dtype:
                layout = tuple(view.shape), tuple(view.stride()), int(view.storage_offset())
                new[node.name]['view'] = (base.name, *layout)


def note_aliases(new: dict[str, Record], nodes: list[Node]) -> None:
    """A tensor and a numpy array over the same memory must share it after a resume too."""
    first: dict[object, Node] = {}
    for node in sorted(nodes, key=lambda node: node.name in new):
        value = node.value
        if isinstance(value, np.ndarray) and value.size and value.flags.c_contiguous:
            place = value.ctypes.data, value.shape, value.dtype.name
        elif type(value) in (torch.Tensor, nn.Parameter) and value.is_cpu and is_dense(value):
            if not value.is_contiguous() or 'view' in new.get(node.name, ()):
                continue
            place = value.data_ptr(), tuple(value.shape), str(value.dtype).removeprefix('torch.')
        else:
            continue
        other = first.setdefault(place, node)
        if other is not node and node.name in new and 'view' not in new[node.name]:
            new[node.name]['alias_of'] = other.name
