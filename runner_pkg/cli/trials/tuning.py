"""Trying changes for real: short trials, each change in turn with the training as it is."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any

from mmengine.optim import OptimWrapper

from runner_pkg.analysis.data_rules import batch_cost
from runner_pkg.analysis.diagnosis import diagnose
from runner_pkg.analysis.evidence import Evidence
from runner_pkg.analysis.run import Run
from runner_pkg.cli.harness.observer import Observer
from runner_pkg.cli.harness.plan import OUTPUT, Plan
from runner_pkg.cli.harness.runs import Harness, Job, ScriptJob, TrialFailed
from runner_pkg.cli.harness.timing import Timing
from runner_pkg.cli.harness.verdict import Judge, Verdict
from runner_pkg.cli.trials.processes import Outcome, Trial
from runner_pkg.cli.trials.sandbox import PROFILERS, sandboxed, trial_runner
from runner_pkg.compat.configs import content_of
from runner_pkg.config.load import load_config
from runner_pkg.config.overrides import put
from runner_pkg.distributed import rng
from runner_pkg.distributed.device import Device
from runner_pkg.distributed.kernels import uses_tf32
from runner_pkg.errors import InputError

BATCH_KEYS = ('train_dataloader.batch_size', 'optim_wrapper.accumulative_counts')
LEAST_OPTIMIZER_SHARE, LEAST_FAULT_SHARE = 0.05, 0.02
LEAST_GAIN = 1.03
MAX_ROUNDS = 8
STEPS_TO_COMPARE = 12
# What can be changed in a script from outside.
_FOR_SCRIPTS = (
    'train_dataloader.',
    'env_cfg.num_threads',
    'env_cfg.keep_',
    'optim_wrapper.optimizer',
)


@dataclass
class Change:
    options: dict[str, Any]
    predicted: float | None = None
    timing: Timing = field(default_factory=Timing)
    error: str | None = None
    changes_results: bool = False  # beyond the last bits and the stream of random numbers
    verdict: Verdict | None = None

    @property
    def text(self) -> str:
        return ' '.join(f'{key}={value}' for key, value in self.options.items())

    @property
    def result(self) -> str:
        speedup, noise = self.timing.speedup, self.timing.noise
        if self.error:
            return f'failed: {self.error}'
        if speedup is None or noise is None:
            return 'out of time'
        if abs(math.log(speedup)) <= max(noise, math.log(LEAST_GAIN)):
            return 'within the noise'
        return 'kept' if speedup > 1 else 'slower'

    @property
    def settled(self) -> bool:
        """Three rounds with a clear result, or four. A large gain that noise hides gets more."""
        if self.result in ('kept', 'slower'):
            return self.timing.rounds >= 3
        return self.timing.rounds >= 4 and (self.timing.speedup or 0) < 1.15


@dataclass(frozen=True)
class Untried:
    """What a config could use. `numerics` are tried only when asked for."""

    could_pin: bool = False
    numerics: list[Change] = field(default_factory=list)


@dataclass(frozen=True)
class ConfigJob:
    path: str
    overrides: Sequence[str]
    options: Mapping[str, Any] = field(default_factory=dict)

    def run(self, plan: Plan, timeout_s: float | None) -> Outcome:
        return Trial(plan.path(OUTPUT), _trial, self, plan).result(timeout_s)


def _trial(job: ConfigJob, plan: Plan) -> Untried:
    cfg = load_config(job.path, job.overrides)
    for key, value in job.options.items():
        put(content_of(cfg), key.split('.'), value)
    rng.seed_host('trial')
    runner = trial_runner(sandboxed(cfg, plan.path('diagnosis'), (*PROFILERS, 'ExportHook')))
    observer = Observer(plan, lambda: runner.halt('the trial is over'))
    with observer.listening():
        runner.train()
        facts = Run.at(plan.path('diagnosis')).ranks[0].facts
        observer.observed.samples_per_step = (facts.batch_size or 1) * facts.accumulation
    if observer.observed.step_s is None:
        raise InputError(f'{job.path}: the run is too short to time.')
    wrapper = runner.cfg['optim_wrapper']
    device, numerics = Device(runner.device), []
    if type(runner.optim_wrapper) is OptimWrapper and isinstance(wrapper, dict):
        amp = {'optim_wrapper.type': 'AmpOptimWrapper', 'optim_wrapper.dtype': 'auto'}
        numerics.append(Change(amp, changes_results=True))
    if device.has_tf32 and not uses_tf32():
        numerics.append(Change({'env_cfg.tf32': True}, changes_results=True))
    if any(parameter.ndim == 4 for parameter in runner.model.parameters()):
        numerics.append(Change({'channels_last': True}))
    if not runner.cfg.get('compile'):
        numerics.append(Change({'compile': True}))
    pinned = getattr(runner.train_dataloader, 'pin_memory', True)
    return Untried(device.copies_in_background and not pinned, numerics)


def candidates(run: Run, untried: Untried, numerics: bool) -> list[Change]:
    """The findings' fixes, then settings that no rule can judge and only a trial can."""
    timeline, is_script = run.ranks[0], run.ranks[0].facts.script
    # A script's findings have no options, so its run is judged as a config's would be.
    facts = replace(timeline.facts, script=False)
    facts = replace(facts, optimizer_in_config=facts.optimizer_in_config or is_script)
    run = replace(run, ranks=[replace(timeline, facts=facts)])
    found, optimizer = diagnose(run), timeline.inside.optimizer
    changes = [
        Change(finding.cfg_options, finding.speedup, changes_results=finding.changes_results)
        for finding in found.findings
        if finding.cfg_options and (numerics or not finding.cfg_options.keys() & BATCH_KEYS)
    ]

    def add(options: dict[str, Any], *, changes_results: bool = False) -> None:
        if not any(options.keys() & change.options.keys() for change in changes):
            changes.append(Change(options, changes_results=changes_results))

    is_costly = (found.phases['optimizer'] or 0) > LEAST_OPTIMIZER_SHARE * found.train_s
    if optimizer and optimizer.can_fuse and facts.optimizer_in_config and is_costly:
        add({'optim_wrapper.optimizer.fused': True})
    if Evidence(run.ranks).faulting_s > LEAST_FAULT_SHARE * found.train_s:
        add({'env_cfg.keep_freed_memory': True})
    waits = any(finding.cause == 'data_loading' for finding in found.findings)
    if waits and facts.loader_in_config and not facts.iterable:
        if facts.workers:
            changes.append(Change({'train_dataloader.prefetch_factor': 8}))
        elif not any('train_dataloader.num_workers' in change.options for change in changes):
            options = {
                'train_dataloader.num_workers': 1,
                'train_dataloader.persistent_workers': True,
            }
            changes.append(Change({**options, 'env_cfg.num_threads': max(1, facts.threads - 1)}))
        if not batch_cost(Evidence(run.ranks)).is_cpu_bound:  # a worker that waits needs no core
            most = max(c.options.get('train_dataloader.num_workers', 0) for c in changes)
            changes.append(Change({'train_dataloader.num_workers': 2 * max(most, facts.workers)}))
    could_pin = timeline.device == 'cuda' and not facts.pinned if is_script else untried.could_pin
    if could_pin and facts.loader_in_config:
        changes.append(Change({'train_dataloader.pin_memory': True}))
    if is_script:
        if timeline.device == 'cpu' and facts.cores > 1:
            is_crowded = facts.threads >= facts.cores
            add({'env_cfg.num_threads': facts.cores // 2 if is_crowded else facts.cores})
        safe = [change for change in changes if not change.changes_results]
        return [c for c in safe if all(key.startswith(_FOR_SCRIPTS) for key in c.options)]
    if numerics:
        if facts.loader_in_config and facts.batch_size:
            add({'train_dataloader.batch_size': 2 * facts.batch_size}, changes_results=True)
        changes += untried.numerics
    return changes


class Tuner:
    """A change that wins stays on for the next one's trials, so the whole is measured."""

    def __init__(
        self,
        harness: Harness,
        job: ConfigJob | ScriptJob,
        budget_s: float,
        say: Callable[[str], None],
    ) -> None:
        self.job = job  # with the changes that are kept
        self._harness, self._say = harness, say
        self._deadline = monotonic() + budget_s
        self._seconds = min(20.0, max(0.5, budget_s / 20))
        self._steps: int | None = None
        self._judge: Judge | None = None

    def run(self, numerics: bool) -> list[Change]:
        self._say('Running it as it is, to see where its time goes.')
        first = self._harness.run('The run', self.job, seconds=self._seconds, diagnoses=True)
        run, self._steps = Run.at(first.folder / 'diagnosis'), first.observed.steps
        if isinstance(self.job, ScriptJob):
            self.job = replace(self.job, places=first.observed.places)
        for line in diagnose(run).lines():
            self._say(line)
        changes = candidates(run, first.outcome.value or Untried(), numerics)
        for index, change in enumerate(changes):
            share_s = (self._deadline - monotonic()) / (len(changes) - index)
            self._say(f'[{index + 1}/{len(changes)}] Trying {change.text}')
            self.try_out(change, monotonic() + share_s)
        return changes

    def try_out(self, change: Change, until: float) -> None:
        changed = replace(self.job, options={**self.job.options, **change.options})
        self._harness.deadline = self._deadline
        try:
            self._time(change, changed, until)
            if change.timing.noise is not None:
                self._harness.deadline = None  # no change is kept without its verdict
                steps = min(STEPS_TO_COMPARE, self._steps or STEPS_TO_COMPARE)
                self._judge = self._judge or Judge(self._harness, self.job, steps, self._seconds)
                change.verdict = self._judge.verdict_on(changed)
        except (TrialFailed, InputError) as error:
            reason = error.reason if isinstance(error, TrialFailed) else str(error)
            change.error = reason if monotonic() < self._deadline else None
        if change.result == 'kept':
            self.job, self._judge = changed, None

    def _time(self, change: Change, changed: Job, until: float) -> None:
        timing, round_s = change.timing, 0.0
        while timing.rounds < MAX_ROUNDS and not change.settled:
            began = monotonic()
            # Its verdict takes about as long as a round.
            if began + round_s > (self._deadline if timing.rounds < 2 else until - round_s):
                return
            limits = {'steps': self._steps, 'seconds': 3 * self._seconds}
            timing.add_round(self._harness, self.job, changed, **limits)
            round_s = monotonic() - began
            self._say(
                f'  round {timing.rounds}: {timing.before_s[-1] * 1e3:.1f} ms a step, then '
                f'{timing.after_s[-1] * 1e3:.1f} ms'
            )
