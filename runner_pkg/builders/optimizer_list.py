"""`optimizer=[...]`: several optimizers for one loss, each with the parameters that it names."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mmengine.optim import DefaultOptimWrapperConstructor
from torch import nn
from torch.optim import Optimizer

from runner_pkg.config.signatures import arguments_in
from runner_pkg.errors import ConfigError, a_few
from runner_pkg.loops.combined_optimizer import CombinedOptimizer
from runner_pkg.loops.patterns import matching
from runner_pkg.loops.plain_step import requires_closure
from runner_pkg.registry import OPTIMIZERS, resolved


def build_combined(
    members: Sequence[Any], model: nn.Module, rules: Any, loss: object
) -> CombinedOptimizer:
    """A parameter goes to the first whose `params` name it, or else to the one that has none."""
    if not members or not all(isinstance(member, Mapping | Optimizer) for member in members):
        raise ConfigError('optimizer: a list must hold optimizers, or dict(type=...) for each.')
    configs = {n: member for n, member in enumerate(members) if isinstance(member, Mapping)}
    if sum('params' not in cfg for cfg in configs.values()) > 1:
        raise ConfigError(
            "optimizer: all but one must name their parameters, as in params=['blocks.*.weight']."
        )
    built = {n: member for n, member in enumerate(members) if n not in configs}
    left = dict.fromkeys(model.parameters())
    of_loss = [w for w in loss.parameters() if w not in left] if isinstance(loss, nn.Module) else []
    for optimizer in built.values():
        for weight in (w for group in optimizer.param_groups for w in group['params']):
            left.pop(weight, None)
    for number, cfg in sorted(configs.items(), key=lambda item: 'params' not in item[1]):
        named = set(_named(cfg['params'], model, loss)) if 'params' in cfg else left
        own = [weight for weight in (*left, *of_loss) if weight in named]
        of_loss = [weight for weight in of_loss if weight not in named]
        if not own:
            raise ConfigError(f'optimizer[{number}]: the others leave no parameter for it.')
        left = dict.fromkeys(weight for weight in left if weight not in named)
        built[number] = _build(cfg, own, model, rules, f'optimizer[{number}]')
    unheld = [name for name, w in model.named_parameters() if w in left and w.requires_grad]
    if unheld and configs:
        raise ConfigError(
            f'optimizer: none of them trains {a_few(unheld)}. Leave out the `params` of one, which '
            'then takes the rest; or freeze those.'
        )
    for optimizer in built.values():
        if requires_closure(optimizer):
            raise ConfigError(f'optimizer: {type(optimizer).__name__} cannot be one of several.')
    rest = next((n for n, cfg in configs.items() if 'params' not in cfg), len(members) - 1)
    return CombinedOptimizer([built[number] for number in range(len(members))], rest)


def _named(patterns: Any, model: nn.Module, loss: object) -> Iterable[nn.Parameter]:
    """The loss's are under `loss.`, as for `paramwise_cfg`."""
    first = patterns[0] if isinstance(patterns, list | tuple) and patterns else patterns
    is_of_loss = isinstance(first, str) and first.partition('.')[0] == 'loss'
    if is_of_loss and isinstance(loss, nn.Module) and not hasattr(model, 'loss'):
        model = nn.ModuleDict({'loss': loss})
    return matching(model, patterns)[1].values()


def _build(
    cfg: Mapping[str, Any], own: list[nn.Parameter], model: nn.Module, rules: Any, path: str
) -> Optimizer:
    cfg = resolved(OPTIMIZERS, {key: value for key, value in cfg.items() if key != 'params'})
    groups: list[dict[str, Any]] = [{'params': own}]
    if rules:
        groups, wanted = [], set(own)
        rules = {'bypass_duplicate': True, **rules}
        stated = {'weight_decay': _default_decay(cfg['type']), **cfg}
        DefaultOptimWrapperConstructor({'optimizer': stated}, rules).add_params(groups, model)
        groups = [group for group in groups if group['params'][0] in wanted] or [{'params': own}]
    try:
        optimizer: Optimizer = cfg['type'](groups, **arguments_in(cfg))
    except ValueError as error:  # Muon takes only matrices
        raise ConfigError(
            f"{path}: {error}. A pattern such as '!*norm*' in params takes some away."
        ) from None
    return optimizer


def _default_decay(kind: Any) -> float:
    parameter = inspect.signature(kind).parameters.get('weight_decay')
    return float(parameter.default) if parameter else 0.0
