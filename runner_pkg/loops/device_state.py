"""State that a device's libraries keep to themselves, and that training must not depend on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from runner_pkg.distributed.device import Device
from runner_pkg.loops.train_module import TrainModule


@contextmanager
def owning_gradients(train_module: TrainModule) -> Iterator[None]:
    """For compiled code whose gradients add up over several passes.

    A CUDA graph writes each pass's gradient to the same memory, and an empty `.grad` would take
    that memory over. Zeroed gradients would do too, but unused weights would then decay.
    """

    def copied(weight: nn.Parameter, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient.clone() if gradient is not None and weight.grad is None else None

    with ExitStack() as stack:
        for weight in train_module.parameters():
            if weight.requires_grad and not nn.parameter.is_lazy(weight):
                stack.enter_context(weight.register_hook(partial(copied, weight)))  # type: ignore[no-untyped-call]
        yield


@contextmanager
def reseeding_recurrent_layers(train_module: TrainModule, *, wanted: bool) -> Iterator[None]:
    """cuDNN keeps their dropout's state outside the generator, where no checkpoint can reach it.
    Setting the generator has that state drawn from it anew."""
    device = Device(train_module.device)
    with ExitStack() as stack:
        for layer in train_module.layers() if wanted and not device.is_host else ():
            if isinstance(layer, nn.RNNBase) and layer.dropout:
                stack.enter_context(layer.register_forward_pre_hook(partial(_reseed, device)))
        yield


def _reseed(device: Device, layer: nn.Module, _: object) -> None:
    if layer.training and not device.is_capturing and (state := device.rng_state()) is not None:
        device.set_rng_state(state)
