"""Objects that a config names by their import path."""

from importlib import import_module
from typing import Any

from runner_pkg.errors import ConfigError, suggest


def imported(argument: str, path: str) -> Any:
    """The object at `path`, which was given as `argument`."""
    module_name, _, name = path.rpartition('.')
    if not module_name:
        raise ConfigError(f"{argument} must be a full path such as 'package.name', not {path!r}.")
    try:
        module = import_module(module_name)
    except ImportError as error:
        raise ConfigError(
            f'{argument}: cannot import {module_name!r}: {error}. Install it, or fix the name.'
        ) from error
    if not hasattr(module, name):
        raise ConfigError(f'{argument}: {module_name} has no {name!r}.{suggest(name, dir(module))}')
    return getattr(module, name)
