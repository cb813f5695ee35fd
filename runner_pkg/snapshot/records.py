"""The plain form of users' objects in a checkpoint.

An item is a number, text or the like as itself, or else a tuple that begins with one of the marks.
"""

import enum
import sys
import time
from collections.abc import Callable
from datetime import date, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from typing import Any, TypedDict

import numpy as np

from runner_pkg.snapshot.calls import Calls
from runner_pkg.snapshot.kinds import ATOMS, type_name

REFERENCE = '\0object'  # with its name
VALUE = '\0value'  # with its class and its plain form
CLOCK = '\0clock'  # a reading of that clock, which means nothing to another process
PID = '\0pid'  # the process's own id, by which an object notices a fork
LEFT_OUT = '\0left out'  # with one of the four below
SECRET, HANDLE, DATA, CODE = 'secret', 'handle', 'data', 'code'

_CLOCKS = ('time', 'monotonic', 'perf_counter')
_AT_IMPORT = {name: getattr(time, name)() for name in _CLOCKS}
_BEFORE_IMPORT_S = 60
# For each class of values, the way to its plain form and the way back.
_FORMS: dict[Any, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    enum.Enum: (lambda value: value.name, lambda kind, name: kind[name]),
    np.generic: (
        lambda value: (value.dtype.str, value.tobytes()),
        lambda kind, form: np.frombuffer(form[1], form[0])[0],
    ),
    (PurePath, Decimal, Fraction): (str, lambda kind, text: kind(text)),
    date: (lambda value: value.isoformat(), lambda kind, text: kind.fromisoformat(text)),
    timedelta: (lambda v: (v.days, v.seconds, v.microseconds), lambda kind, form: kind(*form)),
    range: (lambda v: (v.start, v.stop, v.step), lambda kind, form: range(*form)),
}

Item = Any


class Record(TypedDict, total=False):
    """A new object, whole; or of one that the config builds, what training has changed."""

    type: str
    kind: str
    owner: str
    is_code: bool
    is_whole: bool  # a dict has these entries alone
    in_place: bool  # it goes into the object that stands in its place, if that is like it
    attributes: dict[str, Item]
    entries: dict[Item, Item]
    items: list[Item]
    removed_attributes: list[str]
    removed_entries: list[Item]
    key_order: list[Item]  # of a dict whose keys have moved
    item_order: Any  # of a shuffled list: the place that each item had, and never the items
    detail: Any  # what making it takes: a deque's limit, a module's tables, a generator's kind
    # Of a tensor or an array:
    form: str
    digest: str  # the key of its content in `arrays`; '' if it is one of the weights
    on_device: bool
    requires_grad: bool
    resized: bool
    view: tuple[str, tuple[int, ...], tuple[int, ...], int]  # of which, its size, stride and offset
    alias_of: str  # an array or a tensor with the very same memory, as `numpy()` gives


class Changes(TypedDict):
    """What training has changed in some objects. All is by the names that a walk gives."""

    edits: dict[str, Record]
    new: dict[str, Record]
    arrays: dict[str, Any]
    generators: dict[str, tuple[str, Any]]
    states: dict[str, Any]
    unheld: list[str]  # changed inside a dataset, and left out
    # The first and the last look at the objects in which each path was seen to change.
    seen: dict[str, tuple[int, int]]
    calls: dict[str, Calls]  # by the name of each hook
    outside: list[str]  # what hooks have set up beyond these objects
    built: dict[str, str]  # the digests of arrays that a new process should build alike


def no_changes() -> Changes:
    return Changes(
        edits={},
        new={},
        arrays={},
        generators={},
        states={},
        unheld=[],
        seen={},
        calls={},
        outside=[],
        built={},
    )


def mark_of(item: Item) -> str:
    """'' for an item that stands for itself."""
    is_marked = type(item) is tuple and item and type(item[0]) is str and item[0][:1] == '\0'
    return item[0] if is_marked else ''


def item_of_value(value: Any) -> Item:
    kind = type(value)
    if kind in ATOMS or kind is tuple:
        return value
    to_plain = next(forms[0] for base, forms in _FORMS.items() if issubclass(kind, base))
    return VALUE, type_name(value), to_plain(value)


def value_of_item(item: Item) -> Any:
    """Raises LookupError if its class is not imported."""
    kind = find_class(item[1])
    for base, (_, from_plain) in _FORMS.items():
        if issubclass(kind, base):
            return from_plain(kind, item[2])
    raise LookupError(item[1])


def clock_read_by(value: object) -> str:
    """The name of the clock of which it is a reading in this process, or ''."""
    if type(value) is not float or value.is_integer():
        return ''
    for name in _CLOCKS:
        is_in_range = _AT_IMPORT[name] - _BEFORE_IMPORT_S <= value <= getattr(time, name)()
        # These two count nanoseconds from about the boot, so any large sum may be in their range.
        is_in_nanoseconds = is_in_range and round(value * 1e9) / 1e9 == value != round(value, 5)
        if is_in_range and (name == 'time' or (is_in_nanoseconds and value > 1)):
            return name
    return ''


def reading_of(clock: str) -> float:
    reading: float = getattr(time, _CLOCKS[_CLOCKS.index(clock)])()
    return reading


def find(name: str) -> Any:
    """A class or a function by its `module:name`, or None. It imports nothing."""
    module, _, path = name.partition(':')
    found = sys.modules.get(module)
    for part in path.split('.'):
        found = getattr(found, '__dict__', {}).get(part)
    return found


def find_class(name: str) -> type:
    """Among all that exist, since it may be defined in a function. Raises LookupError."""
    if isinstance(found := find(name), type):
        return found
    pending, seen, matches = [object], {id(object)}, list[type]()
    while pending:
        new = [kind for kind in type.__subclasses__(pending.pop()) if id(kind) not in seen]
        seen.update(map(id, new))
        pending += new
        matches += [kind for kind in new if type_name(kind) == name]
    if not matches:
        raise LookupError(name)
    return matches[-1]
