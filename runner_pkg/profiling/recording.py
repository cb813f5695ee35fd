"""torch's profiler, driven step by step and safe to stop at any moment, any number of times."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.autograd.profiler import record_function
from torch.profiler import ProfilerAction as Action

from runner_pkg.distributed.device import has_accelerator
from runner_pkg.profiling import owner, trace_file
from runner_pkg.profiling.ranges import Ranges
from runner_pkg.timer import Timeline

_RECORDS = (Action.RECORD, Action.RECORD_AND_SAVE)
# Stopping, exporting and summarising take about this many times the memory of recording.
_PEAK_OVER_RECORDING = 16


class Cycle(torch.profiler.profile):
    """One stretch of recording, for `on_trace_ready`. Unlike torch's, it can export twice."""

    first_step = steps = 0
    unfinished_step: int | None = None
    _trace: bytes | None = None

    def trace(self) -> bytes:
        if self._trace is None:
            folder = tempfile.mkdtemp()  # a quote in the user's own path would break the JSON
            try:
                path = Path(folder, 'trace.json')
                super().export_chrome_trace(str(path))
                self._trace = trace_file.polish(path, self.unfinished_step)
            finally:
                shutil.rmtree(folder)
        return self._trace

    def export_chrome_trace(self, path: str | os.PathLike[str], *_: Any, **__: Any) -> None:
        trace_file.save(self.trace(), Path(path))


class Recording:
    """Follows `plan`, which maps the steps since entering to what the profiler does in each.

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
        self._process = psutil.Process()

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
        """Whether this cycle has grown by its share of the cap. Its first step sets the base."""
        return len(self._memory) > 1 and self._memory[-1] - self._memory[0] > self._max_bytes

    def __enter__(self) -> 'Recording':
        self._move_to(self._plan(self.done))
        return self

    def __exit__(self, *exception: object) -> None:
        self._end_cycle(keep=True)

    def step(self) -> None:
        """One step has ended."""
        self._close_span()
        self.in_step = False
        if self.recording and self.cycle:
            self.cycle.steps += 1
            self._memory = [*self._memory[:1], self._process.memory_info().rss]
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
                self.cycle = Cycle(**self._options)
                with warnings.catch_warnings():  # each cycle is a profiler of its own
                    warnings.filterwarnings('ignore', message='.*Profiler clears events')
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
            cycle.step_num = self.done
            self._on_ready(cycle)
