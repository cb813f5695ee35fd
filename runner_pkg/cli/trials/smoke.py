"""`--smoke`: a few steps, one validation, one save and one resume."""

import gc
import tempfile
from pathlib import Path

from runner_pkg.cli.trials.mistakes import LossChecks
from runner_pkg.cli.trials.overlap import overlap_warning
from runner_pkg.cli.trials.sandbox import PROFILERS, StopAt, sandboxed, shorten, trial_runner
from runner_pkg.config.text import RunConfig
from runner_pkg.runner import Runner

STEPS = 3


def smoke(cfg: RunConfig) -> None:
    with tempfile.TemporaryDirectory(prefix='runner_pkg_smoke_') as folder:
        trial = sandboxed(cfg, Path(folder))
        _fresh_runner(trial)  # so that the profiler hooks, left out below, are built once too
        trial = sandboxed(trial, Path(folder), without=PROFILERS)
        trial.probes = False
        _rehearse(_with_loss_checks(_fresh_runner(trial)), STEPS + 1, save=True)
        trial.resume = 'auto'
        runner = _fresh_runner(trial)
        _rehearse(runner, STEPS + 2, save=False)
        _warn_of_overlap(runner)
        if runner.test_loop is not None:
            for each in getattr(runner.test_loop, 'sets', ()):
                each.loader.limit = 2
            with runner.logger.file_only():
                runner.test()
    loops = {'a validation': runner.val_loop, 'a test': runner.test_loop}
    parts = [f'{runner.iter} steps', *(name for name, loop in loops.items() if loop is not None)]
    if runner.rank == 0:
        print(f'Smoke test passed: {", ".join(parts)}, a save and a resume.')


def _fresh_runner(trial: RunConfig) -> Runner:
    """The device may have no room for two models, and a Runner's parts refer to each other."""
    gc.collect()
    return trial_runner(trial)


def _with_loss_checks(runner: Runner) -> Runner:
    is_compiled = bool(runner.cfg.get('compile'))  # which would trace the watch itself
    runner.register_hook(LossChecks(runner.train_module, watches_calls=not is_compiled))
    return runner


def _warn_of_overlap(runner: Runner) -> None:
    train = getattr(runner.train_dataloader, 'dataset', None)
    for each in getattr(runner.val_loop, 'sets', ()) if runner.rank == 0 else ():
        if warning := overlap_warning(train, getattr(each.loader.dataloader, 'dataset', None)):
            runner.logger.warning(each.prefix + warning)


def _rehearse(runner: Runner, steps: int, *, save: bool) -> None:
    shorten(runner, STEPS, val_batches=2)
    runner.register_hook(StopAt(steps, 'the rehearsal is over', save=save))
    with runner.logger.file_only():  # warnings and errors still show
        runner.train()
