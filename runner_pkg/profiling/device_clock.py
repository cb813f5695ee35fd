"""The same phases on an accelerator's clock.

The host only launches device work, and whoever syncs first seems to take all of it. An event at
each switch says when the device itself got there. Events are read once they have passed, so
nothing here waits for the device.
"""

from collections import deque
from collections.abc import Callable

from runner_pkg.analysis.timeline import Totals
from runner_pkg.distributed.device import Device, Event
from runner_pkg.timer import Phase, Timeline

_BACKLOG = 256


class DeviceClock:
    """A listener for the timeline."""

    def __init__(self, device: Device, make_event: Callable[[], Event], timeline: Timeline) -> None:
        self._device, self._timeline = device, timeline
        self.totals: Totals = {}
        self._make_event = make_event
        self._spare: list[Event] = []
        self._pending: deque[tuple[Event, str, Callable[[Totals], None] | None]] = deque()

    def __call__(self, phase: Phase) -> None:
        name = 'profiling' if self._timeline.profilers else phase.name
        is_new = not (self._pending and self._pending[-1][1] == name)
        if is_new and not (phase.host_only or self._device.is_capturing):
            self._stamp(name, None)

    def mark(self, phase: Phase, deliver: Callable[[Totals], None]) -> None:
        """Have `deliver` called, later, with the totals as they stand at this instant."""
        self._stamp(phase.name, deliver)

    def _stamp(self, name: str, deliver: Callable[[Totals], None] | None) -> None:
        event = self._spare.pop() if self._spare else self._make_event()
        event.record()
        self._pending.append((event, name, deliver))
        if len(self._pending) > _BACKLOG:
            self.read()

    def totals_so_far(self) -> Totals:
        self.read()
        return dict(self.totals)

    def read(self, *, wait: bool = False) -> None:
        pending = self._pending
        if wait and pending:
            if pending[-1][2]:  # a mark is delivered only once another event follows it
                self._stamp(pending[-1][1], None)
            pending[-1][0].synchronize()
        while len(pending) > 1 and pending[1][0].query():
            event, name, deliver = pending.popleft()
            if deliver:
                deliver(dict(self.totals))
            seconds = event.elapsed_time(pending[0][0]) / 1000
            self.totals[name] = self.totals.get(name, 0.0) + seconds
            self._spare.append(event)
