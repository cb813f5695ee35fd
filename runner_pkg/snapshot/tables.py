"""Large containers of small objects, such as a vocabulary, which training seldom changes.

To go through them one by one would take seconds at each save. One comparison of shallow copies,
which Python makes in C, tells whether that is needed.
"""

from collections.abc import Container
from dataclasses import dataclass
from itertools import chain
from typing import Any

from runner_pkg.compat.machinery import per_class
from runner_pkg.snapshot import kinds
from runner_pkg.snapshot.kinds import CONTAINERS, Kind

LEAST_OBJECTS = 1024


@dataclass(frozen=True)
class Table:
    root: Any
    objects: dict[int, Any]  # all that are in it, at any depth
    parts: list[Any]  # its dicts, lists and sets, and the dicts of its other objects
    copies: list[Any]

    def has_changed(self) -> bool:
        try:
            return self.parts != self.copies
        except Exception:  # a new item cannot be compared
            return True

    def restore(self) -> None:
        for part, copy in zip(self.parts, self.copies, strict=True) if self.has_changed() else ():
            part.clear()
            (part.extend if type(part) is list else part.update)(copy)


@per_class
def _is_a_record(kind: type) -> bool:
    is_odd = issubclass(kind, CONTAINERS) or hasattr(kind, '__slots__') or not kind.__dictoffset__
    is_passive = not (kinds.takes_part_in_loading(kind) or issubclass(kind, kinds.FUNCTIONS))
    return kinds.kind_of_class(kind) is Kind.HOLDER and is_passive and not is_odd


def table_of(root: Any, apart: Container[int]) -> Table | None:
    """None if it is small, or has anything but values, plain containers and records."""
    objects, parts, level = {id(root): root}, list[Any](), [root]
    while level:
        types = set(map(type, level))
        records = {kind for kind in types if _is_a_record(kind)}
        if not types - records <= {list, tuple, dict, set, frozenset}:
            return None
        level = [vars(value) if type(value) in records else value for value in level]
        parts += [value for value in level if type(value) in (list, dict, set)]
        inner = [*chain(*level), *chain(*(v.values() for v in level if type(v) is dict))]
        deeper = {k for k in set(map(type, inner)) if kinds.kind_of_class(k) is not Kind.VALUE}
        found = {id(value): value for value in inner if type(value) in deeper}
        new = {key: value for key, value in found.items() if not (key in objects or key in apart)}
        objects.update(new)
        level = list(new.values())
    if len(objects) < LEAST_OBJECTS:
        return None
    return Table(root, objects, parts, [part.copy() for part in parts])
