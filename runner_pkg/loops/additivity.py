"""Whether a loss can be put together from those of a batch's pieces, as a few samples show."""

import math
from collections.abc import Callable
from typing import Any, Literal

from runner_pkg.compat.modules import TorchDispatchMode
from runner_pkg.loops.accumulation import Weight

Kind = Literal['mean', 'sum', 'neither']
SAMPLES = 4
_NOISE = ('rand', 'randn', 'randint', 'normal', 'uniform', 'bernoulli', 'exponential')


class SameNoise(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Every random number is the same, so a sample gets the same noise alone and among others."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__.removesuffix('_like').rstrip('_') in _NOISE:
            result.fill_(0.5 if result.is_floating_point() else 1)
        return result


def kind_of_loss(
    loss_of: Callable[[list[int]], tuple[float, Weight]], count: int, tolerance: float
) -> Kind:
    """`loss_of` gives the loss of some rows, and what it is taken to be a mean over.

    A loss that does not repeat shows nothing, and is taken for a mean.
    """
    rows = list(range(min(count, SAMPLES)))
    whole, singles = loss_of(rows)[0], [loss_of([row]) for row in rows]
    counted = [(loss, float(weight)) for loss, weight in singles if weight]
    if not counted or not math.isfinite(whole) or loss_of(rows)[0] != whole:
        return 'mean'
    mean = sum(loss * weight for loss, weight in counted) / sum(weight for _, weight in counted)
    if math.isclose(
        whole, mean, rel_tol=tolerance, abs_tol=tolerance * max(abs(loss) for loss, _ in counted)
    ):
        return 'mean'
    if math.isclose(whole, sum(loss for loss, _ in counted), rel_tol=tolerance):
        return 'sum'
    return 'neither'
