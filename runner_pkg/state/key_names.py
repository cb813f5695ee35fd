"""Matching a file's keys to a model's, where the two name the same weights differently."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

_WRAPPERS = ('module', '_orig_mod', '_checkpoint_wrapped_module')
_OLD_NORM_NAMES = {'gamma': 'weight', 'beta': 'bias'}


def renamed(weights: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """The weights under the model's own keys. One that has no match keeps its key."""
    own = model.state_dict().keys()
    if weights.keys() <= own:
        return dict(weights)
    options = [dict(weights)]
    for prefix in ('module.', '_orig_mod.') * 2:
        options.append({key.removeprefix(prefix): value for key, value in options[-1].items()})
    base = getattr(model, 'base_model_prefix', None)  # transformers' name for the trunk
    if base:
        options.append({f'{base}.{key}': value for key, value in weights.items()})
        options.append({key.removeprefix(f'{base}.'): value for key, value in weights.items()})
    # peft leaves the adapter's name out of the keys that it saves.
    adapter = getattr(model, 'active_adapter', None)
    skipped = (*_WRAPPERS, 'modules_to_save', adapter) if isinstance(adapter, str) else _WRAPPERS
    matched = (_matched(option, own, skipped) for option in options)
    return max(matched, key=lambda option: len(option.keys() & own))


def _matched(
    weights: dict[str, Any], own: Collection[str], skipped: Collection[str]
) -> dict[str, Any]:
    wanted = _by_plain_name([key for key in own if key not in weights], skipped)
    spare = _by_plain_name([key for key in weights if key not in own], skipped)
    names = {key: wanted[plain] for plain, key in spare.items() if plain in wanted}
    return {names.get(key, key): value for key, value in weights.items()}


def _by_plain_name(keys: list[str], skipped: Collection[str]) -> dict[str, str]:
    """Keys that come to the same plain name are left out, and so never guessed at."""
    plain = [_plain_name(str(key), skipped) for key in keys]
    counts = Counter(plain)
    return {name: key for name, key in zip(plain, keys, strict=True) if counts[name] == 1}


def _plain_name(key: str, skipped: Collection[str]) -> str:
    *layers, name = key.split('.')
    if layers and 'norm' in layers[-1].lower():
        name = _OLD_NORM_NAMES.get(name, name)
    plain = '.'.join(part for part in (*layers, name) if part not in skipped)
    return plain.replace('lora_magnitude_vector.weight', 'lora_magnitude_vector')  # peft's name
