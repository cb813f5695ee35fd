"""When in a trace the process was taking fresh pages from the operating system.

On the CPU this can be a third of a step, and it falls on other operators in each run, as the
allocator happens to give memory back. A comparison of two traces must be able to leave it out.
"""

import threading
import time
from collections.abc import Callable
from functools import partial

from runner_pkg.analysis.traces.trace import FAULT_TIME, PAGE_FAULTS
from runner_pkg.profiling.trace_file import Export
from runner_pkg.unix import faults_and_system_s

GAP_S = 0.002


class PageFaultWatch:
    """A thread that reads the process's count of faults, from now until `collect`."""

    def __init__(self) -> None:
        self._counts: list[tuple[int, int]] = []  # each after its Unix time
        self._system_s = faults_and_system_s()[1]
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name='page faults', daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        counts = self._counts
        while True:
            count = faults_and_system_s()[0]
            if len(counts) > 1 and counts[-2][1] == count:  # only the ends of a flat stretch
                counts.pop()
            counts.append((time.time_ns(), count))
            if self._stop.wait(GAP_S):
                return

    def collect(self) -> Callable[[Export], None]:
        """It gives a function that adds a counter to the trace."""
        self._stop.set()
        self._thread.join()
        return partial(_add_counter, self._counts, faults_and_system_s()[1] - self._system_s)


def _add_counter(counts: list[tuple[int, int]], system_s: float, export: Export) -> None:
    """The kernel's time is known only in coarse ticks, so it is shared out by the faults."""
    first, last = counts[0][1], counts[-1][1]
    if export.steps and last > first:
        track = export.track_of(export.steps[0])
        for time_ns, count in counts:
            args = {FAULT_TIME: round(1e6 * system_s * (count - first) / (last - first))}
            export.add(time_ns, ph='C', name=PAGE_FAULTS, **track, args=args)
