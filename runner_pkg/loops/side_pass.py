"""Runs the model outside training, leaving no trace in the run."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from runner_pkg.compat.modules import uncompiled
from runner_pkg.data.batches import as_arguments, to_device
from runner_pkg.logs import logbook
from runner_pkg.loops.feeding import Feeder
from runner_pkg.loops.modes import evaluating
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.snapshot.snapshot import restoring, snapshot_of

_LIBRARIES = ('torch.nn.', 'transformers.')
_SMALL = 1 << 16  # numbers in a weight


def bare_model(train_module: TrainModule) -> nn.Module:
    """The user's model, without the wrappers of DDP and torch.compile."""
    return uncompiled(train_module.module)


def is_lazy(model: nn.Module) -> bool:
    """Whether the next forward pass would create weights."""
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def require_whole(model: nn.Module) -> None:
    """Refuse a sharded model, whose forward pass on one rank would wait for the others."""
    if any(hasattr(weight, 'to_local') for weight in model.parameters()):
        raise RuntimeError('the model is sharded over ranks. Load a checkpoint in one process.')


def arguments_for(train_module: TrainModule, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments for one bare forward pass on a training batch."""
    batch = copy.deepcopy(batch)  # preprocessors and models may work in place
    preprocessor = getattr(train_module.module, 'data_preprocessor', None)
    if preprocessor is not None:
        args, kwargs = as_arguments(preprocessor(batch, False))
        return args, {**kwargs, 'mode': 'tensor'}
    batch = to_device(batch, train_module.device)
    return as_arguments(
        Feeder(train_module.module).inputs(batch, own_loss=train_module.loss is None)
    )


@contextmanager
def undisturbed(
    model: nn.Module, *others: object, device: torch.device | None = None, is_own_step: bool = False
) -> Iterator[None]:
    """Eval mode with no gradients; afterwards the model, `others` and the RNGs are as before.

    The trials of a step may meet a model that fills the host too, so they copy fewer weights.
    """
    device = device or next((weight.device for weight in model.parameters()), torch.device('cpu'))
    fixed = _fixed_weights(model) if is_own_step else []
    # Even in eval mode, observers and counters move buffers, and max_norm moves weights.
    with (
        restoring(snapshot_of(model, *others, device=device, weights=fixed.copy)),
        logbook.muted(),
        torch.no_grad(),
        warnings.catch_warnings(),
    ):
        # Tracing warns freely, and about a pass that is not the user's.
        warnings.simplefilter('ignore')
        with evaluating(model), torch.compiler.set_stance('force_eager'):
            yield


def _fixed_weights(model: nn.Module) -> list[nn.Parameter]:
    """The large weights of torch's and transformers' layers, to which a pass does not write."""
    layers = (layer for layer in model.modules() if type(layer).__module__.startswith(_LIBRARIES))
    weights = (
        weight
        for layer in layers
        if not getattr(layer, 'max_norm', None)
        for weight in layer.parameters(recurse=False)
    )
    return [w for w in weights if not nn.parameter.is_lazy(w) and w.numel() > _SMALL]
