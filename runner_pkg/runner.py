"""The Runner: what hooks and users see of a run, and its life cycle."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from mmengine.registry import DefaultScope
from mmengine.runner import set_random_seed

from runner_pkg import run_folder
from runner_pkg.batches import unwrap
from runner_pkg.build import data, environment, hooks, loops, model, optim, services
from runner_pkg.config.check import check_config, scope_of
from runner_pkg.config.keys import KEYS
from runner_pkg.config.load import import_custom_modules
from runner_pkg.config.signatures import located, mistake
from runner_pkg.config.text import RunConfig, copy_tree
from runner_pkg.dispatch import Dispatcher
from runner_pkg.distributed import comm, launch, wrappers
from runner_pkg.errors import InputError, RunError, nearest, suggest
from runner_pkg.loops import TrainLoop, length_of
from runner_pkg.progress import Position
from runner_pkg.registry import RUNNERS
from runner_pkg.state import resuming, weights
from runner_pkg.state.saving import Saver, SaveRequest
from runner_pkg.state.seeking import batch_size_of
from runner_pkg.state.store import TEMPLATES, Store, is_remote
from runner_pkg.state.stream import Stream
from runner_pkg.stopping import Halt, Stopper
from runner_pkg.timeline.recorder import Timeline
from runner_pkg.training import Training


@RUNNERS.register_module()
class Runner:
    """Trains, validates and tests one model.

    Keyword arguments are the config's top-level keys; `cfg` supplies those that are not given.
    Loaders, the optimizer and the schedulers are built on first use, so testing needs no
    training data, and `train()` builds all that it needs before the first step.
    """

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
        self.training: Training | None = None
        self.monitor: Any = None
        self.earlier_folders: list[str] = []
        self._train_loop: Any = None
        self._load_from: Any = self.settings.get('load_from')
        self._resume = self.settings.get('resume') or False
        self._has_loaded = False
        self._dispatcher = Dispatcher(self, self.timeline)
        self.call_hook: Callable[..., None] = self._dispatcher.call

        warnings += self._set_up_process()
        self._set_up_services()
        for warning in warnings:
            self.logger.warning(warning)
        with self.logger.file_only():
            self._set_up_parts()
        run_folder.describe(self)
        self.timeline.switch(self.timeline.idle)

    @classmethod
    def from_cfg(cls, cfg: Any) -> 'Runner':
        return cls(cfg=cfg)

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
        self.logger = services.RunLogger(name, log_file, get('log_level') or 'INFO')
        self.default_scope = DefaultScope(name, scope_of(self.settings))
        services.make_current(self.logger, self.default_scope)
        with self._at('log_processor'):
            self.log_processor = services.build_log_processor(get('log_processor'), self.by_epoch)
        self.message_hub = services.build_hub(name, self.log_processor)
        services.make_current(self.message_hub)
        with self._at('visualizer'), self.logger.file_only():
            self.visualizer = services.build_visualizer(get('visualizer'), name, self.log_dir)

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
        if self.settings.get('freeze'):
            with self._at('freeze'):
                model.freeze(unwrap(self.model), self.settings['freeze'])
        if self.distributed and self.model is unwrap(self.model):
            if self.settings.get('fsdp') and hasattr(self.model, 'init_weights'):
                self.model.init_weights()  # it cannot work on shards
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
        if cfg is None or self.phase in ('val', 'test'):
            return None
        with self._at('param_scheduler'):
            return optim.build_schedulers(cfg, self, length_of(self.train_dataloader))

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

    # What hooks and users call

    def register_hook(self, hook: Any, priority: str | int | None = None) -> Any:
        built = hooks.build_hook(hook, priority)
        self._dispatcher.register(built)
        return built

    def unregister_hook(self, hook: Any) -> None:
        self.hooks.remove(hook)
        self._dispatcher.rebuild()

    def register_custom_hooks(self, hooks: list[Any]) -> None:
        for hook in hooks:
            self.register_hook(hook)

    def halt(self, reason: str, *, save: bool = False) -> None:
        """End training cleanly after the current step."""
        self.stopper.request(Halt(reason, save=save))

    def request_save(self, request: SaveRequest) -> None:
        """Save in the background, once the hooks of this stage have run. Call it on every rank."""
        self._dispatcher.deferred.append(lambda: self.saver.save(request))
        if self._dispatcher.stage is None:
            self._dispatcher.run_deferred()

    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        file_client_args: Any = None,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        meta: dict[str, Any] | None = None,
        by_epoch: bool = True,
        backend_args: Any = None,
    ) -> None:
        """Save now, and return when the file is safe. The runner knows its place without
        `by_epoch`.
        """
        request = SaveRequest(
            os.path.join(out_dir, filename),
            latest=False,
            optimizer=save_optimizer and self.optim_wrapper is not None,
            schedulers=save_param_scheduler,
            background=False,
            meta=meta or {},
            backend_args=backend_args or file_client_args,
        )
        self.saver.save(request, together=wrappers.is_sharded(self.model))

    def load_checkpoint(
        self, filename: str | os.PathLike[str], map_location: Any = 'cpu', strict: bool = False
    ) -> dict[str, Any]:
        """Load weights alone. The file is read on the CPU, whatever `map_location` says."""
        source = os.fspath(filename)
        content = weights.read_on_all_ranks(source, trust=self.store.trust)
        self.call_hook('after_load_checkpoint', checkpoint=content)
        weights.load_matching(
            unwrap(self.model), content['state_dict'], source, self.logger, strict=strict
        )
        self._has_loaded = True
        return content

    def resume(self, filename: str | os.PathLike[str]) -> None:
        """Go to where a checkpoint was made. `train()` goes on from there."""
        self._resume = os.fspath(filename)
        found = resuming.find(self.store, self._resume, self.logger.warning)
        assert found is not None
        resuming.restore(self, found, tell_hooks=False)

    def train(self) -> Any:
        for key in ('train_dataloader', 'train_cfg', 'optim_wrapper'):
            if self.settings.get(key) is None:
                raise self._missing(key, 'train()')
        self.training = Training(self)
        with self.training.holding_the_folder(), self._running('train'):
            self.training.run()
        return self.model

    def val(self) -> dict[str, Any]:
        return self._evaluate('val')

    def test(self) -> dict[str, Any]:
        return self._evaluate('test')

    def _evaluate(self, phase: str) -> dict[str, Any]:
        with self._running(phase), self.stopper.catching_signals():
            loop = getattr(self, f'{phase}_loop')
            if loop is None:
                raise self._missing(f'{phase}_dataloader', f'{phase}()')
            self.call_hook('before_run')
            if not self._has_loaded:
                found = self._resume and resuming.find(
                    self.store, self.resume_source(), self.logger.warning
                )
                if found or self._load_from:
                    self.load_checkpoint(found.path if found else self._load_from)
            metrics: dict[str, Any] = loop.run()
            self.call_hook('after_run')
        return metrics

    @contextmanager
    def _running(self, phase: str) -> Iterator[None]:
        """However the run ends: say where, tell the hooks, and close everything."""
        self.phase = phase
        self.timeline.switch(self.timeline.startup)
        services.make_current(self.logger, self.message_hub, self.default_scope)
        self._dispatcher.rebuild()
        self.logger.debug('Hooks: %s', ', '.join(type(hook).__name__ for hook in self.hooks))
        if self.rank == 0 and self.logger.file.stream is None:  # mmengine writes to it directly
            self.logger.file.stream = self.logger.file._open()
        try:
            yield
        except BaseException as error:
            failure = SystemExit(128 + error.signal) if isinstance(error, Halt) else error
            self._say_where(failure)
            self._dispatcher.fail(failure)
            if self.training:
                self.training.failed(failure)
            if failure is error:
                raise
            raise failure from None
        finally:
            for stream in self.streams().values():
                stream.close(at_once=sys.exc_info()[0] is not None)
            self.training = self.monitor = None
            self.visualizer.close()
            self.logger.file.close()
            self.timeline.switch(self.timeline.idle)

    def _say_where(self, error: BaseException) -> None:
        if isinstance(error, InputError | RunError):
            self.logger.error(str(error), extra={'file_only': True})
        elif isinstance(error, Exception):
            rank = f' on rank {self.rank}' if self.world_size > 1 else ''
            where = f'Failed{rank} in {self.timeline.current.label} at iteration {self.iter}.'
            self.logger.error(where, exc_info=error, extra={'file_only': True})
            if hasattr(error, 'add_note'):
                error.add_note(where)
            else:
                self.logger.error(where)


def _near_miss(key: str, settings: Mapping[str, Any]) -> str:
    found = nearest(key, settings.keys() - KEYS.keys(), cutoff=0.7)
    return f" Is '{found}' meant to be it?" if found else ''


def _store_for(runner: Runner, configured: list[Any]) -> Store:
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
