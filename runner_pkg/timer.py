"""The clock. At every instant exactly one phase is running, so the phases add up to wall time."""

import gc
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from time import perf_counter

HOOK = 'hook:'
TICK_S = 0.25
_OF_A_STEP = ('loader_start', 'data_wait', 'to_device', 'forward', 'backward', 'optimizer')


@dataclass(slots=True, eq=False)
class Phase:
    """One account of time. Phases that share a `name` are reported as one.

    `label` names it in traces and messages. A `host_only` phase gives the device no work, so the
    device's clock records no event for it.
    """

    name: str
    label: str
    host_only: bool = False
    seconds: float = 0.0

    def when(self, done: int) -> str:
        """For a message. Steps are numbered from 1, and `done` of them are behind the loop."""
        if self.name in _OF_A_STEP or self.label.endswith(('_train_iter', '_update')):
            return f'at step {done + 1}'
        return f'after step {done}' if done else 'before the first step'


_Moment = tuple[float, Phase, int]  # the time, the phase and the thread
Listener = Callable[[Phase], None]
Totals = dict[str, float]  # seconds, by the name of a phase


class Timeline:
    # A step switches some 18 times, and slots are quicker to read than so large a dict.
    __slots__ = ('clock', 'current', 'since', 'listeners', '__dict__', '__weakref__')

    def __init__(self, clock: Callable[[], float] = perf_counter) -> None:
        self.clock = clock
        self.phases: dict[str, Phase] = {}
        self.startup = self.phase('startup')
        self.loader_start = self.phase('loader_start')
        self.data_wait = self.phase('data_wait')
        self.to_device = self.phase('to_device')
        self.forward = self.phase('forward')
        self.backward = self.phase('backward')
        self.optimizer = self.phase('optimizer')
        self.validation = self.phase('validation')
        self.checkpoint = self.phase('checkpoint')
        self.garbage = self.phase('garbage_collection')
        self.ranks = self.phase('waiting_for_ranks')
        self.profiling = self.phase('profiling')
        self.other = self.phase('other', host_only=True)
        self.idle = Phase('idle', 'idle', host_only=True)  # between two runs; not reported

        self.current = self.startup
        self.began = clock()
        self.since = self.began  # the last switch, which also serves as a cheap "now"
        self.failed_in = self.current  # the phase in which the last run's error was raised
        self.listeners: tuple[Listener, ...] = ()
        # The phases' true cost: by the device's clock, if the monitor has found a device.
        self.cost_totals: Callable[[], Totals] = self.totals
        self.steps = self.validations = self.saves = 0
        self.writer_cpu_s = 0.0  # of the thread that writes checkpoints
        self.garbage_by_phase: Totals = {}
        self.longest_collection_s = 0.0
        self._gc_starts, self._gc_stops = deque[_Moment](), deque[_Moment]()
        self.profilers = 0
        self._profiled: Totals = {}
        self._profiled_steps = 0
        self._profiled_from: tuple[Totals, int] = ({}, 0)
        self._thread = threading.get_ident()
        self.begin_ticks()

    def phase(self, name: str, label: str | None = None, *, host_only: bool = False) -> Phase:
        label = label or name
        if label not in self.phases:
            self.phases[label] = Phase(name, label, host_only)
        return self.phases[label]

    def switch(self, phase: Phase) -> Phase:
        """Count the time since the last switch, start `phase`, and return the one it replaces."""
        clock, previous = self.clock, self.current
        now = clock()
        previous.seconds += now - self.since
        self.since = now
        self.current = phase
        if self.listeners:
            for listener in self.listeners:
                listener(phase)
        return previous

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        """After an error `phase` stays current, which lets the runner say where it happened."""
        previous = self.switch(phase)
        yield
        self.switch(previous)

    def add_listener(self, listener: Listener) -> None:
        """`listener` hears of each phase as it starts. It may remove itself when it does."""
        self.listeners += (listener,)

    def remove_listener(self, listener: Listener) -> None:
        self.listeners = tuple(each for each in self.listeners if each != listener)

    def begin_ticks(self) -> None:
        self.tick_at, self._ticks_began = 0.0, (self.clock(), self.steps)

    def take_tick(self) -> bool:
        """Between steps: whether it is time for what is done a few times a second.

        It is so after each of the first steps, and often in a short run, which must be seen too.
        """
        now = self.since
        if now < self.tick_at:
            return False
        self._book_collections()
        began, steps_before = self._ticks_began
        if self.steps - steps_before > 2:
            self.tick_at = now + min(TICK_S, (now - began) / 4)
        return True

    def compute_s(self) -> float:
        return self.forward.seconds + self.backward.seconds + self.optimizer.seconds

    def totals(self) -> Totals:
        """Seconds so far for each phase that has run."""
        self._book_collections()
        running, elapsed = self.current, self.clock() - self.since
        totals: Totals = {}
        for phase in list(self.phases.values()):
            seconds = phase.seconds + elapsed if phase is running else phase.seconds
            if seconds:
                totals[phase.name] = totals.get(phase.name, 0.0) + seconds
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
        """The callback runs no Python code. A signal's handler would run inside that, where an
        exception such as KeyboardInterrupt is dropped."""

        def noting_in(moments: deque[_Moment]) -> property:
            readings = self.clock, partial(getattr, self, 'current'), threading.get_ident
            every = zip(*(iter(read, None) for read in readings), strict=False)
            return property(partial(next, map(moments.append, every)))

        # Python calls it with 'start' or 'stop', and with a dict that serves as the default.
        moments = {'start': noting_in(self._gc_starts), 'stop': noting_in(self._gc_stops)}
        callback = partial(getattr, type('Collections', (), moments)())
        self._thread = threading.get_ident()
        gc.callbacks.append(callback)
        try:
            yield
        finally:
            gc.callbacks.remove(callback)
            self._book_collections()
            self._gc_starts.clear()

    def was_collecting(self, late_s: float) -> bool:
        """For a signal that is handled so late, as one is only once a collection has ended.

        One counts if it ended since the signal was due, and lasted longer than what came after it.
        """
        now, starts, stops = self.clock(), self._gc_starts.copy(), self._gc_stops.copy()
        ends = [stop[0] for stop in stops] + [now] * (len(starts) - len(stops))
        return any(
            thread == self._thread and now - ended <= min(late_s, ended - began)
            for (began, _, thread), ended in zip(reversed(starts), reversed(ends), strict=False)
        )

    def _book_collections(self) -> None:
        """A collection can begin inside `switch`, so this moves time and does not switch."""
        while self._gc_stops:
            ended = self._gc_stops.popleft()[0]
            if not self._gc_starts or self._gc_starts[0][0] > ended:
                continue  # it was under way in another thread when the watch began
            began, phase, thread = self._gc_starts.popleft()
            if thread == self._thread:
                seconds = ended - began
                phase.seconds -= seconds
                self.garbage.seconds += seconds
                self.longest_collection_s = max(self.longest_collection_s, seconds)
                self.garbage_by_phase[phase.name] = (
                    self.garbage_by_phase.get(phase.name, 0) + seconds
                )


def minus(totals: Mapping[str, float], earlier: Mapping[str, float]) -> Totals:
    return {name: max(0.0, seconds - earlier.get(name, 0.0)) for name, seconds in totals.items()}
