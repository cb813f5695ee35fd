"""The optimizer wrapper and the schedulers."""

from collections.abc import Mapping
from typing import Any

from mmengine.optim import BaseOptimWrapper, OptimWrapper, OptimWrapperDict, build_optim_wrapper
from torch import nn
from torch.optim import Optimizer

from runner_pkg import compat
from runner_pkg.compat import wrappers_of
from runner_pkg.config.text import copy_tree
from runner_pkg.errors import ConfigError, suggest
from runner_pkg.registry import OPTIM_WRAPPERS, OPTIMIZERS, PARAM_SCHEDULERS, resolved


def build_wrapper(cfg: Any, model: nn.Module, hub: Any) -> Any:
    built = _wrapper(copy_tree(cfg), model)
    for wrapper in wrappers_of(built):
        wrapper.message_hub = hub  # one that the user made was bound to an earlier hub
        compat.clip_without_sync(wrapper)
    return built


def _wrapper(cfg: Any, model: nn.Module) -> Any:
    if isinstance(cfg, BaseOptimWrapper):
        return cfg
    if isinstance(cfg, Optimizer):
        return OptimWrapper(cfg)
    if not isinstance(cfg, Mapping):
        raise ConfigError(f'must be a dict, an optimizer or an OptimWrapper, not {cfg!r:.40}.')
    if cfg and all(isinstance(each, OptimWrapper) for each in cfg.values()):
        return OptimWrapperDict(**cfg)
    optimizer = cfg.get('optimizer')
    if optimizer is None:
        if 'constructor' not in cfg:
            raise ConfigError(
                "'optimizer' is missing: write dict(optimizer=dict(type='SGD', lr=0.1))."
            )
        return build_optim_wrapper(model, cfg)
    cfg = resolved(OPTIM_WRAPPERS, {'type': 'OptimWrapper', **cfg})
    if isinstance(optimizer, Optimizer):
        return OPTIM_WRAPPERS.build(cfg)
    return build_optim_wrapper(model, {**cfg, 'optimizer': resolved(OPTIMIZERS, optimizer)})


def scale_lr(optim_wrapper: Any, ratio: float) -> None:
    for wrapper in wrappers_of(optim_wrapper):
        for group in wrapper.optimizer.param_groups:
            if 'initial_lr' in group:
                raise ConfigError(
                    'it cannot scale the rate under a scheduler that is already built.'
                )
            group['lr'] *= ratio


def build_schedulers(cfg: Any, runner: Any, epoch_length: int | None) -> Any:
    """A list, or for several optimizers a list under each one's name."""

    def build(group: Any, wrapper: Any) -> list[Any]:
        schedulers = []
        for each in group if isinstance(group, list | tuple) else [group]:
            if isinstance(each, Mapping):
                end = runner.max_epochs if each.get('by_epoch', True) else runner.max_iters
                each = PARAM_SCHEDULERS.build(
                    resolved(PARAM_SCHEDULERS, {'end': end, **each}),
                    default_args={'optimizer': wrapper, 'epoch_length': epoch_length},
                )
            elif not hasattr(each, 'by_epoch'):
                raise ConfigError(f"{type(each).__name__} is not one of mmengine's schedulers.")
            schedulers.append(each)
        return schedulers

    wrapper = runner.optim_wrapper
    if cfg is None:
        return None
    if not isinstance(wrapper, OptimWrapperDict):
        return build(cfg, wrapper)
    named = isinstance(cfg, Mapping) and 'type' not in cfg
    for name in cfg if named else ():
        if name not in wrapper:
            raise ConfigError(f"there is no optimizer '{name}'.{suggest(name, wrapper.keys())}")
    return {
        name: build(cfg.get(name, []) if named else cfg, each) for name, each in wrapper.items()
    }
