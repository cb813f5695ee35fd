"""A loss that learns: class centres, a temperature, running counts."""

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import nn

from runner_pkg.loops.train_module import TrainModule

# Marks the optimizer's groups that we have added for the loss.
LOSS_GROUP = 'of_loss'


def loss_parameters(train_module: TrainModule) -> dict[str, nn.Parameter]:
    """Those that need a gradient, less any that the loss shares with the model."""
    if not isinstance(train_module.loss, nn.Module):
        return {}
    models = set(train_module.module.parameters())
    named = train_module.loss.named_parameters()
    return {name: each for name, each in named if each.requires_grad and each not in models}


def loss_parameters_in(wrapper: OptimWrapper, train_module: TrainModule) -> list[nn.Parameter]:
    held = {each for group in wrapper.optimizer.param_groups for each in group['params']}
    return [parameter for parameter in loss_parameters(train_module).values() if parameter in held]


def loss_state(train_module: TrainModule) -> dict[str, Any]:
    """The loss's state dict, less what is a setting or belongs to the model.

    torch's own losses keep `weight` and `pos_weight` as buffers. Those come from the config, and
    a checkpoint must not put old ones back.
    """
    if not isinstance(train_module.loss, nn.Module):
        return {}
    left_out: list[torch.Tensor | None] = [
        *train_module.module.parameters(),
        *train_module.module.buffers(),
    ]
    for module in train_module.loss.modules():
        if any(kind.__module__ == nn.MSELoss.__module__ for kind in type(module).__mro__):
            buffers = dict(module.named_buffers(recurse=False))
            left_out += [buffers.get('weight'), buffers.get('pos_weight')]
    ids = set(map(id, left_out))
    state = train_module.loss.state_dict(keep_vars=True)
    return {key: value for key, value in state.items() if id(value) not in ids}


def load_loss_state(
    train_module: TrainModule, state: Mapping[str, Any], wanted: Mapping[str, Any]
) -> list[str]:
    """Load those of `wanted` that `state` has in the same shape, and return the rest."""
    fitting = {
        key: state[key]
        for key, own in wanted.items()
        if key in state and getattr(state[key], 'shape', None) == getattr(own, 'shape', None)
    }
    if fitting and isinstance(train_module.loss, nn.Module):
        train_module.loss.load_state_dict(fitting, strict=False)
    return [key for key in wanted if key not in fitting]
