"""Schedulers: mmengine's, and those of torch and transformers."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from mmengine.optim import OptimWrapper, OptimWrapperDict
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from runner_pkg.builders.loops import counts_epochs
from runner_pkg.compat.optim import Scheduler, accumulation, schedulers_inside
from runner_pkg.config.signatures import arguments_in, arguments_of, find_class
from runner_pkg.data.batches import length_of
from runner_pkg.errors import ConfigError, suggest
from runner_pkg.loops.combined_optimizer import parts_of
from runner_pkg.loops.torch_schedule import TorchSchedule
from runner_pkg.loops.train import UNKNOWN, TrainLoop
from runner_pkg.registry import PARAM_SCHEDULERS, known_names, resolved

# What a config says beside a torch scheduler's own arguments.
OUR_KEYS = ('by_epoch', 'monitor')
# The arguments that say how long a schedule is.
_LENGTHS = ('T_max', 'total_steps', 'total_iters', 'num_training_steps', 'num_warmup_steps', 'end')
_OF_ANOTHER_KIND = (
    "is no scheduler of torch's or mmengine's. Use one of those, such as "
    "dict(type='CosineAnnealingLR', by_epoch=True), or make and step this one in a hook."
)


def is_torchs(cfg: Mapping[str, Any]) -> bool:
    """A class of torch's, or a function that makes one. A registered function is mmengine's."""
    if 'type' not in cfg:
        return 'scheduler' in cfg
    kind = find_class(PARAM_SCHEDULERS, cfg)
    if inspect.isclass(kind):
        if not issubclass(kind, LRScheduler) and 'end' not in (arguments_of(kind)[0] or ['end']):
            raise ConfigError(f'{kind.__name__} {_OF_ANOTHER_KIND}')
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
    cfg = {key: value for key, value in cfg.items() if key != 'by_epoch' or value is not None}
    torchs = is_torchs(cfg)
    if cfg.get('by_epoch', not torchs):
        length, unit = loop.max_epochs, 'epochs'
    elif torchs:
        length, unit = math.ceil(loop.max_iters / accumulation(wrapper)), 'updates'
    else:
        length, unit = loop.max_iters, 'steps'
    if loop.max_iters == UNKNOWN:
        _refuse_what_needs_a_length(cfg, is_torchs=torchs, unit=unit)
    for remark in _misfits(cfg, length, unit):
        warn(remark)
    if not torchs:
        epoch_length = getattr(loop, 'epoch_length', None) or length_of(loop.dataloader)
        return PARAM_SCHEDULERS.build(
            resolved(PARAM_SCHEDULERS, {'end': length, **cfg}),
            default_args={'optimizer': wrapper, 'epoch_length': epoch_length},
        )
    scheduler = _torch_scheduler(cfg, wrapper, length) if 'type' in cfg else cfg['scheduler']
    if not isinstance(scheduler, LRScheduler):
        raise ConfigError(f'{type(scheduler).__name__} {_OF_ANOTHER_KIND}')
    if scheduler.optimizer not in (wrapper.optimizer, *parts_of(wrapper.optimizer)):
        raise ConfigError(
            f'{type(scheduler).__name__} was made for another optimizer. Give that very object as '
            'optim_wrapper.'
        )
    spans_the_updates = loop.max_epochs != length and length in map(cfg.get, _LENGTHS)
    is_known = 'by_epoch' in cfg or spans_the_updates or _has_a_known_unit(scheduler)
    if counts_epochs(loop) and not is_known:
        raise ConfigError(_question_of_unit(cfg, scheduler))
    is_too_short = isinstance(scheduler, OneCycleLR) and scheduler.total_steps < length
    if isinstance(scheduler, OneCycleLR) and is_too_short and loop.max_iters != UNKNOWN:
        raise ConfigError(
            f'OneCycleLR fails after its {scheduler.total_steps} steps, and the run has {length} '
            f'{unit}. Set total_steps={length}.'
        )
    wrapper.base_param_settings = None  # it would be logged as `base_lr`, and never move
    return TorchSchedule(scheduler, cfg.get('by_epoch', False), cfg.get('monitor', 'loss'))


def _refuse_what_needs_a_length(cfg: Mapping[str, Any], *, is_torchs: bool, unit: str) -> None:
    """In a run that counts the epochs of a loader with no length."""
    takes = (arguments_of(find_class(PARAM_SCHEDULERS, cfg))[0] or {}) if 'type' in cfg else {}
    wanted = 'num_training_steps' if is_torchs else 'end'
    if cfg.get('convert_to_iter_based'):
        advice = 'by_epoch=False and end=<steps> in place of convert_to_iter_based'
    elif unit != 'epochs' and wanted not in cfg and (not is_torchs or wanted in takes):
        advice = f'{wanted}=<{unit}>'
    else:
        return
    raise ConfigError(
        f'train_dataloader has no length, so the number of steps is not known. Give {advice}.'
    )


def _has_a_known_unit(scheduler: LRScheduler) -> bool:
    """Whether its own manual says when to step it. Most of torch's count whatever they are told."""
    if isinstance(scheduler, OneCycleLR | CyclicLR | ReduceLROnPlateau):
        return True
    # transformers and diffusers make a LambdaLR whose function counts updates.
    functions = [getattr(rule, 'func', rule) for rule in getattr(scheduler, 'lr_lambdas', ())]
    modules = {getattr(function, '__module__', None) for function in functions}
    if modules & {'transformers.optimization', 'diffusers.optimization'}:
        return True
    return any(map(_has_a_known_unit, schedulers_inside(scheduler)))


def _question_of_unit(cfg: Mapping[str, Any], scheduler: LRScheduler) -> str:
    form = 'Add by_epoch=True' if 'type' in cfg else 'Write dict(scheduler=..., by_epoch=True)'
    return (
        f'{type(scheduler).__name__} can count epochs or updates. {form} to step it after each '
        'epoch, or by_epoch=False for each update.'
    )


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
    cycles = kind in (OneCycleLR, CyclicLR) and arguments.get('cycle_momentum', True)
    if cycles and len(parts_of(wrapper.optimizer)) > 1:
        raise ConfigError(
            'a list of optimizers has no momentum in common. Set cycle_momentum=False, or give a '
            'list with a scheduler object for each.'
        )
    return kind(optimizer=wrapper.optimizer, **arguments)
