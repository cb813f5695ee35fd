"""Timing the model and the loader apart."""

import copy
import tempfile
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from statistics import fmean, pstdev
from time import perf_counter
from typing import Any

import torch

from runner_pkg.cli.trials.sandbox import PROFILERS, sandboxed, trial_runner
from runner_pkg.config.text import RunConfig
from runner_pkg.data.batches import length_of
from runner_pkg.distributed.device import Device
from runner_pkg.distributed.wrappers import unwrap
from runner_pkg.errors import InputError
from runner_pkg.loops.preparation import apply_memory_options, initialise
from runner_pkg.runner import Runner
from runner_pkg.timer import Phase

FORMAT = 1
NAMES = ('test_fw_time', 'train_fw_time', 'train_bw_time', 'train_fw_bw_time', 'train_loader_time')


def _endless(loader: Any) -> Generator[Any, None, None]:
    while True:
        empty = True
        for batch in loader:
            empty = False
            yield batch
        if empty:
            raise InputError('A loader gives no batch, so there is nothing to time.')


def _repeat(
    work: Callable[[], Any], sync: Callable[[], None], warmup: int, count: int
) -> list[float]:
    times = []
    for _ in range(warmup + count):
        sync()
        began = perf_counter()
        work()
        sync()
        times.append(perf_counter() - began)
    return times[warmup:]


def _time_training(
    runner: Runner, batch: Any, sync: Callable[[], None], warmup: int, count: int
) -> tuple[Sequence[float], Sequence[float]]:
    """Forward and backward inside the model's own step. The optimizer's time is in neither."""
    timeline = runner.timeline

    def synced_clock() -> float:
        sync()
        return perf_counter()

    def spent(phase: Phase) -> float:
        seconds, phase.seconds = phase.seconds, 0.0
        return seconds

    timeline.clock, rows = synced_clock, []
    runner.train_module.note_modes()
    runner.train_module.set_training()
    with runner.step.training():
        for _ in range(warmup + count):
            fresh = copy.deepcopy(batch)  # a data preprocessor may change it in place
            outer = timeline.switch(timeline.forward)
            runner.step.train(fresh)
            timeline.switch(outer)
            rows.append((spent(timeline.forward), spent(timeline.backward)))
    forward, backward = zip(*rows[warmup:], strict=True)
    return forward, backward


def measure(cfg: RunConfig, warmup: int, count: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix='runner_pkg_time_') as folder:
        trial = sandboxed(cfg, Path(folder), without=PROFILERS)
        trial.log_level = 'ERROR'
        runner = trial_runner(trial)
        if runner.train_loop is None or runner.optim_wrapper is None:
            raise InputError(
                f'{cfg.filename}: timing needs train_dataloader, train_cfg and optim_wrapper.'
            )
        initialise(unwrap(runner.model))
        apply_memory_options(unwrap(runner.model), runner.cfg)
        runner.message_hub.update_info_dict(
            {'iter': 0, 'epoch': 0, 'max_iters': runner.max_iters, 'max_epochs': runner.max_epochs}
        )
        device = Device(runner.device)
        batches = _endless(runner.train_dataloader)
        batch = next(batches)
        # Batches that workers made ahead must be used up before the loader's pace shows.
        ahead = getattr(runner.train_dataloader, 'num_workers', 0) * (
            getattr(runner.train_dataloader, 'prefetch_factor', 0) or 0
        )
        loader = _repeat(lambda: next(batches), lambda: None, warmup + ahead, count)
        batches.close()  # which stops its workers
        forward, backward = _time_training(runner, batch, device.synchronize, warmup, count)
        evaluation = runner.val_loop or runner.train_loop
        sample = next(_endless(evaluation.dataloader))
        runner.model.eval()
        with torch.no_grad():
            test = _repeat(
                lambda: runner.step.evaluate(sample, 'val', samples_wanted=False),
                device.synchronize,
                warmup,
                count,
            )
    both = [a + b for a, b in zip(forward, backward, strict=True)]
    result: dict[str, Any] = {'format': FORMAT, 'device': str(runner.device), 'steps': count}
    result.update(spread={}, per_epoch={})
    for name, times in zip(NAMES, (test, forward, backward, both, loader), strict=True):
        length = length_of(evaluation.dataloader if name == NAMES[0] else runner.train_dataloader)
        # With no backward seen, the model calls it itself, and only the sum is known.
        known = any(backward) or name not in ('train_fw_time', 'train_bw_time')
        result[name] = fmean(times) if known else None
        result['spread'][name] = pstdev(times) if known else None
        result['per_epoch'][name] = fmean(times) * length if known and length else None
    result['loader_overhead'] = max(0.0, fmean(loader) - fmean(both)) / fmean(both)
    return result
