"""The diagnosis: where a run's time goes, and what would make it faster."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import mmengine.runner as stock
import torch

from runner_pkg.analysis.diagnosis import diagnose
from runner_pkg.analysis.run import Run
from runner_pkg.analysis.timeline import HookFacts, RunSetup
from runner_pkg.compat import heap
from runner_pkg.compat.optim import accumulation
from runner_pkg.compat.stock_runner import calling_through
from runner_pkg.distributed.cores import cores_and_ranks
from runner_pkg.distributed.fsdp import is_sharded
from runner_pkg.hooks.base import Hook, RunnerLike, train_module_of
from runner_pkg.loops.dispatch import Dispatcher
from runner_pkg.loops.foreign import StageTimer
from runner_pkg.loops.train import UNKNOWN
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.loops.wrapper_timing import timed_wrapper
from runner_pkg.profiling.data_probe import BatchCostProbe
from runner_pkg.profiling.loader_facts import loader_facts
from runner_pkg.profiling.monitor import Monitor
from runner_pkg.profiling.probes import ProbeTargets
from runner_pkg.profiling.sampler import RunSampler
from runner_pkg.registry import HOOKS
from runner_pkg.runner import Runner
from runner_pkg.state.policy import writes_checkpoints
from runner_pkg.timer import Timeline


@HOOKS.register_module()
class DiagnosisHook(Hook):
    """Watches training, and ends it with `diagnosis.json` and a summary in the log.

    Our Runner has one built in, and mmengine's takes it as a custom hook.

    Args:
        probes: Whether it also samples lines, and watches a few steps call by call.
    """

    priority = 'HIGHEST'
    timeline_phase = 'other'
    replayed = False

    def __init__(self, probes: bool = True) -> None:
        self.probes = probes
        self.monitor: Monitor | None = None  # while it trains
        self._sampler: RunSampler | None = None
        self._watching = ExitStack()
        self._stock: Dispatcher | None = None

    @classmethod
    def from_setting(cls, probes: bool | None) -> 'DiagnosisHook':
        return cls(probes is not False)

    def _is_the_first(self, runner: Any) -> bool:
        every = (*getattr(runner, 'builtin_hooks', ()), *runner.hooks)
        return next(hook for hook in every if isinstance(hook, DiagnosisHook)) is self

    def _sample(self, timeline: Timeline) -> None:
        if self.probes:
            self._sampler = self._sampler or RunSampler(timeline)
            self._watching.enter_context(self._sampler)

    def before_build(self, runner: Runner) -> None:
        if self._is_the_first(runner):
            self._sample(runner.timeline)

    def after_build(self, runner: Runner) -> None:
        self._watching.close()

    def before_run(self, runner: Any) -> None:
        if self.monitor or not self._is_the_first(runner):  # mmengine calls it in a nested test()
            return
        if isinstance(runner, Runner):
            is_training = runner.phase == 'train'
        elif is_training := hasattr(runner.optim_wrapper, 'optim_context'):  # it is built by now
            self._time_mmengines_runner(runner)
        if is_training:
            self._sample(runner.timeline)
            log_dir, warn = Path(runner.log_dir), runner.logger.warning
            self.monitor = Monitor(runner.timeline, log_dir, warn, sampler=self._sampler)

    def _time_mmengines_runner(self, runner: stock.Runner) -> None:
        """Give it a timeline, and call its hooks through our dispatcher."""
        timeline, save, self._sampler = Timeline(), runner.save_checkpoint, None
        dispatcher = self._stock = Dispatcher(runner, timeline, runner.hooks, [])
        dispatcher.listener = StageTimer(timeline)

        def call_hook(fn_name: str, **kwargs: Any) -> None:
            dispatcher.call(fn_name, kwargs)
            if fn_name == 'after_train_iter' and timeline.take_tick():
                self.on_tick(runner)

        def timed_save(*args: Any, **kwargs: Any) -> None:
            timeline.saves += 1
            with timeline.during(timeline.checkpoint):
                save(*args, **kwargs)

        enter, compiled = self._watching.enter_context, bool(runner.cfg.get('compile'))
        enter(
            timed_wrapper(
                runner.optim_wrapper, timeline, ddp=runner.world_size > 1, compiled=compiled
            )
        )
        enter(calling_through(runner, timeline, call_hook, timed_save))

    def before_train(self, runner: Any) -> None:
        if self.monitor is None:
            return
        timeline = self.monitor.timeline
        outer = timeline.switch(timeline.startup)
        self._watching.enter_context(timeline.watching_garbage())
        loaders = runner.loops.loaders() if isinstance(runner, Runner) else {}
        probes = {name: BatchCostProbe() for name in loaders if name.startswith(('train', 'val'))}
        for name, probe in probes.items():
            loaders[name].probe = probe
        if (loader_probe := probes.pop('train', None)) is None:
            self.monitor.unseen += ['lines in loader workers', 'loader start apart from data wait']
        train_module = getattr(runner, 'train_module', None)
        train_module = train_module or replace(
            train_module_of(runner), optim_wrapper=runner.optim_wrapper
        )
        dataloader = runner.train_loop.dataloader
        targets = ProbeTargets(
            models=lambda: [train_module.module],
            optimizers=lambda: [wrapper.optimizer for wrapper in train_module.wrappers],
            dataset=lambda: getattr(dataloader, 'dataset', None),
            validation=lambda: list(probes.values()),
            others=[train_module.loss, *runner.hooks],
        )
        self.monitor.begin(targets, _setup_of(runner, train_module), runner.iter, loader_probe)
        timeline.switch(outer)

    def on_tick(self, runner: RunnerLike) -> None:
        if self.monitor:
            self.monitor.tick()

    def after_val_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if self.monitor:
            self.monitor.save_if_due()

    def after_run(self, runner: Any) -> None:
        # On mmengine's Runner, a test() inside a hook calls this stage in the middle of training.
        if self._stock is None or self._stock.stage == 'after_run':
            is_stopped = isinstance(runner, Runner) and runner.stopper.halted
            self._finish(runner, 'stopped' if is_stopped else 'finished', together=True)

    def on_exception(self, runner: RunnerLike, exception: BaseException) -> None:
        self._watching.close()

    def after_failure(self, runner: Runner, exception: BaseException) -> None:
        with suppress(OSError):
            self._finish(runner, 'stopped' if runner.stopper.halted else 'failed', together=False)

    def _finish(self, runner: RunnerLike, state: str, *, together: bool) -> None:
        """End the timeline, and save and log what it shows. A failure here costs only a warning."""
        monitor, self.monitor, logger = self.monitor, None, runner.logger
        self._watching.close()
        if monitor is None or not (ranks := monitor.finish(state, together=together)):
            return
        try:
            result = diagnose(Run(monitor.log_dir, ranks) if together else Run.at(monitor.log_dir))
            result.save(monitor.log_dir, Path(runner.work_dir))
        except Exception as error:
            logger.warning(f'The diagnosis could not be written: {type(error).__name__}: {error}')
            return
        for failure in result.failed_rules:
            logger.warning(failure)
        if state != 'failed' and result.steps:
            logger.info('\n'.join(result.lines()))


def _whole(value: object) -> int | None:
    return int(value) if isinstance(value, Integral) and int(value) != UNKNOWN else None


def _setup_of(runner: Any, train_module: TrainModule) -> RunSetup:
    loop, hooks, cfg = runner.train_loop, runner.hooks, runner.cfg
    dataloader, wrapper, frozen = loop.dataloader, cfg.get('optim_wrapper'), cfg.get('freeze') or ()
    savers = [type(hook).__name__ for hook in hooks if writes_checkpoints(type(hook))]
    cores, local_ranks = cores_and_ranks()
    return RunSetup(
        cores=cores,
        local_ranks=local_ranks,
        threads=torch.get_num_threads(),
        **loader_facts(dataloader),
        has_config_file=bool(getattr(cfg, 'filename', None)),
        loader_in_config=isinstance(cfg.get('train_dataloader'), dict),
        optimizer_in_config=isinstance(wrapper, dict)
        and isinstance(wrapper.get('optimizer'), dict),
        compile=bool(cfg.get('compile')),
        recomputes=bool(cfg.get('activation_checkpointing')),
        frozen=[frozen] if isinstance(frozen, str) else list(frozen),
        by_epoch=not isinstance(loop, stock.IterBasedTrainLoop),
        max_iters=_whole(loop.max_iters) or 0,
        max_epochs=_whole(loop.max_epochs),
        val_interval=_whole(getattr(loop, 'val_interval', None)),
        accumulation=max(map(accumulation, train_module.wrappers)),
        sharded=is_sharded(train_module.model),
        gc_freeze=bool((cfg.get('env_cfg') or {}).get('gc_freeze')),
        frees_memory=heap.can_be_tuned()
        and not (cfg.get('env_cfg') or {}).get('keep_freed_memory'),
        hooks={
            type(hook).__name__: HookFacts(
                path=getattr(hook, 'config_path', None),
                interval=_whole(getattr(hook, 'interval', None)),
                by_epoch=bool(getattr(hook, 'by_epoch', False)),
            )
            for hook in hooks
        },
        checkpoint_hook=savers[0] if savers else '',
    )
