"""Sets of moments in time, for measuring unions and overlaps."""

from dataclasses import dataclass

import numpy as np

from runner_pkg.analysis.traces.trace import Ints, Mask, Trace


@dataclass(frozen=True)
class Intervals:
    """Sorted intervals that do not overlap. Build them with `merged` or `covered_by`."""

    start_ns: Ints
    end_ns: Ints

    @property
    def total_us(self) -> float:
        return int((self.end_ns - self.start_ns).sum()) / 1000

    def hull(self) -> 'Intervals':
        """One interval from the first start to the last end."""
        return Intervals(self.start_ns[:1], self.end_ns[-1:])

    def total_before_ns(self, time_ns: Ints) -> Ints:
        """How much of the set lies before each of these moments."""
        whole = np.searchsorted(self.end_ns, time_ns, side='right')
        done_ns = np.append(0, np.cumsum(self.end_ns - self.start_ns))[whole]
        next_start_ns = np.append(self.start_ns, np.iinfo(np.int64).max)[whole]
        result: Ints = done_ns + time_ns - np.minimum(next_start_ns, time_ns)
        return result

    def within_ns(self, start_ns: Ints, end_ns: Ints) -> Ints:
        """How much of the set lies between each start and its end."""
        return self.total_before_ns(end_ns) - self.total_before_ns(start_ns)

    def __or__(self, other: 'Intervals') -> 'Intervals':
        return merged(
            np.append(self.start_ns, other.start_ns), np.append(self.end_ns, other.end_ns)
        )

    def __and__(self, other: 'Intervals') -> 'Intervals':
        return (self._gaps() | other._gaps())._gaps()

    def __sub__(self, other: 'Intervals') -> 'Intervals':
        return (self._gaps() | other)._gaps()

    def _gaps(self) -> 'Intervals':
        limits = np.iinfo(np.int64)
        start_ns = np.append(limits.min, self.end_ns)
        end_ns = np.append(self.start_ns, limits.max)
        return Intervals(start_ns[start_ns < end_ns], end_ns[start_ns < end_ns])


def merged(start_ns: Ints, end_ns: Ints) -> Intervals:
    if not len(start_ns):
        return Intervals(start_ns, end_ns)
    order = np.argsort(start_ns, kind='stable')
    start_ns, reach_ns = start_ns[order], np.maximum.accumulate(end_ns[order])
    gap = start_ns[1:] > reach_ns[:-1]
    return Intervals(start_ns[np.append(True, gap)], reach_ns[np.append(gap, True)])


def covered_by(trace: Trace, selected: Mask) -> Intervals:
    return merged(trace.start_ns[selected], trace.end_ns[selected])
