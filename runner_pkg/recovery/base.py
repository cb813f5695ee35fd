"""What the hooks of this package share."""

import math
from pathlib import Path
from typing import TypeVar

from runner_pkg.hooks.base import Hook
from runner_pkg.logs.journal import losses_in
from runner_pkg.logs.run_info import RunInfo
from runner_pkg.runner import Runner

Found = TypeVar('Found', bound=Hook)


class RecoveryHook(Hook):
    """As one of `custom_hooks` it runs where the built-in one would, and is timed as that is."""

    priority = 'HIGHEST'
    timeline_phase = 'other'
    replayed = False


def find_hook(runner: Runner, kind: type[Found]) -> Found | None:
    every = (*runner.builtin_hooks, *runner.hooks)
    return next((hook for hook in every if isinstance(hook, kind)), None)


def losses_so_far(runner: Runner, *, before: float = math.inf) -> dict[int, float]:
    """By step, from the journals of this run and of those that it continues. Rank 0 has them."""
    if runner.rank:
        return {}
    folder = Path(runner.log_dir)
    losses = losses_in((RunInfo.read(folder) or RunInfo()).lineage(folder))
    return {step: loss for step, loss in losses.items() if step < before}
