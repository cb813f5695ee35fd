"""Proving exact resume on a user's config: a straight run, and one that keeps being killed."""

import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from runner_pkg.cli.harness.plan import OUTPUT, Plan
from runner_pkg.cli.harness.runs import Finished, TrialFailed, open_harness
from runner_pkg.cli.harness.tape import Tape, fields_of
from runner_pkg.cli.trials.processes import Outcome, Trial
from runner_pkg.cli.trials.sandbox import PROFILERS, StopAt, sandboxed, shorten, trial_runner
from runner_pkg.config.load import load_config
from runner_pkg.data.batches import digest_of
from runner_pkg.errors import InputError
from runner_pkg.hooks.base import Hook
from runner_pkg.runner import Runner

SAVE_EVERY = 2


class StepRecorder(Hook):
    """Records each step or compares it, and kills the process after step `kill_at`."""

    priority = 'LOWEST'

    def __init__(self, plan: Plan, kill_at: int | None) -> None:
        self._plan, self._kill_at = plan, kill_at

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        rates = runner.optim_wrapper.get_lr()
        _exchange(
            Tape(self._plan),
            runner.iter + 1,
            'before',
            {'batch': data_batch, 'learning rate': rates},
        )

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        parts = {'output': outputs, 'weights': runner.model.state_dict()}
        if isinstance(loss := getattr(runner, 'loss', None), torch.nn.Module):
            parts['loss'] = loss.state_dict()
        parts['optimizer'] = runner.optim_wrapper.state_dict()
        _exchange(Tape(self._plan), runner.iter + 1, 'after', parts)
        if runner.iter + 1 == self._kill_at:
            os.killpg(0, signal.SIGKILL)


def _exchange(tape: Tape, step: int, moment: str, parts: dict[str, Any]) -> None:
    """Nothing may differ at all, so digests do."""
    mine = {
        path: digest_of(value) if torch.is_tensor(value) else value
        for name, part in parts.items()
        for path, value in fields_of(part, name)
    }
    if (recorded := tape.exchange(f'{step}.{moment}', mine)) is not None:
        tape.compare(step, moment, recorded, mine)


@dataclass(frozen=True)
class _Job:
    path: str
    overrides: Sequence[str]
    kill_at: int | None = None

    def run(self, plan: Plan, timeout_s: float | None) -> Outcome:
        return Trial(plan.path(OUTPUT), _attempt, self, plan).result(timeout_s)


def _attempt(job: _Job, plan: Plan) -> int:
    assert plan.steps
    without = (*PROFILERS, 'CheckpointHook', 'ExportHook')
    cfg = sandboxed(load_config(job.path, job.overrides), Path(plan.folder), without)
    saving = {'type': 'runner_pkg.CheckpointHook', 'by_epoch': False, 'interval': SAVE_EVERY}
    saving.update(max_keep_ckpts=1, background=False)
    cfg.default_hooks = {**(cfg.get('default_hooks') or {}), 'checkpoint': saving}
    randomness = cfg.get('randomness') or {}
    cfg.randomness = {**randomness, 'seed': randomness.get('seed') or 0}
    cfg.resume = 'auto'
    runner = trial_runner(cfg)
    shorten(runner, max(2, plan.steps * 5 // 12), val_batches=2)
    runner.register_hook(StepRecorder(plan, job.kill_at))
    runner.register_hook(StopAt(plan.steps, 'the drill is over'))
    runner.train()
    return runner.iter


def _first_difference(straight: Finished, other: Finished) -> str | None:
    if gap := min(other.gaps, key=lambda each: each.step, default=None):
        return f'{gap.name}, at step {gap.step}'
    if other.outcome.value < straight.outcome.value:
        return f'step {other.outcome.value + 1} never ran'
    return None


def drill(
    path: str, overrides: Sequence[str], steps: int, kills: int, say: Callable[[str], None]
) -> bool:
    with open_harness() as harness:

        def attempt(
            name: str, folder: Path | None = None, kill_at: int | None = None, **plan: Any
        ) -> Finished:
            done = harness.attempt(_Job(path, overrides, kill_at), folder, steps=steps, **plan)
            if done.outcome.bad_input:
                raise InputError(done.outcome.error)
            if done.outcome.error and not (kill_at and done.outcome.status == -signal.SIGKILL):
                raise TrialFailed(f'The {name} run', done.outcome.error, done.last_lines())
            return done

        straight = attempt('straight', records=True)
        steps_run, follows, folder = straight.outcome.value, str(straight.folder), None
        say(f'A straight run of {steps_run} steps is done.')
        moments = {max(1, round(steps_run * (k + 1) / (kills + 1))) for k in range(kills)}
        for kill_at in sorted(moments):
            folder = attempt('killed', folder, kill_at, follows=follows).folder
            say(f'Killed after step {kill_at}; resuming.')
        killed = attempt('killed', folder, follows=follows)
        if (difference := _first_difference(straight, killed)) is None:
            say(
                f'Bit-equal: batches, losses, weights and optimizer match at all {steps_run} steps.'
            )
            return True
        say(f'NOT bit-equal. The first thing that differs: {difference}.')
        for line in [line for line in killed.last_lines(0) if 'bit-exact' in line][:1]:
            say(line.partition('WARNING: ')[2])
        if _first_difference(straight, attempt('second straight', follows=follows)):
            say(
                'Two straight runs differ too, so the cause is not the resume. Look for a '
                'generator with no seed, or set randomness.deterministic=True.'
            )
        else:
            say(
                'Look for state that a checkpoint lacks: a hook with no state_dict(), a global '
                'variable, a closure or an iterator.'
            )
        return False
