"""Finding a config's mistakes before anything is built."""

import inspect
import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from importlib import import_module
from numbers import Real
from typing import Any

import torch
from mmengine.registry import DefaultScope, Registry
from mmengine.runner import LogProcessor, Priority, get_priority
from torch.utils.data import DataLoader

from runner_pkg import registry
from runner_pkg.builders import data, hooks, loops, optim, schedulers
from runner_pkg.config.keys import KEYS, RETIRED
from runner_pkg.config.sections import SECTIONS, read_section
from runner_pkg.config.signatures import arguments_of, check_arguments, find_class, located, mistake
from runner_pkg.config.text import usage_of
from runner_pkg.config.values import type_name, whole_number
from runner_pkg.data.skips import Skips
from runner_pkg.distributed import fsdp_plan
from runner_pkg.distributed.launch import LAUNCHERS
from runner_pkg.errors import ConfigError, nearest, suggest
from runner_pkg.state.policy import writes_checkpoints

_LOADER_EXTRAS = ('num_batch_per_epoch', 'disable_subprocess_warning', 'dataset')
_PARAMWISE = (
    *('custom_keys', 'bias_lr_mult', 'bias_decay_mult', 'norm_decay_mult', 'dwconv_decay_mult'),
    *('flat_decay_mult', 'dcn_offset_lr_mult', 'bypass_duplicate', '_delete_'),
)
_TYPED = ('model', 'loss', 'param_scheduler', 'val_evaluator', 'test_evaluator', 'visualizer')
_KIND_NAMES = {Mapping: 'a dict', list: 'a list', bool: 'True or False', str: 'text'}


def scope_of(settings: Mapping[str, Any]) -> str:
    """Our registries are children of mmengine's, so our scope finds all that its does."""
    scope = settings.get('default_scope')
    return registry.SCOPE if scope in (None, 'mmengine') else str(scope)


def has_no_scope(settings: Mapping[str, Any]) -> bool:
    """As in the pure-Python configs. Each library then builds from its own registries."""
    return settings.get('default_scope', '') is None


def check_config(settings: Mapping[str, Any], source: str = '') -> list[str]:
    """Raise ConfigError at the first mistake. Returns warnings about what is only suspect."""
    check = _Check(settings, source)
    check.top_level()
    scope = scope_of(settings)
    try:
        import_module(f'{scope}.registry')
    except ImportError as error:
        if not registry.has_scope(scope):  # a script may have made its registries itself
            message = f"cannot import '{scope}': {type(error).__name__}: {error}"
            raise mistake(source, 'default_scope', message) from None
    with DefaultScope.overwrite_default_scope(scope):
        check.hooks()
        check.loops()
        check.optimizer()
        check.parts()
    return check.warnings


def _each(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The config dicts in a value that may be one dict, a list of them, or an object."""
    if isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _each(item, f'{path}[{index}]')
    elif isinstance(value, Mapping):
        yield path, value


class _Check:
    def __init__(self, settings: Mapping[str, Any], source: str) -> None:
        self.settings, self.source = settings, source
        self.warnings: list[str] = []

    def at(self, path: str) -> AbstractContextManager[None]:
        return located(self.source, path)

    def warn(self, path: str, message: str) -> None:
        self.warnings.append(str(mistake(self.source, path, message)))

    def idle(self, path: str, message: str) -> None:
        """Of a setting that is known to do nothing."""
        if registry.is_our_config(self.settings):
            raise mistake(self.source, path, message)
        self.warn(path, message)

    def typed(
        self, kind: Registry, value: Any, path: str, *supplied: str, fallback: Any = None
    ) -> None:
        for place, cfg in _each(value, path):
            with self.at(place):
                check_arguments(find_class(kind, cfg, fallback), cfg, supplied)

    def step(self, value: Any, key: str) -> None:
        """A class is given its context; a function, the step and a batch, under any names."""
        for place, cfg in _each(value, key):
            with self.at(place):
                kind = find_class(registry.STEPS, cfg)
                given = list(inspect.signature(kind).parameters)[:2]
                check_arguments(kind, cfg, ['context'] if inspect.isclass(kind) else given)

    def top_level(self) -> None:
        settings = self.settings
        for key, value in settings.items():
            with self.at(key):
                self._top_level_key(key, value)
        for key, kind in SECTIONS.items():
            read_section(kind, settings.get(key), key, self.source)
        with self.at('skip'):
            Skips.of(settings.get('skip'))
        hooks.build_builtin_hooks(settings, self.source)
        if isinstance(settings.get('compile'), Mapping):
            with self.at('compile'):
                _check_compile(settings['compile'])
        self._fsdp(settings.get('fsdp'))

    def _fsdp(self, cfg: object) -> None:
        if cfg and self.settings.get('model_wrapper_cfg'):
            raise mistake(self.source, 'fsdp', 'set either this or model_wrapper_cfg, not both.')
        if cfg == {}:
            self.idle('fsdp', 'an empty dict turns it off. For the defaults, write fsdp=True.')
        if isinstance(cfg, Mapping) and cfg.get('mp_policy'):
            with self.at(''):
                fsdp_plan.policy(cfg['mp_policy'])

    def _top_level_key(self, key: str, value: Any) -> None:
        if value is None:
            return
        if key in RETIRED and value:
            raise ConfigError(f'nothing reads this key of mmcv 1.x. Use {RETIRED[key]}.')
        if key in _TYPED and isinstance(value, str):
            raise ConfigError(f'must be a dict, not text. Write {key}=dict(type={value!r}).')
        if key not in KEYS:
            unset = [each for each in KEYS if each not in self.settings]
            match = nearest(key, unset, cutoff=0.88)
            imported = inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value)
            is_alike = match and not imported and isinstance(value, (*KEYS[match], Mapping))
            usage = getattr(self.settings, 'usage', None) or usage_of(self.settings)
            if is_alike and not usage.is_read(key, self.settings):
                self.idle('', f"nothing reads '{key}'. Did you mean '{match}'?")
        elif not isinstance(value, KEYS[key]):
            wanted = ' or '.join(_KIND_NAMES[kind] for kind in KEYS[key] if kind in _KIND_NAMES)
            example = f' Write {key}=[dict(type=...)].' if key == 'custom_hooks' else ''
            got = 'dict' if isinstance(value, Mapping) else type(value).__name__
            raise ConfigError(f'must be {wanted}, not a {got}.{example}')
        elif key == 'micro_batch_size' and value != 'auto':
            if isinstance(value, str):
                raise ConfigError(f"must be a number or 'auto', not {value!r}.")
            whole_number(key, value)
        elif key == 'launcher' and value not in LAUNCHERS:
            raise ConfigError(f"there is no launcher '{value}'.{suggest(str(value), LAUNCHERS)}")
        elif key == 'log_level' and not isinstance(value, int):
            number = logging.getLevelName(str(value))
            if not isinstance(number, int):
                raise ConfigError(f"'{value}' is none of DEBUG, INFO, WARNING and ERROR.")

    def hooks(self) -> None:
        by_epoch = self._by_epoch()
        with self.at('default_hooks'):
            configured = hooks.configured(self.settings, by_epoch)
        for path, cfg in configured.items():
            if not isinstance(cfg, Mapping):
                if not hasattr(cfg, 'priority'):
                    raise mistake(self.source, path, f'{cfg!r:.40} is no dict(type=...) or Hook.')
                continue
            with self.at(path):
                hook = find_class(registry.HOOKS, cfg)
                check_arguments(hook, cfg, ['priority'])
                _check_priority(cfg.get('priority', 'NORMAL'))
            if getattr(hook, 'takes_a_sink', False):
                self.typed(registry.SINKS, cfg.get('sink'), f'{path}.sink')
            if writes_checkpoints(hook) and not by_epoch and _counts_epochs(hook, cfg):
                is_idle = isinstance(cfg.get('interval'), int) and cfg['interval'] > 0
                (self.idle if is_idle else self.warn)(
                    path,
                    'its interval counts epochs, but the run counts iterations, so it saves only '
                    'at the end. Set by_epoch=False.',
                )
            elif writes_checkpoints(hook) and _counts_epochs(hook, cfg):
                self._within_the_epochs(
                    path, cfg, 'interval', 'To count steps, set by_epoch=False.'
                )

    def _within_the_epochs(self, path: str, cfg: Mapping[str, Any], key: str, advice: str) -> None:
        """Other trainers count such an interval in steps. Other packages' configs inherit many."""
        train_cfg, interval = self.settings.get('train_cfg'), cfg.get(key)
        epochs = train_cfg.get('max_epochs') if isinstance(train_cfg, Mapping) else None
        is_ours = registry.is_our_config(self.settings)
        if is_ours and isinstance(epochs, int) and isinstance(interval, int) and interval > epochs:
            self.warn(
                path,
                f'{key}={interval} counts epochs, and the run has {epochs}, so it is due only at '
                f'the end. {advice}',
            )

    def _by_epoch(self) -> bool:
        with self.at('train_cfg'):
            return loops.counts_epochs(self.settings.get('train_cfg'))

    def _validates(self) -> bool:
        return self.settings.get('val_dataloader') is not None

    def loops(self) -> None:
        self._loader(self.settings.get('predict_dataloader'), 'predict_dataloader')
        for phase in ('train', 'val', 'test'):
            cfg = self.settings.get(f'{phase}_cfg')
            if isinstance(cfg, Mapping):
                with self.at(f'{phase}_cfg'):
                    loop, arguments = loops.resolve(phase, cfg)
                    check_arguments(loop, arguments, ['runner', 'dataloader', 'evaluator'])
                if phase == 'train' and self._by_epoch() and self._validates():
                    advice = 'For a share of an epoch, give a number below 1.'
                    self._within_the_epochs('train_cfg', cfg, 'val_interval', advice)
            with self.at(f'{phase}_evaluator'):
                sets = loops.sets_of(self.settings, phase)
            for each in sets:
                self._loader(each.loader, each.loader_path)
                if not loops.builds_its_evaluator(phase, cfg):
                    self._evaluator(each.evaluator, each.evaluator_path)

    def _evaluator(self, cfg: Any, path: str) -> None:
        holds_metrics = isinstance(cfg, Mapping) and 'metrics' in cfg
        if not holds_metrics or (
            'type' in cfg and not registry.lookup(registry.EVALUATOR, cfg['type'])
        ):
            for place, metric in _each(cfg, path):
                with self.at(place):
                    kind = find_class(registry.METRICS, metric)
                    check_arguments(kind, metric, data.given_to_a_metric(kind))

    def _loader(self, cfg: Any, path: str) -> None:
        if not isinstance(cfg, Mapping) or registry.TARGET in cfg:
            return
        with self.at(path):
            check_arguments(DataLoader, cfg, _LOADER_EXTRAS)
            for key, least in (('batch_size', 1), ('num_workers', 0)):
                if cfg.get(key) is not None:
                    whole_number(key, cfg[key], least)
        if isinstance(cfg.get('dataset'), Mapping):
            self.typed(registry.DATASETS, cfg['dataset'], f'{path}.dataset')
        for key, supplied in (
            ('sampler', ('dataset', 'seed', 'data_source')),
            ('batch_sampler', ('sampler', 'batch_size', 'dataset', 'seed', 'data_source')),
        ):
            if isinstance(cfg.get(key), Mapping):
                self.typed(registry.DATA_SAMPLERS, cfg[key], f'{path}.{key}', *supplied)

    def optimizer(self) -> None:
        cfg = self.settings.get('optim_wrapper')
        if isinstance(cfg, Mapping) and optim.has_several_optimizers(cfg):
            for name, each in cfg.items():
                self._wrapper(each, f'optim_wrapper.{name}')
        else:
            self._wrapper(cfg, 'optim_wrapper')
        found = self.settings.get('param_scheduler')
        named = schedulers.by_optimizer(found)
        groups = {f'.{k}': v for k, v in found.items()} if named and found else {'': found}
        for suffix, group in groups.items():
            for path, each in _each(group, f'param_scheduler{suffix}'):
                self._scheduler(path, each)

    def _wrapper(self, cfg: object, path: str) -> None:
        if not (isinstance(cfg, Mapping) and ('optimizer' in cfg or 'type' in cfg)):
            return
        if optim.has_own_constructor(cfg):  # which may read any key in any way
            return
        extras = ('constructor', 'paramwise_cfg', 'optimizer')
        self.typed(registry.OPTIM_WRAPPERS, {'type': 'OptimWrapper', **cfg}, path, *extras)
        self._clipping_and_groups(cfg, path)
        optimizer = cfg.get('optimizer')
        self.typed(registry.OPTIMIZERS, optimizer, f'{path}.optimizer', 'params', 'model_or_params')
        for place, member in _each(optimizer, f'{path}.optimizer'):
            if not isinstance(rate := member.get('lr'), Real | torch.Tensor | None):
                raise mistake(self.source, f'{place}.lr', f'{rate!r} is no number.')

    def _clipping_and_groups(self, cfg: Mapping[str, Any], home: str) -> None:
        for path, clip in _each(cfg.get('clip_grad'), f'{home}.clip_grad'):
            function = getattr(torch.nn.utils, f'clip_grad_{clip.get("type", "norm")}_', None)
            with self.at(path):
                if function is None:
                    raise ConfigError("type must be 'norm' or 'value'.")
                check_arguments(function, clip, ['parameters'])
        groups = cfg.get('paramwise_cfg') if 'constructor' not in cfg else None
        for key in groups if isinstance(groups, Mapping) else ():
            if key not in _PARAMWISE:
                self.idle(
                    f'{home}.paramwise_cfg',
                    f"nothing reads '{key}'.{suggest(key, _PARAMWISE)}",
                )

    def _scheduler(self, path: str, cfg: Mapping[str, Any]) -> None:
        with self.at(path):
            torchs = schedulers.is_torchs(cfg)
            if not torchs:
                self._mmengines_scheduler(cfg)
            elif 'type' in cfg:
                supplied = ['optimizer', 'num_training_steps', *schedulers.OUR_KEYS]
                check_arguments(find_class(registry.PARAM_SCHEDULERS, cfg), cfg, supplied)
        by_epoch = cfg.get('by_epoch', not torchs) and not cfg.get('convert_to_iter_based')
        if by_epoch and not self._by_epoch() and 'Plateau' not in type_name(cfg):
            self.idle(
                path,
                'it steps once an epoch, but the run counts iterations, so it never moves. '
                'Set by_epoch=False, and give its periods in steps.',
            )

    def _mmengines_scheduler(self, cfg: Mapping[str, Any]) -> None:
        scheduler = find_class(registry.PARAM_SCHEDULERS, cfg)
        # The LR and momentum classes hand their arguments on to one with a full signature.
        spelled_out = next(
            (c for c in getattr(scheduler, '__mro__', ()) if c.__name__.endswith('ParamScheduler')),
            scheduler,
        )
        target = spelled_out if scheduler.__module__.startswith('mmengine.') else scheduler
        supplied = ['optimizer', 'param_name', 'convert_to_iter_based', 'epoch_length']
        check_arguments(target, cfg, [*supplied, 'use_betas'])
        if isinstance(cfg.get('milestones'), int):
            raise ConfigError(f'milestones must be a list, such as [{cfg["milestones"]}].')

    def parts(self) -> None:
        get = self.settings.get
        if isinstance(get('model'), Mapping):
            supplied = ['data_preprocessor'] if get('data_preprocessor') else []
            self.typed(registry.MODELS, get('model'), 'model', *supplied, fallback=torch.nn)
        self.typed(registry.MODELS, get('loss'), 'loss', fallback=torch.nn)
        for key in ('custom_step', 'eval_step'):
            self.step(get(key), key)
        for path, cfg in _each(get('log_processor'), 'log_processor'):
            self.typed(registry.LOG_PROCESSORS, {'type': LogProcessor, **cfg}, path)
        for path, cfg in _each(get('visualizer'), 'visualizer'):
            self.typed(registry.VISUALIZERS, {'type': 'Visualizer', **cfg}, path, 'name')
        for path, cfg in _each(get('model_wrapper_cfg'), 'model_wrapper_cfg'):
            wrapper = {'type': 'MMDistributedDataParallel', **cfg}
            self.typed(registry.MODEL_WRAPPERS, wrapper, path, 'module')


def _counts_epochs(hook: type, cfg: Mapping[str, Any]) -> bool:
    """False too where a subclass's own constructor decides."""
    argument = (arguments_of(hook)[0] or {}).get('by_epoch')
    return bool(cfg.get('by_epoch', argument is not None and argument.default is True))


def _check_compile(options: Mapping[str, Any]) -> None:
    check_arguments(torch.compile, options)
    backend = options.get('backend')
    if isinstance(backend, str) and backend not in (known := torch.compiler.list_backends(())):
        raise ConfigError(
            f"there is no backend '{backend}'.{suggest(backend, known) or ' Try inductor.'}"
        )


def _check_priority(priority: Any) -> None:
    try:
        get_priority(priority)
    except (KeyError, ValueError, TypeError):
        hint = suggest(str(priority), Priority.__members__)
        raise ConfigError(
            f'priority {priority!r} is no name or number from 0 to 100.{hint}'
        ) from None
