"""Fitting a newly built model to a checkpoint of its own run, in which it has changed."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

from runner_pkg.compat.modules import declares_buffer
from runner_pkg.data.batches import digest_of
from runner_pkg.errors import CheckpointError, InputError, a_few
from runner_pkg.state.plain import Flattener


def layout_of(model: nn.Module) -> str:
    """Equal for two models with the same names and shapes."""
    state = model.state_dict()
    # Flattening notes the classes of the model's extra state, which `revive` may then make again.
    Flattener()({k: v for k, v in state.items() if not isinstance(v, torch.Tensor)})
    shapes = {
        key: tuple(each.shape)
        if isinstance(each, torch.Tensor) and not nn.parameter.is_lazy(each)
        else None
        for key, each in state.items()
    }
    return digest_of(repr(shapes))


def make_room(model: nn.Module, weights: Mapping[str, Any], device: torch.device) -> None:
    """Resize the model's tensors, and add those that a layer lacks. A layer cannot be added."""
    pruned = {f'{name}_orig' for name in pruned_in(weights)}
    for key, saved in weights.items():
        path, _, name = key.rpartition('.')
        with suppress(AttributeError, KeyError):
            if isinstance(saved, torch.Tensor):
                layer = model.get_submodule(path)
                if key in pruned and not hasattr(layer, name):
                    prune.identity(layer, name.removesuffix('_orig'))  # type: ignore[no-untyped-call]
                _fit(layer, name, saved, device)


def classes_in(model: nn.Module) -> dict[str, type]:
    return {path: type(layer) for path, layer in model.named_modules()}


def replaced_in(model: nn.Module, as_built: Mapping[str, type]) -> dict[str, str]:
    """The class of each layer that has become another: by its class, or by gaining sublayers."""
    parents = {path.rpartition('.')[0] for path in as_built}
    return {
        path: type(layer).__name__
        for path, layer in model.named_modules()
        if path in as_built
        and (type(layer) is not as_built[path] or (path not in parents and [*layer.children()]))
    }


def refuse_other_layers(
    model: nn.Module, weights: Mapping[str, Any], replaced: Mapping[str, str], source: str
) -> None:
    """A replaced layer whose weights all have their place, as when a norm was frozen, may pass."""
    unplaced = sorted(weights.keys() - model.state_dict().keys())
    for path, kind in replaced.items():
        if keys := [key for key in unplaced if key.startswith(f'{path}.')]:
            raise InputError(
                f"{source} has '{keys[0]}', since training has replaced the layer '{path}' by "
                f'a new {kind}. Make the same change where the model is built, or it would '
                'compute something else.'
            )


def go_back_to(model: nn.Module, weights: Mapping[str, Any], device: torch.device) -> None:
    """Fit the model to earlier weights of its run, or raise before anything has changed."""
    own = model.state_dict()
    pruned = [name for name in pruned_in(own) if name in weights]
    undone = {name + suffix for name in pruned for suffix in ('_orig', '_mask')}
    if gained := [key for key in own if key not in weights and key not in undone]:
        raise CheckpointError(f'the model has gained {a_few(gained)} since then.')
    for path, _, name in (key.rpartition('.') for key in pruned):
        prune.remove(model.get_submodule(path), name)  # type: ignore[no-untyped-call]
    make_room(model, weights, device)


def pruned_in(keys: Collection[str]) -> list[str]:
    """The weights that torch's pruning has split into `_orig` and `_mask`."""
    names = (key.removesuffix('_orig') for key in keys if str(key).endswith('_orig'))
    return [name for name in names if f'{name}_mask' in keys]


def pruned_alike(weights: Mapping[str, Any], own: Collection[str]) -> Mapping[str, Any]:
    """For a model with the keys `own`. One that is pruned keeps its mask."""
    found = dict(weights)
    for name in pruned_in(weights):
        if name in own:
            found[name] = found.pop(f'{name}_orig') * found.pop(f'{name}_mask')
    for name in pruned_in(own):
        if name in found:
            found[f'{name}_orig'] = found.pop(name)
    return weights if found.keys() == weights.keys() else found


def _fit(layer: nn.Module, name: str, saved: torch.Tensor, device: torch.device) -> None:
    own = getattr(layer, name, None)
    if isinstance(own, torch.Tensor):
        if not nn.parameter.is_lazy(own) and (own.shape, own.dtype) != (saved.shape, saved.dtype):
            own.data, own.grad = torch.empty_like(saved, device=own.device), None
    elif own is None and (declares_buffer(layer, name) or not hasattr(layer, name)):
        layer.register_buffer(name, torch.empty_like(saved, device=device))
    elif own is None and saved.is_floating_point():
        setattr(layer, name, nn.Parameter(torch.empty_like(saved, device=device)))
