"""`--smoke`: a few steps, one validation, one save and one resume."""

import tempfile
from pathlib import Path

from runner_pkg.config.text import RunConfig
from runner_pkg.trials.sandbox import PROFILERS, StopAt, sandboxed, shorten, trial_runner

STEPS = 3


def smoke(cfg: RunConfig) -> None:
    with tempfile.TemporaryDirectory(prefix='runner_pkg_smoke_') as folder:
        trial = sandboxed(cfg, Path(folder))
        trial_runner(trial)  # so that the profiler hooks, left out below, are built once too
        trial = sandboxed(trial, Path(folder), without=PROFILERS)
        trial.probes = False
        steps = 0
        for stop_at in (STEPS + 1, STEPS + 2):
            runner = trial_runner(trial)
            shorten(runner, STEPS, val_batches=2)
            runner.register_hook(StopAt(stop_at, 'the rehearsal is over', save=not steps))
            with runner.logger.file_only():  # warnings and errors still show
                runner.train()
            steps, trial.resume = runner.iter, 'auto'
        if runner.test_loop is not None:
            for each in getattr(runner.test_loop, 'sets', ()):
                each.stream.limit = 2
            with runner.logger.file_only():
                runner.test()
    loops = {'a validation': runner.val_loop, 'a test': runner.test_loop}
    parts = [name for name, loop in loops.items() if loop is not None]
    if runner.rank == 0:
        print(f'Smoke test passed: {", ".join([f"{steps} steps", *parts])}, a save and a resume.')
