"""How much faster one training is than another, from runs that take turns."""

import math
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

from runner_pkg.analysis.noise import STUDENT_T
from runner_pkg.cli.harness.runs import Harness, Job, TrialFailed

LEAST_NOISE = 0.02  # a few runs in a row can agree by chance


@dataclass
class Timing:
    """Each has a step's seconds for each round."""

    before_s: list[float] = field(default_factory=list)
    after_s: list[float] = field(default_factory=list)

    @property
    def rounds(self) -> int:
        return len(self.after_s)

    @property
    def speedup(self) -> float | None:
        if not self.rounds:
            return None
        return math.exp(fmean(map(math.log, self.before_s)) - fmean(map(math.log, self.after_s)))

    @property
    def noise(self) -> float | None:
        """Half the 95% interval of the speed-up's logarithm, and so about a share of it."""
        if self.rounds < 2:
            return None
        spreads = (stdev(map(math.log, each)) for each in (self.before_s, self.after_s))
        half = STUDENT_T[2 * self.rounds - 2] * math.hypot(*spreads) / math.sqrt(self.rounds)
        return max(half, LEAST_NOISE)

    @property
    def range(self) -> tuple[float, float] | None:
        if self.speedup is None or self.noise is None:
            return None
        return self.speedup / math.exp(self.noise), self.speedup * math.exp(self.noise)

    def add_round(self, harness: Harness, before: Job, after: Job, **plan: Any) -> None:
        """Each goes first in turn. With another batch size, times are for as many samples."""
        jobs, seen = [('A', before), ('B', after)], {}
        for name, job in reversed(jobs) if self.rounds % 2 else jobs:
            seen[name] = harness.run(name, job, **plan).observed
        one, other = seen['A'], seen['B']
        if not (one.step_s and other.step_s):
            raise TrialFailed('Timing', 'it takes two steps or more', [])
        self.before_s.append(one.step_s)
        self.after_s.append(other.step_s * one.samples_per_step / other.samples_per_step)
