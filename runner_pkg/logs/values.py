"""The numbers that logging hooks show, read from the message hub of either runner."""

import math
import resource
import sys
from collections.abc import Mapping
from typing import Any

import torch

from runner_pkg.distributed.comm import mean_over_ranks
from runner_pkg.hooks.base import RunnerLike

_ACCELERATOR = torch.cuda.is_available()


def train_values(runner: RunnerLike, steps: int, *, all_ranks: bool = True) -> dict[str, float]:
    """Means over the last `steps` steps of each `train/` scalar; the newest learning rate.

    With `all_ranks`, they are means over ranks too, and every rank must call this at the same
    step. It reads from the device, so call it once for each log window.
    """
    values = {}
    for key, history in runner.message_hub.log_scalars.items():
        if key.startswith('train/') and history:
            latest = key.endswith(('lr', 'momentum'))
            values[key[6:]] = float(history.current() if latest else history.mean(steps))
    if all_ranks and runner.world_size > 1:
        values = mean_over_ranks(values)
    return values


def scalars_of(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """The metrics that are single numbers."""
    return {
        key: float(value if isinstance(value, int | float) else value.item())
        for key, value in (metrics or {}).items()
        if isinstance(value, int | float) or math.prod(getattr(value, 'shape', [0])) == 1
    }


def peak_memory_mb() -> float:
    """The most memory used so far: the GPU's if one is in use, else this process's."""
    if _ACCELERATOR and torch.cuda.max_memory_allocated():
        return torch.cuda.max_memory_allocated() / 2**20
    unit_bytes = 1 if sys.platform == 'darwin' else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 2**20
