"""The names of mmengine's Runner that its hooks, its tools and its users' subclasses rely on."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from mmengine.dataset import DefaultSampler
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper
from mmengine.runner import BaseLoop
from mmengine.runner import Runner as Stock
from torch import nn
from torch.optim import Optimizer

from runner_pkg.builders import data, environment, loops, optim
from runner_pkg.builders.idle_groups import check_custom_keys
from runner_pkg.builders.loss_parameters import settle_loss_parameters
from runner_pkg.builders.model import build_module
from runner_pkg.builders.schedulers import build_schedulers
from runner_pkg.compat.optim import Schedulers, flat_schedulers
from runner_pkg.compat.stock_runner import alias
from runner_pkg.config.sections import EnvConfig, read_section
from runner_pkg.config.signatures import mistake
from runner_pkg.config.text import copy_tree
from runner_pkg.data.seeking import batch_size_of, sampler_of
from runner_pkg.data.sharding import sharded
from runner_pkg.distributed import wrappers
from runner_pkg.registry import is_our_config

if TYPE_CHECKING:
    from runner_pkg.runner import Runner


def _setting(key: str) -> Any:
    """mmengine keeps a part's config here, and scripts change it before the part is built."""
    return property(
        lambda runner: runner._settings.get(key),
        lambda runner, value: runner._settings.update({key: value}),
    )


def _loop_or_its_config(phase: str) -> Any:
    """mmengine's hooks see by this whether a loop is built, and scripts replace it."""

    def get(runner: 'Runner') -> Any:
        loop = getattr(runner.loops, phase)
        return runner._settings.get(f'{phase}_cfg') if loop is None else loop

    def put(runner: 'Runner', loop: Any) -> None:
        if not isinstance(loop, Mapping):
            setattr(runner, f'{phase}_loop', loop)
            return
        runner._settings[f'{phase}_cfg'] = loop
        setattr(runner.loops, phase, None)
        runner._built.discard(f'{phase}_loop')
        if phase == 'train':
            runner.loops.by_epoch = loops.counts_epochs(loop)

    return property(get, put)


class MMEngineAPI:
    """A mixin of the Runner. It calls the `build_*` methods, so a subclass can step in there."""

    # Other names for what the Runner has

    val_interval = property(lambda self: self.train_loop.val_interval)
    val_begin = property(lambda self: self.train_loop.val_begin)
    train_dataloader = property(lambda self: self.train_loop.dataloader)
    val_dataloader = property(lambda self: self.val_loop.dataloader)
    test_dataloader = property(lambda self: self.test_loop.dataloader)
    val_evaluator = property(lambda self: self.val_loop.evaluator)
    test_evaluator = property(lambda self: self.test_loop.evaluator)

    _work_dir, _log_dir, _timestamp = alias('work_dir'), alias('log_dir'), alias('timestamp')
    _experiment_name, _model_name = alias('experiment_name'), alias('model_name')
    _seed, _deterministic = alias('seed'), alias('deterministic')
    _launcher, _distributed = alias('launcher'), alias('distributed')
    _rank, _world_size = alias('rank'), alias('world_size')

    _train_loop, _val_loop, _test_loop = map(_loop_or_its_config, ('train', 'val', 'test'))
    _train_dataloader = _setting('train_dataloader')
    _val_dataloader, _val_evaluator = _setting('val_dataloader'), _setting('val_evaluator')
    _test_dataloader, _test_evaluator = _setting('test_dataloader'), _setting('test_evaluator')
    auto_scale_lr = _setting('auto_scale_lr')

    @property
    def _runner(self) -> 'Runner':
        """`self`, for the type checker."""
        return cast('Runner', self)

    @property
    def _randomness_cfg(self) -> dict[str, Any]:
        return {'seed': None, **(self._runner._settings.get('randomness') or {})}

    @property
    def _hooks(self) -> list[Hook]:
        return self._runner.hooks

    @_hooks.setter
    def _hooks(self, hooks: list[Hook]) -> None:
        self._runner.hooks[:] = hooks
        self._runner._dispatcher.forget_table()

    @property
    def _resume(self) -> bool:
        return self._runner._checkpoint_loader.resumes

    @_resume.setter
    def _resume(self, resume: bool | str) -> None:
        self._runner._checkpoint_loader.ask(resume=resume, load_from=self._load_from)

    @property
    def _load_from(self) -> str | None:
        return self._runner._checkpoint_loader.request.load_from

    @_load_from.setter
    def _load_from(self, load_from: str | None) -> None:
        loader = self._runner._checkpoint_loader
        loader.ask(resume=loader.request.resume, load_from=load_from)

    @property
    def _has_loaded(self) -> bool:
        return self._runner.train_module.weights_loaded

    @_has_loaded.setter
    def _has_loaded(self, loaded: bool) -> None:
        self._runner.train_module.weights_loaded = loaded

    # Where mmengine's own method works on our Runner, it is borrowed, and so behaves exactly alike.

    set_randomness = Stock.set_randomness
    build_logger = Stock.build_logger
    build_message_hub = Stock.build_message_hub
    build_visualizer = Stock.build_visualizer
    build_log_processor = Stock.build_log_processor
    register_default_hooks = Stock.register_default_hooks
    register_custom_hooks = Stock.register_custom_hooks
    register_hooks = Stock.register_hooks
    get_hooks_info = Stock.get_hooks_info

    def scale_lr(self, optim_wrapper: Any, auto_scale_lr: Mapping[str, Any] | None = None) -> None:
        """Multiply the rates by the batch size of all ranks over `base_batch_size`."""
        # mmengine's method refuses schedulers that are built, and to ask ours would build them.
        known = SimpleNamespace(
            _train_dataloader=self._train_dataloader,
            world_size=self._runner.world_size,
            logger=self._runner.logger,
            param_schedulers=self._runner.train_module.param_schedulers,
        )
        Stock.scale_lr(known, optim_wrapper, auto_scale_lr)

    def setup_env(self, env_cfg: Mapping[str, Any]) -> None:
        """Apply the settings of this process. The ranks have met by now."""
        environment.apply(read_section(EnvConfig, env_cfg))

    def load_or_resume(self) -> None:
        """Do now what `resume` and `load_from` ask for."""
        runner = self._runner
        if (
            runner._settings.get('train_cfg') is not None
            and runner._checkpoint_loader.request.resume
        ):
            runner._build_lazy_parts()
        runner._checkpoint_loader.load_now()

    def dump_config(self) -> None:
        """Copy the config into `work_dir`, for OpenMMLab's tools. Its secrets are masked."""
        runner = self._runner
        runner._folder.dump(runner.cfg.shareable_text, runner._settings.source)

    # What a subclass may override. Each hands an object of the right kind back as it is.

    build_dataloader = staticmethod(data.build_dataloader)
    build_evaluator = staticmethod(data.build_evaluator)

    def build_model(self, model: Any) -> Any:
        """The model that a `dict(type=...)` describes."""
        return build_module(model) if isinstance(model, Mapping) else Stock.build_model(self, model)

    def wrap_model(
        self, model_wrapper_cfg: Mapping[str, Any] | None, model: nn.Module
    ) -> nn.Module:
        """The model on its device, and on many ranks inside DDP."""
        runner = self._runner
        if wrappers.unwrap(model) is not model:
            return model
        model = model.to(runner.device)
        if not runner.distributed:
            return model
        settings = {**runner._settings, 'model_wrapper_cfg': model_wrapper_cfg}
        return wrappers.wrap(model, runner.device, settings, runner._settings.fsdp)

    def build_optim_wrapper(self, optim_wrapper: Any) -> OptimWrapper:
        """The wrapper for a config, or around an optimizer."""
        if not (isinstance(optim_wrapper, Mapping | Optimizer) or hasattr(optim_wrapper, 'step')):
            return Stock.build_optim_wrapper(self, optim_wrapper)
        return optim.build_wrapper(
            optim_wrapper, self._runner.train_module, self._runner.message_hub
        )

    def build_param_scheduler(self, scheduler: Any) -> Any:
        """A list of schedulers; with several optimizers, a list under the name of each."""
        wrapper, loop = self._runner.optim_wrapper, self._runner.train_loop

        def warn(message: str) -> None:
            self._warn_of_misfit('param_scheduler', message)

        return build_schedulers(copy_tree(scheduler), wrapper, loop, warn)

    def build_train_loop(self, loop: Any) -> BaseLoop:
        """The loop that `train_cfg` describes, with its loader."""
        return self._build_loop('train', loop)

    def build_val_loop(self, loop: Any) -> BaseLoop:
        """The loop that `val_cfg` describes, with its loaders and evaluators."""
        return self._build_loop('val', loop)

    def build_test_loop(self, loop: Any) -> BaseLoop:
        """The loop that `test_cfg` describes, with its loaders and evaluators."""
        return self._build_loop('test', loop)

    # How the Runner calls those

    def _overrides(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(MMEngineAPI, name)

    def _warn_of_misfit(self, path: str, message: str) -> None:
        """Except in OpenMMLab's configs, which inherit many such settings."""
        settings = self._runner._settings
        if is_our_config(settings):
            self._runner.logger.warning(str(mistake(settings.source, path, message)))

    def _build_loop(self, phase: str, cfg: Any) -> BaseLoop:
        if isinstance(cfg, Mapping):
            runner = self._runner
            return loops.build_loop(runner, phase, cfg, runner._settings, self._build_loader)
        return cfg if hasattr(cfg, 'run') else getattr(Stock, f'build_{phase}_loop')(self, cfg)

    def _build_loader(self, cfg: Any, phase: str) -> Any:
        """`build_dataloader` knows neither the model nor the phase."""
        runner, training = self._runner, phase == 'train'
        seed, apart = runner.seed, runner._settings.randomness.diff_rank_seed
        if isinstance(cfg, Mapping) and self._overrides('build_dataloader'):
            loader = self.build_dataloader(copy_tree(cfg), seed=seed, diff_rank_seed=apart)
        else:
            plain = not runner.train_module.has_own_step
            loader = data.build_loader(
                cfg, seed, training=training, plain=plain, same_seed=not apart
            )
        is_ours = isinstance(cfg, Mapping) and cfg.get('sampler') is None
        is_ours = is_ours and type(sampler_of(loader)) is DefaultSampler
        return sharded(loader, seed, training=training, sampler_is_ours=is_ours)

    def _build_configured_optim_wrapper(self) -> None:
        runner, settings = self._runner, self._runner._settings
        with settings.at('optim_wrapper'), runner.logger.file_only():
            wrapper = self.build_optim_wrapper(settings['optim_wrapper'])
        train_module, cfg = runner.train_module, settings['optim_wrapper']
        train_module.optim_wrapper = wrapper
        try:
            self._complete_optim_wrapper(wrapper, cfg)
        except Exception:
            train_module.optim_wrapper = None  # a second call must be refused too
            raise

    def _complete_optim_wrapper(self, wrapper: OptimWrapper, cfg: Any) -> None:
        runner, settings = self._runner, self._runner._settings
        with settings.at('loss'):
            settle_loss_parameters(runner.train_module, cfg, settings.get('train_loss'))
        if (scaling := settings.auto_scale_lr).enable:
            size = (batch_size_of(self.train_dataloader) or 1) * runner.world_size
            with settings.at('auto_scale_lr'):
                optim.scale_lr(wrapper, size / scaling.base_batch_size)
            runner.logger.info(f'Scaling the learning rate by {size}/{scaling.base_batch_size}.')
        idle, misfits = check_custom_keys(cfg, runner.train_module)
        for problem in idle:
            settings.idle('optim_wrapper.paramwise_cfg', problem, else_warn=False)
        for problem in misfits:
            self._warn_of_misfit('optim_wrapper.paramwise_cfg', problem)

    def _build_configured_schedulers(self) -> Schedulers:
        settings = self._runner._settings
        if settings.get('param_scheduler') is None or self._runner.optim_wrapper is None:
            return None
        with settings.at('param_scheduler'):
            schedulers: Schedulers = self.build_param_scheduler(settings['param_scheduler'])
        waits = any(getattr(each, 'need_val_args', False) for each in flat_schedulers(schedulers))
        if waits and settings.get('val_dataloader') is None:
            problem = 'it steps after a validation: add a val_dataloader.'
            settings.idle('param_scheduler', problem, else_warn=False)
        return schedulers
