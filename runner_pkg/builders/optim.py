"""The optimizer and its wrapper."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeAlias

from mmengine.logging import MessageHub
from mmengine.optim import (
    BaseOptimWrapper,
    OptimWrapper,
    OptimWrapperDict,
    build_optim_wrapper,
)
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runner_pkg.builders.optimizer_list import build_combined
from runner_pkg.compat.modules import uncompiled
from runner_pkg.compat.optim import Scheduler, clip_without_sync, wrappers_of
from runner_pkg.config.signatures import arguments_in
from runner_pkg.config.text import copy_tree
from runner_pkg.config.values import type_name
from runner_pkg.distributed.wrappers import unwrap
from runner_pkg.errors import ConfigError, suggest
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.registry import OPTIM_WRAPPERS, OPTIMIZERS, resolved

SchedulerCfg: TypeAlias = Mapping[str, Any] | LRScheduler | Scheduler


def build_wrapper(cfg: Any, train_module: TrainModule, hub: MessageHub) -> OptimWrapper:
    built = _wrapper(copy_tree(cfg), train_module.model, train_module.loss)
    for wrapper in wrappers_of(built):
        wrapper.message_hub = hub  # one that the user made was bound to an earlier hub
        clip_without_sync(wrapper)
    return built


def optimizers_in(cfg: object) -> list[Optimizer]:
    """Those that the user has built, in any form of `optim_wrapper`."""
    if isinstance(cfg, Mapping | OptimWrapperDict):
        return [optimizer for value in cfg.values() for optimizer in optimizers_in(value)]
    if isinstance(cfg, list | tuple):
        return [optimizer for member in cfg for optimizer in optimizers_in(member)]
    found = cfg.optimizer if isinstance(cfg, BaseOptimWrapper) else cfg
    return [found] if isinstance(found, Optimizer) else []


def has_several_optimizers(cfg: object) -> bool:
    """Whether it has one under each of its names."""
    if not isinstance(cfg, Mapping) or {'optimizer', 'constructor', 'type'} & cfg.keys():
        return isinstance(cfg, OptimWrapperDict)
    return bool(cfg) and all(
        isinstance(each, OptimWrapper | Optimizer)
        or (isinstance(each, Mapping) and 'optimizer' in each)
        for each in cfg.values()
    )


def has_own_constructor(cfg: Mapping[str, Any]) -> bool:
    name = type_name({'type': cfg.get('constructor') or ''})
    return name not in ('', 'DefaultOptimWrapperConstructor')


def _wrapper_of_part(name: str, cfg: Any, model: nn.Module) -> OptimWrapper:
    """A config's optimizer trains the part of the model that has its name."""
    parts = dict(unwrap(model).named_modules())
    if isinstance(cfg, Mapping) and isinstance(cfg['optimizer'], Mapping) and name not in parts:
        hint = suggest(name, dict(unwrap(model).named_children()))
        raise ConfigError(f"the model has no part '{name}' for that optimizer to train.{hint}")
    return _wrapper(cfg, parts.get(name, model))


def _wrapper(cfg: Any, model: nn.Module, loss: object = None) -> OptimWrapper:
    if isinstance(cfg, BaseOptimWrapper):
        return cfg
    if isinstance(cfg, Optimizer):
        return OptimWrapper(cfg)
    if isinstance(cfg, list | tuple):
        cfg = {'optimizer': cfg}
    if not isinstance(cfg, Mapping):
        raise ConfigError(f'must be a dict, an optimizer or an OptimWrapper, not {cfg!r:.40}.')
    if has_several_optimizers(cfg):
        parts = {name: _wrapper_of_part(name, each, model) for name, each in cfg.items()}
        return OptimWrapperDict(**parts)
    optimizer = cfg.get('optimizer')
    if optimizer is None:
        if 'constructor' not in cfg:
            raise ConfigError(
                "'optimizer' is missing: write dict(optimizer=dict(type='SGD', lr=0.1))."
            )
        return build_optim_wrapper(model, cfg)
    # Without the optimizer, which a wrapper of the user's own would otherwise get built too soon.
    cfg = resolved(OPTIM_WRAPPERS, {'type': 'OptimWrapper', **cfg, 'optimizer': None})
    if isinstance(optimizer, list | tuple):
        has_configs = any(isinstance(member, Mapping) for member in optimizer)
        rules = cfg.pop('paramwise_cfg', None) if has_configs else None
        combined = build_combined(optimizer, uncompiled(unwrap(model)), rules, loss)
        wrapper = OPTIM_WRAPPERS.build({**cfg, 'optimizer': combined})
        wrapper.base_param_settings = None  # they have no rate in common
        return wrapper
    if isinstance(optimizer, Optimizer):
        return OPTIM_WRAPPERS.build({**cfg, 'optimizer': optimizer})
    if isinstance(optimizer, Mapping) and 'params' in optimizer:
        raise ConfigError(
            "optimizer: 'params' divides the model among a list of optimizers. To train only "
            'some parameters, freeze the others.'
        )
    optimizer = resolved(OPTIMIZERS, optimizer)
    takes_the_model = 'model_or_params' in inspect.signature(optimizer['type']).parameters
    if takes_the_model and not (cfg.get('paramwise_cfg') or cfg.get('constructor')):
        # timm's factory, which needs the model to keep decay off its biases and norms.
        built = optimizer['type'](unwrap(model), **arguments_in(optimizer))
        kept = {
            key: value for key, value in cfg.items() if key not in ('paramwise_cfg', 'constructor')
        }
        return OPTIM_WRAPPERS.build({**kept, 'optimizer': built})
    if cfg.get('paramwise_cfg') and not has_own_constructor(cfg):
        cfg = {**cfg, 'paramwise_cfg': _group_rules(cfg['paramwise_cfg'], optimizer, model)}
    return build_optim_wrapper(model, {**cfg, 'optimizer': optimizer})


def _group_rules(rules: Any, optimizer: Mapping[str, Any], model: nn.Module) -> Any:
    """A tied weight, as in most language models, goes in the group of its first name."""
    if not isinstance(rules, Mapping):
        return rules
    decays = {'bias_decay_mult', 'norm_decay_mult', 'dwconv_decay_mult'} & rules.keys()
    default = inspect.signature(optimizer['type']).parameters.get('weight_decay')
    if 'flat_decay_mult' in rules and default and default.default:  # mmengine would ignore it
        decays.add('flat_decay_mult')
    if decays and optimizer.get('weight_decay') is None:
        raise ConfigError(
            f"paramwise_cfg.{min(decays)} multiplies the optimizer's weight_decay, so state that."
        )
    every = [parameter for _, parameter in model.named_parameters(remove_duplicate=False)]
    return {'bypass_duplicate': True, **rules} if len(set(every)) < len(every) else rules


def scale_lr(optim_wrapper: OptimWrapper, ratio: float) -> None:
    for wrapper in wrappers_of(optim_wrapper):
        for group in wrapper.optimizer.param_groups:
            if 'initial_lr' in group:
                raise ConfigError(
                    'it cannot scale the rate under a scheduler that is already built.'
                )
            group['lr'] *= ratio
