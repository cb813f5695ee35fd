"""mmengine's training loops, from which other packages derive theirs."""

from mmengine.runner import BaseLoop


def set_progress(loop: BaseLoop, epoch: int, step: int) -> None:
    loop._epoch, loop._iter = epoch, step
