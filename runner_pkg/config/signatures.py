"""Checking a `dict(type=..., ...)` against the class that it names."""

import inspect
import sysconfig
import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mmengine.registry import Registry

from runner_pkg import registry
from runner_pkg.config.overrides import walk
from runner_pkg.errors import ConfigError, InputError, nearest, suggest
from runner_pkg.logs.redact import redact_text


class Located(ConfigError):
    """A config error that already says where it is."""


def mistake(source: str, path: str, message: object) -> Located:
    return Located(redact_text(': '.join(filter(None, [source, path, str(message)]))))


def arguments_of(target: Any) -> tuple[dict[str, inspect.Parameter] | None, list[str]]:
    """What `target` accepts, or None if that is open, and what it requires."""
    try:
        parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):
        return None, []
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    required = [name for name, parameter in named.items() if parameter.default is parameter.empty]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None, required
    return named, required


def arguments_in(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """What a `dict(type=...)` passes to the class that it names."""
    return {key: value for key, value in cfg.items() if key not in ('type', '_scope_')}


def check_arguments(target: Any, given: Mapping[str, Any], supplied: Collection[str] = ()) -> None:
    """`supplied` are the keys that the runner reads or fills in itself."""
    accepted, required = arguments_of(target)
    name = getattr(target, '__name__', str(target))
    for key, value in given.items():
        if accepted is None or key in supplied or key in ('type', '_scope_', '_delete_'):
            continue
        if key not in accepted:
            choices = {*accepted, *supplied}
            raise ConfigError(f"{name} has no argument '{key}'.{suggest(key, choices)}")
        if isinstance(value, str) and _is_flag(accepted[key]):
            raise ConfigError(f'{key} must be True or False, not the text {value!r}.')
    for key in required:
        if key not in given and key not in supplied:
            raise ConfigError(f"{name} needs the argument '{key}'.")


def _is_flag(parameter: inspect.Parameter) -> bool:
    return parameter.annotation in (bool, 'bool', bool | None, 'bool | None')


def find_class(kind: Registry, cfg: Any, fallback: Any = None) -> Any:
    """The class that a config dict names; `fallback` is a module to look in last."""
    if 'type' not in cfg:
        near = nearest('type', cfg)
        typo = f" Is '{near}' meant to be it?" if near else ''
        raise ConfigError(f"'type' is missing.{typo}")
    name, scope = cfg['type'], cfg.get('_scope_')
    try:
        found = registry.lookup(kind, name, scope)
    except (ImportError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error, RuntimeError) else error
        raise ConfigError(f"cannot import '{name}': {type(cause).__name__}: {cause}") from None
    found = found or getattr(fallback, str(name), None)
    if found is None:
        names = registry.known_names(kind, scope)
        names |= {each for each in dir(fallback) if each[0].isupper()}
        hint = suggest(name, names) or ' If it is yours, list its module in custom_imports.'
        raise ConfigError(f"there is no {kind.name} '{name}'.{hint}")
    return found


_LIBRARIES = ('/mmengine/', '/torch/', '/runner_pkg/')


def _is_library(filename: str) -> bool:
    stdlib = filename.startswith(sysconfig.get_paths()['stdlib']) and '-packages' not in filename
    return stdlib or filename.startswith('<frozen') or any(part in filename for part in _LIBRARIES)


@contextmanager
def located(source: str, path: str, cfg: Any = None) -> Iterator[None]:
    """Say where in the config a failure lies. One in the user's own code keeps its traceback."""
    try:
        yield
    except Located:
        raise
    except InputError as error:
        own_path = str(error).startswith(path) and path
        raise mistake(source, '' if own_path else path, error) from None
    except (TypeError, ValueError, KeyError, AssertionError, OSError, ImportError) as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if frames[-1].f_code.co_name == 'build_from_cfg':
            raise _nested_mistake(source, path, cfg, frames[-1].f_locals, error) from None
        if all(_is_library(frame.f_code.co_filename) for frame in frames):
            raise mistake(source, path, str(error) or type(error).__name__) from error
        raise


def _nested_mistake(
    source: str, path: str, cfg: Any, scope: Mapping[str, Any], error: Exception
) -> Located:
    """mmengine's builder refused a part inside a part. Its variables say which."""
    name, target = scope.get('obj_type'), scope.get('obj_cls')
    names = (name, str(name).removeprefix(f'{registry.SCOPE}.'))
    places = [p for p, v in walk(cfg, path) if isinstance(v, Mapping) and v.get('type') in names]
    message = str(error)
    if not isinstance(scope.get('cfg'), Mapping):
        message += (
            '. A class that builds its own parts gets them as dicts if it is registered, or '
            'annotates those arguments as dict.'
        )
    elif target is None and isinstance(name, str):
        kind = scope['registry']
        known = {
            key for each in (kind, kind.parent) if each is not None for key in each.module_dict
        }
        message = f"there is no {kind.name} '{name}'.{suggest(name, known)}"
    elif target is not None:
        try:
            check_arguments(target, scope['args'])
        except ConfigError as better:
            message = str(better)
    return mistake(source, places[0] if places else path, message)
