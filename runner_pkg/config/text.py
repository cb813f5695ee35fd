"""A config as Python text that loads back equal."""

import functools
import inspect
import keyword
import math
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from runner_pkg.compat.configs import content_of
from runner_pkg.config.hydra import as_containers, is_omegaconf
from runner_pkg.config.own_code import OwnCode
from runner_pkg.config.samples import (
    names_a_list,
    without_datasets,
    without_records,
    without_samples,
)
from runner_pkg.config.usage import APPLIED, Usage
from runner_pkg.logs.redact import around_a_variable, note_environment, redact

_WIDTH = 99
_MOST_CLASSES = 25_000  # a longer tensor is data, and no list of class weights
_PLAIN = (type(None), bool, int, str, bytes, range, slice)


def copy_tree(value: Any) -> Any:
    """New dicts and lists around the same leaves. A deep copy would clone a live model."""
    if isinstance(value, Config):
        value = content_of(value)
    elif is_omegaconf(value):
        return as_containers(value)
    if isinstance(value, dict):
        return {key: copy_tree(item) for key, item in value.items()}
    return type(value)(map(copy_tree, value)) if type(value) in (list, tuple) else value


def with_plain_tuples(tree: Any) -> Any:
    """mmengine's Config cannot rebuild a named tuple, such as a batch in a list."""
    if type(tree) is dict:
        return {key: with_plain_tuples(item) for key, item in tree.items()}
    if type(tree) in (list, tuple) or (isinstance(tree, tuple) and hasattr(tree, '_fields')):
        return (list if isinstance(tree, list) else tuple)(map(with_plain_tuples, tree))
    return tree


def dotted_name(value: Any) -> str | None:
    """The import path of a class or function, if importing it would give the same one."""
    module, name = getattr(value, '__module__', None), getattr(value, '__qualname__', None)
    found: Any = sys.modules.get(module) if isinstance(module, str) else None
    for part in name.split('.') if isinstance(name, str) else ['?']:
        found = getattr(found, part, None)
    return f'{module}.{name}' if found is not None and found == value else None


def _is_name(key: Any) -> bool:
    return isinstance(key, str) and key.isidentifier() and not keyword.iskeyword(key)


class _Writer:
    def __init__(self, code: OwnCode) -> None:
        self.imports: dict[str, str] = {}
        self.uses_of_own_code = 0
        self._code = code

    def value(self, value: Any, indent: int, used: int = 0) -> str:
        if isinstance(value, Mapping):
            named = all(map(_is_name, value))
            keys = [f'{key}=' if named else f'{self.value(key, 0)}: ' for key in value]
            pairs = zip(keys, value.values(), strict=True)
            items = [key + self.value(item, indent + 4, len(key)) for key, item in pairs]
            opening, closing = ('dict(', ')') if named else ('{', '}')
            return _wrapped(opening, closing, items, indent, used)
        if type(value) in (list, tuple, set) and not _holds_data(value):
            items = [self.value(item, indent + 4) for item in value]
            if isinstance(value, tuple):
                return _wrapped('(', ')', items, indent, used, comma=len(items) == 1)
            opening, closing = ('[', ']') if isinstance(value, list) else ('set([', '])')
            return _wrapped(opening, closing, items, indent, used)
        return self._leaf(value)

    def _leaf(self, value: Any) -> str:
        if hasattr(value, 'item') and getattr(value, 'shape', None) == ():
            value = value.item()
        if isinstance(value, float):
            return repr(value) if math.isfinite(value) else f"float('{value}')"
        if type(value) is str and (parts := around_a_variable(value)):
            environ = f'{self._module("os")}.environ'
            before, name, after = parts
            pieces = (
                before and self._leaf(before),
                f'{environ}[{name!r}]',
                after and self._leaf(after),
            )
            return ' + '.join(filter(None, pieces))
        if type(value) in _PLAIN:
            # mmengine would take {{ ... }} in the text for a template.
            return repr(value).replace('{{', '{\\x7b')
        if isinstance(value, os.PathLike):
            return f'{self._module("pathlib")}.Path({os.fspath(value)!r})'
        if type(value).__name__ == 'dtype' and str(value).startswith('torch.'):
            return f'{self._module("torch")}{str(value).removeprefix("torch")}'
        if type(value).__name__ == 'Tensor' and value.ndim == 1 and len(value) <= _MOST_CLASSES:
            numbers, kind = self.value(value.tolist(), 0), self._leaf(value.dtype)
            return f'{self._module("torch")}.tensor({numbers}, dtype={kind})'
        if isinstance(value, functools.partial) and not self._leaf(value.func).startswith("'<"):
            given = [self.value(each, 0) for each in (value.func, *value.args)]
            given += [f'{key}={self.value(each, 0)}' for key, each in value.keywords.items()]
            return f'{self._module("functools")}.partial({", ".join(given)})'
        if inspect.ismethod(value) and dotted_name(value.__self__):  # perhaps an inherited one
            return f'{self._leaf(value.__self__)}.{value.__name__}'
        if dotted_name(value):
            return f'{self._module(value.__module__)}.{value.__qualname__}'
        if source := self._code.source_of(value):
            self.uses_of_own_code += 1
            return source
        return repr(f'<{getattr(value, "__name__", type(value).__name__)} object>')

    def _module(self, name: str) -> str:
        # An alias, because a package can hide its submodule behind a class of the same name.
        return self.imports.setdefault(name, '_' + name.replace('.', '_').strip('_'))


def _holds_data(items: Any) -> bool:
    """A list of samples or batches that was given in place of a dataset."""
    first = next(iter(items), None)
    parts = (
        first.values() if isinstance(first, dict) else first if type(first) is tuple else [first]
    )
    return any(getattr(part, 'ndim', 0) for part in parts)


def _wrapped(
    opening: str, closing: str, items: list[str], indent: int, used: int, comma: bool = False
) -> str:
    line = f'{opening}{", ".join(items)}{"," if comma else ""}{closing}'
    if '\n' not in line and indent + used + len(line) <= _WIDTH:
        return line
    inner = ''.join(f'{" " * (indent + 4)}{item},\n' for item in items)
    return f'{opening}\n{inner}{" " * indent}{closing}'


def to_python(settings: Mapping[str, Any], code: OwnCode | None = None) -> str:
    """The definitions in `code` come after the plain values, which they may use."""
    note_environment()
    code = code or OwnCode()
    writer = _Writer(code)
    plain: list[str] = []
    later: list[str] = []
    for key, value in settings.items():
        target, uses = key if _is_name(key) else f'globals()[{key!r}]', writer.uses_of_own_code
        text = writer.value(value, 0, len(target) + 3)
        comes_by_import = key in code.imported_names() and text.startswith("'<")
        if text != target and not comes_by_import:
            (later if writer.uses_of_own_code > uses else plain).append(f'{target} = {text}\n')
    imports = [f'import {name} as {alias}\n' for name, alias in sorted(writer.imports.items())]
    if folders := code.folders():
        imports[:0] = ['import sys as _sys\n', *(f'_sys.path.append({f!r})\n' for f in folders)]
    definitions = [f'\n{each}\n\n' for each in code.definitions()]
    if definitions or later:
        imports += [f'{line}\n' for line in code.imports()]
    return ''.join([*imports, '\n' if imports else '', *plain, *definitions, *later])


class RunConfig(Config):  # type: ignore[misc]
    """mmengine's Config. Its own `pretty_text` is slow, and fails on infinity and on objects."""

    def with_usage(self, usage: Usage) -> 'RunConfig':
        """Keep what was seen while its files were read. A plain attribute would become a key."""
        object.__setattr__(self, '_usage', usage)
        return self

    @property
    def pretty_text(self) -> str:
        """It loads back equal, unless the config holds an object or a list as a dataset."""
        settings, usage = _for_the_run_folder(copy_tree(self)), usage_of(self)
        names = ', '.join(usage.applied(settings))
        return (names and f'{APPLIED}{names}\n') + to_python(settings, usage.code)

    @property
    def has_secrets(self) -> bool:
        """Beside those that its text reads from the environment."""
        note_environment()
        settings = _less_variables(without_datasets(copy_tree(self)))
        return to_python(redact(settings)) != to_python(settings)

    @property
    def shareable_text(self) -> str:
        """It loads back equal, unless it has secrets."""
        if self.has_secrets:
            return to_python(redact(_for_the_run_folder(copy_tree(self))))
        return self.pretty_text

    @property
    def redacted_text(self) -> str:
        return redacted_source(self)


def _less_variables(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _less_variables(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [_less_variables(item) for item in value]
    parts = around_a_variable(value) if type(value) is str else None
    return [_less_variables(part) for part in parts[::2] if part] if parts else value


def _for_the_run_folder(settings: dict[str, Any]) -> dict[str, Any]:
    """Where a list is the dataset, a helper variable may hold the same samples."""
    masked: dict[str, Any] = without_records(without_datasets(settings))
    return without_samples(masked) if names_a_list(masked) else masked


def redacted_settings(cfg: Config) -> dict[str, Any]:
    """With no secret and no sample, for checkpoints, `run.json` and trackers."""
    note_environment()
    # All of it is read for secrets, so that one in a list is masked wherever it is logged.
    return without_samples(redact(without_datasets(copy_tree(cfg))))


def redacted_source(cfg: Config) -> str:
    return to_python(redacted_settings(cfg))


def loads_back(source: str) -> bool:
    """False if an object of the config stands in its text by name alone."""
    return not re.search(r"'<\S+ object>'", source)


def usage_of(cfg: object) -> Usage:
    """Nothing is known of a config that has come from no file."""
    usage: Usage | None = getattr(cfg, '__dict__', {}).get('_usage')
    if usage is None:
        usage = Usage()
        if isinstance(cfg, Config) and not isinstance(cfg, RunConfig) and cfg.filename:
            usage.add_text(cfg.filename, cfg.text)
    return usage
