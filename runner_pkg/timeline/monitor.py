"""Keeping a run's timeline: sampling it, looking inside heavy phases, and saving it as it goes."""

import os
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from runner_pkg.analysis import diagnosis
from runner_pkg.analysis.run import TIMELINE_FORMAT, Run
from runner_pkg.distributed import comm
from runner_pkg.distributed.wrappers import unwrap
from runner_pkg.filesystem import files
from runner_pkg.timeline import facts
from runner_pkg.timeline.data_probe import queued_s
from runner_pkg.timeline.device_clock import DeviceClock, event_maker
from runner_pkg.timeline.layer_probe import COST_PER_MODULE_S, LayerProbe
from runner_pkg.timeline.recorder import Timeline, Totals, minus

TICK_S = 0.1
SAVE_S = 1.0
MAX_SAMPLES = 256
PROBE_BUDGET = 0.004  # of the run's time, for data and again for layers
MAX_PROBES = 24
HEAVY_DATA = 0.04
_NOT_A_STEP = ('validation', 'checkpoint', 'loader_start', 'startup', 'profiling')


class Monitor:
    """The loop calls `tick` between steps, once `due_at` has passed."""

    def __init__(self, runner: Any, timeline: Timeline, *, probes: bool, compiled: bool) -> None:
        self.timeline = timeline
        self.due_at = 0.0
        self.validations = 0
        self.chores: list[Callable[[], None]] = []
        self.after_first_step: list[Callable[[], None]] = []
        self.unseen: list[str] = []
        self._runner = runner
        self._stream = getattr(runner.train_loop, 'stream', None)
        self._probes = probes and self._stream is not None
        weight = next(runner.model.parameters(), None)
        self._device = torch.device('cpu') if weight is None else weight.device
        make_event = event_maker(self._device)
        self._device_clock = DeviceClock(make_event, timeline) if make_event else None
        self._layers = LayerProbe(unwrap(runner.model), timeline, make_event)
        if compiled or (self._device.type != 'cpu' and not make_event):
            self._layers.names = {}
        self._process = psutil.Process()
        self._marks: dict[str, Totals] = {}
        self._first_usage: dict[str, float] = {}
        self._facts: dict[str, Any] = {}
        self._series: list[list[float]] = []
        self._sample_s, self._sample_at, self._save_at = 0.0, 0.0, 0.0
        self._began = timeline.since
        self._first_iter, self._steps_before = runner.iter, timeline.steps
        self._path = Path(runner.log_dir, 'timeline', f'rank{comm.rank()}.json')

    def begin(self) -> None:
        self._facts = facts.gather(self._runner)
        self._first_iter = self._runner.iter
        if self._device_clock:
            self.timeline.taps.append(self._device_clock)
        self._began = self.timeline.clock()
        self._mark('begin')
        self._save(self.snapshot('running'))
        self.timeline.switch(self.timeline.other)

    def _unprofiled(self) -> Totals:
        totals = minus(self.timeline.totals(), self.timeline.profiled()[0])
        totals.pop('profiling', None)
        return totals

    def _mark(self, name: str) -> None:
        self._marks[name] = self._unprofiled()
        if self._device_clock:
            deliver = partial(self._marks.__setitem__, f'device {name}')
            self._device_clock.mark(self.timeline.current, deliver)

    @property
    def steps(self) -> int:
        """Steps of this run that no profiler slowed."""
        return self.timeline.steps - self._steps_before - self.timeline.profiled()[1]

    def tick(self) -> None:
        timeline = self.timeline
        now = timeline.since
        if not self._first_usage and (self.steps or timeline.profilers):
            self._mark('warm')
            self._first_usage = _usage()
            for chore in self.after_first_step:
                chore()
        if self._first_usage and now >= self._sample_at and not timeline.profilers:
            steady = minus(self._unprofiled(), self._marks['warm'])
            self._sample(now, steady)
            if self._probes and self.steps > 2:
                self._plan_probes(now - self._began, steady)
        self.keep_alive()
        # Short runs are sampled more finely, so that they are looked into too.
        self.due_at = now + min(TICK_S, (now - self._began) / 8) * (self.steps > 2)

    def keep_alive(self) -> None:
        """What must go on during a long validation too."""
        now = self.timeline.since
        self.due_at = now + TICK_S
        for chore in self.chores:
            chore()
        if now >= self._save_at:
            self._save(self.snapshot('running'))
            # A slow disk is written to less often.
            self._save_at = now + max(SAVE_S, 500 * (self.timeline.clock() - now))

    def _sample(self, now: float, steady: Totals) -> None:
        step_s = sum(seconds for name, seconds in steady.items() if name not in _NOT_A_STEP)
        on_gpu = self._device.type == 'cuda'
        self._series.append(
            [
                self._first_iter + self.timeline.steps - self._steps_before,
                self.steps - 1,
                round(step_s, 6),
                round(steady.get('data_wait', 0.0), 6),
                round(self._process.memory_info().rss / 2**20, 1),
                round(torch.cuda.memory_allocated() / 2**20, 1) if on_gpu else 0,
            ]
        )
        if len(self._series) >= MAX_SAMPLES:  # rows are running sums, so dropping one loses no time
            del self._series[1:-1:2]
            self._sample_s = 2 * (now - self._began) / MAX_SAMPLES
        self._sample_at = now + self._sample_s

    def _plan_probes(self, elapsed_s: float, steady: Totals) -> None:
        stream, layers, budget_s = self._stream, self._layers, PROBE_BUDGET * elapsed_s
        assert stream is not None
        waiting_s = steady.get('data_wait', 0) + steady.get('loader_start', 0)
        costs = stream.costs
        if waiting_s > HEAVY_DATA * sum(steady.values()):
            # Tracing is taken to cost a fifth of a batch. Workers can be waited for, not spared.
            spent_s = costs.traced_s / 5 / max(1, stream.workers)
            affordable = not costs.traced or spent_s * (1 + 1 / costs.traced) < budget_s
            stream.probe = stream.probe or (affordable and costs.traced < MAX_PROBES)
        stream.timed = stream.probe or costs.batches < 200 or costs.batches < self.steps / 20
        cost_s = (layers.steps + 1) * len(layers.names) * COST_PER_MODULE_S
        if layers.names and layers.steps < MAX_PROBES and (not layers.steps or cost_s < budget_s):
            loop = self._runner.train_loop
            step = loop.step

            def probed(batch: Any) -> Any:
                loop.step = step
                return step(batch) if self.timeline.profilers else layers.run(step, batch)

            loop.step = probed

    def snapshot(self, state: str) -> dict[str, Any]:
        timeline, marks, clock = self.timeline, self._marks, self._device_clock
        now, prefix = self._unprofiled(), ''
        if clock:
            clock.read(wait=state == 'finished')
            if 'device warm' in marks:
                now, prefix = {k: v for k, v in clock.totals.items() if k != 'profiling'}, 'device '
        profiled, profiled_steps = timeline.profiled()
        totals = timeline.totals()
        usage = minus(_usage(), self._first_usage) if self._first_usage else {}
        saver = vars(self._runner).get('saver')
        return {
            'format': TIMELINE_FORMAT,
            'rank': comm.rank(),
            'world_size': comm.world_size(),
            'state': state,
            'host': socket.gethostname(),
            'pid': os.getpid(),
            'saved_at': time.time(),
            'device': self._device.type,
            'clock': f'{self._device.type} event' if prefix else 'host',
            'first_iter': self._first_iter,
            'steps': self.steps,
            'profiled_steps': profiled_steps,
            'profiled_s': sum({**profiled, 'profiling': totals.get('profiling', 0.0)}.values()),
            'totals': totals,
            'train': _ran(minus(now, marks[f'{prefix}begin'])),
            'steady': _ran(minus(now, marks.get(f'{prefix}warm', now))),
            'one_off': self._one_off(),
            'garbage_by_line': timeline.garbage_by_line,
            'longest_collection_s': timeline.longest_collection_s,
            'usage': usage,
            'validations': self.validations,
            'saves': saver.saves if saver else self._facts.get('saves', 0),
            'writer_cpu_s': saver.writer.cpu_s if saver else 0.0,
            'passes': self._stream.opened if self._stream else None,
            'first_steps_s': self._stream.first_steps_s if self._stream else None,
            'facts': self._facts,
            'data': self._stream.costs.to_json() if self._stream else None,
            'layers': self._layers.seconds_per_step(),
            'unseen': self.unseen,
            'series': self._series,
        }

    def _one_off(self) -> Totals:
        """What hooks spent after the last step, such as on an export."""
        totals: Totals = {}
        for line in self.timeline.lines.values():
            if line.label.endswith('.after_train'):
                totals[line.name] = totals.get(line.name, 0.0) + line.seconds
        return totals

    def count_save(self) -> None:
        self._facts['saves'] = self._facts.get('saves', 0) + 1

    def _save(self, snapshot: dict[str, Any]) -> None:
        try:
            files.write_json(self._path.with_name(f'rank{snapshot["rank"]}.json'), snapshot)
        except OSError as error:
            self._runner.logger.warning(f'The timeline could not be saved: {error.strerror}.')

    def finish(self, state: str, *, together: bool = True) -> None:
        if 'begin' not in self._marks:
            return
        if self._first_usage and self._series and self.steps - 1 > self._series[-1][1]:
            self._sample(self.timeline.since, minus(self._unprofiled(), self._marks['warm']))
        mine = self.snapshot(state)
        if self._device_clock in self.timeline.taps:
            self.timeline.taps.remove(self._device_clock)
        self._marks.clear()
        self._save(mine)
        ranks = comm.gather(mine) if together else [mine]
        if comm.rank() != 0:
            return
        for snapshot in ranks[1:]:  # their disks may not be ours
            self._save(snapshot)
        runner = self._runner
        folder = Path(runner.log_dir)
        result = diagnosis.diagnose(Run(folder, ranks) if together else Run.at(folder))
        for place in (folder, Path(runner.work_dir)):
            files.write_json(place / 'diagnosis.json', result.to_json(), indent=True)
        if state != 'failed' and mine['steps']:
            runner.logger.info('\n'.join(result.lines()))


def _ran(totals: Totals) -> Totals:
    return {name: seconds for name, seconds in totals.items() if seconds > 0}


def _usage() -> dict[str, float]:
    return {
        'wall_s': time.perf_counter(),
        'process_cpu_s': time.process_time(),
        'thread_cpu_s': time.thread_time(),
        'queued_s': queued_s(),
    }
