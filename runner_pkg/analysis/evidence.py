"""The figures that rules reason from."""

from collections.abc import Mapping
from statistics import median_low
from typing import Any

from runner_pkg.analysis.finding import Finding
from runner_pkg.timeline.record import RankTimeline

WAITING = 'waiting_for_ranks'
# Work that one rank does for all, or that all must finish before any goes on.
SHARED = ('checkpoint', 'validation')
LEAST_SAVING_S = 0.05


def own_work(seconds: Mapping[str, float]) -> dict[str, float]:
    """The phases of one rank that no other rank decides."""
    return {name: s for name, s in seconds.items() if name not in (WAITING, *SHARED)}


class Evidence:
    """`steady` leaves out the first step, which is one-off. `train_s` is the whole, first included.

    With many ranks `steady` is what a typical rank spends. What one rank spends beyond that is the
    straggler rule's.
    """

    def __init__(self, ranks: list[RankTimeline]) -> None:
        self.ranks, self.first = ranks, ranks[0]
        self.facts = self.first.facts
        self.steps: int = self.first.steps - 1
        self.train_s: float = sum(self.first.train.values())
        self.on_cpu: bool = self.first.device == 'cpu'
        self.cores: float = self.facts.cores / self.facts.local_ranks
        self.steady: dict[str, float] = {}
        for name in dict.fromkeys(name for rank in ranks for name in rank.steady):
            each = [rank.steady.get(name, 0.0) for rank in ranks]
            self.steady[name] = max(each) if name in SHARED else median_low(each)

    def seconds(self, *names: str) -> float:
        """The steady time of these phases together."""
        return sum(self.steady.get(name, 0.0) for name in names)

    def finding(
        self,
        cause: str,
        where: str,
        spent_s: float,
        saving_s: tuple[float, float, float],
        summary: str,
        fix: str,
        options: Mapping[str, Any] | None = None,
    ) -> list[Finding]:
        """`saving_s` is the low, likely and high estimate. `summary` follows the share."""
        if saving_s[1] < LEAST_SAVING_S:
            return []
        low, likely, high = (
            self.train_s / max(self.train_s - s, 0.01 * self.train_s) for s in saving_s
        )
        share = min(1.0, spent_s / self.train_s)
        text = f'{share:.0%} of the time {summary}'
        return [Finding(cause, where, share, likely, (low, high), text, fix, dict(options or {}))]


def about(seconds: float, doubt: float = 0.1) -> tuple[float, float, float]:
    """A low, likely and high estimate of a saving of `seconds`."""
    return seconds * (1 - doubt), seconds, seconds * (1 + doubt / 4)
