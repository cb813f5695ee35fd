"""Where a run stands."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Position:
    """A step boundary. `batch` counts the batches consumed in the unfinished epoch."""

    epoch: int = 0
    iter: int = 0
    batch: int = 0
    val_due: bool = False
    stopped: bool = False
