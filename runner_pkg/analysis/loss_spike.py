"""Finding the step at which a loss left its course for good."""

import math
from collections.abc import Mapping
from itertools import takewhile
from statistics import median

_LOOKS_BACK = 20  # the steps before a step that say what is usual for it
_SPREADS = 6  # how far above the usual a rise must begin, in robust standard deviations
_FEW = 5  # fewer steps than this say little about what is usual
_LEAP = 1000  # a step that multiplies the loss by this is sudden, whatever came before
TIMES_USUAL = 20


def loss_spike_in(losses: Mapping[int, float]) -> int | None:
    """The first step that tops all its recent ones by far, after which the loss stays up and ends
    at `TIMES_USUAL` times what it was. Values that are not finite are left out."""
    steps = [step for step in sorted(losses) if math.isfinite(losses[step])]
    values = [losses[step] for step in steps]
    if not values:
        return None
    peak = max(values[-_FEW:])
    for place in range(1, len(values)):
        recent = values[max(0, place - _LOOKS_BACK) : place]
        if values[place] <= max(recent):
            continue
        # The first few values say little about what is usual, so there the rise must go on.
        ahead = values[place : place + _FEW]
        is_level = len(ahead) == _FEW and median(ahead[2:]) < 3 * max(ahead[:2])
        if place < _FEW and is_level and ahead[0] < _LEAP * max(recent):
            continue
        usual = median(recent)
        spread = 1.5 * median(abs(each - usual) for each in recent)
        limit = usual + max(_SPREADS * spread, abs(usual))
        scale = max(abs(usual), spread, max(recent) / 4)
        far = usual + TIMES_USUAL * scale
        if values[place] > limit and peak > far and _leads_up(values[place:], limit, far):
            return steps[place]
    return None


def _leads_up(values: list[float], limit: float, far: float) -> bool:
    """Whether they rise to `far` and stay up. A little noise before a sudden leap does not."""
    rise = list(takewhile(lambda each: each <= far, values))
    if rise and (min(rise) <= limit or values[len(rise)] > _LEAP * max(rise)):
        return False
    return sum(each > limit for each in values) >= 0.9 * len(values)
