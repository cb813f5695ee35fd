"""What may leave the machine: the places of lines, and none of their text."""

import re
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from runner_pkg.analysis.finding import Finding
from runner_pkg.logs.failure import Failure

T = TypeVar('T')


def without_code(value: T) -> T:
    """Of a diagnosis, in which each line's text is a field called `code`."""
    found: Any = value
    if is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in fields(value)}
        found = replace(
            value, **{k: '' if k == 'code' else without_code(v) for k, v in parts.items()}
        )
    elif isinstance(value, list | tuple):
        found = type(value)(map(without_code, value))
    if isinstance(found, Finding):  # torch's reason for compiling again quotes the code
        found = replace(found, summary=found.summary.partition(' The last reason:')[0])
    return found  # type: ignore[no-any-return]


def failure_without_code(failure: Failure) -> Failure:
    """A detail that quotes a line reads `file:line: text`."""
    details = [re.sub(r'^(.*?\S:\d+): .*', r'\1', detail) for detail in failure.details]
    return replace(failure, details=details)
