"""Entries of `paramwise_cfg.custom_keys` that do nothing, or undo another setting."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from runner_pkg.compat.modules import NORM_LAYERS
from runner_pkg.errors import a_few, suggest
from runner_pkg.loops.train_module import TrainModule


def check_custom_keys(cfg: object, train_module: TrainModule) -> tuple[list[str], list[str]]:
    """What to say of the keys that match nothing, and of those that undo `norm_decay_mult`.

    mmengine gives a parameter the longest key that is a part of its path, and no other rule.
    """
    if not isinstance(cfg, Mapping) or cfg.get('constructor') or not cfg.get('paramwise_cfg'):
        return [], []
    rules: Mapping[str, Any] = cfg['paramwise_cfg']
    keys = sorted(sorted(rules.get('custom_keys') or ()), key=len, reverse=True)
    decays = isinstance(cfg.get('optimizer'), Mapping) and cfg['optimizer'].get('weight_decay')
    layers = dict(train_module.module.named_modules(remove_duplicate=False))
    if isinstance(train_module.loss, nn.Module):
        layers.update(train_module.loss.named_modules(prefix='loss'))
    matched: set[str] = set()
    decayed_norms: dict[str, list[str]] = {}
    for path, layer in layers.items():
        for name, parameter in layer.named_parameters(recurse=False):
            matching = [key for key in keys if key in f'{path}.{name}']
            matched.update(matching)
            if matching and parameter.requires_grad and isinstance(layer, NORM_LAYERS):
                decayed_norms.setdefault(matching[0], []).append(f'{path}.{name}')
    warnings: list[str] = []
    idle = [
        f"custom_keys: no parameter has '{key}' in its path.{suggest(key, filter(None, layers))}"
        for key in keys
        if key not in matched
    ]
    wanted = rules.get('norm_decay_mult')
    for key, paths in decayed_norms.items() if decays and wanted not in (None, 1) else ():
        if 'decay_mult' not in rules['custom_keys'][key]:
            warnings.append(
                f"custom_keys: '{key}' cancels norm_decay_mult for {a_few(paths)}. Give each such "
                f'path a key of its own, with decay_mult={wanted}.'
            )
    return idle, warnings
