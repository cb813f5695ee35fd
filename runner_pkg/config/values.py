"""Reading single values of a config, with errors that name the argument."""

import re
from collections.abc import Mapping
from typing import Any

from runner_pkg.errors import ConfigError

_UNITS = {'d': 86400, 'h': 3600, 'm': 60, 's': 1}


def whole_number(name: str, value: object, least: int = 1) -> int:
    """`value` as an int, or an error that names the argument."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ConfigError(f'{name} must be a whole number from {least} up, not {value!r}.')
    return value


def seconds(name: str, value: Any) -> float:
    """A duration given in seconds, as '3h50m', or as '03:50:00'."""
    text = str(value).lower().replace(' ', '')
    total = 0.0
    if re.fullmatch(r'(\d+(\.\d+)?[dhms])+', text):
        total = sum(float(n) * _UNITS[unit] for n, unit in re.findall(r'([\d.]+)(\w)', text))
    elif re.fullmatch(r'\d+:\d\d:\d\d', text):
        total = sum(int(n) * size for n, size in zip(text.split(':'), (3600, 60, 1), strict=True))
    elif re.fullmatch(r'\d+(\.\d+)?', text):
        total = float(text)
    if total <= 0:
        raise ConfigError(
            f"{name}: {value!r} is no duration. Write it as '3h50m', '90s' or seconds."
        )
    return total


def type_name(part: object) -> str:
    """The bare class name of a `dict(type=...)` or of an object; '' for a dict with no type."""
    kind = part.get('type', '') if isinstance(part, Mapping) else type(part)
    return str(getattr(kind, '__name__', kind)).rpartition('.')[2]
