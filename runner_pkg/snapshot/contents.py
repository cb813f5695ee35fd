"""Reading and writing what a container, an object or a function holds, with none of its code."""

import weakref
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from functools import partial
from multiprocessing.sharedctypes import Synchronized
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from runner_pkg.compat.machinery import inherited_names, is_instrument, per_class
from runner_pkg.compat.modules import loose_parts, set_part
from runner_pkg.snapshot.kinds import CONTAINERS

ABSENT: Any = object()
Place = tuple[int, str | None]  # the id of an object, and an attribute; or None for its items
_BARE = frozenset(CONTAINERS)


class Content(NamedTuple):
    """A shallow copy. `entries` are a dict's, and `items` any other container's."""

    attributes: dict[str, Any]
    entries: dict[Any, Any] | None = None
    items: list[Any] | None = None


@per_class
def _slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in kind.__mro__
        for name, member in (vars(base).items() if '__slots__' in vars(base) else ())
        if isinstance(member, MemberDescriptorType)
    }


@per_class
def _base_of(kind: type) -> Any:
    """The built-in container whose methods serve, whatever a subclass has made of them."""
    return next((base for base in (OrderedDict, *CONTAINERS) if issubclass(kind, base)), None)


def _cells_of(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _attributes_of(value: Any) -> dict[str, Any]:
    kind = type(value)
    found = dict(object.__getattribute__(value, '__dict__')) if kind.__dictoffset__ else {}
    for name, slot in _slots_of(kind).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    if issubclass(kind, nn.Module):
        found = loose_parts(value, found)
    elif kind is FunctionType:
        found['__defaults__'] = value.__defaults__
        for name, cell in _cells_of(value).items():
            with suppress(ValueError):  # it is not assigned yet
                found[name] = cell.cell_contents
    elif kind is MethodType:
        found = {'__self__': value.__self__}
    elif issubclass(kind, partial):
        found = {'func': value.func, 'args': value.args, 'keywords': value.keywords}
    elif kind is Synchronized:
        found = {'value': value.value}
    elif kind is weakref.ref:
        found = {'target': value()}
    elif issubclass(kind, defaultdict):
        found['default_factory'] = value.default_factory
    for name in inherited_names(kind).intersection(found):
        del found[name]
    if any(map(callable, found.values())):
        found = {k: v for k, v in found.items() if not (callable(v) and is_instrument(v))}
    return found


def read(value: Any) -> Content:
    kind = type(value)
    if kind is np.ndarray:  # of objects
        return Content({}, None, list(value.flat))
    attributes, base = {} if kind in _BARE else _attributes_of(value), _base_of(kind)
    if base is None:
        return Content(attributes)
    if issubclass(base, dict):
        return Content(attributes, dict(base.items(value)))
    return Content(attributes, None, list(base.__iter__(value)))


def set_attribute(holder: Any, name: str, value: Any) -> None:
    """ABSENT removes it."""
    kind = type(holder)
    if issubclass(kind, nn.Module):
        set_part(holder, name, value, remove=value is ABSENT)
    elif kind is FunctionType and name in (cells := _cells_of(holder)):
        if value is not ABSENT:
            cells[name].cell_contents = value
    elif kind is Synchronized:
        holder.value = value
    elif value is ABSENT:
        object.__delattr__(holder, name)
    elif name in getattr(holder, '__dict__', ()) or isinstance(vars(kind).get(name), property):
        vars(holder)[name] = value
    else:
        object.__setattr__(holder, name, value)


def set_entries(holder: Any, entries: dict[Any, Any]) -> None:
    base = _base_of(type(holder))
    base.clear(holder)
    for key, value in entries.items():
        base.__setitem__(holder, key, value)


def set_items(holder: Any, items: list[Any]) -> None:
    if type(holder) is np.ndarray:
        for index, item in zip(np.ndindex(holder.shape), items, strict=True):
            holder[index] = item
        return
    base = _base_of(type(holder))
    base.clear(holder)
    (base.extend if base in (list, deque) else base.update)(holder, items)


def is_fixed(kind: type) -> bool:
    """Whether what it holds is given when it is made."""
    return issubclass(kind, tuple | frozenset | partial | MethodType | weakref.ref)
