"""Runs the model outside training, leaving no trace in the run."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from runner_pkg.data.batches import forward_arguments
from runner_pkg.devices import rng
from runner_pkg.distributed.wrappers import unwrap
from runner_pkg.hooks.base import RunnerLike


def bare_model(runner: RunnerLike) -> nn.Module:
    """The user's model, without the wrappers of DDP and torch.compile."""
    model = unwrap(runner.model)
    bare: nn.Module = getattr(model, '_orig_mod', model)
    return bare


def is_lazy(model: nn.Module) -> bool:
    """Whether the next forward pass would create weights."""
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def require_whole(model: nn.Module) -> None:
    """Refuse a sharded model, whose forward pass on one rank would wait for the others."""
    if any(hasattr(weight, 'to_local') for weight in model.parameters()):
        raise RuntimeError('the model is sharded over ranks. Load a checkpoint in one process.')


def arguments_for(runner: RunnerLike, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments from a copy of `batch`, as preprocessors and models may work in place."""
    return forward_arguments(runner, copy.deepcopy(batch))


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Eval mode with no gradients; afterwards the model and the RNGs are as they were."""
    device = next((weight.device for weight in model.parameters()), None)
    with rng.preserved(device), _same_state(model), torch.no_grad(), warnings.catch_warnings():
        # Tracing warns freely, and about a pass that is not the user's.
        warnings.simplefilter('ignore')
        model.eval()
        with torch.compiler.set_stance('force_eager'):
            yield


@contextmanager
def _same_state(model: nn.Module) -> Iterator[None]:
    """Even in eval mode, observers and counters move buffers, and max_norm moves weights."""
    modules = [
        (module, module.training, dict(vars(module)), dict(module._buffers.items()))
        for module in model.modules()
    ]
    tensors = [
        (tensor, tensor.detach().to('cpu', copy=True))
        for tensor in (*model.parameters(), *model.buffers())
        if not hasattr(tensor, 'to_local')
    ]
    try:
        yield
    finally:
        # A model's own train() may do more than set flags, such as freeze a stage.
        model.train(modules[0][1])
        for module, training, attributes, buffers in modules:
            module.training = training
            if not isinstance(module, torch.jit.ScriptModule):
                vars(module).clear()
                vars(module).update(attributes)
                module._buffers.update(buffers)
        for tensor, saved in tensors:
            if tensor.shape != saved.shape:
                tensor.data = saved.to(tensor.device)
            else:
                tensor.data.copy_(saved)
