"""The Runner: it builds a run from a config, and trains, evaluates, saves and resumes it."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper
from mmengine.runner import BaseLoop, LogProcessor
from mmengine.visualization import Visualizer
from torch import nn
from torch.optim import Optimizer

from runner_pkg.builders import environment, hooks, loops, optim, services
from runner_pkg.builders import model as models
from runner_pkg.builders.check import check_config
from runner_pkg.builders.logging_api import LoggingAPI
from runner_pkg.builders.mmengine_api import MMEngineAPI
from runner_pkg.builders.prediction import build_prediction_plan, predictions_path
from runner_pkg.builders.refusals import check_before_training
from runner_pkg.compat import vis_backends
from runner_pkg.compat.hooks import averaged_weights, keeping_averages
from runner_pkg.compat.machinery import forget_classes
from runner_pkg.compat.optim import Schedulers
from runner_pkg.compat.stock_runner import arguments_for, overridden_in_vain
from runner_pkg.config.load import import_custom_modules
from runner_pkg.config.objects import arguments_of_objects
from runner_pkg.config.settings import Settings
from runner_pkg.config.signatures import mistake
from runner_pkg.config.text import RunConfig, copy_tree, redacted_settings, with_plain_tuples
from runner_pkg.data.loader import ResumableLoader, ResumeData
from runner_pkg.distributed import comm, launch, pinned, rng
from runner_pkg.distributed.fsdp import is_sharded
from runner_pkg.distributed.rng import PerRunnerRng
from runner_pkg.distributed.wrappers import broadcast_state
from runner_pkg.errors import InputError, NonFiniteError, RunError, StepError
from runner_pkg.logs import lock, logbook
from runner_pkg.logs.redact import note_environment
from runner_pkg.logs.run_info import RunInfo
from runner_pkg.logs.sinks.json_lines import is_media, read_records
from runner_pkg.loops.built import Loops
from runner_pkg.loops.device_state import reseeding_recurrent_layers
from runner_pkg.loops.dispatch import Dispatcher
from runner_pkg.loops.evaluation import EvalLoop
from runner_pkg.loops.foreign import ForeignLoopAdapter
from runner_pkg.loops.modes import evaluating
from runner_pkg.loops.prediction import write_predictions
from runner_pkg.loops.stopping import Halt, Stopper
from runner_pkg.loops.train import TrainLoop
from runner_pkg.loops.updates import UpdateStages
from runner_pkg.registry import RUNNERS, is_our_config
from runner_pkg.state.checkpointer import Checkpointer
from runner_pkg.state.context import RunContext
from runner_pkg.state.loading import CheckpointLoader
from runner_pkg.state.parts.base import Stateful
from runner_pkg.state.restore_points import RestorePoints
from runner_pkg.state.run_state import RunState
from runner_pkg.state.saving import SaveRequest
from runner_pkg.state.start_plan import StartRequest
from runner_pkg.timer import Timeline

Cfg = Mapping[str, Any]
Duration = str | float  # such as '3h50m', or seconds
Patterns = str | Sequence[str]
PathLike = str | os.PathLike[str]
_running_now: list['Runner'] = []


class Runner(LoggingAPI, MMEngineAPI):
    """Trains, validates and tests one model.

    Each argument is a top-level key of a config, and `cfg` supplies those that are not given. An
    object may stand for any `dict(type=...)`.

    Args:
        model: The `nn.Module` to train.
        loss: A function of the model's output and the target, unless the model returns its loss.
        work_dir: Where checkpoints and logs go. The default is `work_dirs/<config name>`.
        train_dataloader, val_dataloader, test_dataloader, predict_dataloader: Any iterable of
            batches, or a dict of `DataLoader`'s arguments with a `dataset`. Validation and tests
            may have several sets, by name.
        train_cfg: `max_epochs` or `max_iters`; and `val_interval` (1 epoch or 1,000 steps),
            `val_begin` and `dynamic_intervals`.
        val_cfg, test_cfg: The evaluation loops, if they are not the usual ones. They take `fp16`.
        val_evaluator, test_evaluator: A metric, a function of the predictions and the targets, or a
            list of those.
        optim_wrapper: An optimizer, or a dict with `optimizer`, `accumulative_counts`, `clip_grad`
            and `paramwise_cfg`. `type='AmpOptimWrapper'` turns on mixed precision.
        param_scheduler: Schedulers of torch, transformers or mmengine.
        auto_scale_lr: Scales the learning rate by the batch size of all ranks.
        train_loss: Whether the loss's parameters train, where that is not clear.
        custom_step: A `Step` class or a function `(step, batch)`, in place of the usual training
            step.
        eval_step: A function `(step, batch)` that returns a dict with any of `loss`, `pred` and
            `target`, in place of the model's `forward` in `val`, `test` and `predict`.
        hparams: Your own settings, for `run.json`, trackers and `runner-pkg runs`.
        default_hooks: Changes one of the six hooks that every run has, or removes it with None.
        custom_hooks: Further hooks.
        load_from: A file, a folder or a URL with the weights to start from.
        load_keys: Keys of that file to `rename` or to `skip`.
        freeze: Paths of layers or parameters that do not train, with shell wildcards.
        resume: True for the newest checkpoint in `work_dir`, or the path of one.
        resume_data: How a resume finds its place in the data: 'exact', 'state_dict' or 'new_pass'.
        trust_checkpoint: Opens files that need full unpickling, and so may run code.
        save_frozen: False leaves the frozen weights out of checkpoints.
        device: By default CUDA, an NPU, MPS or the CPU, as mmengine chooses.
        compile: True, or the arguments of `torch.compile`.
        channels_last: Keeps the model's tensors in that memory format.
        activation_checkpointing: Paths of layers whose activations backward computes again.
        efficient_conv_bn_eval: Paths of modules in which a convolution and its frozen BatchNorm run
            as one.
        micro_batch_size: Takes each batch in pieces of this size, or with 'auto' of a size that
            fits.
        launcher: How the ranks were started. torchrun is detected.
        fsdp: Shards the model among the ranks.
        sync_bn: BatchNorm takes its statistics from the batches of all ranks.
        find_unused_parameters: For DDP, if the loss leaves some parameters out.
        model_wrapper_cfg: The `type` and the arguments of the DDP wrapper.
        max_time: Saves and stops after this long, such as '3h50m'.
        requeue: Under Slurm, asks for the job to start again after such a stop.
        watchdog: The time after which a phase counts as a hang, False, or `dict(timeout=...,
            exit=True)`.
        check_finite: False lets a run go on, and save, with a NaN loss or NaN weights.
        skip_bad: How many samples that raise, and batches that give a NaN, to pass over.
        skip: `samples` and `steps` to pass over from the start.
        explain: How long the replay of a failure may take, or False. The default is a minute.
        probes: False keeps the diagnosis from looking into lines and layers.
        randomness: The seed, and whether kernels are deterministic.
        env_cfg: Settings of the process.
        log_level: 'INFO' by default.
        log_processor: `dict(window_size=50)` sets the steps in a logged mean.
        experiment_name: The name of the logger. The default is that of the config file.
        visualizer: mmengine's `Visualizer`, with its `vis_backends`.
        data_preprocessor: What a `BaseModel` does to each batch first.
        default_scope: The OpenMMLab package, such as 'mmdet', in which bare names are looked up
            first.
        custom_imports: Modules to import, so that their classes are registered.
        runner_type: A subclass of `Runner`, for every command that takes a config.
        cfg: A whole config, such as `load_config` returns.

    Example:
        >>> runner = Runner(
        ...     model=nn.Linear(2, 2),
        ...     loss=nn.CrossEntropyLoss(),
        ...     train_dataloader=DataLoader(dataset, batch_size=64),
        ...     optim_wrapper=dict(optimizer=dict(type='Adam', lr=0.01)),
        ...     train_cfg=dict(max_epochs=5),
        ... )
        >>> model = runner.train()
    """

    def __init__(
        self,
        # Up to `cfg`, the order is that of mmengine's Runner.
        model: nn.Module | Cfg | None = None,
        work_dir: PathLike | None = None,
        train_dataloader: loops.Loader | None = None,
        val_dataloader: loops.Loader | None = None,
        test_dataloader: loops.Loader | None = None,
        train_cfg: Cfg | BaseLoop | None = None,
        val_cfg: Cfg | BaseLoop | None = None,
        test_cfg: Cfg | BaseLoop | None = None,
        auto_scale_lr: Cfg | None = None,
        optim_wrapper: Cfg | Optimizer | OptimWrapper | None = None,
        param_scheduler: optim.SchedulerCfg | Sequence[optim.SchedulerCfg] | None = None,
        val_evaluator: loops.Metrics | None = None,
        test_evaluator: loops.Metrics | None = None,
        default_hooks: Mapping[str, Cfg | Hook | None] | None = None,
        custom_hooks: Sequence[Cfg | Hook] | None = None,
        data_preprocessor: nn.Module | Cfg | None = None,
        load_from: PathLike | None = None,
        resume: bool | PathLike | None = None,
        launcher: Literal['none', 'pytorch', 'slurm'] | None = None,
        env_cfg: Cfg | None = None,
        log_processor: Cfg | LogProcessor | None = None,
        log_level: str | int | None = None,
        visualizer: Cfg | Visualizer | None = None,
        default_scope: str | None = None,
        randomness: Cfg | None = None,
        experiment_name: str | None = None,
        cfg: Cfg | None = None,
        *,
        loss: Callable[..., Any] | Cfg | None = None,
        custom_step: Callable[..., Any] | Cfg | None = None,
        eval_step: Callable[..., Any] | Cfg | None = None,
        train_loss: bool | None = None,
        hparams: Any = None,
        load_keys: Cfg | None = None,
        predict_dataloader: loops.Loader | None = None,
        resume_data: ResumeData | None = None,
        trust_checkpoint: bool | None = None,
        save_frozen: bool | None = None,
        freeze: Patterns | None = None,
        device: str | torch.device | None = None,
        compile: bool | Cfg | None = None,
        channels_last: bool | None = None,
        activation_checkpointing: Patterns | None = None,
        efficient_conv_bn_eval: Patterns | None = None,
        micro_batch_size: int | Literal['auto'] | None = None,
        fsdp: bool | Cfg | None = None,
        sync_bn: bool | str | None = None,
        find_unused_parameters: bool | None = None,
        model_wrapper_cfg: Cfg | None = None,
        max_time: Duration | None = None,
        requeue: bool | None = None,
        watchdog: bool | Duration | Cfg | None = None,
        check_finite: bool | None = None,
        skip_bad: int | None = None,
        skip: Cfg | None = None,
        explain: bool | Duration | None = None,
        probes: bool | None = None,
        custom_imports: Cfg | None = None,
        runner_type: str | type | None = None,
        **unknown: NoReturn,
    ) -> None:
        given = {k: v for k, v in locals().items() if k not in ('self', 'cfg', 'unknown')}
        self.timeline = Timeline()  # first, so that start-up is on it
        self._settings = Settings(cfg, {**given, **unknown})
        self.phase: str | None = None  # train, val, test or predict: the last that a script called
        self.hooks: list[Hook] = []
        self.builtin_hooks = hooks.build_builtin_hooks(self._settings, self._settings.source)
        self._dispatcher = Dispatcher(self, self.timeline, self.hooks, self.builtin_hooks)
        self._is_running = self._evaluates_in_hook = False
        self._built: set[str] = set()  # those of the lazy parts that may be None
        with self._building():
            self._set_up_process_and_logs()
            with self.logger.file_only():
                self._set_up_model_and_hooks()
        self._set_up_state()
        self.timeline.switch(self.timeline.idle)

    @classmethod
    def from_cfg(cls, cfg: Cfg) -> 'Runner':
        """A Runner for a whole config, such as `load_config('config.py')`."""
        arguments = {} if cls is Runner else arguments_for(cls, copy_tree(cfg))
        return cls(**arguments, cfg=cfg)

    @staticmethod
    def current() -> 'Runner':
        """The Runner that is training or evaluating, for a model or a metric that wants to log."""
        if not _running_now:
            raise RunError('Runner.current() was called while no Runner trains or evaluates.')
        return _running_now[-1]

    # Training

    def train(self) -> nn.Module:
        """Train, from a checkpoint if `resume` says so. A second call goes on from a stop.

        Returns:
            The model; on many ranks, inside its DDP wrapper.
        """
        self._settings.require('train()', 'train_dataloader', 'train_cfg', 'optim_wrapper')
        with self._locking_folders(), self._running('train'):
            self._build_for_training()
            with self.stopper.catching_signals():
                self._call_before_run()
                if (
                    self._checkpoint_loader.load_for_training()
                ):  # False if the saved run had finished
                    with self._training():
                        self._run_train_loop()
                self._call_after_run()
                self.checkpointer.finish_training()
        return self.model

    def _run_train_loop(self) -> None:
        if not isinstance(self.train_loop, TrainLoop):  # which calls these stages itself
            ForeignLoopAdapter(self, self._dispatcher).run()
            return
        self.call_hook('before_train')
        self.logbook.open()  # the log's files are back at this step by now
        self.checkpointer.finish_load()  # generators come last, since hooks may have drawn
        while True:
            try:
                with self.checkpointer.interruptions.saving_at_the_end():
                    self.call_hook('before_steps')
                    self.train_loop.run()
                break
            except StepError as error:  # such as a NaN. A hook may go back to before it.
                if not self._goes_back_from(error):
                    raise
        self.restore_points.close(is_finished=not self.stopper.halted)
        self.call_hook('after_train')
        self.stopper.refuse_if_failed(together=True)

    def _goes_back_from(self, error: StepError) -> bool:
        points, rewinds = self.restore_points, self.restore_points.rewinds
        self.timeline.switch(self.timeline.other)
        if error.step and not isinstance(error, NonFiniteError):  # of which no file is written
            points.abandon_files(after=(error.step - 1, sys.maxsize))
        return self._dispatcher.call_until('on_bad_step', error, lambda: points.rewinds > rewinds)

    def _on_sync(self) -> None:
        self.checkpointer.on_sync()
        self.call_hook('on_sync')

    def halt(self, reason: str, *, save: bool = False) -> None:
        """End training cleanly after the current step.

        Many ranks first agree on it in the background, and so stop together a few steps later.

        Args:
            reason: For the log.
            save: Whether to leave a checkpoint of that step, from which a resume goes on.
        """
        done = self.loops.position(self._dispatcher.stage).iter
        self.stopper.request(Halt(reason, save=save, asked_after=done))

    @contextmanager
    def _locking_folders(self) -> Iterator[None]:
        """The locks outlast the clean-up, so that no second run starts while a file is written."""
        folders = self.checkpointer.catalog().folders if self.rank == 0 else []
        with lock.holding(folders, self.logger.warning):
            yield

    @contextmanager
    def _training(self) -> Iterator[None]:
        """What is in force only while steps are taken."""
        compiled = self.step.context.compile is not None
        with (
            UpdateStages(self.train_module, self._dispatcher, compiled=compiled).calling(),
            self.step.training(),
            environment.while_training(self._settings.env),
            reseeding_recurrent_layers(self.train_module, wanted=self.deterministic),
        ):
            self._context.describe(
                'train', str(self.device), resumes=self._checkpoint_loader.request.resumes
            )
            services.announce_training(self._context, self.train_module, self.loops)
            self.timeline.switch(self.timeline.other)
            self.timeline.begin_ticks()
            yield

    # Evaluation

    def val(self) -> dict[str, Any]:
        """Validate, and return the metrics. A hook may call it too, on every rank."""
        return self._evaluate('val')

    def test(self) -> dict[str, Any]:
        """Score `test_dataloader`, and return the metrics. A hook may call it too."""
        return self._evaluate('test')

    def predict(self, dataloader: Any = None, output: PathLike | None = None) -> Path:
        """Write the model's output for each sample as a line of JSON, and return the file.

        Args:
            dataloader: By default `predict_dataloader`, or without one `test_dataloader`.
            output: A file that does not exist yet. By default it is in the run's folder.
        """
        if self._is_running:
            raise RunError('predict() cannot be called from a hook.')
        with self._running('predict'), self.stopper.catching_signals():
            plan = build_prediction_plan(dataloader, self._settings, self.train_module, self.seed)
            loader = ResumableLoader(
                plan.dataloader, 'predict', self.seed, self.timeline, self.call_hook
            )
            path = predictions_path(output, self._folder.path)
            self._call_before_run()
            self._checkpoint_loader.load_for_evaluation()
            with averaged_weights(self.hooks), evaluating(self.train_module.module):
                broadcast_state(self.train_module.module, only_buffers=True)
                count = write_predictions(
                    self.step, loader, plan, path, self.stopper.sync_and_raise
                )
            self.logger.info(f'Wrote {count:,} predictions to {path}')
            self._call_after_run()
        return path

    def _evaluate(self, phase: str) -> dict[str, Any]:
        if self._is_running:
            return self._evaluate_in_hook(phase)
        with self._running(phase), self.stopper.catching_signals():
            loop = self._eval_loop(phase)
            self._call_before_run()
            self._checkpoint_loader.load_for_evaluation()
            metrics: dict[str, Any] = loop.run()
            self._call_after_run()
            self.checkpointer.finish_saves()
        return metrics

    def _evaluate_in_hook(self, phase: str) -> dict[str, Any]:
        """In the middle of a run, which then goes on as it would have without."""
        outer, self._evaluates_in_hook = self._evaluates_in_hook, True
        try:
            counted = self.loops.counting_as_done(self._dispatcher.stage)
            with rng.preserved(self.device), evaluating(self.model), counted:
                metrics: dict[str, Any] = self._eval_loop(phase).run()
        finally:
            self._evaluates_in_hook = outer
        return metrics

    def _eval_loop(self, phase: str) -> EvalLoop | BaseLoop:
        loop = self.val_loop if phase == 'val' else self.test_loop
        if loop is None:
            raise self._settings.missing(f'{phase}_dataloader', f'{phase}()')
        return loop

    # What every run does first and last

    @contextmanager
    def _running(self, phase: str) -> Iterator[None]:
        """However the run ends: tell the hooks, and close everything."""
        self.phase, self._is_running = phase, True
        _running_now.append(self)
        self.timeline.switch(self.timeline.startup)
        self._rng.take()
        self.train_module.note_modes()
        self._make_services_current()
        self._dispatcher.forget_table()
        self.logger.reopen()
        self.logger.debug('Hooks: %s', ', '.join(type(hook).__name__ for hook in self.hooks))
        try:
            if 'visualizer' in vars(self):  # only if it was built
                vis_backends.reopen(self.visualizer)
            with environment.while_running(self._settings.env):
                yield
        except Halt as halt:  # a signal, which all ranks have agreed on
            self._report_failure(ending := halt.as_exit())
            raise ending from None
        except BaseException as error:
            launch.note_failure()
            self._report_failure(error)
            raise
        else:
            if self.stopper.wanted and self.stopper.wanted.signal:  # it came after the last step
                raise self.stopper.wanted.as_exit()
        finally:
            self._close()
            forget_classes()

    def _call_before_run(self) -> None:
        with keeping_averages(self.hooks) as kept:
            self.call_hook('before_run')
        if kept and self.iter and self.phase != 'train':
            self.logger.info("EMAHook keeps its average from training; mmengine's Runner drops it.")

    def _call_after_run(self) -> None:
        self.logbook.open()
        self.logbook.hand_over()
        self.call_hook('after_run')

    def _report_failure(self, error: BaseException) -> None:
        """No exchange between ranks may happen here, since the others may be gone."""
        self.timeline.failed_in = self.timeline.current
        if isinstance(error, InputError | RunError):
            self.logger.error(str(error), extra={'file_only': True})
        elif isinstance(error, Exception):
            rank = f' on rank {self.rank}' if self.world_size > 1 else ''
            when = f' {self.timeline.current.when(self.iter)}' if self.phase == 'train' else ''
            where = f'Failed{rank} in {self.timeline.current.label}{when}.'
            self.logger.error(where, exc_info=error, extra={'file_only': True})
            self.logger.add_to(error, where)
        self.checkpointer.requests.clear()  # their stage never ended
        with suppress(RuntimeError, OSError):  # the device or the disk may have failed
            self.logbook.hand_over()
        try:
            self._dispatcher.call_despite_errors('on_exception', error, self.logger)
            self.checkpointer.wait_after_failure()
        finally:
            self._dispatcher.call_despite_errors('after_failure', error, self.logger)

    def _close(self) -> None:
        self._is_running = self.logbook.is_open = False
        _running_now.remove(self)
        self.restore_points.close()
        self.stopper.reset()
        for loader in self.loops.loaders().values():
            loader.close(at_once=sys.exc_info()[0] is not None)
        if 'visualizer' in vars(self):
            vis_backends.close(self.visualizer, self.work_dir)
        self.logger.file.close()
        self._rng.leave()
        pinned.release(self.device)
        self.timeline.switch(self.timeline.idle)

    # Hooks

    def register_hook(self, hook: Hook | Cfg, priority: str | int | None = None) -> Hook:
        """Add a hook after those of its priority, and return it.

        Args:
            hook: A hook, or its `dict(type=...)`.
            priority: From 'HIGHEST' (0) to 'LOWEST' (100), in place of the hook's own.
        """
        built = hooks.build_hook(hook, priority)
        self._dispatcher.register(built)
        return built

    def unregister_hook(self, hook: Hook) -> None:
        """Remove one of `hooks` or of `builtin_hooks`."""
        self._dispatcher.unregister(hook)

    def call_hook(self, fn_name: str, **kwargs: Any) -> None:
        """Call the method `fn_name` of each hook that has it, then make the saves they ask for."""
        self._dispatcher.call(fn_name, kwargs)
        if self.checkpointer.requests:
            self.checkpointer.save_requested(fn_name)

    @property
    def in_hook(self) -> bool:
        """Whether the caller is inside a hook, or inside an evaluation that one has asked for."""
        return self._dispatcher.stage is not None or self._evaluates_in_hook

    @contextmanager
    def replaying(self, only_hooks: Sequence[Hook]) -> Iterator[None]:
        """For taking steps again: only these hooks run, and nothing is logged, saved or stopped."""
        with (
            self._dispatcher.using(only_hooks),
            self.logger.muted(),
            logbook.muted(),
            self.checkpointer.paused(),
            self.stopper.suspended(),
        ):
            yield

    # State

    def register_state(self, name: str, part: Stateful) -> None:
        """Have every checkpoint hold `part.state_dict()`, and a resume put it back."""
        self._state.registered.add(name, part)

    def request_save(self, request: SaveRequest) -> None:
        """Save in the background, once the hooks of this stage have run. Call it on every rank.

        Example:
            >>> runner.request_save(SaveRequest(f'{runner.work_dir}/mine.pth'))
        """
        _ = self.optim_wrapper, self.param_schedulers  # which builds them
        self.checkpointer.request(request)

    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        file_client_args: dict[str, Any] | None = None,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        meta: dict[str, Any] | None = None,
        by_epoch: bool = True,
        backend_args: dict[str, Any] | None = None,
    ) -> None:
        """Save `out_dir/filename` now, and return when it is safe. The arguments are mmengine's.

        In a hook, prefer `request_save`, which waits until the state is whole.
        """
        request = SaveRequest(
            os.path.join(out_dir, filename),
            latest=False,
            optimizer=save_optimizer and self.optim_wrapper is not None,
            schedulers=save_param_scheduler and self.param_schedulers is not None,
            background=False,
            meta=meta or {},
            backend_args=backend_args or file_client_args,
        )
        # mmengine's users call this on rank 0 alone, which only a sharded model forbids.
        self.checkpointer.save(request, self._dispatcher.stage, together=is_sharded(self.model))

    def load_checkpoint(
        self,
        filename: PathLike,
        map_location: Any = 'cpu',
        strict: bool = False,
        revise_keys: Sequence[tuple[str, str]] = (),
    ) -> dict[str, Any]:
        """Load weights alone, and return the file's content.

        Args:
            filename: Anything that `load_from` takes.
            map_location: Has no effect. The file is read on the CPU.
            strict: Whether a missing or a surplus key is an error.
            revise_keys: Pairs of a regular expression and its replacement in the file's keys.
        """
        return self._checkpoint_loader.read_weights(
            os.fspath(filename), strict=strict, phase=self.phase, renames=revise_keys
        )

    def resume(
        self,
        filename: PathLike,
        resume_optimizer: bool = True,
        resume_param_scheduler: bool = True,
        map_location: Any = 'default',
    ) -> None:
        """Go to where a checkpoint was made. `train()` goes on from there."""
        self._build_lazy_parts()
        self._checkpoint_loader.resume_now(
            os.fspath(filename), resume_optimizer, resume_param_scheduler
        )

    @property
    def history(self) -> list[dict[str, Any]]:
        """The log's records as flat dicts, from before any resume too, for `pandas.DataFrame`."""
        folders = RunInfo(continues=self._folder.continues).lineage(self._folder.path)
        records = read_records(folders)
        return [{k: v for k, v in r.items() if k != 'format'} for r in records if not is_media(r)]

    # Building. Each part is made by a function in builders/.

    @contextmanager
    def _building(self) -> Iterator[None]:
        self._dispatcher.call('before_build', {})
        try:
            yield
        finally:
            self._dispatcher.call('after_build', {})

    def _set_up_process_and_logs(self) -> None:
        settings = self._settings
        note_environment()
        import_custom_modules(settings, settings.source)
        warnings = check_config(settings, settings.source)
        settings.warn = warnings.append
        for problem in settings.usage.remarks:  # each names its file
            if is_our_config(settings):
                raise mistake('', '', problem)
            warnings.append(problem)
        for problem in () if settings.is_of_a_script else settings.usage.idle_settings(settings):
            settings.idle('', problem, else_warn=False)
        for name, keys in overridden_in_vain(type(self), Runner).items():
            problem = f'{type(self).__name__}.{name} is never called by this Runner.'
            if any(map(settings.get, keys)):
                advice = 'Do its work in __init__ or in a hook, and remove it.'
                raise mistake(settings.source, 'runner_type', f'{problem} {advice}')
            warnings.append(problem)
        tree = with_plain_tuples(copy_tree(settings))
        self.cfg = RunConfig(tree, filename=settings.source or None, cfg_text=' ')
        self.cfg.with_usage(settings.usage)
        self.loops = Loops(loops.counts_epochs(settings.get('train_cfg')))

        self.launcher = launch.detect(settings.get('launcher') or 'none')
        self.distributed = self.launcher != 'none'
        self.device, notes = services.join_processes(settings, self.launcher)
        self.rank, self.world_size = comm.rank(), comm.world_size()
        self.stopper = Stopper(self.timeline, self._on_sync)

        self._folder = folder = services.build_folder(settings)
        self.work_dir, self.log_dir = str(folder.work_dir), str(folder.path)
        self.timestamp, self.experiment_name = folder.timestamp, folder.experiment_name
        self.logger, self.default_scope = services.build_logger_and_scope(settings, folder)
        self.log_processor = services.build_log_processor(settings, self.by_epoch)
        self.message_hub = services.build_hub(self.experiment_name, self.log_processor)
        self._make_services_current()
        self.logbook = logbook.Logbook(folder.path, self._logged_place)
        settings.warn = self.logger.warning
        for warning in (*warnings, *notes):
            self.logger.warning(warning)

    def _set_up_model_and_hooks(self) -> None:
        settings, work_dir = self._settings, self._folder.work_dir
        # Checkpoint hooks come first: they know where the checkpoint lies that has the seed.
        configs, catalog = hooks.with_checkpoint_hooks_built(settings, self.by_epoch, work_dir)
        self._start_request = StartRequest.of(
            settings.get('resume'),
            settings.get('load_from'),
            restarted=launch.was_restarted(work_dir),
        )
        self.seed = services.seed_generators(settings, self._start_request.saved_seed(catalog))
        self.deterministic = settings.randomness.deterministic

        self.train_module = models.build_train_module(
            settings, self.device, distributed=self.distributed, build=self.build_model
        )
        self.model_name = type(self.train_module.module).__name__
        # Its import of matplotlib is slow. mmengine's models may ask for the current one, though.
        if settings.get('visualizer') or self.train_module.has_own_step:
            _ = self.visualizer
        if self._overrides('wrap_model'):
            self.model = self.wrap_model(settings.get('model_wrapper_cfg'), self.model)
        elif self.distributed:
            models.distribute(self.train_module, settings)
        self.step = loops.build_step(settings, self)
        for hook in hooks.build_hooks(configs, settings.source).values():
            self._dispatcher.register(hook)
        hooks.refuse_ema_of_shards(self.hooks, self.model, settings.source)

    def _set_up_state(self) -> None:
        context = self._context = RunContext(
            self._settings,
            self.cfg,
            self.seed,
            self._folder,
            self.logger,
            self.message_hub,
            self.logbook,
            self.timeline,
            self.call_hook,
            arguments_of_objects(self._settings),
        )
        state = self._state = RunState(
            self.train_module,
            self.hooks,
            self.loops,
            context.hub,
            context.folder,
            self.logger,
        )
        state.attributes.step = self.step.own_parts()
        self.checkpointer = Checkpointer(context, state, self.loops, self._dispatcher, self.stopper)
        self._checkpoint_loader = CheckpointLoader(
            self.checkpointer, self._start_request, self.load_checkpoint
        )
        self.restore_points = RestorePoints(self.checkpointer, self._checkpoint_loader)
        for name, part in (('loss', self.loss), ('custom_step', self.step)):
            if isinstance(part, Stateful) and not (name == 'loss' and isinstance(part, nn.Module)):
                self.register_state(name, part)
        self._rng = PerRunnerRng(self.device)
        context.describe(None, str(self.device))
        if self.train_module.has_own_step and self._settings.source:
            self.dump_config()

    def _build_lazy_parts(self) -> None:
        """In mmengine's order, which decides who draws which random numbers."""
        _ = self.train_loop, self.optim_wrapper, self.param_schedulers, self.val_loop

    def _build_for_training(self) -> None:
        with self._building():
            self._build_lazy_parts()
        check_before_training(
            self._settings, self.train_module, self.hooks, alone=not self.distributed
        )
        self.train_module.keep_teachers_in_eval_mode()
        if self._settings.get('visualizer') and self.rank == 0:
            masked = RunConfig(redacted_settings(self.cfg), cfg_text=' ')
            vis_backends.add_config(self.visualizer, masked)

    def _make_services_current(self) -> None:
        services.make_all_current(self.logger, self.message_hub, self.default_scope)

    def _loop_of(self, phase: str) -> Any:
        self._make_services_current()
        if not loops.has_loop(self._settings, phase):
            return None
        with self.logger.file_only():
            loop = getattr(self, f'build_{phase}_loop')(self._settings.get(f'{phase}_cfg') or {})
        dataset = getattr(getattr(loop, 'dataloader', None), 'dataset', None)
        if (metainfo := getattr(dataset, 'metainfo', None)) is not None:
            self.visualizer.dataset_meta = metainfo
        return loop

    # The parts. Those that testing can do without are built on first use. Hooks may replace any.

    @property
    def model(self) -> nn.Module:
        """The model; on many ranks, inside its DDP wrapper."""
        return self.train_module.model

    @model.setter
    def model(self, model: nn.Module) -> None:
        self.train_module.model = model

    @property
    def loss(self) -> Callable[..., Any] | None:
        """The config's `loss`, or None if the model makes its own."""
        return self.train_module.loss

    @loss.setter
    def loss(self, loss: Callable[..., Any] | None) -> None:
        self.train_module.loss = loss

    @property
    def optim_wrapper(self) -> OptimWrapper:
        """mmengine's wrapper around the optimizer, which is its `optimizer`."""
        if (
            self.train_module.optim_wrapper is None
            and self._settings.get('optim_wrapper') is not None
        ):
            self._build_configured_optim_wrapper()
        return self.train_module.optim_wrapper

    @optim_wrapper.setter
    def optim_wrapper(self, wrapper: OptimWrapper) -> None:
        if isinstance(wrapper, Mapping):  # a config, which mmengine builds when training begins
            self._settings['optim_wrapper'], wrapper = wrapper, None
        self.train_module.optim_wrapper = wrapper

    @property
    def param_schedulers(self) -> Schedulers:
        """A list; with several optimizers, a list under the name of each; or None."""
        if 'param_schedulers' not in self._built:
            self.param_schedulers = self._build_configured_schedulers()
        return self.train_module.param_schedulers

    @param_schedulers.setter
    def param_schedulers(self, schedulers: Schedulers) -> None:
        first = schedulers[0] if isinstance(schedulers, list) and schedulers else schedulers
        if isinstance(first, Mapping) and 'type' in first:  # a config, to be built on first use
            self._settings['param_scheduler'], self.train_module.param_schedulers = schedulers, None
            self._built.discard('param_schedulers')
        else:
            self.train_module.param_schedulers = schedulers
            self._built.add('param_schedulers')

    @property
    def train_loop(self) -> TrainLoop | BaseLoop:
        """The loop that `train_cfg` describes, or None."""
        if self.loops.train is None and self._settings.get('train_cfg') is not None:
            self.loops.train = self._loop_of('train')
        return self.loops.train

    @train_loop.setter
    def train_loop(self, loop: TrainLoop | BaseLoop) -> None:
        self.loops.train, self.loops.by_epoch = loop, loops.counts_epochs(loop)

    @property
    def val_loop(self) -> EvalLoop | BaseLoop:
        """The loop over `val_dataloader`, or None."""
        if 'val_loop' not in self._built:
            self.val_loop = self._loop_of('val')
        return self.loops.val

    @val_loop.setter
    def val_loop(self, loop: EvalLoop | BaseLoop) -> None:
        self.loops.val = loop
        self._built.add('val_loop')

    @property
    def test_loop(self) -> EvalLoop | BaseLoop:
        """The loop over `test_dataloader`, or None."""
        if 'test_loop' not in self._built:
            self.test_loop = self._loop_of('test')
        return self.loops.test

    @test_loop.setter
    def test_loop(self, loop: EvalLoop | BaseLoop) -> None:
        self.loops.test = loop
        self._built.add('test_loop')

    @cached_property
    def visualizer(self) -> Visualizer:
        """mmengine's Visualizer, with the back ends that the config names."""
        with self._settings.at('visualizer'), self.logger.file_only():
            cfg = self._settings.get('visualizer')
            visualizer = services.build_visualizer(cfg, self.experiment_name, self.log_dir)
        vis_backends.hand_images_to(self.log_image, visualizer)
        return visualizer

    # Progress

    @property
    def iter(self) -> int:
        """The steps that are done. It moves on after the hooks of `after_train_iter`."""
        loop = self.loops.train
        return 0 if loop is None else loop.iter

    @property
    def epoch(self) -> int:
        """The epochs that are done. It moves on after the hooks of `after_train_epoch`."""
        return self.loops.epoch

    @property
    def max_iters(self) -> int:
        """The steps of the whole run."""
        return self.train_loop.max_iters if self.train_loop else 0

    @property
    def max_epochs(self) -> int:
        """The epochs of the whole run; 1 if it counts steps."""
        return self.train_loop.max_epochs if self.train_loop else 0

    @property
    def by_epoch(self) -> bool:
        """Whether the run counts epochs, and not steps."""
        return self.loops.by_epoch


RUNNERS.register_module(module=Runner)
