"""Fitting a newly built model to a checkpoint of its own run, in which it has changed."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, filterfalse
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

from runner_pkg.compat.modules import declares_buffer
from runner_pkg.data.batches import digest_of
from runner_pkg.errors import CheckpointError, InputError, a_few
from runner_pkg.state import key_names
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


def add_missing(
    model: nn.Module, weights: Mapping[str, Any], device: torch.device, parameters: Collection[str]
) -> None:
    """The tensors that a layer lacks: as buffers, unless they are among `parameters`."""
    pruned = {f'{name}_orig' for name in pruned_in(weights)}
    for key, layer, name, saved in _places_of(weights, model):
        if getattr(layer, name, None) is not None:
            continue
        with suppress(AttributeError, KeyError):
            if key in pruned:
                prune.identity(layer, name.removesuffix('_orig'))  # type: ignore[no-untyped-call]
            elif declares_buffer(layer, name) or not (hasattr(layer, name) or key in parameters):
                layer.register_buffer(name, torch.empty_like(saved, device=device))
            else:
                empty = torch.empty_like(saved, device=device)
                setattr(layer, name, nn.Parameter(empty, empty.is_floating_point()))


def make_room(model: nn.Module, weights: Mapping[str, Any], device: torch.device) -> None:
    """Resize the model's tensors, and add those that a layer lacks. A layer cannot be added."""
    add_missing(model, weights, device, ())
    for _, layer, name, saved in _places_of(weights, model):
        own = getattr(layer, name, None)
        if not isinstance(own, torch.Tensor) or nn.parameter.is_lazy(own):
            continue
        if (own.shape, own.dtype) != (saved.shape, saved.dtype):
            own.data, own.grad = torch.empty_like(saved, device=own.device), None


def _places_of(
    weights: Mapping[str, Any], model: nn.Module
) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    """The key, the layer, the name and the value of each tensor whose layer is there."""
    layers = dict(model.named_modules(remove_duplicate=False))
    for key, saved in weights.items():
        path, _, name = key.rpartition('.')
        if isinstance(saved, torch.Tensor) and path in layers:
            yield key, layers[path], name, saved


def classes_in(model: nn.Module) -> dict[str, type]:
    return {path: type(layer) for path, layer in model.named_modules()}


def replaced_in(model: nn.Module, as_built: Mapping[str, type]) -> dict[str, str]:
    """The class of each layer that has been given another."""
    layers = classes_in(model).items()
    return {path: kind.__name__ for path, kind in layers if as_built.get(path, kind) is not kind}


def _unplaced(weights: Mapping[str, Any], model: nn.Module) -> list[str]:
    return sorted(key_names.renamed(weights, model).keys() - model.state_dict().keys())


def refuse_other_layers(
    model: nn.Module, weights: Mapping[str, Any], replaced: Mapping[str, str], source: str
) -> None:
    """A replaced layer whose weights all have their place, as when a norm was frozen, may pass."""
    unplaced = _unplaced(weights, model)
    for path, kind in replaced.items():
        if keys := [key for key in unplaced if key.startswith(f'{path}.')]:
            raise InputError(
                f"{source} has '{keys[0]}', since training has replaced the layer '{path}' by "
                f'a new {kind}. Make the same change where the model is built, or it would '
                'compute something else.'
            )


def refuse_added_layers(
    model: nn.Module, weights: Mapping[str, Any], skips: Callable[[str], bool], source: str
) -> None:
    """After `make_room`. Nothing says whether such a layer served training alone."""
    if added := list(filterfalse(skips, _unplaced(weights, model))):
        layers = classes_in(model)
        paths = (accumulate(key.split('.'), '{}.{}'.format) for key in added)
        new = dict.fromkeys(next(filterfalse(layers.__contains__, path)) for path in paths)
        raise InputError(
            f'{source} has {a_few(list(new))}, which training added. Make the same change where '
            f'the model is built; or if the model computes the same without, set '
            f'load_keys=dict(skip={list(new)}).'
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
