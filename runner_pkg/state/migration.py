"""Bringing a checkpoint of format 1 to today's. No other module knows of older files."""

import ast
import re
from typing import Any

from runner_pkg.snapshot import records
from runner_pkg.snapshot.records import REFERENCE, Changes, no_changes
from runner_pkg.snapshot.tracker import Tracker
from runner_pkg.snapshot.walk import Scope
from runner_pkg.state.layout import FORMAT, Checkpoint

# Before there were paths, a generator went by the number of its owner.
_OWNERS = ('', 'batch_sampler.', 'sampler.', 'dataset.')
_LAST_STEP = re.compile(r'(.*)(?:\.(\w+)|\[([^][]+)\])', re.DOTALL)


def migrated(content: Checkpoint) -> Checkpoint:
    """`content` is revived, and is changed in place."""
    ours: Any = content.get('runner_pkg', {})
    sidecar = ours.get('sidecar', {})  # which a later release may have written
    for entry, header in ((ours, ours), (sidecar, sidecar.get('runner_pkg', {}))):
        if header.get('format') == 1:
            entry.get('shared', {}).pop('scheduler_ends', None)
            for rank in entry.get('ranks', ()):
                rank['attributes'] = _changes(rank.get('attributes'))
                for loader in rank.get('streams', {}).values():
                    _migrate_loader(loader)
            header['format'] = FORMAT
    return content


def _migrate_loader(state: dict[str, Any]) -> None:
    if 'objects' in state:
        objects = state['objects']
        order, content = _changes(objects['order']), _changes(objects['content'])
        workers = [changes and _changes(changes) for changes in objects['workers']]
    else:
        order = content = _by_owner(state.pop('generators', {}))
        workers = []
    state['objects'] = {'order': order, 'content': content, 'workers': workers, 'set_up': {}}
    if opening := state.get('opening'):
        by_owner = _by_owner(opening.pop('generators', {}))
        opening['order'] = _changes(opening['order']) if 'order' in opening else by_owner
    # A stream had only the start of its pass, and drew from the same generators as the model.
    starts = {state['passes']: opening} if opening and state['batch'] else {}
    notes = {'seek_point': None, 'recent': None, 'spans_passes': False, 'shares_rng': True}
    state['stream'] = {'starts': starts, **notes}


def _by_owner(states: dict[str, Any]) -> Changes:
    changes = no_changes()
    for key, state in states.items():
        number, _, name = key.partition('.')
        changes['generators'][_OWNERS[int(number)] + name] = '', state
    return changes


def _changes(old: dict[str, Any] | None) -> Changes:
    """Each value was whole and by its path, and was written into the object that stood there."""
    if not old:
        return no_changes()
    values: dict[str, Any] = {}
    tracker = Tracker(Scope(lambda: {'values': values}))
    tracker.note_as_built()
    for number, entry in enumerate(old['values'].values()):
        values[str(number)] = entry['value'][()] if entry['numpy_scalar'] else entry['value']
    changes = tracker.changes()
    items: dict[str, Any] = changes['edits'].pop('values', {}).get('entries', {})
    changes.update(
        {
            'generators': old['generators'],
            'states': old['states'],
            'unheld': old['unheld'],
            'seen': {},
        }
    )
    for (path, entry), item in zip(old['values'].items(), items.values(), strict=True):
        if entry['own_pid']:
            item = (records.PID,)
        holder, name, key = _LAST_STEP.fullmatch(path).groups()  # type: ignore[union-attr]
        edit = changes['edits'].setdefault(holder, {'owner': holder})
        if records.mark_of(item) == REFERENCE:
            changes['new'][item[1]]['in_place'] = True
            for record in _from(changes, item[1]):
                record.update({'on_device': entry['on_device']} if 'on_device' in record else {})
        if name:
            edit.setdefault('attributes', {})[name] = item
        else:
            edit.setdefault('entries', {})[ast.literal_eval(key)] = item
    return changes


def _from(changes: Changes, name: str) -> list[records.Record]:
    return [record for other, record in changes['new'].items() if other.startswith(name)]
