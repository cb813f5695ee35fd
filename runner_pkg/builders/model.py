"""The model and the loss, on their device."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from mmengine.logging import MMLogger
from mmengine.model import is_model_wrapper
from torch import nn

from runner_pkg.builders.optim import has_several_optimizers, optimizers_in
from runner_pkg.compat import private
from runner_pkg.compat.deferred import Tape
from runner_pkg.compat.modules import keep_in_eval_mode
from runner_pkg.config.settings import Settings
from runner_pkg.config.signatures import find_class, located, mistake
from runner_pkg.distributed import fsdp, rng, wrappers
from runner_pkg.distributed.batch_norm import unsynchronised
from runner_pkg.errors import ConfigError
from runner_pkg.loops.patterns import matching
from runner_pkg.loops.preparation import initialise
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.registry import MODELS, resolved

Builder = Callable[[Any], Any]


def build_module(cfg: Any) -> Any:
    """From our registries, or by its name in torch.nn. An object stands for itself."""
    if not isinstance(cfg, Mapping):
        return cfg
    return MODELS.build(resolved(MODELS, {**cfg, 'type': find_class(MODELS, cfg, nn)}))


def build_model(
    settings: Mapping[str, Any], device: torch.device, *, alone: bool, build: Builder = build_module
) -> Any:
    cfg = settings['model']
    if isinstance(cfg, Mapping) and settings.get('data_preprocessor') is not None:
        cfg = {'data_preprocessor': settings['data_preprocessor'], **cfg}
    model = build(cfg) if isinstance(cfg, Mapping) else cfg
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f'must be a dict(type=...) or an nn.Module, not a {type(model).__name__}.'
        )
    if is_model_wrapper(model):
        return model
    if alone or not settings.get('fsdp'):  # which moves it in parts
        model = model.to(device)
    if alone or device.type == 'cpu':  # SyncBatchNorm needs several accelerators
        model = unsynchronised(model)
    if settings.get('channels_last'):
        for parameter in model.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    return model


def freeze(model: nn.Module, patterns: Any) -> set[str]:
    """Returns the names of the parameters that the patterns take in."""
    layers, frozen = matching(model, patterns)
    for parameter in frozen.values():
        parameter.requires_grad_(False)
    for block in layers:  # the outermost comes last
        for layer in block.modules():
            if getattr(layer, 'track_running_stats', False) and layer in layers:
                keep_in_eval_mode(layer, block)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfigError('it freezes every parameter, which leaves nothing to train.')
    return set(frozen)


def build_train_module(
    settings: Settings, device: torch.device, *, distributed: bool, build: Builder = build_module
) -> TrainModule:
    """The model and the loss, with the layers that `freeze` names frozen."""
    defers = distributed and settings.fsdp and settings.fsdp.defer
    if not (defers and isinstance(settings['model'], Mapping) and private.STAND_INS):
        return _train_module(settings, device, distributed, build, nullcontext())
    generators = rng.capture(device)
    try:
        return _train_module(settings, device, distributed, build, Tape())
    except Exception as error:
        reason = str(error).strip().split('\n')[0]
    rng.restore(generators, device)
    train_module = _train_module(settings, device, distributed, build, nullcontext())
    MMLogger.get_current_instance().warning(
        f'fsdp: each rank has built the whole model on the host, since without memory that failed '
        f'({reason:.200}). fsdp=dict(defer=False) asks for this.'
    )
    return train_module


def _train_module(
    settings: Settings,
    device: torch.device,
    distributed: bool,
    build: Builder,
    building: AbstractContextManager[Any],
) -> TrainModule:
    with settings.at('model'), building:
        model = build_model(settings, device, alone=not distributed, build=build)
    with settings.at('loss'):
        loss = build_module(settings.get('loss'))
        train_module = TrainModule(model, device, loss.to(device) if hasattr(loss, 'to') else loss)
        if loss is not None and train_module.has_own_step and not settings.get('custom_step'):
            raise ConfigError(
                f'{type(train_module.module).__name__}.train_step makes its own loss.'
            )
    if settings.get('freeze'):
        with settings.at('freeze'):
            train_module.frozen = freeze(train_module.module, settings['freeze'])
    if distributed and settings.fsdp and train_module.model is train_module.module:
        initialise(model)  # it cannot work on shards
        train_module.shards_gradients = settings.fsdp.shards_gradients
    return train_module


def distribute(train_module: TrainModule, settings: Settings) -> None:
    """Put DDP or FSDP around the model, unless the user has."""
    if has_several_optimizers(settings.get('optim_wrapper')) and not train_module.has_own_step:
        # Its step calls the model's parts one by one, past DDP, so updates average the gradients.
        if settings.get('fsdp'):
            raise mistake(
                settings.source, 'fsdp', 'it cannot shard a model with several optimizers.'
            )
        wrappers.broadcast_state(train_module.module)
    elif settings.get('micro_batch_size'):  # the same, since each rank takes its own passes
        wrappers.broadcast_state(train_module.module)
    elif train_module.model is train_module.module:
        optimizers = optimizers_in(settings.get('optim_wrapper'))
        names = {value: name for name, value in train_module.model.named_parameters() if optimizers}
        with located(settings.source, ''):
            train_module.model = wrappers.wrap(
                train_module.model, train_module.device, settings, settings.fsdp
            )
        for optimizer in optimizers if fsdp.is_sharded(train_module.model) else ():
            fsdp.point_at_shards(optimizer, names, train_module.model)
    if isinstance(train_module.loss, nn.Module):
        wrappers.broadcast_state(train_module.loss)
