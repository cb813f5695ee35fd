"""What differs between two configs, given as text. The text is parsed and never run."""

import ast
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from runner_pkg.logs.redact import MASK, is_secret, redact_text
from runner_pkg.logs.stored import encodable

HOW_TO_START = ('resume', 'work_dir', 'load_from', 'launcher', 'trust_checkpoint')
_STATEMENT = re.compile(r'^(?=\w+ = )', re.MULTILINE)


def flatten(text: str) -> dict[str, str]:
    """Each setting's dotted path, and its value as source text."""
    flat: dict[str, str] = {}
    # The runs of a sweep share most of their statements, so each is parsed only once.
    for statement in _STATEMENT.split(text):
        if (settings := _settings_in(statement)) is None:
            return dict(_settings_in(text) or {})
        flat.update(settings)
    return flat


@lru_cache(maxsize=4096)
def literal_of(source: str) -> Any:
    """The source text itself, if it is no literal."""
    try:
        return ast.literal_eval(source)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        return source


def value_of(source: str) -> Any:
    """A number, text, truth value or None as itself. Anything else stays source text."""
    value = literal_of(source)
    if isinstance(value, str):
        return encodable(value)
    is_plain = value is None or (isinstance(value, int | float) and abs(value) < 2**63)
    return value if is_plain else source


@lru_cache(maxsize=1024)
def _settings_in(text: str) -> dict[str, str] | None:
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError):
        return None
    flat: dict[str, str] = {}
    for statement in statements:
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            _walk(statement.targets[0].id, statement.value, flat)
    return flat


def _walk(path: str, node: ast.expr, flat: dict[str, str]) -> None:
    children: list[tuple[object, ast.expr]] = []
    if isinstance(node, ast.Call) and getattr(node.func, 'id', '') == 'dict':
        children = [(keyword.arg, keyword.value) for keyword in node.keywords]
    elif isinstance(node, ast.List | ast.Tuple) and any(isinstance(e, ast.Call) for e in node.elts):
        children = list(enumerate(node.elts))
    for key, child in children:
        _walk(f'{path}.{key}', child, flat)
    if not children:
        flat[path] = MASK if is_secret(path) else redact_text(ast.unparse(node))


def changes(old_text: str, new_text: str) -> list[tuple[str, str | None, str | None]]:
    """(path, old, new) for each difference, less the keys that say only where and how to start."""
    return differences(flatten(old_text), flatten(new_text))


def differences(
    old: Mapping[str, str], new: Mapping[str, str]
) -> list[tuple[str, str | None, str | None]]:
    return [
        (path, old.get(path), new.get(path))
        for path in {**old, **new}
        if old.get(path) != new.get(path) and path not in HOW_TO_START
    ]


def _is_list(source: str | None) -> bool:
    """Whether it stands for a list that was left out of the text."""
    return (source or '').startswith("'<list ")


def config_changes(old_text: str, new_text: str) -> list[tuple[str, str | None, str | None]]:
    """Since a checkpoint, which may have no config."""
    found = changes(old_text, new_text) if old_text else []
    # Checkpoints of 0.1.0 spell out the lists that may be samples.
    left_out = tuple(f'{path}.' for path, old, new in found if _is_list(new) and not _is_list(old))
    return [change for change in found if not f'{change[0]}.'.startswith(left_out)]


def describe_changes(
    found: Sequence[tuple[str, str | None, str | None]], most: int = 12
) -> list[str]:
    lines = [f'{path}: {old or "unset":.80} -> {new or "unset":.80}' for path, old, new in found]
    return lines if len(lines) <= most else [*lines[:most], f'and {len(lines) - most} more']
