"""Training and eval mode."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import nn

from runner_pkg.compat.modules import BatchNorm


@contextmanager
def evaluating(model: object) -> Iterator[None]:
    """Eval mode for a while. Afterwards each layer is in the mode that it was in."""
    if not isinstance(model, nn.Module):
        yield
        return
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        # A model's own train() may do more than set flags, such as freeze a stage.
        model.train(modes[0][1])
        for module, training in modes:
            module.training = training


@contextmanager
def noting_use_of_mode(
    part: nn.Module, device: torch.device, note: Callable[[], None]
) -> Iterator[None]:
    """Calls `note` when a layer of `part` draws random numbers or takes a batch's statistics."""
    before: list[list[torch.Tensor]] = []  # for each call that is under way; empty for inner ones

    def generators() -> list[torch.Tensor]:
        if device.type == 'cpu':
            return [torch.get_rng_state()]
        return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]

    def enter(layer: nn.Module, _: object) -> None:
        before.append([] if before else generators())
        if isinstance(layer, BatchNorm):
            note()

    def leave(*_: object) -> None:
        states = before.pop()
        if states and not all(map(torch.equal, states, generators())):
            note()

    with ExitStack() as stack:
        for layer in part.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(layer.register_forward_hook(leave, always_call=True))
        yield


@dataclass(frozen=True)
class Modes:
    """What becomes of the parts of a model that were in eval mode before training, by their paths.

    They are `kept` so. But some libraries hand over every model in eval mode, and such a part is
    `switched` to training mode if it has something to train.
    """

    kept: list[str] = field(default_factory=list)
    switched: list[str] = field(default_factory=list)


# An evaluation leaves a whole model in eval mode, and a later Runner must still know its parts.
_seen: WeakKeyDictionary[nn.Module, Modes] = WeakKeyDictionary()


def modes_of(model: nn.Module) -> Modes:
    if model.training:
        _seen[model] = Modes()
        _sort_parts(model, '', _seen[model])
    return _seen.get(model, Modes())


def _sort_parts(model: nn.Module, path: str, modes: Modes) -> None:
    if _is_of(model, 'peft'):  # its frozen base arrives in eval mode
        return
    for name, child in model.named_children():
        if child.training:
            _sort_parts(child, f'{path}{name}.', modes)
        elif 'train' not in vars(child):  # else `freeze` sees to it
            learns = any(each.requires_grad for each in child.parameters())
            if learns and _is_of(child, 'transformers', 'diffusers', 'peft'):
                modes.switched.append(path + name)
            else:
                modes.kept.append(path + name)


def _is_of(module: nn.Module, *packages: str) -> bool:
    return any(kind.__module__.partition('.')[0] in packages for kind in type(module).__mro__)
