"""Frozen dataclasses from JSON, with each value checked against its annotation."""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

T = TypeVar('T')
_Reader = Callable[[Any], Any]


def from_json(kind: type[T], content: object) -> T:
    """Content that does not fit is a TypeError or ValueError. Unknown keys are passed over."""
    record: T = _reader(cast(Hashable, kind))(content)
    return record


def _expect(kinds: type | tuple[type, ...], value: Any) -> Any:
    if not isinstance(value, kinds):
        raise TypeError(f'{value!r:.40} is of the wrong type')
    return value


@functools.cache
def _reader(kind: Any) -> _Reader:
    origin, parts = get_origin(kind), [_reader(part) for part in get_args(kind)]
    if kind is Any:
        return lambda value: value
    if origin is types.UnionType:  # only `X | None` is in use
        return lambda value: None if value is None else parts[0](value)
    if origin is list:
        return lambda value: [parts[0](item) for item in _expect(list, value)]
    if origin is dict:
        return lambda value: {key: parts[1](item) for key, item in _expect(dict, value).items()}
    if origin is tuple:
        return lambda value: tuple(read(item) for read, item in zip(parts, value, strict=True))
    if dataclasses.is_dataclass(kind):
        return functools.partial(_from_object, kind, _field_readers(kind))
    if issubclass(kind, tuple):  # a NamedTuple, which is stored as a row
        row = list(_field_readers(kind).values())
        return lambda value: kind(*(read(item) for read, item in zip(row, value, strict=True)))
    return functools.partial(_expect, (int, float) if kind in (int, float) else kind)


def _field_readers(kind: Any) -> dict[str, _Reader]:
    return {name: _reader(hint) for name, hint in get_type_hints(kind).items()}


def _from_object(kind: Any, fields: dict[str, _Reader], content: Any) -> Any:
    values = {}
    for name in fields.keys() & _expect(dict, content).keys():
        try:
            values[name] = fields[name](content[name])
        except (TypeError, ValueError) as error:
            raise ValueError(f'{name}: {error}') from None
    return kind(**values)
