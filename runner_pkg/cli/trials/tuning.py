"""Trying changes for real: short trials, each change in turn with the config as it is."""

import math
import os
import shlex
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from time import monotonic
from typing import Any

from mmengine.optim import OptimWrapper

from runner_pkg.analysis.diagnosis import diagnose
from runner_pkg.analysis.evidence import Evidence
from runner_pkg.analysis.noise import STUDENT_T
from runner_pkg.analysis.run import Run
from runner_pkg.cli.trials.processes import Outcome, Trial
from runner_pkg.cli.trials.sandbox import PROFILERS, sandboxed, trial_runner
from runner_pkg.compat.configs import content_of
from runner_pkg.config.load import load_config
from runner_pkg.config.overrides import put
from runner_pkg.config.text import copy_tree, loads_back, to_python
from runner_pkg.distributed.device import Device
from runner_pkg.distributed.kernels import uses_tf32
from runner_pkg.errors import InputError, RunError
from runner_pkg.hooks.base import Hook
from runner_pkg.runner import Runner

HEADER = '# Written by runner-pkg tune.'
BATCH_KEYS = ('train_dataloader.batch_size', 'optim_wrapper.accumulative_counts')
LEAST_OPTIMIZER_SHARE, LEAST_FAULT_SHARE = 0.05, 0.02
LEAST_GAIN = 1.03
WARM_UP = 3
MAX_ROUNDS = 8


@dataclass
class Change:
    options: dict[str, Any]
    predicted: float | None = None
    before_s: list[float] = field(default_factory=list)
    after_s: list[float] = field(default_factory=list)
    error: str | None = None
    changes_results: bool = False  # beyond the last bits and the stream of random numbers

    @property
    def text(self) -> str:
        return ' '.join(f'{key}={value}' for key, value in self.options.items())

    @property
    def measured(self) -> float | None:
        return fmean(self.before_s) / fmean(self.after_s) if self.after_s else None

    @property
    def noise(self) -> float | None:
        """Half the 95% interval of the speed-up, as a share of it."""
        count = len(self.after_s)
        if count < 2:
            return None
        spread = math.hypot(*(stdev(each) / fmean(each) for each in (self.before_s, self.after_s)))
        return STUDENT_T[2 * count - 2] * spread / math.sqrt(count)

    @property
    def verdict(self) -> str:
        if self.error:
            return f'failed: {self.error}'
        if self.measured is None or self.noise is None:
            return 'out of time'
        if abs(math.log(self.measured)) <= max(self.noise, math.log(LEAST_GAIN)):
            return 'within the noise'
        return 'kept' if self.measured > 1 else 'slower'

    @property
    def settled(self) -> bool:
        """Three rounds with a clear result, or four. A large gain that noise hides gets more."""
        if self.verdict in ('kept', 'slower'):
            return len(self.after_s) >= 3
        return len(self.after_s) >= 4 and (self.measured or 0) < 1.15


@dataclass(frozen=True)
class _Timed:
    """What a trial found. `numerics` are what it could use, but is tried only when asked for."""

    steps: int
    step_s: float
    run: Run
    could_pin: bool
    numerics: list[Change]

    @property
    def batch_size(self) -> int:
        return self.run.ranks[0].facts.batch_size or 1


class _Stopwatch(Hook):
    """Times the steps after warm-up, and ends the trial after `steps` or `seconds`."""

    priority = 'LOWEST'
    host_only = True

    def __init__(self, steps: float, seconds: float) -> None:
        self._steps, self._seconds = steps, seconds
        self.timed = 0
        self.began = self.elapsed_s = 0.0

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        warm_up = min(WARM_UP, runner.max_iters // 2) or 1
        if runner.iter + 1 == warm_up:
            self.began = self._now(runner)
        elif runner.iter >= warm_up:
            self.timed += 1
            over = self.timed >= WARM_UP and monotonic() - self.began >= self._seconds
            if over or self.timed >= self._steps or runner.iter + 1 == runner.max_iters:
                self.elapsed_s = self._now(runner) - self.began
                runner.halt('the trial is over')

    def _now(self, runner: Runner) -> float:
        Device.of(runner.model).synchronize()
        return monotonic()


def _trial(
    path: str,
    overrides: Sequence[str],
    options: dict[str, Any],
    folder: Path,
    steps: float,
    seconds: float,
) -> _Timed:
    cfg = load_config(path, overrides)
    for key, value in options.items():
        put(content_of(cfg), key.split('.'), value)
    runner = trial_runner(sandboxed(cfg, folder, (*PROFILERS, 'ExportHook')))
    stopwatch = runner.register_hook(_Stopwatch(steps, seconds))
    runner.train()
    if not stopwatch.elapsed_s:
        raise InputError(f'{path}: the run is too short to time.')
    wrapper = runner.cfg['optim_wrapper']
    device, untried = Device(runner.device), []
    if type(runner.optim_wrapper) is OptimWrapper and isinstance(wrapper, dict):
        amp = {'optim_wrapper.type': 'AmpOptimWrapper', 'optim_wrapper.dtype': 'auto'}
        untried.append(Change(amp, changes_results=True))
    if device.has_tf32 and not uses_tf32():
        untried.append(Change({'env_cfg.tf32': True}, changes_results=True))
    if any(parameter.ndim == 4 for parameter in runner.model.parameters()):
        untried.append(Change({'channels_last': True}))
    if not runner.cfg.get('compile'):
        untried.append(Change({'compile': True}))
    pinned = getattr(runner.train_dataloader, 'pin_memory', True)
    return _Timed(
        stopwatch.timed,
        stopwatch.elapsed_s / stopwatch.timed,
        Run.at(folder),
        could_pin=device.copies_in_background and not pinned,
        numerics=untried,
    )


def candidates(first: _Timed, numerics: bool) -> list[Change]:
    """The findings' fixes, then settings that no rule can judge and only a trial can."""
    found, timeline = diagnose(first.run), first.run.ranks[0]
    findings, facts, optimizer = found.findings, timeline.facts, timeline.inside.optimizer
    changes = [
        Change(finding.cfg_options, finding.speedup, changes_results=finding.changes_results)
        for finding in findings
        if finding.cfg_options and (numerics or not finding.cfg_options.keys() & BATCH_KEYS)
    ]

    def add(options: dict[str, Any], *, changes_results: bool = False) -> None:
        if not any(options.keys() & change.options.keys() for change in changes):
            changes.append(Change(options, changes_results=changes_results))

    is_costly = (found.phases['optimizer'] or 0) > LEAST_OPTIMIZER_SHARE * found.train_s
    if optimizer and optimizer.can_fuse and facts.optimizer_in_config and is_costly:
        add({'optim_wrapper.optimizer.fused': True})
    if Evidence(first.run.ranks).faulting_s > LEAST_FAULT_SHARE * found.train_s:
        add({'env_cfg.keep_freed_memory': True})
    waits = any(finding.cause == 'data_loading' for finding in findings)
    if waits and facts.loader_in_config and not facts.iterable:
        if facts.workers:
            changes.append(Change({'train_dataloader.prefetch_factor': 8}))
        elif not any('train_dataloader.num_workers' in change.options for change in changes):
            options = {
                'train_dataloader.num_workers': 1,
                'train_dataloader.persistent_workers': True,
            }
            changes.append(Change({**options, 'env_cfg.num_threads': max(1, facts.threads - 1)}))
    if first.could_pin and facts.loader_in_config:
        changes.append(Change({'train_dataloader.pin_memory': True}))
    if numerics:
        if facts.loader_in_config and facts.batch_size:
            add({'train_dataloader.batch_size': 2 * facts.batch_size}, changes_results=True)
        changes += first.numerics
    return changes


class Tuner:
    """A change that wins stays on for the next one's trials, so the whole is measured."""

    def __init__(
        self, path: str, overrides: Sequence[str], budget_s: float, say: Callable[[str], None]
    ):
        self.kept: dict[str, Any] = {}
        self._path, self._overrides, self._say = path, overrides, say
        self._budget_s, self._deadline = budget_s, monotonic() + budget_s
        self._steps: float = math.inf
        self._batch_size = 1  # times are for this many samples, whatever a trial's batch is

    def _run(self, options: dict[str, Any], seconds: float, timeout_s: float | None) -> Outcome:
        folder = Path(tempfile.mkdtemp(prefix='runner_pkg_tune_'))
        try:
            arguments = (self._path, self._overrides, options, folder, self._steps, seconds)
            return Trial(folder / 'output', _trial, *arguments).result(timeout_s)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def run(self, numerics: bool) -> list[Change]:
        seconds = min(20.0, max(0.5, self._budget_s / 20))
        self._say('Running the config as it is, to see where its time goes.')
        first = self._run({}, seconds, None)
        if first.error:
            raise (InputError if first.bad_input else RunError)(first.error)
        self._steps, self._batch_size = first.value.steps, first.value.batch_size
        for line in diagnose(first.value.run).lines():
            self._say(line)
        changes = candidates(first.value, numerics)
        for index, change in enumerate(changes):
            share_s = (self._deadline - monotonic()) / (len(changes) - index)
            self._say(f'[{index + 1}/{len(changes)}] Trying {change.text}')
            self._try(change, 3 * seconds, monotonic() + share_s)
            if change.verdict == 'kept':
                self.kept.update(change.options)
        return changes

    def _try(self, change: Change, seconds: float, until: float) -> None:
        round_s = 0.0
        for number in range(MAX_ROUNDS):
            began = monotonic()
            if change.settled or began + round_s > (self._deadline if number < 2 else until):
                return
            times = {}
            for changed in (number % 2 == 1, number % 2 == 0):  # each goes first in turn
                options = {**self.kept, **change.options} if changed else self.kept
                outcome = self._run(options, seconds, max(1.0, self._deadline - monotonic()))
                if outcome.error:
                    change.error = outcome.error if monotonic() < self._deadline else None
                    return
                times[changed] = outcome.value.step_s * self._batch_size / outcome.value.batch_size
            change.before_s.append(times[False])
            change.after_s.append(times[True])
            round_s = monotonic() - began
            self._say(
                f'  round {number + 1}: {times[False] * 1e3:.1f} ms a '
                f'step, then {times[True] * 1e3:.1f} ms'
            )


def tuned_config(path: str, overrides: Sequence[str], kept: dict[str, Any], output: Path) -> str:
    """Inherits the user's config. It repeats their overrides, since the trials ran with them."""
    base = copy_tree(load_config(path))
    tuned = copy_tree(load_config(path, overrides) if overrides else base)
    for key, value in kept.items():
        put(tuned, key.split('.'), value)
    relative = os.path.relpath(Path(path).resolve(), output.resolve().parent)
    text = to_python({'_base_': relative, **_changed(base, tuned)})
    if not loads_back(text):
        options = shlex.join([*overrides, *(f'{key}={value}' for key, value in kept.items())])
        raise RunError(
            f'{output} cannot be written, because a setting that changed holds a Python object. '
            f'Train with --cfg-options {options}'
        )
    return f'{HEADER}\n{text}'


def _changed(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """What a config that inherits `old` must say to become `new`."""
    changed = {}
    for key, value in new.items():
        # Compared as text: a lambda differs from itself in each load, and a tensor has no `==`
        # that gives one answer.
        if key in old and to_python({key: old[key]}) == to_python({key: value}):
            continue
        if key not in old or not isinstance(value, dict):
            changed[key] = value
        elif isinstance(old[key], dict) and old[key].keys() <= value.keys():
            changed[key] = _changed(old[key], value)
        else:
            changed[key] = {'_delete_': True, **value}
    return changed
