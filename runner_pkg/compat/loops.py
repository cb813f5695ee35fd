"""mmengine's training loops, from which other packages derive theirs."""

from typing import Any

from mmengine.runner import BaseLoop

from runner_pkg.compat.stock_runner import alias


def set_progress(loop: BaseLoop, epoch: int, step: int) -> None:
    loop._epoch, loop._iter = epoch, step


class StockLoopNames:
    """Hooks in public projects read and set these private names of mmengine's loops."""

    _epoch, _iter, _runner = alias('epoch'), alias('iter'), alias('runner')
    _max_epochs, _max_iters = alias('max_epochs'), alias('max_iters')


def loader_in(iterator: object) -> Any:
    """Of mmengine's endless iterator over a loader. None if it is of another kind."""
    return getattr(iterator, '_dataloader', None)


def has_opened_its_loader(iterator: object) -> bool:
    """mmengine's does so when it is made, and its fork's at the first batch."""
    return getattr(iterator, '_iterator', None) is not None
