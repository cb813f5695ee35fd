"""The loops that `train_cfg`, `val_cfg` and `test_cfg` mean, and the step that they take."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, get_args

import mmengine.runner as stock
from mmengine.evaluator import BaseMetric, Evaluator
from torch import nn

from runner_pkg.builders.eval_sets import SetConfig, only_set, sets_in
from runner_pkg.config.settings import Settings
from runner_pkg.config.signatures import arguments_in, find_class
from runner_pkg.config.text import copy_tree
from runner_pkg.data.loader import ResumableLoader, ResumeData
from runner_pkg.data.skips import Skips
from runner_pkg.errors import ConfigError, suggest
from runner_pkg.loops import ModelStep, PlainStep, Step, StepContext, TrainLoop
from runner_pkg.loops.evaluation import EvalLoop
from runner_pkg.loops.micro_batches import MicroBatches
from runner_pkg.loops.plain_step import FunctionStep
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.registry import LOOPS, STEPS, qualify, resolved

if TYPE_CHECKING:
    from runner_pkg.runner import Runner

# What a config's loaders and evaluators may be. A metric of torchmetrics is a module.
Loader: TypeAlias = Mapping[str, Any] | Iterable[Any]
_Metric: TypeAlias = Mapping[str, Any] | BaseMetric | Evaluator | Callable[..., Any]
Metrics: TypeAlias = _Metric | Iterable[_Metric]

_LIMITS = {True: 'max_epochs', False: 'max_iters'}
_TRAIN_KEYS = ('by_epoch', *_LIMITS.values(), 'val_begin', 'val_interval', 'dynamic_intervals')


def resolve(phase: str, cfg: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The loop's class and its arguments."""
    arguments = arguments_in(cfg)
    if 'type' in cfg:
        if 'by_epoch' in cfg:
            raise ConfigError("Only one of 'type' and 'by_epoch' can be given.")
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
        if 'by_epoch' not in arguments and None not in map(arguments.get, _LIMITS.values()):
            raise ConfigError("it takes 'max_epochs' or 'max_iters', not both.")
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
        loop, arguments = resolve('train', train_cfg)
        # xtuner's loop takes `max_epochs`, and turns them into iterations.
        by_steps = isinstance(loop, type) and issubclass(loop, stock.IterBasedTrainLoop)
        return not by_steps and 'max_iters' not in arguments
    return not isinstance(train_cfg, stock.IterBasedTrainLoop)


def has_loop(settings: Settings, phase: str) -> bool:
    cfg = settings.get(f'{phase}_cfg')
    if settings.get(f'{phase}_dataloader') is not None or hasattr(cfg, 'run'):
        return True
    if settings.get(f'{phase}_evaluator') is not None:
        raise settings.missing(f'{phase}_dataloader', f'{phase}_evaluator')
    return False


def build_loop(
    runner: 'Runner',
    phase: str,
    cfg: Mapping[str, Any],
    settings: Settings,
    build_loader: Callable[[Any, str], Any],
) -> TrainLoop | EvalLoop | stock.BaseLoop:
    """The loop of 'train', 'val' or 'test', with its loader and evaluator."""
    train_module = runner.train_module

    def parts_of(each: SetConfig) -> dict[str, Any]:
        with settings.at(each.loader_path):
            parts = {'dataloader': build_loader(each.loader, phase)}
        if builds_its_evaluator(phase, cfg) and _is_a_config(each.evaluator):
            return {**parts, 'evaluator': qualify(copy_tree(each.evaluator))}
        if phase == 'train':
            return parts
        with settings.at(each.evaluator_path):
            return {**parts, 'evaluator': runner.build_evaluator(each.evaluator)}

    with settings.at(f'{phase}_cfg'):
        kind, arguments = resolve(phase, cfg)
        if phase != 'train' and settings.get('eval_step'):
            if builds_its_evaluator(phase, cfg):
                raise ConfigError(
                    f'{kind.__name__} takes its own steps, and would ignore eval_step.'
                )
        elif phase != 'train' and train_module.has_own_step:
            _check_it_evaluates(train_module.module, f'{phase}_step')
    first, *others = sets_of({**settings, f'{phase}_cfg': cfg}, phase)
    parts = parts_of(first)
    with settings.at(f'{phase}_cfg'):
        loop = kind(runner=runner, **{**arguments, **parts})
        if phase == 'train' and not isinstance(loop, TrainLoop):
            _check_foreign(kind, settings, train_module)
    if isinstance(loop, TrainLoop):
        _set_up_training_data(loop.loader, settings)
    if first.prefix:
        loop.sets[0].prefix = first.prefix
    for each in others:
        loop.add_set(**parts_of(each), prefix=each.prefix)
    return loop


def _set_up_training_data(loader: ResumableLoader, settings: Settings) -> None:
    with settings.at('skip'):
        loader.skips.add(Skips.of(settings.get('skip')))
        if loader.skips.samples and not loader.is_indexed:
            raise ConfigError(
                "samples needs torch's own DataLoader over an indexed dataset. Filter them out in "
                'the loader, or use skip.steps.'
            )
    with settings.at('resume_data'):
        loader.resume_data, choices = settings.get('resume_data') or 'exact', get_args(ResumeData)
        if loader.resume_data not in choices:
            raise ConfigError(
                f"there is no '{loader.resume_data}'.{suggest(loader.resume_data, choices)}"
            )


def _check_it_evaluates(module: nn.Module, method: str) -> None:
    if not hasattr(module, method) and type(module).forward is nn.Module.forward:
        raise ConfigError(f'{type(module).__name__} has neither {method} nor forward.')


def builds_its_evaluator(phase: str, cfg: object) -> bool:
    """As in mmengine, another package's loop gets the config as it is, and builds it."""
    if phase == 'train' or not isinstance(cfg, Mapping):
        return False
    kind = resolve(phase, cfg)[0]
    return isinstance(kind, type) and not issubclass(kind, EvalLoop)


def _is_a_config(evaluator: object) -> bool:
    members = evaluator if isinstance(evaluator, list) else [evaluator]
    return bool(evaluator) and all(isinstance(member, Mapping) for member in members)


def sets_of(settings: Mapping[str, Any], phase: str) -> list[SetConfig]:
    """Only our evaluation loops take several. Another package's gets the config as it is."""
    cfg = settings.get(f'{phase}_cfg') or {}
    if phase != 'train' and isinstance(cfg, Mapping):
        kind = resolve(phase, cfg)[0]
        if isinstance(kind, type) and issubclass(kind, EvalLoop):
            return sets_in(settings, phase)
    return [only_set(settings, phase)]


def _check_foreign(kind: type, settings: Settings, train_module: TrainModule) -> None:
    for key in filter(
        settings.get, ('custom_step', 'skip_bad', 'skip', 'micro_batch_size', 'resume_data')
    ):
        raise ConfigError(f'{kind.__name__} takes its own steps, and would ignore {key}.')
    stock_steps = (stock.EpochBasedTrainLoop.run_iter, stock.IterBasedTrainLoop.run_iter)
    if getattr(kind, 'run_iter', None) in stock_steps and not train_module.has_own_step:
        raise ConfigError(
            f"{kind.__name__} calls the model's train_step, and a plain model has none. Derive the "
            'loop from one in runner_pkg.loops.'
        )


def build_step(settings: Settings, runner: 'Runner') -> Step:
    step = _step(settings, runner)
    if size := settings.get('micro_batch_size'):
        with settings.at('micro_batch_size'):
            if not (isinstance(step, PlainStep) and step.can_be_split):
                owner = 'custom_step' if settings.get('custom_step') else "the model's train_step"
                raise ConfigError(
                    f'{owner} makes the update itself, so its batch cannot be split. Lower '
                    'batch_size and set optim_wrapper.accumulative_counts.'
                )
            for key in filter(settings.get, ('fsdp', 'sync_bn', 'model_wrapper_cfg')):
                raise ConfigError(f'it cannot go with {key}, under which all ranks must keep step.')
        step.micro_batches = MicroBatches(step, size if size == 'auto' else int(size))
    return step


def _function(cfg: Mapping[str, Any]) -> Callable[..., Any]:
    return partial(find_class(STEPS, cfg), **arguments_in(resolved(STEPS, cfg)))


def _step(settings: Settings, runner: 'Runner') -> Step:
    train_module, options = runner.train_module, settings.get('compile')
    options = (dict(options) if isinstance(options, Mapping) else {}) if options else None
    with settings.at('eval_step'):
        eval_step = _function(settings['eval_step']) if settings.get('eval_step') else None
    context = StepContext(train_module, runner.timeline, options, eval_step, runner)
    if not settings.get('custom_step'):
        return ModelStep(context) if train_module.has_own_step else PlainStep(context)
    with settings.at('custom_step'):
        kind = find_class(STEPS, settings['custom_step'])
        if not isinstance(kind, type):
            return FunctionStep(context, _function(settings['custom_step']))
        if not issubclass(kind, Step):
            raise ConfigError(
                'its type must be a subclass of runner_pkg.loops.Step, or a function.'
            )
        return kind(context, **arguments_in(settings['custom_step']))
