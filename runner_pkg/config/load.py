"""Reading a Python, JSON or YAML config as users save it, with errors that name the place."""

import ast
import builtins
import io
import json
import os
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml
from mmengine.config import Config

from runner_pkg.compat.configs import config_reading
from runner_pkg.config import data_files
from runner_pkg.config.overrides import Overrides
from runner_pkg.config.text import RunConfig, copy_tree
from runner_pkg.config.usage import Usage
from runner_pkg.errors import ConfigError, nearest
from runner_pkg.logs.redact import redact_text

SUFFIXES = ('.py', '.json', '.yaml', '.yml')
MAX_BYTES = 16 << 20


def _is_python(path: str) -> bool:
    return path.lower().endswith('.py')


def _decode(path: str) -> str:
    if os.path.getsize(path) > MAX_BYTES:
        raise ConfigError(f'{path}: a config can be at most {MAX_BYTES >> 20} MB.')
    encoding = json.detect_encoding(Path(path).read_bytes())  # as json.loads reads bytes
    try:
        return Path(path).read_text(encoding)
    except UnicodeDecodeError:
        raise ConfigError(f'{path}: the file is not UTF-8 text. Save it as UTF-8.') from None


def _refuse_a_script(tree: ast.Module, path: str) -> None:
    """Reading it as a config would run its whole training."""
    statements = [each for each in tree.body if isinstance(each, ast.Expr | ast.Assign)]
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ('Runner', 'Runner.from_cfg'):
            raise ConfigError(
                f'{path}, line {node.lineno}: it makes a Runner, so it is a script and no config. '
                "Run it with python, or assign the Runner's arguments at the top level."
            )


class _Files:
    """mmengine reads each file, then works on a temporary copy; this knows whose copy it is."""

    def __init__(self, overrides: Overrides) -> None:
        self._overrides = overrides
        self.current = self._text = ''
        self.usage = Usage()
        self._copies: dict[str, tuple[str, str]] = {}  # each one's original path and text

    def open(self, path: str, mode: str = 'r', **kwargs: Any) -> Any:
        if mode != 'r' or path in self._copies:
            self._copies.setdefault(path, (self.current, self._text))
            return builtins.open(path, mode, **kwargs)
        self.current = path
        text = _decode(path)
        if _is_python(path):
            tree = ast.parse(text, path)
            _refuse_a_script(tree, path)
            text = self._overrides.into_python(text, tree)
            self.usage.add_python(path, text)
        self._text = text
        if not _is_python(path) and '{{' not in text:
            self._parse(text)
        return io.StringIO(text)

    def load(self, path: str) -> Any:
        self.current, self._text = self._copies.get(path, (self.current, self._text))
        return self._parse(Path(path).read_text('utf-8'))

    def _parse(self, text: str) -> Any:
        content = data_files.parse(text, self.current, self._note_repeat)
        if not isinstance(content, dict):
            raise ConfigError(f'{self.current}: the top level must map keys to values.')
        self.usage.add_data(self.current, self._text, content)
        return content

    def _note_repeat(self, key: str) -> None:
        remark = f"{self.current}: '{key}' is given twice, and only the last counts. Remove one."
        if remark not in self.usage.remarks:
            self.usage.remarks.append(remark)


def _locate(path: Path) -> Path:
    if not path.is_file():
        siblings = [each.name for each in path.parent.glob('*') if each.suffix.lower() in SUFFIXES]
        match = nearest(path.name, siblings)
        hint = f" Did you mean '{path.with_name(match)}'?" if match else ''
        raise ConfigError(f'{path}: no such config file.{hint}')
    if path.suffix.lower() not in SUFFIXES:
        raise ConfigError(f"{path}: a config's name must end in {', '.join(SUFFIXES)}.")
    return path


def _explain(error: Exception, path: str, current: str) -> ConfigError:
    """Whatever fails while a config is read is that config's mistake."""
    if isinstance(error, SyntaxError):
        line = f', line {error.lineno}' if error.lineno else ''
        return ConfigError(f'{error.filename or current}{line}: syntax error: {error.msg}.')
    if isinstance(error, json.JSONDecodeError | yaml.MarkedYAMLError):
        return ConfigError(f'{current}, {data_files.explain(error)}')
    if isinstance(error, RecursionError):
        return ConfigError(f'{path}: it is nested too deeply, or its _base_ files form a loop.')
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == '<module>']
    place = f'{frames[0].filename}, line {frames[0].lineno}' if frames else path
    if isinstance(error, FileNotFoundError) and not frames:
        place += ': _base_'
    return ConfigError(redact_text(f'{place}: {type(error).__name__}: {error}'))


def _is_lazy(text: str) -> bool:
    """Whether it is in mmengine's pure-Python style. Other configs run their imports at once."""
    return bool(re.search(r'^\s*(with\s+read_base\s*\(|from\s+\.)', text, re.MULTILINE))


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> RunConfig:
    """Load a config file, and import its `custom_imports`.

    Args:
        path: A Python, JSON or YAML file.
        overrides: Changes in the form of `--cfg-options`, such as 'train_cfg.max_epochs=2'.

    Raises:
        ConfigError: If the file cannot be read, or an override does not fit it.

    Example:
        >>> Runner.from_cfg(load_config('config.py', ['train_cfg.max_epochs=2'])).train()
    """
    name = str(_locate(Path(path).expanduser()))
    for folder in (os.getcwd(), os.path.dirname(os.path.abspath(name))):
        if folder not in sys.path:
            sys.path.append(folder)
    changes = Overrides(overrides, name)
    reader = _Files(changes)
    try:
        lazy = _is_python(name) and _is_lazy(_decode(name))
        with config_reading(reader.open, reader.load):
            loaded = Config.fromfile(name, import_custom_modules=False, lazy_import=lazy)
        settings = copy_tree(loaded)
    except ConfigError:
        raise
    except Exception as error:
        raise _explain(error, name, reader.current) from None
    changes.apply(settings)
    import_custom_modules(settings, name)
    return RunConfig(settings, cfg_text=loaded.text, filename=name).with_usage(reader.usage)


def import_custom_modules(settings: Mapping[str, Any], source: str) -> None:
    cfg = settings.get('custom_imports') or {'imports': []}
    if not isinstance(cfg, Mapping) or 'imports' not in cfg:
        raise ConfigError(f"{source}: custom_imports: write it as dict(imports=['my_module']).")
    names = [cfg['imports']] if isinstance(cfg['imports'], str) else cfg['imports']
    for name in names:
        try:
            import_module(name)
        except SyntaxError as error:
            raise _explain(error, source, source) from None
        except ImportError as error:
            if not cfg.get('allow_failed_imports'):
                raise ConfigError(
                    f"{source}: custom_imports: cannot import '{name}': "
                    f'{type(error).__name__}: {error}'
                ) from None
