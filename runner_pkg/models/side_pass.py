"""Runs the model outside training, leaving no trace in the run."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from runner_pkg.compat.modules import buffer_table, uncompiled
from runner_pkg.data.batches import as_arguments, to_device
from runner_pkg.devices import rng
from runner_pkg.models.feeding import Feeder
from runner_pkg.models.learner import Learner
from runner_pkg.models.modes import evaluating


def bare_model(learner: Learner) -> nn.Module:
    """The user's model, without the wrappers of DDP and torch.compile."""
    return uncompiled(learner.module)


def is_lazy(model: nn.Module) -> bool:
    """Whether the next forward pass would create weights."""
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def require_whole(model: nn.Module) -> None:
    """Refuse a sharded model, whose forward pass on one rank would wait for the others."""
    if any(hasattr(weight, 'to_local') for weight in model.parameters()):
        raise RuntimeError('the model is sharded over ranks. Load a checkpoint in one process.')


def arguments_for(learner: Learner, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments for one bare forward pass on a training batch."""
    batch = copy.deepcopy(batch)  # preprocessors and models may work in place
    preprocessor = getattr(learner.module, 'data_preprocessor', None)
    if preprocessor is not None:
        args, kwargs = as_arguments(preprocessor(batch, False))
        return args, {**kwargs, 'mode': 'tensor'}
    batch = to_device(batch, learner.device)
    return as_arguments(Feeder(learner.module).inputs(batch, own_loss=learner.loss is None))


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Eval mode with no gradients; afterwards the model and the RNGs are as they were."""
    device = next((weight.device for weight in model.parameters()), None)
    with rng.preserved(device), _same_state(model), torch.no_grad(), warnings.catch_warnings():
        # Tracing warns freely, and about a pass that is not the user's.
        warnings.simplefilter('ignore')
        with evaluating(model), torch.compiler.set_stance('force_eager'):
            yield


@contextmanager
def _same_state(model: nn.Module) -> Iterator[None]:
    """Even in eval mode, observers and counters move buffers, and max_norm moves weights."""
    modules = [
        (module, dict(vars(module)), dict(buffer_table(module).items()))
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
        for module, attributes, buffers in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                vars(module).clear()
                vars(module).update(attributes)
                buffer_table(module).update(buffers)
        for tensor, saved in tensors:
            if tensor.shape != saved.shape:
                tensor.data = saved.to(tensor.device)
            else:
                tensor.data.copy_(saved)
