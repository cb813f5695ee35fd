"""torch's profiler, driven step by step and safe to stop at any moment, any number of times."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.autograd.profiler import record_function
from torch.profiler import ProfilerAction as Action

from runner_pkg.compat.heap import bytes_in_use
from runner_pkg.distributed.device import has_accelerator
from runner_pkg.errors import RunError
from runner_pkg.profiling import owner, trace_file
from runner_pkg.profiling.memory_watch import MemoryWatch
from runner_pkg.profiling.page_faults import PageFaultWatch
from runner_pkg.profiling.ranges import Ranges
from runner_pkg.profiling.worker_tracks import WorkerTracks
from runner_pkg.timer import Timeline

_RECORDS = (Action.RECORD, Action.RECORD_AND_SAVE)
# Stopping, exporting and summarising take about this many times the memory of recording.
_PEAK_OVER_RECORDING = 16


class Cycle(torch.profiler.profile):
    """The profiler that `on_trace_ready` gets. Unlike torch's, it can export twice."""

    first_step = steps = 0
    unfinished_step: int | None = None

    def prepare_trace(self) -> None:
        self.steps, self.unfinished_step = 0, None
        self.additions: list[Callable[[trace_file.Export], None]] = []
        self._trace: bytes | None = None
        with warnings.catch_warnings():  # each cycle is meant to have only its own events
            warnings.filterwarnings('ignore', message='.*Profiler clears events')
            super().prepare_trace()

    def trace(self) -> bytes:
        if self._trace is None:
            # A quote in the user's own path would break the JSON.
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, 'trace.json')
                super().export_chrome_trace(str(path))
                export = trace_file.polish(path, self.unfinished_step)
            for add in self.additions:
                add(export)
            self._trace = export.to_bytes()
        return self._trace

    def export_chrome_trace(self, path: str | os.PathLike[str], *_: Any, **__: Any) -> None:
        trace_file.save(self.trace(), Path(path))

    def events(self) -> Any:
        """A step that was opened before a validation was opened again after it, and counts once."""
        events = super().events()  # type: ignore[no-untyped-call]
        steps = [e for e in events if e.name == 'ProfilerStep*' and e.device_type.name == 'CPU']
        last = {step.trace_name: step for step in sorted(steps, key=lambda s: s.time_range.start)}
        last.pop(f'ProfilerStep#{self.unfinished_step}', None)
        for step in steps:
            if last.get(step.trace_name) is not step:
                step.name = 'between steps'
        return events

    def key_averages(self, *args: Any, **kwargs: Any) -> Any:
        self.events()
        return super().key_averages(*args, **kwargs)

    def stop(self) -> None:
        """It has stopped before a handler gets it, and a second stop would crash the process."""

    def start(self) -> None:
        raise RunError('ProfilerHook starts and steps its profiler. Give it a `schedule`.')

    step = start


class Recording:
    """Follows `plan`, which maps the steps since entering to what the profiler does in each.

    With `model` its layers get ranges, and with `memory` the trace says what the memory holds.

    Other attributes are those of the newest cycle, as on a torch profiler.
    """

    def __init__(
        self,
        timeline: Timeline | None,
        plan: Callable[[int], Action],
        options: dict[str, Any],
        on_ready: Callable[[Cycle], None],
        *,
        model: torch.nn.Module | None = None,
        memory: MemoryWatch | None = None,
        max_memory_mb: float,
    ) -> None:
        self.cycle: Cycle | None = None
        self.first_step = self.done = 0
        self.in_step = False
        self._timeline, self._plan = timeline, plan
        self._options, self._on_ready = options, on_ready
        self._model, self._max_bytes = model, max_memory_mb * 2**20 / _PEAK_OVER_RECORDING
        self._action = Action.NONE
        self._span: Any = None
        self._ranges: Ranges | None = None
        self._memory: list[int] = []
        self._watch, self._workers = memory, WorkerTracks(self._records_soon)
        self._faults: PageFaultWatch | None = None
        self._is_paused = False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get('cycle'), name)

    @property
    def step_num(self) -> int:
        return self.done

    @property
    def recording(self) -> bool:
        return self._action in _RECORDS

    @property
    def full(self) -> bool:
        """Whether this cycle has grown by its share of the cap.

        Its first two steps set the base, since under accumulation one may end with no gradients.
        """
        return len(self._memory) > 2 and self._memory[2] - max(self._memory[:2]) > self._max_bytes

    def _records_soon(self, ahead: int) -> bool:
        steps = range(self.done, self.done + ahead + 2)
        return not self._is_paused and any(self._plan(step) in _RECORDS for step in steps)

    def __enter__(self) -> 'Recording':
        self._move_to(self._plan(self.done))
        self._workers.open()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._end_cycle(keep=True)
        finally:
            self._workers.close()

    def begin_step(self, batch: Any) -> None:
        self.in_step = True
        if self._watch and self.recording:
            self._watch.begin_step(batch)

    def step(self) -> None:
        """One step has ended."""
        self._close_span()
        self.in_step = False
        if self.recording and self.cycle:
            self.cycle.steps += 1
            if self._watch:
                self._watch.end_step()
            self._memory = [*self._memory[:2], bytes_in_use()]
        self.done += 1
        upcoming = self._plan(self.done)
        if self._action == Action.RECORD_AND_SAVE or upcoming == Action.NONE:
            self._end_cycle(keep=True)
        self._move_to(upcoming)

    def restart_if_empty(self) -> None:
        """Drop what was recorded before the cycle's first step, such as start-up."""
        if self.recording and self.cycle and not self.cycle.steps and not self.in_step:
            self._end_cycle(keep=False)
            self.__enter__()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out what happens between two steps, such as a validation."""
        self._is_paused = True
        try:
            with self._not_collecting():
                yield
        finally:
            self._is_paused = False

    @contextmanager
    def _not_collecting(self) -> Iterator[None]:
        cycle = self.cycle
        if not self.recording or cycle is None:
            yield
            return
        self._close_span()
        kinds = set(self._options['activities'])
        if not has_accelerator():  # unless it gets both, torch warns of GPU events
            kinds |= {torch.profiler.ProfilerActivity.CUDA, torch.profiler.ProfilerActivity.XPU}
        cycle.toggle_collection_dynamic(False, kinds)
        try:
            yield
        finally:
            if self.recording and self.cycle is cycle:
                cycle.toggle_collection_dynamic(True, kinds)

    def _move_to(self, action: Action) -> None:
        if action != Action.NONE and self._action == Action.NONE:
            owner.claim(self, lambda: self._end_cycle(keep=False))
            try:
                self.cycle = self.cycle or Cycle(**self._options)
                self.cycle.prepare_trace()
            except BaseException:
                owner.release(self)
                raise
            self._action = Action.WARMUP
            self._mark_profiled(True)
        if action in _RECORDS and not self.recording and self.cycle:
            self.cycle.start_trace()
            self.cycle.first_step = self.first_step + self.done
            self._ranges = Ranges(self._timeline, self._model)
            if set(self._options['activities']) == {torch.profiler.ProfilerActivity.CPU}:
                self._faults = PageFaultWatch()
            self._memory = []
        self._action = action
        self.open_span()

    def _mark_profiled(self, on: bool) -> None:
        if self._timeline:
            self._timeline.set_profiled(on)

    def open_span(self) -> None:
        if self.recording and self._span is None:
            name = f'ProfilerStep#{self.first_step + self.done}'
            self._span = record_function(name).__enter__()  # type: ignore[no-untyped-call]

    def _close_span(self) -> None:
        if self._span is not None:
            self._span.__exit__(None, None, None)
            self._span = None

    def _end_cycle(self, *, keep: bool) -> None:
        cycle, recorded = self.cycle, self.recording
        if cycle is None or self._action == Action.NONE:
            return
        self._action = Action.NONE
        if self._span is not None and not self.in_step:
            cycle.unfinished_step = self.first_step + self.done
        cycle.steps += self.in_step and recorded
        try:
            if self._ranges:
                self._ranges.close()
            self._ranges = None
            self._close_span()
            watches, self._faults = (self._faults, self._watch), None
            cycle.additions = [watch.collect() for watch in watches if watch]
            with warnings.catch_warnings():
                warnings.simplefilter('ignore')
                if not recorded:  # one that is only prepared must start before it can stop
                    cycle.start_trace()
                cycle.stop_trace()
        finally:
            torch.autograd.profiler.KinetoStepTracker.erase_step_count('ProfilerStep')
            owner.release(self)
            self._mark_profiled(False)
        if keep and recorded:
            # As torch's own `step` would have left it.
            vars(cycle).update(step_num=self.done, current_action=self._plan(self.done))
            cycle.additions.insert(0, self._workers.collect())
            self._on_ready(cycle)
