"""The parts of a run, built from its settings: what hooks find on `runner`."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

from mmengine.registry import DefaultScope
from mmengine.runner import set_random_seed

from runner_pkg.builders import data, hooks, loops, model, optim, services
from runner_pkg.builders.check import check_config, scope_of
from runner_pkg.config.keys import KEYS
from runner_pkg.config.load import import_custom_modules
from runner_pkg.config.signatures import located, mistake
from runner_pkg.config.text import RunConfig, copy_tree
from runner_pkg.data.batches import length_of
from runner_pkg.data.seeking import batch_size_of
from runner_pkg.data.stream import Stream
from runner_pkg.distributed import comm, launch, wrappers
from runner_pkg.distributed.wrappers import unwrap
from runner_pkg.engine import environment
from runner_pkg.engine.dispatch import Dispatcher
from runner_pkg.engine.stopping import Stopper
from runner_pkg.errors import InputError, nearest, suggest
from runner_pkg.logs import run_folder
from runner_pkg.logs.logger import RunLogger
from runner_pkg.loops import TrainLoop
from runner_pkg.state import resuming
from runner_pkg.state.position import Position
from runner_pkg.state.saving import Saver
from runner_pkg.state.store import TEMPLATES, Store, is_remote
from runner_pkg.timeline.recorder import Timeline


class Parts:
    def __init__(self, model: Any = None, work_dir: Any = None, *, cfg: Any = None, **keys: Any):
        self.timeline = Timeline()
        self.began_at = self.timeline.since
        self.source = str(getattr(cfg, 'filename', None) or '')
        self.settings = self._merged(cfg, {'model': model, 'work_dir': work_dir, **keys})
        import_custom_modules(self.settings, self.source)
        warnings = check_config(self.settings, self.source)
        self.cfg = RunConfig(copy_tree(self.settings), filename=self.source or None, cfg_text=' ')
        self.by_epoch = loops.counts_epochs(self.settings.get('train_cfg'))
        self.phase: str | None = None
        self.training: Any = None
        self.monitor: Any = None
        self.earlier_folders: list[str] = []
        self._train_loop: Any = None
        self._load_from: Any = self.settings.get('load_from')
        self._resume = self.settings.get('resume') or False
        self._has_loaded = False
        self._dispatcher = Dispatcher(self, self.timeline)
        if type(self).call_hook is Parts.call_hook:  # spares each stage a call
            vars(self)['call_hook'] = self._dispatcher.call

        warnings += self._set_up_process()
        self._set_up_services()
        for warning in warnings:
            self.logger.warning(warning)
        with self.logger.file_only():
            self._set_up_parts()
        run_folder.describe(self)
        self.timeline.switch(self.timeline.idle)

    def call_hook(self, fn_name: str, **kwargs: Any) -> None:
        self._dispatcher.call(fn_name, **kwargs)

    def _merged(self, cfg: Any, keys: dict[str, Any]) -> dict[str, Any]:
        for key in keys.keys() - KEYS.keys():
            raise mistake('', '', f"Runner has no argument '{key}'.{suggest(key, KEYS)}")
        settings: dict[str, Any] = copy_tree({} if cfg is None else cfg)
        settings.update({key: value for key, value in keys.items() if value is not None})
        if settings.get('model') is None:
            raise mistake(self.source, '', f"'model' is missing.{_near_miss('model', settings)}")
        return settings

    def _at(self, key: str) -> AbstractContextManager[None]:
        return located(self.source, key, self.settings.get(key))

    def _set_up_process(self) -> list[str]:
        env_cfg = self.settings.get('env_cfg') or {}
        self.launcher = launch.detect(self.settings.get('launcher') or 'none')
        self.distributed = self.launcher != 'none'
        with self._at('env_cfg'):
            environment.apply(env_cfg)
        with located(self.source, ''):
            self.device, note = launch.join(
                self.launcher, self.settings.get('device'), env_cfg.get('dist_cfg') or {}
            )
        self.rank, self.world_size = comm.rank(), comm.world_size()
        self.stopper = Stopper(self.timeline)
        return [note] if note else []

    def _set_up_services(self) -> None:
        get = self.settings.get
        stem = Path(self.source).stem
        self.work_dir = os.path.abspath(
            os.path.expanduser(get('work_dir') or os.path.join('work_dirs', stem or 'run'))
        )
        self.timestamp = run_folder.create(Path(self.work_dir))
        self.log_dir = self._log_dir = os.path.join(self.work_dir, self.timestamp)
        name = '_'.join(filter(None, [get('experiment_name') or stem, self.timestamp]))
        self.experiment_name = name
        log_file = os.path.join(self.log_dir, f'{self.timestamp}.log')
        self.logger = RunLogger(name, log_file, get('log_level') or 'INFO')
        self.default_scope = DefaultScope(name, scope_of(self.settings))
        services.make_current(self.logger, self.default_scope)
        with self._at('log_processor'):
            self.log_processor = services.build_log_processor(get('log_processor'), self.by_epoch)
        self.message_hub = services.build_hub(name, self.log_processor)
        services.make_current(self.message_hub)

    def _set_up_parts(self) -> None:
        configured = hooks.configured(self.settings, self.by_epoch)
        self._seed_generators(configured)
        alone = not self.distributed
        with self._at('model'):
            self.model = model.build_model(self.settings, self.device, alone=alone)
        with self._at('loss'):
            self.loss = model.build_module(self.settings.get('loss'))
            self.loss = self.loss.to(self.device) if hasattr(self.loss, 'to') else self.loss
        self.model_name = type(unwrap(self.model)).__name__
        if self.loss is not None and hasattr(unwrap(self.model), 'train_step'):
            raise mistake(self.source, 'loss', f'{self.model_name}.train_step makes its own loss.')
        # Its import of matplotlib is slow. mmengine's models may ask for the current one, though.
        if self.settings.get('visualizer') or hasattr(unwrap(self.model), 'train_step'):
            _ = self.visualizer
        if self.settings.get('freeze'):
            with self._at('freeze'):
                model.freeze(unwrap(self.model), self.settings['freeze'])
        if self.distributed and self.model is unwrap(self.model):
            if self.settings.get('fsdp'):
                model.initialise(self.model)  # it cannot work on shards
            with located(self.source, ''):
                self.model = wrappers.wrap(self.model, self.device, self.settings)
        elif self.settings.get('fsdp'):
            self.logger.warning('fsdp has no effect on one process. Start it with torchrun.')
        for path, cfg in configured:
            with located(self.source, path, cfg):
                built = hooks.build_hook(cfg)
            built.config_path = path
            self._dispatcher.register(built)

    def _seed_generators(self, configured: list[tuple[str, Any]]) -> None:
        """A resumed run takes the checkpoint's seed, so that it builds the same data splits."""
        self._randomness_cfg = {'seed': None, **(self.settings.get('randomness') or {})}
        self.restarted = launch.was_restarted(Path(self.work_dir))
        self.store = _store_for(self, [cfg for _, cfg in configured])
        source = self.resume_source()
        if source:
            found = resuming.find(self.store, source, lambda message: None, peek=True)
            if found and isinstance(found.content['meta'].get('seed'), int):
                self._randomness_cfg['seed'] = found.content['meta']['seed']
        with self._at('randomness'):
            self.seed = int(set_random_seed(**self._randomness_cfg))
        self.deterministic = bool(self._randomness_cfg.get('deterministic'))

    def resume_source(self) -> bool | str:
        """False, True for the newest checkpoint in work_dir, or a path."""
        return resuming.source_of(self.store, self._resume, self._load_from, self.restarted)

    # Parts that are built on first use

    def _loop(self, phase: str) -> Any:
        get = self.settings.get
        if get(f'{phase}_dataloader') is None and not hasattr(get(f'{phase}_cfg'), 'run'):
            if get(f'{phase}_evaluator') is not None:
                raise self._missing(f'{phase}_dataloader', f'{phase}_evaluator')
            return None
        services.make_current(self.logger, self.message_hub, self.default_scope)
        settings = dict(self.settings)
        with self.logger.file_only():
            with self._at(f'{phase}_dataloader'):
                settings[f'{phase}_dataloader'] = data.build_loader(
                    get(f'{phase}_dataloader'),
                    self.seed,
                    training=phase == 'train',
                    plain=not hasattr(unwrap(self.model), 'train_step'),
                    same_seed=not self._randomness_cfg.get('diff_rank_seed'),
                )
            if phase != 'train':
                with self._at(f'{phase}_evaluator'):
                    settings[f'{phase}_evaluator'] = data.build_evaluator(get(f'{phase}_evaluator'))
            with self._at(f'{phase}_cfg'):
                loop = loops.build_loop(self, phase, settings)
        metainfo = getattr(getattr(loop.dataloader, 'dataset', None), 'metainfo', None)
        if metainfo is not None:
            self.visualizer.dataset_meta = metainfo
        return loop

    def _missing(self, key: str, needed_by: str) -> InputError:
        hint = _near_miss(key, self.settings)
        return mistake(self.source, '', f"{needed_by} needs '{key}', which is missing.{hint}")

    @property
    def train_loop(self) -> Any:
        if self._train_loop is None and self.settings.get('train_cfg') is not None:
            self._train_loop = self._loop('train')
        return self._train_loop

    @cached_property
    def val_loop(self) -> Any:
        return self._loop('val')

    @cached_property
    def test_loop(self) -> Any:
        return self._loop('test')

    @cached_property
    def optim_wrapper(self) -> Any:
        cfg, scaling = self.settings.get('optim_wrapper'), self.settings.get('auto_scale_lr') or {}
        if cfg is None:
            return None
        with self._at('optim_wrapper'), self.logger.file_only():
            wrapper = optim.build_wrapper(cfg, self.model, self.message_hub)
        if scaling.get('enable'):
            size = (batch_size_of(self.train_dataloader) or 1) * self.world_size
            with self._at('auto_scale_lr'):
                optim.scale_lr(wrapper, size / scaling['base_batch_size'])
            self.logger.info(f'Scaling the learning rate by {size}/{scaling["base_batch_size"]}.')
        return wrapper

    @cached_property
    def param_schedulers(self) -> Any:
        cfg = self.settings.get('param_scheduler')
        if cfg is None or self.optim_wrapper is None:
            return None
        with self._at('param_scheduler'):
            return optim.build_schedulers(cfg, self, length_of(self.train_dataloader))

    @cached_property
    def visualizer(self) -> Any:
        with self._at('visualizer'), self.logger.file_only():
            cfg = self.settings.get('visualizer')
            return services.build_visualizer(cfg, self.experiment_name, self.log_dir)

    @cached_property
    def saver(self) -> Saver:
        return Saver(self, self.settings.get('check_finite', True))

    build_dataloader = staticmethod(data.build_dataloader)
    build_evaluator = staticmethod(data.build_evaluator)

    # What hooks read

    @property
    def iter(self) -> int:
        return 0 if self._train_loop is None else self._train_loop.iter

    @property
    def epoch(self) -> int:
        return 0 if self._train_loop is None else self._train_loop.epoch

    max_iters = property(lambda self: self.train_loop.max_iters if self.train_loop else 0)
    max_epochs = property(lambda self: self.train_loop.max_epochs if self.train_loop else 0)
    val_interval = property(lambda self: self.train_loop.val_interval)
    val_begin = property(lambda self: self.train_loop.val_begin)
    train_dataloader = property(lambda self: self.train_loop.dataloader)
    val_dataloader = property(lambda self: self.val_loop.dataloader)
    test_dataloader = property(lambda self: self.test_loop.dataloader)
    val_evaluator = property(lambda self: self.val_loop.evaluator)
    test_evaluator = property(lambda self: self.test_loop.evaluator)
    hooks = property(lambda self: self._dispatcher.hooks)

    def streams(self) -> dict[str, Stream]:
        built: list[Any] = [
            self._train_loop,
            vars(self).get('val_loop'),
            vars(self).get('test_loop'),
        ]
        return {loop.stream.name: loop.stream for loop in built if hasattr(loop, 'stream')}

    def position(self) -> Position:
        stage = self._dispatcher.stage
        if isinstance(self._train_loop, TrainLoop):
            return self._train_loop.position(stage)
        epoch_ends = stage == 'after_train_epoch' and self.by_epoch
        return Position(self.epoch + epoch_ends, self.iter + (stage == 'after_train_iter'))


def _near_miss(key: str, settings: Mapping[str, Any]) -> str:
    found = nearest(key, settings.keys() - KEYS.keys(), cutoff=0.7)
    return f" Is '{found}' meant to be it?" if found else ''


def _store_for(runner: Parts, configured: list[Any]) -> Store:
    """Where the checkpoint hooks will write. They are not built yet, since building may draw."""
    folders, templates = [Path(runner.work_dir)], list(TEMPLATES)
    for hook in configured:
        given = hook if isinstance(hook, Mapping) else vars(hook)
        kind = given.get('type', type(hook))
        if str(getattr(kind, '__name__', kind)).endswith('CheckpointHook'):
            out_dir = given.get('out_dir')
            if out_dir and not is_remote(out_dir) and os.path.abspath(out_dir) != runner.work_dir:
                folders.append(Path(out_dir, Path(runner.work_dir).name).absolute())
            templates += [each for each in [given.get('filename_tmpl')] if each and '{' in each]
    return Store(folders, templates, bool(runner.settings.get('trust_checkpoint')))
