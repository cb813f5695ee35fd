"""Which loop `train_cfg`, `val_cfg` or `test_cfg` means."""

from collections.abc import Mapping
from typing import Any

import mmengine.runner as stock

from runner_pkg.config.signatures import find_class
from runner_pkg.errors import ConfigError, suggest
from runner_pkg.registry import LOOPS

_LIMITS = {True: 'max_epochs', False: 'max_iters'}
_TRAIN_KEYS = ('by_epoch', *_LIMITS.values(), 'val_begin', 'val_interval', 'dynamic_intervals')


def resolve(phase: str, cfg: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The loop's class and its arguments."""
    arguments = {key: value for key, value in cfg.items() if key not in ('type', '_scope_')}
    if 'type' in cfg:
        if 'by_epoch' in cfg:
            raise ConfigError("give either 'type' or 'by_epoch', not both.")
        loop = find_class(LOOPS, cfg)
        name = loop.__name__
        if loop is getattr(stock, name, None) and not isinstance(cfg['type'], str):
            loop = find_class(LOOPS, {'type': f'runner_pkg.{name}'})
        return loop, arguments
    name = f'{phase.capitalize()}Loop'
    if phase == 'train':
        for key in arguments:
            if key not in _TRAIN_KEYS:
                raise ConfigError(f"there is no '{key}'.{suggest(key, _TRAIN_KEYS)}")
        by_epoch = arguments.pop('by_epoch', 'max_iters' not in arguments)
        if not isinstance(by_epoch, bool):
            raise ConfigError(f'by_epoch must be True or False, not {by_epoch!r}.')
        if arguments.pop(_LIMITS[not by_epoch], None) is not None:
            raise ConfigError(
                f"by_epoch={by_epoch} takes '{_LIMITS[by_epoch]}', not '{_LIMITS[not by_epoch]}'. "
                f'Change the key, or set by_epoch={not by_epoch}.'
            )
        name = 'EpochBasedTrainLoop' if by_epoch else 'IterBasedTrainLoop'
    return find_class(LOOPS, {'type': f'runner_pkg.{name}'}), arguments


def counts_epochs(train_cfg: Any) -> bool:
    if isinstance(train_cfg, Mapping):
        return 'max_iters' not in resolve('train', train_cfg)[1]
    return not isinstance(train_cfg, stock.IterBasedTrainLoop)


def build_loop(runner: Any, phase: str, settings: Mapping[str, Any]) -> Any:
    cfg = settings.get(f'{phase}_cfg') or {}
    if not isinstance(cfg, Mapping):
        return cfg
    loop, arguments = resolve(phase, cfg)
    if phase != 'train':
        arguments['evaluator'] = settings.get(f'{phase}_evaluator')
    return loop(runner=runner, dataloader=settings[f'{phase}_dataloader'], **arguments)
