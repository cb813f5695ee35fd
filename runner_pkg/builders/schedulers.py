"""Schedulers: mmengine's, and those of torch and transformers."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from mmengine.optim import OptimWrapper, OptimWrapperDict
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR

from runner_pkg.compat.optim import Scheduler, accumulation
from runner_pkg.config.signatures import arguments_in, arguments_of, find_class
from runner_pkg.data.batches import length_of
from runner_pkg.errors import ConfigError, suggest
from runner_pkg.loops.train import TrainLoop
from runner_pkg.models.torch_schedule import TorchSchedule
from runner_pkg.registry import PARAM_SCHEDULERS, known_names, resolved

# What a config says beside a torch scheduler's own arguments.
OUR_KEYS = ('by_epoch', 'monitor')
# The arguments that say how long a schedule is.
_LENGTHS = ('T_max', 'total_steps', 'total_iters', 'num_training_steps', 'num_warmup_steps', 'end')


def is_torchs(cfg: Mapping[str, Any]) -> bool:
    """A class of torch's, or a function that makes one. A registered function is mmengine's."""
    if 'type' not in cfg:
        return 'scheduler' in cfg
    kind = find_class(PARAM_SCHEDULERS, cfg)
    if inspect.isclass(kind):
        return issubclass(kind, LRScheduler)
    return cfg['type'] not in known_names(PARAM_SCHEDULERS)


def by_optimizer(cfg: object) -> bool:
    return isinstance(cfg, Mapping) and 'type' not in cfg and 'scheduler' not in cfg


def build_schedulers(
    cfg: Any, wrapper: OptimWrapper, loop: TrainLoop, warn: Callable[[str], None]
) -> list[Scheduler] | dict[str, list[Scheduler]]:
    """A list, or for several optimizers a list under each one's name."""

    def build(group: Any, wrapper: OptimWrapper) -> list[Scheduler]:
        members = group if isinstance(group, list | tuple) else [group]
        return [_build(each, wrapper, loop, warn) for each in members]

    if not isinstance(wrapper, OptimWrapperDict):
        return build(cfg, wrapper)
    for name in cfg if by_optimizer(cfg) else ():
        if name not in wrapper:
            raise ConfigError(f"there is no optimizer '{name}'.{suggest(name, wrapper.keys())}")
    return {
        name: build(cfg.get(name, []) if by_optimizer(cfg) else cfg, each)
        for name, each in wrapper.items()
    }


def _build(
    cfg: Any, wrapper: OptimWrapper, loop: TrainLoop, warn: Callable[[str], None]
) -> Scheduler:
    if not isinstance(cfg, Mapping):
        if hasattr(cfg, 'by_epoch'):
            return cfg
        cfg = {'scheduler': cfg}
    torchs = is_torchs(cfg)
    if cfg.get('by_epoch', not torchs):
        length, unit = loop.max_epochs, 'epochs'
    elif torchs:
        length, unit = math.ceil(loop.max_iters / accumulation(wrapper)), 'updates'
    else:
        length, unit = loop.max_iters, 'steps'
    for remark in _misfits(cfg, length, unit):
        warn(remark)
    if (
        unit == 'updates'
        and 'by_epoch' not in cfg
        and 1 < cfg.get('T_max', 0) == loop.max_epochs < length
    ):
        warn(
            f'T_max={loop.max_epochs} counts updates, and the run has {length}. If it is meant as '
            'epochs, set by_epoch=True; if not, by_epoch=False.'
        )
    if not torchs:
        return PARAM_SCHEDULERS.build(
            resolved(PARAM_SCHEDULERS, {'end': length, **cfg}),
            default_args={'optimizer': wrapper, 'epoch_length': length_of(loop.dataloader)},
        )
    scheduler = _torch_scheduler(cfg, wrapper, length) if 'type' in cfg else cfg['scheduler']
    if not isinstance(scheduler, LRScheduler):
        raise ConfigError(f"{type(scheduler).__name__} is no scheduler of torch's or mmengine's.")
    if scheduler.optimizer is not wrapper.optimizer:
        raise ConfigError(
            f'{type(scheduler).__name__} was made for another optimizer. Give that very object as '
            'optim_wrapper.'
        )
    if isinstance(scheduler, OneCycleLR) and scheduler.total_steps < length:
        raise ConfigError(
            f'OneCycleLR fails after its {scheduler.total_steps} steps, and the run has {length} '
            f'{unit}. Set total_steps={length}.'
        )
    wrapper.base_param_settings = None  # it would be logged as `base_lr`, and never move
    return TorchSchedule(scheduler, cfg.get('by_epoch', False), cfg.get('monitor', 'loss'))


def _misfits(cfg: Mapping[str, Any], length: int, unit: str) -> list[str]:
    """A warning for each argument that makes the schedule outlast the run."""
    lengths = {key: cfg[key] for key in _LENGTHS if isinstance(cfg.get(key), int)}
    if not cfg.get('total_steps') and cfg.get('epochs') and cfg.get('steps_per_epoch'):
        total = cfg['epochs'] * cfg['steps_per_epoch']
        if total > length:
            return [
                f'epochs and steps_per_epoch make {total}, but the run has {length} {unit}, so it '
                f'ends before this schedule does. Set total_steps={length} in their place.'
            ]
    return [
        f'{key}={value}, but the run has {length} {unit}, so it ends before this schedule does. '
        f'Set {key} to {length} or less, or train longer.'
        for key, value in lengths.items()
        if value > length
    ]


def _torch_scheduler(cfg: Mapping[str, Any], wrapper: OptimWrapper, length: int) -> Any:
    kind = find_class(PARAM_SCHEDULERS, cfg)
    arguments = {key: value for key, value in arguments_in(cfg).items() if key not in OUR_KEYS}
    if 'schedulers' in arguments:  # SequentialLR and ChainedScheduler
        inner = arguments['schedulers']
        arguments['schedulers'] = [_torch_scheduler(each, wrapper, length) for each in inner]
    if 'num_training_steps' in (arguments_of(kind)[0] or ()):
        arguments.setdefault('num_training_steps', length)
    return kind(optimizer=wrapper.optimizer, **arguments)
