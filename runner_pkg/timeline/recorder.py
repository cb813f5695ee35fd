"""The clock. At every instant exactly one line is running, so the lines add up to wall time."""

import gc
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Any

Totals = dict[str, float]
HOOK = 'hook:'


class Line:
    """One account of time. Lines that share a `name` are reported as one.

    `label` names it in traces and messages. A `light` line is bookkeeping of ours that launches
    no device work.
    """

    __slots__ = ('label', 'light', 'name', 'seconds')

    def __init__(self, name: str, label: str, light: bool) -> None:
        self.name, self.label, self.light = name, label, light
        self.seconds = 0.0


class Timeline:
    def __init__(self, clock: Callable[[], float] = perf_counter) -> None:
        self.clock = clock
        self.lines: dict[str, Line] = {}
        self.startup = self.line('startup')
        self.loader_start = self.line('loader_start')
        self.data_wait = self.line('data_wait')
        self.forward = self.line('forward')
        self.backward = self.line('backward')
        self.optimizer = self.line('optimizer')
        self.validation = self.line('validation')
        self.checkpoint = self.line('checkpoint')
        self.garbage = self.line('garbage_collection')
        self.ranks = self.line('waiting_for_ranks')
        self.profiling = self.line('profiling')
        self.other = self.line('other', light=True)
        self.idle = Line('idle', 'idle', light=True)  # between two runs; not reported

        self.current = self.startup
        self.since = clock()
        self.taps: list[Callable[[Line], None]] = []
        self.steps = 0
        self.garbage_by_line: Totals = {}
        self.longest_collection_s = 0.0
        self.profilers = 0
        self._profiled: Totals = {}
        self._profiled_steps = 0
        self._profiled_from: tuple[Totals, int] = ({}, 0)
        self._collecting_since = 0.0
        self._thread = threading.get_ident()

    def line(self, name: str, label: str | None = None, *, light: bool = False) -> Line:
        label = label or name
        if label not in self.lines:
            self.lines[label] = Line(name, label, light)
        return self.lines[label]

    def switch(self, line: Line) -> Line:
        """Bill the time since the last switch, start `line`, and return the one it replaces."""
        now = self.clock()
        previous = self.current
        previous.seconds += now - self.since
        self.since = now
        self.current = line
        if self.taps:
            for tap in self.taps:
                tap(line)
        return previous

    @contextmanager
    def billing(self, line: Line) -> Iterator[None]:
        """After an error `line` stays current, which lets the runner say where it happened."""
        previous = self.switch(line)
        yield
        self.switch(previous)

    def compute_s(self) -> float:
        return self.forward.seconds + self.backward.seconds + self.optimizer.seconds

    def totals(self) -> Totals:
        """Seconds so far for each line that has run."""
        running, elapsed = self.current, self.clock() - self.since
        totals: Totals = {}
        for line in list(self.lines.values()):
            seconds = line.seconds + elapsed if line is running else line.seconds
            if seconds:
                totals[line.name] = totals.get(line.name, 0.0) + seconds
        return totals

    def set_profiled(self, on: bool) -> None:
        """Mark the start or the end of a stretch that a profiler slows down."""
        if on and not self.profilers:
            self._profiled_from = (self.totals(), self.steps)
        elif not on and self.profilers == 1:
            self._profiled, self._profiled_steps = self.profiled()
        self.profilers = max(0, self.profilers + (1 if on else -1))

    def profiled(self) -> tuple[Totals, int]:
        """The seconds and the steps that ran under a profiler."""
        if not self.profilers:
            return self._profiled, self._profiled_steps
        totals, steps = self._profiled_from
        running = minus(self.totals(), totals)
        merged = {name: seconds + self._profiled.get(name, 0) for name, seconds in running.items()}
        return merged, self._profiled_steps + self.steps - steps

    @contextmanager
    def watching_garbage(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        gc.callbacks.append(self._on_collection)
        try:
            yield
        finally:
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, info: dict[str, Any]) -> None:
        if phase == 'start':
            self._collecting_since = self.clock()
        elif threading.get_ident() == self._thread:
            # A collection can begin inside `switch`, so this moves time and does not switch.
            seconds = self.clock() - self._collecting_since
            line = self.current
            line.seconds -= seconds
            self.garbage.seconds += seconds
            self.longest_collection_s = max(self.longest_collection_s, seconds)
            self.garbage_by_line[line.name] = self.garbage_by_line.get(line.name, 0.0) + seconds


def minus(totals: Mapping[str, float], earlier: Mapping[str, float]) -> Totals:
    return {name: max(0.0, seconds - earlier.get(name, 0.0)) for name, seconds in totals.items()}
