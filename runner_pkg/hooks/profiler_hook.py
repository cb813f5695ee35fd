"""torch's profiler over any window of a run."""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.optim import BaseOptimWrapper
from torch.optim import Optimizer
from torch.profiler import ProfilerAction, ProfilerActivity

from runner_pkg import files
from runner_pkg.analysis.report.newest_trace import LAST_PROFILE
from runner_pkg.compat.optim import wrappers_of
from runner_pkg.compat.profiler import keeping_stacks
from runner_pkg.config.values import whole_number
from runner_pkg.data.batches import length_of
from runner_pkg.distributed import comm
from runner_pkg.distributed.device import has_gpu
from runner_pkg.distributed.wrappers import unwrap
from runner_pkg.errors import ConfigError, InputError, suggest
from runner_pkg.hooks.base import Hook, RunnerLike, timeline_of
from runner_pkg.loops.evaluation import EvalLoop
from runner_pkg.loops.train import TrainLoop
from runner_pkg.profiling import handlers
from runner_pkg.profiling.memory_watch import MemoryWatch
from runner_pkg.profiling.owner import ProfilerBusy
from runner_pkg.profiling.recording import Cycle, Recording
from runner_pkg.profiling.window import Window
from runner_pkg.registry import HOOKS

PHASES = ('train', 'val', 'test')


def check_kineto() -> bool:
    """Whether torch's profiler is usable."""
    return bool(torch.autograd.kineto_available())  # type: ignore[attr-defined]


def _owners_of_memory(runner: RunnerLike) -> tuple[list[torch.nn.Module], list[Optimizer]]:
    """On mmengine's Runner, `optim_wrapper` is still a config unless it trains."""
    models = [unwrap(runner.model), getattr(runner, 'loss', None)]
    wrapper = runner.optim_wrapper
    wrappers = wrappers_of(wrapper) if isinstance(wrapper, BaseOptimWrapper) else []
    modules = [model for model in models if isinstance(model, torch.nn.Module)]
    return modules, [wrapper.optimizer for wrapper in wrappers]


@HOOKS.register_module()
class ProfilerHook(Hook):
    """Runs torch's profiler over a window of steps, logs a table and saves a trace.

    Args:
        by_epoch, profile_times: The window is one epoch, or with `by_epoch=False` that many steps.
        start: Epochs or steps to skip, counted from where this run began.
        every, max_traces: Repeats the window, and keeps that many of the newest traces.
        schedule: torch's `wait`, `warmup`, `active`, `repeat` and `skip_first`. It runs to its end,
            unless `profile_times` above 1 ends it sooner. With no `repeat`, it ends with the epoch
            or at `max_steps`.
        phase: 'val' or 'test' profiles evaluation. An epoch is then one evaluation.
        on_trace_ready: None logs a short table and saves the trace in the run folder's `profiles/`.
            It may also be `dict(type='log_trace', ...)`, `dict(type='tb_trace', ...)` or a function
            of the profiler.
        json_trace_path: Also saves the newest trace there. As in mmengine, a relative path starts
            at the current folder. Earlier traces get `_stepN` in their names, and ranks above 0
            `_rankN`.
        activity_with_cpu, activity_with_cuda, record_shapes, with_stack, with_flops: As in torch.
        profile_memory: Records what the memory holds, and turns `with_modules` on.
        with_modules: Gives each layer a range.
        max_steps: The most steps that a window records. It is 200 if the window has no stated
            length.
        max_memory_mb: The most memory that the profiler may take, as estimated from the heap's
            growth after the first two recorded steps.
    """

    priority = 'VERY_LOW'
    replayed = False
    timeline_phase = 'profiling'
    host_only = True

    def __init__(
        self,
        *,
        by_epoch: bool = True,
        profile_times: int = 1,
        activity_with_cpu: bool = True,
        activity_with_cuda: bool = False,
        schedule: Mapping[str, int] | None = None,
        on_trace_ready: Callable[[Any], None] | Mapping[str, Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        json_trace_path: str | os.PathLike[str] | None = None,
        start: int = 0,
        every: int | None = None,
        max_traces: int = 5,
        phase: str = 'train',
        with_modules: bool = False,
        max_steps: int | None = None,
        max_memory_mb: int = 400,
    ) -> None:
        if not check_kineto():
            raise ConfigError('this build of torch has no Kineto, which its profiler needs.')
        if phase not in PHASES:
            raise ConfigError(f"there is no phase '{phase}'.{suggest(phase, PHASES)}")
        if activity_with_cuda and not activity_with_cpu and not has_gpu():
            raise ConfigError('there is no GPU to profile. Set activity_with_cpu=True.')
        handlers.check(on_trace_ready)
        self.window = Window(by_epoch, profile_times, start, every, schedule, max_steps)
        self.by_epoch, self.profile_times, self.phase = by_epoch, profile_times, phase
        self.on_trace_ready, self.json_trace_path = on_trace_ready, json_trace_path
        self.max_traces = whole_number('max_traces', max_traces)
        self.max_memory_mb = whole_number('max_memory_mb', max_memory_mb)
        self.with_modules = with_modules
        self.activities = [ProfilerActivity.CPU] if activity_with_cpu else []
        if activity_with_cuda and has_gpu():
            self.activities.append(ProfilerActivity.CUDA)
        self._options: dict[str, Any] = {
            'activities': self.activities,
            'record_shapes': record_shapes,
            'profile_memory': profile_memory,
            'with_stack': with_stack,
            'with_flops': with_flops,
        }
        self.profiler: Any = None
        self._pause = ExitStack()
        self._reset()

    def _reset(self) -> None:
        self.done = self._applies = False
        self._first_iter = self._first_epoch = self._evaluations = 0
        self._eval_steps = self._recorded = self._cycles = 0
        self._kept: list[list[Path]] = []
        # With `by_epoch`: the step at which the open window began, and how long it is.
        self._origin: int | None = None if self.window.start else 0
        self._length = self.window.length
        # Windows are known by their first step.
        self._counted_window: int | None = None
        self._capped_window: int | None = None

    @property
    def saved(self) -> list[Path]:
        return [path for paths in self._kept for path in paths]

    def _offset_of(self, step: int) -> int:
        if self.by_epoch:
            return -1 if self._origin is None else step - self._origin
        return self.window.offset_of(step)

    def _plan(self, step: int) -> ProfilerAction:
        offset = self._offset_of(step)
        if self.done or not self.activities or step - offset == self._capped_window:
            return ProfilerAction.NONE
        return self.window.action(offset, self._length)

    def before_run(self, runner: RunnerLike) -> None:
        self._reset()
        phase = getattr(runner, 'phase', None)
        if phase in PHASES and phase != self.phase and (phase, self.phase) != ('train', 'val'):
            self.done = True  # the config's window is for another kind of run
            return
        self._applies = True
        if self.phase == 'train':
            limit = runner.max_epochs if self.by_epoch else runner.max_iters
            self.window.check_fits('ProfilerHook', limit)
        handler = self._parse_trace_config(runner)
        if self.json_trace_path:
            files.check_writable(Path(self.json_trace_path).parent, 'ProfilerHook json_trace_path')
            if Path(self.json_trace_path).is_dir():
                raise InputError(
                    f'ProfilerHook: json_trace_path {self.json_trace_path} is a folder.'
                )
        if not self.activities:
            runner.logger.warning('ProfilerHook has no activity to record.')
        options = {**self._options, 'on_trace_ready': handler, 'schedule': self.window.schedule}
        if options['with_stack']:
            options |= keeping_stacks()
        watches_memory = options['profile_memory'] and ProfilerActivity.CPU in self.activities
        self.profiler = Recording(
            timeline_of(runner),
            self._plan,
            options,
            lambda cycle: self._ready(runner, cycle, handler),
            model=unwrap(runner.model) if self.with_modules or watches_memory else None,
            memory=MemoryWatch(partial(_owners_of_memory, runner)) if watches_memory else None,
            max_memory_mb=self.max_memory_mb,
        )
        if self.phase == 'train':
            self.profiler.__enter__()

    def _parse_trace_config(self, runner: RunnerLike) -> Callable[[Cycle], None]:
        cfg = self.on_trace_ready
        handlers.check(cfg)
        if callable(cfg):
            return cfg
        options = {
            key: value for key, value in (cfg or handlers.SHORT_TABLE).items() if key != 'type'
        }
        if cfg and cfg['type'] == 'tb_trace':
            folder = handlers.tensorboard_folder(runner.log_dir, cfg)
            files.check_writable(folder, 'ProfilerHook dir_name')
            return lambda cycle: self._save(cycle, folder / handlers.tensorboard_name(options))

        def log(cycle: Cycle) -> None:
            if cfg is None and not self.json_trace_path:
                name = f'rank{comm.rank()}_{self.phase}.{cycle.first_step}.pt.trace.json.gz'
                self._save(cycle, Path(runner.log_dir, 'profiles', name))
            if comm.rank() == 0:
                runner.logger.info(f'Profile:\n{handlers.table(cycle, options)}')

        return log

    def _save(self, cycle: Cycle, path: Path) -> None:
        cycle.export_chrome_trace(path)
        self._kept[-1].append(path)

    def _save_named(self, cycle: Cycle) -> None:
        """Save to `json_trace_path`. The trace that was there gets its first step in its name."""
        path = Path(self.json_trace_path or '')
        path = handlers.tagged(path, f'rank{comm.rank()}') if comm.rank() else path
        earlier = self._kept[-2] if len(self._kept) > 1 else []
        if path in earlier and path.exists():
            renamed = path.replace(handlers.tagged(path, f'step{self._named_step}'))
            earlier[earlier.index(path)] = renamed
        self._named_step: int = cycle.first_step
        self._save(cycle, path)

    def _keep_for_the_report(self, log_dir: Path, cycle: Cycle) -> None:
        """`report` looks in the run folder alone, so a trace saved elsewhere is copied there."""
        shown = (p for p in self._kept[-1] if log_dir in p.parents and '.pt.trace.json' in p.name)
        if comm.rank() == 0 and not any(shown):
            cycle.export_chrome_trace(log_dir / LAST_PROFILE)

    def _ready(self, runner: RunnerLike, cycle: Cycle, handler: Callable[[Cycle], None]) -> None:
        if not cycle.steps and self._cycles:
            return
        self._cycles += bool(cycle.steps)
        self._kept.append([])
        jobs: list[Callable[[Cycle], None]] = [self._save_named] if self.json_trace_path else []
        if cycle.steps:
            jobs += [handler, partial(self._keep_for_the_report, Path(runner.log_dir))]
        for job in jobs:
            try:
                job(cycle)
            except Exception as error:
                runner.logger.error(
                    f'ProfilerHook could not export: {type(error).__name__}: {error}'
                )
        while self.window.every and len(self._kept) > self.max_traces:
            for path in self._kept.pop(0):
                path.unlink(missing_ok=True)
        if cycle.steps:
            steps = f'{self.phase} steps {cycle.first_step} to {cycle.first_step + cycle.steps - 1}'
            paths = ' and '.join(map(str, self._kept[-1]))
            runner.logger.info(
                f'Profiled {steps}. Trace: {paths}' if paths else f'Profiled {steps}.'
            )

    def before_train(self, runner: RunnerLike) -> None:
        self._first_iter, self._first_epoch = runner.iter, runner.epoch
        if self.done or self.phase != 'train':
            return
        self.profiler.first_step = runner.iter
        if self.by_epoch and not runner.iter and self.window.first_cycle > runner.max_iters:
            raise InputError(f'ProfilerHook: its schedule runs past max_iters={runner.max_iters}.')
        self.profiler.restart_if_empty()

    def _before_epoch(self, runner: RunnerLike, mode: str = 'train') -> None:
        if self.done or mode != self.phase:
            return
        count = runner.epoch - self._first_epoch if mode == 'train' else self._evaluations
        if self.by_epoch and self.window.opens_at(count):
            self._origin = self.profiler.done
            if self.window.ends_with_epoch:
                self._length = self._steps_left(runner, mode)
        self._guarded(runner, self.profiler.restart_if_empty)
        self._guarded(runner, self.profiler.__enter__)

    def _steps_left(self, runner: RunnerLike, mode: str) -> float:
        if mode == 'train' and runner.max_epochs == 1:
            return int(runner.max_iters - runner.iter)
        loop = getattr(runner, f'{mode}_loop')
        done = loop.loader.batch if isinstance(loop, TrainLoop | EvalLoop) else 0
        return (length_of(loop.dataloader) or math.inf) - done

    def _before_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, mode: str = 'train'
    ) -> None:
        if mode == self.phase and not self.done:
            self.profiler.begin_step(data_batch)

    def _after_iter(
        self,
        runner: RunnerLike,
        batch_idx: int,
        data_batch: Any = None,
        outputs: Any = None,
        mode: str = 'train',
    ) -> None:
        if self.done or mode != self.phase:
            return
        self._eval_steps += mode != 'train'
        count = runner.iter + 1 - self._first_iter if mode == 'train' else self._eval_steps
        end = self.window.end
        if count > end:
            return
        if count < end and self.profiler.recording:
            self._check_caps(runner)
        self._guarded(runner, self.profiler.step)
        if count == end or (self._capped_window is not None and not self.window.every):
            self._export_chrome_trace(runner)

    def _check_caps(self, runner: RunnerLike) -> None:
        offset = self._offset_of(self.profiler.done)
        window = self.profiler.done - offset
        if window != self._counted_window:
            self._counted_window, self._recorded = window, 0
        self._recorded += 1
        full = self.profiler.full
        if (full or self._recorded >= self.window.max_steps) and offset + 1 < self._length:
            self._capped_window = window
            cap = (
                f'max_memory_mb={self.max_memory_mb}'
                if full
                else f'max_steps={self.window.max_steps}'
            )
            runner.logger.warning(
                f'ProfilerHook stops recording after {self._recorded} steps, at its cap {cap}. '
                'Raise that to record more.'
            )

    def _guarded(self, runner: RunnerLike, action: Callable[[], object]) -> None:
        """Once training is under way, a clash costs the profile and not the run."""
        try:
            action()
        except ProfilerBusy as error:
            runner.logger.error(f'ProfilerHook gives up its window. {error}')
            self.done = True

    def _after_epoch(self, runner: RunnerLike, mode: str = 'train') -> None:
        if self.done or mode != self.phase:
            return
        self._evaluations += 1
        closes = self.window.ends_with_epoch and self._origin is not None
        if closes and not self.window.every:
            self._export_chrome_trace(runner)
        elif closes or mode != 'train':
            self.profiler.__exit__(None, None, None)
            self._origin = None if closes else self._origin

    def before_val(self, runner: RunnerLike) -> None:
        if self.phase == 'train' and not self.done:
            self._pause.enter_context(self.profiler.paused())

    def after_val(self, runner: RunnerLike) -> None:
        self._pause.close()
        if self.phase == 'train' and not self.done:
            self._guarded(runner, self.profiler.restart_if_empty)
            self.profiler.open_span()

    before_test, after_test = before_val, after_val

    def _export_chrome_trace(self, runner: RunnerLike) -> None:
        """Stop for good, and export what is recorded."""
        self.done = True
        self.profiler.__exit__(None, None, None)

    def after_train(self, runner: RunnerLike) -> None:
        self._pause.close()
        if self._applies:
            self._export_chrome_trace(runner)
            if not self._cycles and self.activities:
                runner.logger.warning(
                    f'ProfilerHook recorded nothing: its window (phase={self.phase!r}, '
                    f'start={self.window.start}) never ran.'
                )
        self._applies = False

    after_run = after_train

    def on_exception(self, runner: RunnerLike, exception: BaseException) -> None:
        if self.profiler is not None:
            self.after_train(runner)
