"""Giving the user what `tune` has kept: a config that inherits theirs, or lines to change."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner_pkg.analysis.for_code import CALLS
from runner_pkg.config.load import load_config
from runner_pkg.config.overrides import put
from runner_pkg.config.text import copy_tree, loads_back, to_python
from runner_pkg.errors import RunError

HEADER = '# Written by runner-pkg tune.'


def lines_to_change(options: Mapping[str, Any], places: Mapping[str, str]) -> list[str]:
    """Of a script. `places` have the `file:line` for the first part of each key."""
    arguments: dict[str, list[str]] = {}
    lines = []
    for key, value in options.items():
        part, _, name = key.partition('.')
        if key not in CALLS:
            arguments.setdefault(part, []).append(f'{name.rpartition(".")[2]}={value}')
        elif key == 'env_cfg.num_threads' and places.get(part):
            lines.append(f'{_short(places[part])}: write {CALLS[key].format(value)}')
        else:
            lines.append(f'At the start: {CALLS[key].format(value)}')
    kinds = {'train_dataloader': 'DataLoader', 'optim_wrapper': 'optimizer'}
    for part, given in arguments.items():
        lines.append(f'{_short(places[part])}: give the {kinds[part]} {", ".join(given)}')
    return lines


def _short(place: str) -> str:
    relative = os.path.relpath(place)
    return place if relative.startswith('..') else relative


def tuned_config(path: str, overrides: Sequence[str], kept: Mapping[str, Any], output: Path) -> str:
    """Inherits the user's config. It repeats their overrides, since the trials ran with them."""
    base = copy_tree(load_config(path))
    tuned = copy_tree(load_config(path, overrides) if overrides else base)
    for key, value in kept.items():
        put(tuned, key.split('.'), value)
    relative = os.path.relpath(Path(path).resolve(), output.resolve().parent)
    text = to_python({'_base_': relative, **_changed(base, tuned)})
    if not loads_back(text):
        options = shlex.join([*overrides, *(f'{key}={value}' for key, value in kept.items())])
        raise RunError(
            f'{output} cannot be written, because a setting that changed holds a Python object. '
            f'Train with --cfg-options {options}'
        )
    return f'{HEADER}\n{text}'


def _changed(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """What a config that inherits `old` must say to become `new`."""
    changed = {}
    for key, value in new.items():
        # Compared as text: a lambda differs from itself in each load, and a tensor has no `==`
        # that gives one answer.
        if key in old and to_python({key: old[key]}) == to_python({key: value}):
            continue
        if key not in old or not isinstance(value, dict):
            changed[key] = value
        elif isinstance(old[key], dict) and old[key].keys() <= value.keys():
            changed[key] = _changed(old[key], value)
        else:
            changed[key] = {'_delete_': True, **value}
    return changed
