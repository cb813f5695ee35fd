"""Whether a file's weights fit a model well enough to be what the user meant."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import nn

from runner_pkg.compat.modules import state_with_variables
from runner_pkg.errors import InputError, a_few

_LEAST_SHARE = 1 / 3  # of the tensors, of either the file or the model


@dataclass(frozen=True)
class Fit:
    """The keys of a file and a model, by what a load would make of them."""

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]

    def differences(self) -> list[str]:
        groups = {
            'missing from the file': self.missing,
            'unexpected in the file': self.unexpected,
            'mismatched in shape, and left fresh': self.mismatched,
        }
        return [f'{len(keys)} {what}: {a_few(keys)}' for what, keys in groups.items() if keys]


def refuse_untied(model: nn.Module, weights: Mapping[str, Any], source: str) -> None:
    first: dict[int, str] = {}
    for key, own in state_with_variables(model).items():
        if isinstance(own, nn.Parameter) and isinstance(weights.get(key), torch.Tensor):
            other = first.setdefault(id(own), key)
            if other != key and not _are_equal(weights[other], weights[key]):
                raise InputError(
                    f'load_from: {source} has different weights for {other} and {key}, which the '
                    f"model ties. Untie them, or drop one with load_keys=dict(skip=['{key}'])."
                )


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    is_a_shard = hasattr(first, 'to_local') or first.is_meta
    return is_a_shard or torch.equal(first.nan_to_num(), second.to(first).nan_to_num())


def refuse_random_weights(
    fit: Fit, model: nn.Module, weights: Mapping[str, Any], source: str, frozen: Collection[str]
) -> None:
    """For a run that trains. A new head is allowed, and so is a file with only some parts."""
    own, fresh = model.state_dict(), [*fit.missing, *fit.mismatched]
    old, new, count = _best_renaming(fit, own, weights)
    unused = len(fit.unexpected) + len(fit.mismatched)
    is_too_little = len(fit.loaded) < _LEAST_SHARE * (len(fit.loaded) + min(len(fresh), unused))
    fixed = [key for key in fresh if key in frozen]
    if fixed:
        problem = f'would leave {a_few(fixed)} as built, and freeze then keeps them so'
    elif is_too_little or count > len(fit.loaded):
        problem = f'has only {len(fit.loaded)} tensors that fit the model'
    else:
        return
    advice = skipping_advice(fixed or fresh)
    if count:
        advice = f'With load_keys=dict(rename={{{old!r}: {new!r}}}), {count} more would fit.'
    raise InputError(f'load_from: {source} {problem} ({"; ".join(fit.differences())}). {advice}')


def skipping_advice(keys: list[str]) -> str:
    return f'If they should stay as built, set load_keys=dict(skip=[{_common_path(keys)!r}]).'


def renaming_advice(fit: Fit, model: nn.Module, weights: Mapping[str, Any]) -> str:
    old, new, count = _best_renaming(fit, model.state_dict(), weights)
    return f' With load_keys=dict(rename={{{old!r}: {new!r}}}), {count} would fit.' if count else ''


def _best_renaming(
    fit: Fit, own: Mapping[str, Any], weights: Mapping[str, Any]
) -> tuple[str, str, int]:
    """The beginning of the file's keys, what to put in its place, and how many would then fit."""
    prefixes: dict[object, list[str]] = defaultdict(list)
    for key in fit.missing:
        if not nn.parameter.is_lazy(own[key]):
            for prefix, rest in _splits(key):
                prefixes[rest, getattr(own[key], 'shape', None)].append(prefix)
    votes = Counter[tuple[str, str]]()
    for key in fit.unexpected:
        for prefix, rest in _splits(str(key)):
            # A short ending such as `bias` fits every layer, and says nothing in a large model.
            candidates = prefixes.get((rest, getattr(weights.get(key), 'shape', None)), [])
            votes.update((prefix, other) for other in candidates[:8])
    (old, new), count = max(votes.items(), key=lambda vote: vote[1], default=(('', ''), 0))
    return old, new, count


def _splits(key: str) -> list[tuple[str, str]]:
    cuts = [0, *(place + 1 for place, letter in enumerate(key) if letter == '.')]
    return [(key[:cut], key[cut:]) for cut in cuts]


def _common_path(keys: list[str]) -> str:
    levels = zip(*(key.split('.') for key in keys), strict=False)
    shared = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    return '.'.join(shared) or keys[0].partition('.')[0]
