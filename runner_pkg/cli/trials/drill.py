"""Proving exact resume on a user's config: a straight run, and one that keeps being killed."""

import os
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from runner_pkg.cli.trials.processes import Trial
from runner_pkg.cli.trials.sandbox import PROFILERS, StopAt, sandboxed, shorten, trial_runner
from runner_pkg.config.load import load_config
from runner_pkg.data.batches import digest_of
from runner_pkg.errors import InputError, RunError
from runner_pkg.hooks.base import Hook
from runner_pkg.runner import Runner
from runner_pkg.state.plain import Flattener

SAVE_EVERY = 2


def fingerprints(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """A digest of each tensor and plain value, under its path."""
    value = vars(value) if hasattr(value, 'to_dict') and hasattr(value, '__dict__') else value
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from fingerprints(item, f'{path}.{key}')
        return
    plain = Flattener()(value)
    plain = plain['data'] if isinstance(plain, dict) else plain
    if isinstance(plain, torch.Tensor):
        yield path, digest_of(plain)
    elif isinstance(plain, int | float | str):
        yield path, repr(plain)


class StepRecorder(Hook):
    """Writes down each step, and kills the process after step `kill_at`."""

    priority = 'LOWEST'

    def __init__(self, folder: Path, kill_at: int | None) -> None:
        self._folder, self._kill_at = folder, kill_at

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._seen = dict(fingerprints(data_batch, 'batch'))
        self._seen.update(fingerprints(runner.optim_wrapper.get_lr(), 'learning rate'))

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._seen.update(fingerprints(outputs, 'output'))
        self._seen.update(fingerprints(runner.model.state_dict(), 'weights'))
        if isinstance(loss := getattr(runner, 'loss', None), torch.nn.Module):
            self._seen.update(fingerprints(loss.state_dict(), 'loss'))
        self._seen.update(fingerprints(runner.optim_wrapper.state_dict(), 'optimizer'))
        torch.save(self._seen, self._folder / f'{runner.iter + 1}.step')
        if runner.iter + 1 == self._kill_at:
            os.killpg(0, signal.SIGKILL)


def _attempt(
    path: str, overrides: Sequence[str], folder: Path, steps: int, kill_at: int | None
) -> int:
    cfg = sandboxed(
        load_config(path, overrides), folder, (*PROFILERS, 'CheckpointHook', 'ExportHook')
    )
    saving = {'type': 'runner_pkg.CheckpointHook', 'by_epoch': False, 'interval': SAVE_EVERY}
    saving.update(max_keep_ckpts=1, background=False)
    cfg.default_hooks = {**(cfg.get('default_hooks') or {}), 'checkpoint': saving}
    randomness = cfg.get('randomness') or {}
    cfg.randomness = {**randomness, 'seed': randomness.get('seed') or 0}
    cfg.resume = 'auto'
    runner = trial_runner(cfg)
    shorten(runner, max(2, steps * 5 // 12), val_batches=2)
    runner.register_hook(StepRecorder(folder, kill_at))
    runner.register_hook(StopAt(steps, 'the drill is over'))
    runner.train()
    return runner.iter


def first_difference(straight: Path, killed: Path, steps: int) -> str | None:
    for step in range(1, steps + 1):
        if not (killed / f'{step}.step').exists():
            return f'step {step} never ran'
        expected, found = (torch.load(folder / f'{step}.step') for folder in (straight, killed))
        for key in {**expected, **found}:
            if expected.get(key) != found.get(key):
                return f'{key}, at step {step}'
    return None


def drill(
    path: str, overrides: Sequence[str], steps: int, kills: int, say: Callable[[str], None]
) -> bool:
    with tempfile.TemporaryDirectory(prefix='runner_pkg_drill_') as root:

        def attempt(name: str, kill_at: int | None = None) -> int:
            folder = Path(root, name)
            folder.mkdir(exist_ok=True)
            outcome = Trial(
                folder / 'output', _attempt, path, overrides, folder, steps, kill_at
            ).result()
            if outcome.bad_input:
                raise InputError(outcome.error)
            if outcome.error and not (kill_at and outcome.status == -signal.SIGKILL):
                tail = (folder / 'output').read_text(errors='replace').splitlines()[-15:]
                raise RunError('\n'.join([f'The {name} run failed: {outcome.error}', *tail]))
            return int(outcome.value or 0)

        steps_run = attempt('straight')
        say(f'A straight run of {steps_run} steps is done.')
        moments = {max(1, round(steps_run * (k + 1) / (kills + 1))) for k in range(kills)}
        for kill_at in sorted(moments):
            attempt('killed', kill_at)
            say(f'Killed after step {kill_at}; resuming.')
        attempt('killed')
        difference = first_difference(Path(root, 'straight'), Path(root, 'killed'), steps_run)
        if difference is None:
            say(
                f'Bit-equal: batches, losses, weights and optimizer match at all {steps_run} steps.'
            )
            return True
        say(f'NOT bit-equal. The first thing that differs: {difference}.')
        log = Path(root, 'killed', 'output').read_text(errors='replace').splitlines()
        for line in [line for line in log if 'bit-exact' in line][:1]:
            say(line.partition('WARNING: ')[2])
        attempt('again')
        if first_difference(Path(root, 'straight'), Path(root, 'again'), steps_run):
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
