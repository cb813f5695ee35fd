"""Watching a run's timeline: sampling it, timing the probes, and saving it as it goes."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from functools import partial
from pathlib import Path

import psutil

from runner_pkg import files
from runner_pkg.analysis.timeline import ProbeResults, RankTimeline, RunSetup, Sample, Totals, Usage
from runner_pkg.distributed import comm
from runner_pkg.distributed.device import Device
from runner_pkg.profiling.data_probe import BatchCostProbe
from runner_pkg.profiling.device_clock import DeviceClock
from runner_pkg.profiling.interrupts import queued_s
from runner_pkg.profiling.probes import Probes, ProbeTargets
from runner_pkg.profiling.sampler import RunSampler
from runner_pkg.timer import Timeline, minus
from runner_pkg.unix import faults_and_system_s

SAVE_S = 1.0
MAX_SAMPLES = 256
_NOT_A_STEP = ('validation', 'checkpoint', 'loader_start', 'startup', 'profiling')


class Monitor:
    """Call `begin` before the first step, `tick` at each of the timeline's ticks,
    `save_if_due` during an evaluation, and `finish` at the end.

    With no `sampler` nothing is probed.
    """

    def __init__(
        self,
        timeline: Timeline,
        log_dir: Path,
        warn: Callable[[str], None],
        *,
        sampler: RunSampler | None = None,
    ) -> None:
        self.timeline, self.log_dir = timeline, log_dir
        self.unseen: list[str] = []
        self.probes = Probes(timeline, sampler) if sampler else None
        self._warn = warn
        self._device_clock: DeviceClock | None = None
        self._process = psutil.Process()
        # The totals before the first step ('begin') and after it ('warm'). Those on the device's
        # clock are under 'device begin' and 'device warm'.
        self._marks: dict[str, Totals] = {}
        self._first_usage: Usage | None = None
        self._series: list[Sample] = []
        self._sample_s = self._sample_at = self._save_at = self._began = 0.0
        self._saved_at, self._saves_seen = 0.0, timeline.saves
        self._first_iter, self._steps_before = 0, timeline.steps
        self._validations_before, self._saves_before = timeline.validations, timeline.saves

    def begin(
        self, targets: ProbeTargets, facts: RunSetup, first_iter: int, loader: BatchCostProbe | None
    ) -> None:
        """`loader` is None under a loop whose loader we cannot reach."""
        self.facts, self._first_iter, self._loader = facts, first_iter, loader
        self.rank, self._ranks = comm.rank(), comm.world_size()  # a script may leave its group
        self._device = Device.of(targets.models()[0])
        make_event = self._device.event_maker()
        if self.probes:
            self.probes.begin(targets, self._device, self._ranks, loader)
        else:
            self.unseen.append('lines, layers and the calls of a step, since probes=False')
        if make_event:
            self._device_clock = DeviceClock(self._device, make_event, self.timeline)
            self.timeline.add_listener(self._device_clock)
            self.timeline.cost_totals = self._device_clock.totals_so_far
        elif not self._device.is_host:
            self.timeline.cost_totals = dict
        if not self._device.is_host and self._device.allocated_mb() is None:
            self.unseen.append(f'memory on the {self._device.kind} device')
        self._began = self.timeline.clock()
        self._mark('begin')
        self._save(self.snapshot('running'))
        self.timeline.switch(self.timeline.other)
        self.timeline.begin_ticks()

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
        timeline, now, steps = self.timeline, self.timeline.since, self.steps
        if not self._first_usage and (steps or timeline.profilers):
            self._mark('warm')
            self._first_usage = _usage_since(Usage())
        if self._first_usage and now >= self._sample_at and not timeline.profilers:
            self._sample(now)
            if self.probes and steps > 2:
                with self._probing():
                    self.probes.plan(steps, now - self._began, self._series)
        self.save_if_due()

    @contextmanager
    def _probing(self) -> Iterator[None]:
        """The probes meet every kind of model and optimizer, and must never end a run."""
        try:
            yield
        except Exception as error:
            if self.probes:
                self.probes.stop()
            self.probes = None
            self.unseen.append(f'lines and layers, since a probe failed: {type(error).__name__}')

    def save_if_due(self) -> None:
        now = self.timeline.since
        has_saved = self.timeline.saves > self._saves_seen and now >= self._saved_at + SAVE_S
        if (now >= self._save_at or has_saved) and 'begin' in self._marks:
            self._save(self.snapshot('running'))
            # A slow disk is written to less often.
            wait_s = min(1000 * (self.timeline.clock() - now), (now - self._began) / 2)
            self._save_at, self._saved_at = now + max(SAVE_S, wait_s), now
            self._saves_seen = self.timeline.saves

    def _sample(self, now: float) -> None:
        """Its times are filled in when the device, if there is one, has come this far."""
        sample = Sample(
            iter=self._first_iter + self.timeline.steps - self._steps_before,
            steps=self.steps - 1,
            step_s=0.0,
            data_s=0.0,
            memory_mb=round(self._process.memory_info().rss / 2**20, 1),
            device_memory_mb=round(self._device.allocated_mb() or 0, 1),
        )
        if self._device_clock:
            self._device_clock.mark(
                self.timeline.current, partial(self._add, sample, 'device warm')
            )
        else:
            self._add(sample, 'warm', self._unprofiled())
        self._sample_at = now + max(self._sample_s, min(1.0, (now - self._began) / 30))

    def _add(self, sample: Sample, start: str, totals: Totals) -> None:
        steady = minus(totals, self._marks[start])
        step_s = sum(seconds for name, seconds in steady.items() if name not in _NOT_A_STEP)
        data_s = steady.get('data_wait', 0.0)
        self._series.append(sample._replace(step_s=round(step_s, 6), data_s=round(data_s, 6)))
        if len(self._series) >= MAX_SAMPLES:  # they are running sums, so dropping one loses no time
            del self._series[1:-1:2]
            self._sample_s = 2 * (self.timeline.since - self._began) / MAX_SAMPLES

    def snapshot(self, state: str) -> RankTimeline:
        timeline, marks, loader = self.timeline, self._marks, self._loader
        now, prefix = self._unprofiled(), ''
        if self._device_clock:
            self._device_clock.read(wait=state in ('finished', 'stopped'))
            if 'device warm' in marks:
                now, prefix = dict(self._device_clock.totals), 'device '
                now.pop('profiling', None)
        profiled, profiled_steps = timeline.profiled()
        totals, probes, inside = timeline.totals(), self.probes, ProbeResults()
        if probes:
            with self._probing():
                inside = probes.inside(first_rank=not self.rank, final=state != 'running')
        return RankTimeline(
            rank=self.rank,
            world_size=self._ranks,
            state=state,
            host=socket.gethostname(),
            pid=os.getpid(),
            saved_at=time.time(),
            device=self._device.kind,
            clock=f'{self._device.kind} event' if prefix else 'host',
            first_iter=self._first_iter,
            steps=self.steps,
            profiled_steps=profiled_steps,
            profiled_s=sum({**profiled, 'profiling': totals.get('profiling', 0.0)}.values()),
            totals=totals,
            train=_without_zeros(minus(now, marks[f'{prefix}begin'])),
            steady=_without_zeros(minus(now, marks.get(f'{prefix}warm', now))),
            one_off=self._after_train_s(),
            garbage_by_line=timeline.garbage_by_phase,
            longest_collection_s=timeline.longest_collection_s,
            usage=_usage_since(self._first_usage) if self._first_usage else Usage(),
            validations=timeline.validations - self._validations_before,
            saves=timeline.saves - self._saves_before,
            writer_cpu_s=timeline.writer_cpu_s,
            passes=loader.passes if loader else None,
            first_steps_s=loader.first_steps_s if loader else None,
            facts=self.facts,
            data=loader.costs() if loader else None,
            layers=probes.layers if probes else {},
            inside=inside,
            unseen=[*self.unseen, *(probes.unseen() if probes else ())],
            series=self._series,
        )

    def _after_train_s(self) -> Totals:
        """What hooks spent after the last step, such as on an export."""
        totals: Totals = {}
        for phase in self.timeline.phases.values():
            if phase.label.endswith('.after_train'):
                totals[phase.name] = totals.get(phase.name, 0.0) + phase.seconds
        return totals

    def _save(self, snapshot: RankTimeline) -> None:
        try:
            files.write_json(self.log_dir / 'timeline' / f'rank{snapshot.rank}.json', snapshot)
        except OSError as error:
            self._warn(f'The timeline could not be saved: {error.strerror}.')

    def finish(self, state: str, *, together: bool = True) -> list[RankTimeline]:
        """Save the final timelines, and return them on rank 0. `together` gathers every rank's."""
        if 'begin' not in self._marks:
            return []
        if self.probes:
            self.probes.stop()
        if self._series and self.steps - 1 > self._series[-1].steps:
            self._sample(self.timeline.since)
        mine = self.snapshot(state)
        if self._device_clock:
            self.timeline.remove_listener(self._device_clock)
        self.timeline.cost_totals = self.timeline.totals
        self._marks.clear()
        self._save(mine)
        ranks = comm.gather(mine) if together else [mine]
        if self.rank != 0:
            return []
        for snapshot in ranks[1:]:  # their disks may not be ours
            self._save(snapshot)
        return ranks


def _without_zeros(totals: Totals) -> Totals:
    return {name: seconds for name, seconds in totals.items() if seconds > 0}


def _usage_since(first: Usage) -> Usage:
    now = (
        time.perf_counter(),
        time.process_time(),
        time.thread_time(),
        queued_s(),
        *faults_and_system_s(),
    )
    return Usage(*(max(0.0, a - b) for a, b in zip(now, astuple(first), strict=True)))
