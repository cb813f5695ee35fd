"""Whether the parameters of the loss train."""

from collections.abc import Mapping
from typing import Any

from mmengine.logging import MMLogger
from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapperDict
from torch import nn

from runner_pkg.distributed.fsdp import is_sharded
from runner_pkg.errors import ConfigError, a_few
from runner_pkg.loops.loss import LOSS_GROUP, loss_parameters
from runner_pkg.loops.train_module import TrainModule


def settle_loss_parameters(train_module: TrainModule, cfg: Any, train_loss: bool | None) -> None:
    """Add to the optimizer those that should train, or refuse if nothing says whether they should.

    A part that is in eval mode or needs no gradient is fixed. With a config's optimizer, the loss's
    own parameters train. A layer inside it may as well be a fixed network.
    """
    loss, wrapper = train_module.loss, train_module.optim_wrapper
    parameters, held = loss_parameters(train_module), train_module.optimized()
    layers = [layer for layer in loss.modules() if layer.training] if parameters else []  # type: ignore[union-attr]
    in_training = {weight for layer in layers for weight in layer.parameters(recurse=False)}
    unheld = {name: p for name, p in parameters.items() if p in in_training and p not in held}
    if train_loss and not parameters:
        raise ConfigError('train_loss=True, but the loss has no parameter that needs a gradient.')
    if unheld and train_loss is not False:
        assert isinstance(loss, nn.Module) and wrapper is not None
        if isinstance(wrapper, OptimWrapperDict):
            raise ConfigError(
                f"no optimizer holds the loss's {a_few(list(unheld))}. Give them to one, or set "
                'train_loss=False.'
            )
        cfg = cfg if isinstance(cfg, Mapping) else {}
        doubtful = [name for name in unheld if not (train_loss or _is_meant(name, loss, cfg))]
        if doubtful:
            raise ConfigError(
                f"the loss's {a_few(doubtful)} could train, or belong to a fixed network. Set "
                'train_loss=True to train all of the loss, or train_loss=False to train none of '
                'it. To fix a part, call eval() or requires_grad_(False) on it.'
            )
        _add_groups(list(unheld.values()), cfg, train_module)
    held = train_module.optimized()
    if trained := [name for name, weight in parameters.items() if weight in held]:
        text = f"The loss's parameters are trained too: {a_few(trained)}."
        MMLogger.get_current_instance().info(text)


def _taker_of_the_rest(cfg: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The config of the optimizer that names no parameters."""
    given = cfg.get('optimizer')
    members = given if isinstance(given, list | tuple) else [given]
    return next((m for m in members if isinstance(m, Mapping) and 'params' not in m), None)


def _is_meant(name: str, loss: nn.Module, cfg: Mapping[str, Any]) -> bool:
    keys = (cfg.get('paramwise_cfg') or {}).get('custom_keys') or ()
    is_named = any(key.startswith('loss') and key in f'loss.{name}' for key in keys)
    owner = loss.get_submodule(name.rpartition('.')[0])
    is_its_own = owner is loss or not _is_a_layer(owner)
    return _taker_of_the_rest(cfg) is not None and (is_its_own or is_named)


def _is_a_layer(module: nn.Module) -> bool:
    """One of torch's, other than a container; or one of another library's."""
    others = (nn.Module, nn.ParameterList, nn.ParameterDict)
    kinds = (kind for kind in type(module).__mro__ if kind not in others)
    return any(kind.__module__.startswith(('torch.', 'transformers.', 'timm.')) for kind in kinds)


def _add_groups(
    parameters: list[nn.Parameter], cfg: Mapping[str, Any], train_module: TrainModule
) -> None:
    groups: list[dict[str, Any]] = [{'params': parameters}]
    optimizer = _taker_of_the_rest(cfg)
    if optimizer and cfg.get('paramwise_cfg') and 'constructor' not in cfg:
        # A group for each, under its path with `loss.` in front, as `custom_keys` expects.
        every: list[dict[str, Any]] = []
        rules = DefaultOptimWrapperConstructor({'optimizer': optimizer}, cfg['paramwise_cfg'])
        rules.add_params(every, train_module.loss, prefix='loss')
        groups = [group for group in every if group['params'][0] in set(parameters)]
    if is_sharded(train_module.model) and cfg.get('clip_grad'):
        raise ConfigError(
            "under fsdp, clip_grad cannot take in the loss's parameters. Move the loss into the "
            'model, or leave clip_grad out.'
        )
    for group in groups:
        train_module.wrappers[0].optimizer.add_param_group({**group, LOSS_GROUP: True})
