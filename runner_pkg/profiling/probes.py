"""When to look inside a run, within a budget, and what was seen there."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer

from runner_pkg.analysis.timeline import (
    DeviceFacts,
    Holder,
    OptimizerFacts,
    ProbeResults,
    Sample,
    StepFacts,
)
from runner_pkg.compat import dynamo, private
from runner_pkg.compat.modules import is_compiled
from runner_pkg.distributed import kernels
from runner_pkg.distributed.device import Device
from runner_pkg.profiling import holders, step_facts, tracing
from runner_pkg.profiling.data_probe import MAX_PADDINGS, BatchCostProbe
from runner_pkg.profiling.padding import mean_of
from runner_pkg.profiling.sampler import RunSampler
from runner_pkg.profiling.step_probe import StepProbe
from runner_pkg.profiling.watched_step import WatchedStep
from runner_pkg.timer import Timeline

BUDGET = 0.001  # of the run's time, for watched steps after the first
COST_PER_STEP_S, COST_PER_CALL_S, COST_PER_EVENT_S = 0.003, 60e-6, 2e-6
MAX_WATCHED = 5
MAX_STACKS, MAX_STACKS_OF_OTHER_RANKS = 160, 16
FIRST_LEAK_SEARCH_MB = 20


@dataclass(frozen=True)
class ProbeTargets:
    """What is being trained, as far as it is still there: a script may drop any of it.

    `others` are more objects that may hold memory, such as hooks.
    """

    models: Callable[[], Sequence[nn.Module]]
    optimizers: Callable[[], Sequence[Optimizer]]
    dataset: Callable[[], object]
    validation: Callable[[], Sequence[BatchCostProbe]] = list
    others: Sequence[object] = ()


class Probes:
    def __init__(self, timeline: Timeline, sampler: RunSampler) -> None:
        self.layers: dict[str, float] = {}
        self._timeline, self._sampler = timeline, sampler
        self._compilations, self._recompiled = dynamo.compilations(), set(dynamo.recompiled())
        self._settled: list[WatchedStep] = []
        self._step: StepFacts | None = None
        self._names: dict[int, str] = {}
        self._classes: dict[str, str] = {}
        self._optimizer: OptimizerFacts | None = None
        self._trained: dict[int, int] = {}
        self._leak_tracker = holders.LeakTracker()
        self._holders: list[Holder] = []
        self._copied: Holder | None = None
        self._has_seen_the_dataset = False
        self._look_for_leaks_at_mb: float = FIRST_LEAK_SEARCH_MB

    def begin(
        self, targets: ProbeTargets, device: Device, ranks: int, loader: BatchCostProbe | None
    ) -> None:
        self._targets, self._device, self._loader = targets, device, loader
        self.step_probe = StepProbe(self._timeline, device)
        self._has_compiled_part = any(is_compiled(m) for e in targets.models() for m in e.modules())
        self._sampler.begin_training()
        for probe in targets.validation():
            probe.paddings_wanted = MAX_PADDINGS
        if self._loader:
            self._loader.timing_wanted, self._loader.sizes_wanted = True, ranks > 1

    def _why_no_step_is_watched(self) -> str:
        if self._has_compiled_part or dynamo.compilations() > self._compilations:
            return tracing.COMPILED
        if not (self._device.is_host or self._device.has_events):
            return 'which the device cannot time'
        if not private.CALLS:
            return f'since torch has no {private.CALLS.lacking}'
        return self.step_probe.error or tracing.obstacle()

    def plan(self, steps: int, elapsed_s: float, series: Sequence[Sample]) -> None:
        """Between two steps, a few times a second."""
        targets = self._targets
        if loader := self._loader:
            loader.timing_wanted = not loader.workers or loader.batches < max(200, steps / 20)
            if not self._has_seen_the_dataset and loader.workers_grow:
                self._has_seen_the_dataset = True
                with suppress(Exception):
                    self._copied = holders.copied_by_workers(targets.dataset())
        watched = [*self._settled, *self.step_probe.watched]
        spent_s = sum(
            COST_PER_STEP_S + COST_PER_CALL_S * step.calls + COST_PER_EVENT_S * step.events
            for step in watched
        )
        is_due = len(watched) < MAX_WATCHED and spent_s <= BUDGET * elapsed_s
        if is_due and not self.step_probe.is_watching and not self._why_no_step_is_watched():
            self.watch_next_step()
        if len(series) > 1 and (grown_mb := _growth_mb(series)) >= self._look_for_leaks_at_mb:
            self._look_for_leaks_at_mb = 1.5 * grown_mb
            with suppress(Exception):  # it meets every kind of object
                roots = [*targets.models(), *targets.others, targets.dataset()]
                self._holders = self._leak_tracker.take(roots)

    def watch_next_step(self) -> None:
        models = self._targets.models()
        self._names = {**self._names, **step_facts.names_in(models)}
        self._classes |= {self._names[id(m)]: type(m).__name__ for e in models for m in e.modules()}
        self._note_optimizers()
        self.step_probe.watch_next_step(self._names, self._trained)

    def _note_optimizers(self) -> None:
        if optimizers := self._targets.optimizers():
            before, self._trained = self._trained, step_facts.trained_by(optimizers)
            if before and self._trained.keys() - before.keys():  # which the steps so far missed
                for step in (*self._settled, *self.step_probe.watched):
                    step.forget_what_was_needless()
            self._optimizer = step_facts.optimizer_facts(optimizers)

    def stop(self) -> None:
        self.step_probe.stop()
        self._sampler.stop()

    def _read_steps(self, *, again: bool) -> None:
        waiting = self.step_probe.watched
        while waiting and waiting[0].is_done:
            waiting[0].settle()
            for earlier in self._settled:
                earlier.operations.clear()  # only the last step's are followed
            self._settled.append(waiting.pop(0))
            again = True
        if again or not self._optimizer:  # at the end too, since an optimizer may have joined late
            self._note_optimizers()
        if again and self._settled:
            self._step, self.layers = step_facts.summarise(
                self._settled, self._names, self._trained
            )

    def unseen(self) -> list[str]:
        missed = []
        if not self._sampler.has_run:
            missed.append(
                'lines, which needs the main thread, Linux, SIGURG and no wakeup fd for signals'
            )
        if not self._step and (reason := self._why_no_step_is_watched()):
            missed.append(f'layers and the calls of a step, {reason}')
        return missed

    def inside(self, *, first_rank: bool, final: bool) -> ProbeResults:
        """Other ranks keep little, since rank 0 gathers all of them."""
        if not first_rank:
            self._read_steps(again=False)  # which lets go of their events
            return ProbeResults(stacks=self._sampler.stacks(MAX_STACKS_OF_OTHER_RANKS))
        self._read_steps(again=final)
        top = sorted(self.layers, key=lambda name: -self.layers[name])[:20]
        paddings = [each for probe in self._targets.validation() for each in probe.paddings]
        return ProbeResults(
            stacks=self._sampler.stacks(MAX_STACKS),
            step=self._step,
            classes={name: self._classes.get(name, '') for name in top},
            optimizer=self._optimizer,
            validation_padding=mean_of(paddings),
            validation_restarts_workers=any(p.restarts_workers for p in self._targets.validation()),
            recompiled=step_facts.recompiled(self._recompiled),
            device=None if self._device.is_host else self._device_facts(),
            holders=self._holders,
            copied_by_workers=self._copied,
        )

    def _device_facts(self) -> DeviceFacts | None:
        device = self._device
        with suppress(RuntimeError):  # it has failed
            tf32 = kernels.uses_tf32() if device.has_tf32 else None
            return DeviceFacts(device.free_mb(), device.allocated_mb() and device.peak_mb(), tf32)
        return None


def _growth_mb(series: Sequence[Sample]) -> float:
    first, last = series[0], series[-1]
    return max(last.memory_mb - first.memory_mb, last.device_memory_mb - first.device_memory_mb)
