"""The numbers that hooks log or judge, read from the message hub of either runner."""

from collections.abc import Mapping
from typing import Any

from mmengine.logging import MessageHub

from runner_pkg.distributed import comm
from runner_pkg.logs.history import is_scalar
from runner_pkg.logs.names import is_rate


def train_values(hub: MessageHub, steps: int, *, all_ranks: bool = True) -> dict[str, float]:
    """Means over the last `steps` steps of each `train/` scalar; the newest learning rate.

    With `all_ranks`, they are means over ranks too, and every rank must call this at the same
    step. It reads from the device, so call it once for each log window.
    """
    values = {}
    for key, history in hub.log_scalars.items():
        if key.startswith('train/') and history:
            name = key.removeprefix('train/')
            values[name] = float(history.current() if is_rate(name) else history.mean(steps))
    if all_ranks and comm.world_size() > 1:
        values = comm.mean_over_ranks(values)
    return values


def scalars_of(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """The metrics that are single numbers."""
    return {
        key: float(value if isinstance(value, int | float) else value.item())
        for key, value in (metrics or {}).items()
        if is_scalar(value)
    }
