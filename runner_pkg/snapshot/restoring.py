"""Putting saved changes into live objects, so that all keep their identity and what they share."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from runner_pkg.compat.modules import FORWARD_HOOK, declare_parts
from runner_pkg.snapshot import arrays, contents, generators, kinds, making, records, states
from runner_pkg.snapshot.contents import ABSENT, Content, Place
from runner_pkg.snapshot.kinds import Kind
from runner_pkg.snapshot.recording import references_in
from runner_pkg.snapshot.records import CODE, DATA, HANDLE, Changes, Item, Record, mark_of
from runner_pkg.snapshot.walk import Mode

if TYPE_CHECKING:
    from runner_pkg.snapshot.tracker import Tracker

_NOTHING = Content({})
_OTHER = 'other'


class _CannotBeMade(Exception):
    def __init__(self, why: str) -> None:
        self.why = why


@dataclass(frozen=True)
class Loss:
    """What training had set, and no file can make. `retry` succeeds once it has been set again."""

    path: str
    owner: str
    why: str
    has_state: bool = False
    retry: Callable[[], object] | None = None


@dataclass(frozen=True)
class _Attribute:
    path: str
    owner: str
    holder: Any
    key: str
    item: Item


class Restoration:
    """One restore of `changes`.

    A flag often says that something was set up: a file opened, a forward hook put on a layer. If
    that cannot be made from a file, the flags that changed together with it stay as built, so that
    the program sets it up again.

    Args:
        hooks: The roots that are hooks. Their flags may stand for code anywhere.
        built_anew: Those of them whose flags always stay as built.
        new_settings: The key and the value of each setting that has changed in the config. An
            attribute that was built as one of them stays so.
    """

    def __init__(
        self,
        tracker: 'Tracker',
        changes: Changes,
        *,
        hooks: Collection[str] = (),
        built_anew: Collection[str] = (),
        new_settings: Collection[tuple[str, Any]] = (),
    ) -> None:
        self.missed: list[str] = []  # paths that are not as the saved run had them
        self.losses: list[Loss] = []
        self.made: dict[str, Any] = {}
        self._tracker, self._changes, self._new = tracker, changes, changes['new']
        self._hooks, self._built_anew, self._new_settings = hooks, built_anew, new_settings
        self.to_set_up: set[Place] = set()  # of the losses, and of the flags that go with them
        self._scalars: list[_Attribute] = []
        self._withheld: list[_Attribute] = []
        self._restored: list[_Attribute] = []  # each other attribute
        self._guards: dict[str, list[_Attribute]] = {}  # what is withheld, by the path of each loss
        self._companions: list[_Attribute] = []  # what was set up together with a loss

    def run(self) -> None:
        changes, tracker = self._changes, self._tracker
        self._live, roots = tracker.live_objects(), tracker.walker.scope.roots()
        for name, edit in changes['edits'].items():
            target = self._named(name)
            if target is not ABSENT and _is_of_type(target, edit):
                self._edit(name, target, edit)
            elif isinstance(target, LazyModuleMixin):  # its first call turns it into that class
                continue
            elif _root_of(name) in roots:  # a hook may have been left out
                self.missed.append(name)
        outside = tracker.outside()
        self.losses += [Loss(path, '', CODE) for path in changes['outside'] if path not in outside]
        self._set_scalars()
        for name, state in changes['states'].items():
            if hasattr(type(owner := self._named(name)), 'load_state_dict'):
                states.load(owner, state)
            elif _root_of(name) in roots:
                self.missed.append(name)
        if changes['states'] or self.made:
            self._live = tracker.live_objects()
        self._set_generators()
        if tracker.walker.scope.mode is Mode.ALL:
            self.missed += [path for path in changes['unheld'] if _root_of(path) in roots]

    def _named(self, name: str) -> Any:
        for table in (self.made, self._live):
            if name in table:
                return table[name]
        return self._live.get(name.replace("'.", '.').rstrip("'"), ABSENT)

    def _set_generators(self) -> None:
        for name, (kind, state) in self._changes['generators'].items():
            generator, (path, _, key) = self._named(name), name.rpartition('.')
            owner = (
                self._named(path)
                if kind and generator is ABSENT and name not in self._new
                else ABSENT
            )
            if owner is not ABSENT and key.isidentifier() and getattr(owner, key, None) is None:
                contents.set_attribute(owner, key, generator := generators.make(kind))
            is_generator = issubclass(type(generator), kinds.GENERATORS)
            if is_generator and kind in ('', generators.kind_of(generator)):
                generators.set_state(generator, state)

    # Objects that are there

    def _edit(self, name: str, target: Any, edit: Record) -> None:
        owner = edit.get('owner', name)
        if 'digest' in edit:
            self._try(name, owner, edit, partial(self._overwrite, target, edit))
            return
        if 'item_order' in edit:
            as_built, order = self._tracker.list_as_built(name), edit['item_order']
            if as_built is not None and len(as_built) == len(order):
                target[:] = [as_built[place] for place in order]
            return
        if isinstance(target, nn.Module) and edit.get('detail'):
            declare_parts(target, edit['detail'])
        for key in edit.get('removed_attributes', ()):
            with suppress(AttributeError):
                contents.set_attribute(target, key, ABSENT)
        for key, item in edit.get('attributes', {}).items():
            path = f'{name}.{key}'
            if mark_of(item) in (records.REFERENCE, records.LEFT_OUT):
                if self._try(path, owner, {'items': [item]}, partial(self._set, target, key, item)):
                    self._restored.append(_Attribute(path, owner, target, key, item))
                else:
                    self.to_set_up.add((id(target), key))
            else:
                self._scalars.append(_Attribute(path, owner, target, key, item))
        if edit.keys() & {'entries', 'key_order', 'items'}:
            inner: Record = {**edit, 'attributes': {}}
            if not self._try(name, owner, inner, partial(self._fill, target, edit)):
                self.to_set_up.add((id(target), None))

    def _try(self, path: str, owner: str, record: Record, action: Callable[[], object]) -> bool:
        try:
            self._all_or_nothing(action)
        except _CannotBeMade as error:
            has_state = 'digest' in record or self._has_state(record)
            retry = partial(self._all_or_nothing, action)
            self.losses.append(Loss(path, owner, error.why, has_state, retry))
            return False
        return True

    def _all_or_nothing(self, action: Callable[[], Any]) -> Any:
        """No half-made object is left for another reference to find."""
        count = len(self.made)
        try:
            return action()
        except Exception as error:
            while len(self.made) > count:
                self.made.popitem()
            raise error if isinstance(error, _CannotBeMade) else _CannotBeMade(_OTHER) from None

    def _has_state(self, record: Record) -> bool:
        pending, seen = references_in(record), set()
        while pending:
            if (name := pending.pop()) not in seen and name in self._new:
                seen.add(name)
                if self._new[name].get('kind') in ('array', 'generator', 'iterator', 'data'):
                    return True
                pending += references_in(self._new[name])
        return False

    def _set(self, holder: Any, key: str, item: Item) -> None:
        present = contents.read(holder).attributes.get(key, ABSENT)
        if key.startswith(FORWARD_HOOK):
            if present is ABSENT:
                raise _CannotBeMade(CODE)
            if item[1] in self._new:
                self._take_over(item[1], present)
            return
        value = self._object_for(item, present)
        if not (value is present or (kinds.is_value(value) and states.is_same(value, present))):
            contents.set_attribute(holder, key, value)

    def _fill(self, holder: Any, record: Record, like: Content | None = None) -> None:
        """A container. `like` is the content of the object that a new one replaces."""
        now = contents.read(holder)
        like = like or now
        if 'items' in record:
            contents.set_items(holder, self._objects_for(record['items'], like.items))
        elif now.items is not None:
            for index, item in record.get('entries', {}).items():
                holder[index] = self._object_for(item, now.items[index])
        elif now.entries is not None:
            entries = {} if record.get('is_whole') else dict(now.entries)
            for item in record.get('removed_entries', ()):
                entries.pop(self._object_for(item), None)
            for key_item, item in record.get('entries', {}).items():
                key = self._object_for(key_item)
                if item != (records.LEFT_OUT, records.SECRET):
                    entries[key] = self._object_for(item, (like.entries or {}).get(key, ABSENT))
            for key in self._objects_for(record.get('key_order', [])):
                if key in entries:
                    entries[key] = entries.pop(key)
            contents.set_entries(holder, entries)

    def _overwrite(self, target: Any, record: Record) -> None:
        if not record['digest'] and record['form'] == arrays.form_of(target):
            return
        if arrays.digests_of([target]) != [record['digest']]:
            if arrays.form_of(target) != record['form'] and not record.get('resized'):
                raise _CannotBeMade(_OTHER)
            stored = self._changes['arrays'][record['digest']]
            arrays.overwrite(target, making.content_of(record, stored))
        if isinstance(target, torch.Tensor) and target.is_leaf:
            target.requires_grad_(record['requires_grad'])

    # Objects that training has made

    def _objects_for(self, items: list[Item], like: list[Any] | None = None) -> list[Any]:
        if tuple not in set(map(type, items)):
            return items
        there = [*(like or ()), *[ABSENT] * len(items)]
        return list(map(self._object_for, items, there))

    def _object_for(self, item: Item, present: Any = ABSENT) -> Any:
        """`present` is what stands in its place now."""
        mark = mark_of(item)
        if not mark:
            return item
        if mark == records.VALUE:
            return records.value_of_item(item)
        if mark in (records.CLOCK, records.PID):
            return os.getpid() if mark == records.PID else records.reading_of(item[1])
        if mark == records.LEFT_OUT:
            if item[1] in (HANDLE, records.SECRET) and present is not ABSENT and _is_set(present):
                return present
            raise _CannotBeMade(HANDLE if item[1] == records.SECRET else item[1])
        name = item[1]
        if name in self.made or name not in self._new:
            if (found := self._named(name)) is ABSENT:
                raise _CannotBeMade(_OTHER)
            return found
        record = self._new[name]
        if record.get('in_place') and _is_like(present, record):
            return self._take_over(name, present)
        try:
            return self._all_or_nothing(partial(self._make, name, present))
        except _CannotBeMade as error:
            if present is ABSENT or not _is_of_type(present, record) or record['kind'] == DATA:
                if record['kind'] in (Kind.HANDLE.value, Kind.SERVICE.value):
                    error.why = HANDLE
                elif record.get('is_code'):
                    error.why = CODE
                raise
        return self._take_over(name, present)

    def _take_over(self, name: str, present: Any) -> Any:
        """Give the state of an object that cannot be made to one like it."""
        record, self.made[name] = self._new[name], present
        if record['kind'] == Kind.ARRAY.value:
            self._overwrite(present, record)
        elif record['kind'] == Kind.ITERATOR.value or making.hides_its_content(present, record):
            self.missed.append(name)
        elif contents.is_fixed(type(present)):
            there = contents.read(present)
            self._objects_for(record.get('items', []), there.items)
            for key, item in record.get('attributes', {}).items():
                self._object_for(item, there.attributes.get(key, ABSENT))
        elif record['kind'] == Kind.HOLDER.value:
            self._edit(name, present, {**record, 'is_whole': True})
            self._set_scalars(owner=name)
        return present

    def _make(self, name: str, present: Any) -> Any:
        record = self._new[name]
        if record['kind'] == Kind.ARRAY.value:
            made = self._make_array(record, present)
        elif record['kind'] == Kind.GENERATOR.value:
            made = generators.make(record['detail'])
        elif record['kind'] != Kind.HOLDER.value or '__defaults__' in record['attributes']:
            made = making.make_opaque(record)
        elif '__self__' in record['attributes']:
            is_method = type(present) is MethodType
            item, there = (
                record['attributes']['__self__'],
                present.__self__ if is_method else ABSENT,
            )
            made = making.make_method(record['type'], self._object_for(item, there))
        else:
            made = self._make_holder(name, record, present)
        self.made[name] = made
        return made

    def _make_array(self, record: Record, present: Any) -> Any:
        if 'view' in record:
            base, *layout = record['view']
            view = self._object_for((records.REFERENCE, base)).detach().as_strided(*layout)
            return making.as_its_class(view, record)
        if 'alias_of' in record:
            alias = arrays.plain_view(self._object_for((records.REFERENCE, record['alias_of'])))
            if 'on_device' in record:
                return making.as_its_class(torch.as_tensor(alias), record)
            return np.asarray(alias).view()
        if not record['digest']:
            is_there = (
                isinstance(present, torch.Tensor) and arrays.form_of(present) == record['form']
            )
            return present if is_there else making.make_array(record, None, self._tracker.device)
        content = making.content_of(record, self._changes['arrays'][record['digest']])
        return making.make_array(record, content, self._tracker.device)

    def _make_holder(self, name: str, record: Record, present: Any) -> Any:
        is_alike = present is not ABSENT and _is_of_type(present, record)
        kind, like = making.class_to_make(record['type']), _NOTHING
        if is_alike:
            kind, like = type(present), contents.read(present)
        if not contents.is_fixed(kind):
            made = self.made[name] = making.make_empty(kind, record)
        attributes = {
            key: self._object_for(item, like.attributes.get(key, ABSENT))
            for key, item in record['attributes'].items()
        }
        if contents.is_fixed(kind):
            items = self._objects_for(record.get('items', []), like.items)
            return making.make_fixed(kind, attributes, items)
        for key, value in attributes.items():
            if key.startswith(FORWARD_HOOK):
                raise _CannotBeMade(CODE)
            contents.set_attribute(made, key, value)
        self._fill(made, record, like)
        return made

    # Numbers and flags

    def _set_scalars(self, owner: str | None = None) -> None:
        scalars = [s for s in self._scalars if owner in (None, s.owner)]
        self._scalars = [s for s in self._scalars if owner not in (None, s.owner)]
        if owner is None:
            self._choose_what_to_withhold(scalars)
        withheld = set(map(id, self._withheld))
        self.to_set_up |= {(id(scalar.holder), scalar.key) for scalar in self._withheld}
        for scalar in scalars:
            built = self._tracker.built.get(scalar.path.rpartition('.')[0], {}).get(
                'attributes', {}
            )
            is_set_anew = (scalar.key, built.get(scalar.key, ABSENT)) in self._new_settings
            if not (id(scalar) in withheld or is_set_anew):
                action = partial(self._set, scalar.holder, scalar.key, scalar.item)
                self._try(scalar.path, scalar.owner, {}, action)

    def _choose_what_to_withhold(self, scalars: list[_Attribute]) -> None:
        self._withheld = [s for s in scalars if s.owner in self._built_anew and _is_a_flag(s.item)]
        if self._tracker.walker.scope.of_a_stream:  # a place is wrong without its buffer
            paths = self._changes['unheld']
            self._withheld += [
                s for s in scalars if any(p.startswith(f'{s.owner}.') for p in paths)
            ]
        for loss in self.losses:
            together = [scalar for scalar in scalars if self._goes_with(scalar, loss)]
            chosen = [scalar for scalar in together if scalar.owner == loss.owner]
            if loss.why == CODE and not chosen:
                chosen = [s for s in together if loss.path.startswith(f'{s.owner}.')]
                chosen = chosen or [s for s in together if _root_of(s.owner) in self._hooks]
            self._withheld += chosen
            self._guards[loss.path] = chosen
            if len({_root_of(scalar.owner) for scalar in chosen}) > 1:
                self.missed.append(loss.path)
            # What was set up together with it will be set up again too, and lose its state.
            began = {(s.owner, self._seen(s.path)[0]) for s in chosen if _is_a_flag(s.item)}
            self._companions += [
                other
                for other in self._restored
                if (other.owner, self._seen(other.path)[0]) in began
                and any(self._were_set_together(scalar, other.path) for scalar in chosen)
            ]

    def _seen(self, path: str) -> tuple[int, int]:
        return self._changes['seen'].get(path, (0, 0))

    def _goes_with(self, scalar: _Attribute, loss: Loss) -> bool:
        """Whether it has changed only when the lost thing has."""
        (first, last), (began, ended) = self._seen(scalar.path), self._seen(loss.path)
        may_say_which = loss.why in (CODE, DATA) and type(scalar.item) is not float
        is_within = began <= first and last <= ended and self._were_set_together(scalar, loss.path)
        return (_is_a_flag(scalar.item) or may_say_which) and is_within

    def _were_set_together(self, scalar: _Attribute, path: str) -> bool:
        """True unless both are attributes of one hook, and its calls have shown otherwise."""
        calls, (owner, _, key) = self._changes['calls'].get(scalar.owner, {}), path.rpartition('.')
        if owner != scalar.owner or not {scalar.key, key} <= calls.keys():
            return True
        return key in calls[scalar.key][1]

    def calls_that_set_up_layers(self) -> list[tuple[str, str]]:
        """The name of a hook and its stage, for each that put a function on a layer or a weight."""
        paths = (loss.path for loss in self.losses if _root_of(loss.path) in ('model', 'loss'))
        flags = (flag for path in paths for flag in self._guards.get(path, ()))
        found = ((f.owner, self._changes['calls'].get(f.owner, {}).get(f.key)) for f in flags)
        return [(hook, call[0]) for hook, call in found if call]

    def keep_companions(self) -> None:
        """What was made again beside a function gets its saved state, since that may hold it."""
        for other in self._companions:
            present = contents.read(other.holder).attributes.get(other.key, ABSENT)
            name = other.item[1]
            if name in self._new and _is_like(present, self._new[name]):
                self._take_over(name, present)
                self.to_set_up.add((id(other.holder), other.key))
        self._companions = [
            other
            for other in self._companions
            if (id(other.holder), other.key) not in self.to_set_up
        ]

    # After hooks and steps have had their chance

    def retry(self) -> None:
        """Just before the first step: give what has been set up again its state."""
        losses, self.losses, made_before = self.losses, [], set(self.made)
        self._live = self._tracker.live_objects() if losses else {}
        outside = self._tracker.outside() if losses else {}
        for loss in losses:
            try:
                if loss.retry:
                    loss.retry()
                elif loss.path not in outside:
                    raise _CannotBeMade(loss.why)
            except _CannotBeMade:
                self.losses.append(loss)
        if len(self.losses) < len(losses):
            self._release_flags()
        for name, (_, state) in self._changes['generators'].items():
            if name in self.made and name not in made_before:
                generators.set_state(self.made[name], state)

    def _release_flags(self) -> None:
        """One that is as built, though all that went with it is back, stood for none of it."""
        needed = {id(flag) for loss in self.losses for flag in self._guards.get(loss.path, ())}
        for flags in self._guards.values():
            for flag in flags:
                built = self._tracker.built.get(flag.owner, {}).get('attributes', {})
                now = contents.read(flag.holder).attributes.get(flag.key, ABSENT)
                is_as_built = now is built.get(flag.key, ABSENT)
                if id(flag) not in needed and is_as_built and flag.owner not in self._built_anew:
                    with suppress(_CannotBeMade):
                        self._set(flag.holder, flag.key, flag.item)

    def take_missed(self) -> list[str]:
        missed, self.missed = self.missed, []
        return missed

    def still_missing(self, changed_by_now: Collection[str]) -> list[str]:
        """After the first step."""
        made_again = [other.path for other in self._companions]
        return (
            self.take_missed()
            + made_again
            + [
                loss.path
                for loss in self.losses
                if loss.has_state or (loss.why != HANDLE and loss.path not in changed_by_now)
            ]
        )


def _is_set(value: object) -> bool:
    return not kinds.is_value(value) or bool(value)


def _is_a_flag(item: Item) -> bool:
    return item is None or type(item) in (bool, str) or mark_of(item) == records.PID


def _root_of(path: str) -> str:
    return path.partition('.')[0].partition('[')[0].rstrip("'")


def _is_like(value: Any, record: Record) -> bool:
    if record['kind'] != Kind.ARRAY.value:
        return _is_of_type(value, record) and not contents.is_fixed(type(value))
    is_array = kinds.kind_of_class(type(value)) is Kind.ARRAY
    return is_array and getattr(value, 'is_leaf', True) and arrays.form_of(value) == record['form']


def _is_of_type(value: object, record: Record) -> bool:
    """A module's name may differ: `__main__` is another in a spawned worker. But a layer may have
    given way to a namesake, as torch's `Linear` does to that of quantisation-aware training."""
    name, own = record.get('type'), kinds.type_name(value)
    if name is None or name == own:
        return True
    if isinstance(value, nn.Module) and records.find(name) not in (None, type(value)):
        return False
    return own.partition(':')[2] == name.partition(':')[2]
