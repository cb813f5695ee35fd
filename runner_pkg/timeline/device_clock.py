"""The same lines on an accelerator's clock.

The host only launches device work, and whoever syncs first is billed for all of it. An event at
each switch says when the device itself got there. Events are read once they have passed, so
nothing here waits for the device.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from runner_pkg.timeline.recorder import Line, Timeline, Totals

_BACKLOG = 256


def event_maker(device: torch.device) -> Callable[[], Any] | None:
    """What makes timing events on `device`, if it has them."""
    if device.type in ('cpu', 'mps'):
        return None
    event = getattr(getattr(torch, device.type, None), 'Event', None)
    return partial(event, enable_timing=True) if event else None


class DeviceClock:
    """A tap for `Timeline.taps`."""

    def __init__(self, make_event: Callable[[], Any], timeline: Timeline) -> None:
        self._timeline = timeline
        self.totals: Totals = {}
        self._make_event = make_event
        self._spare: list[Any] = []
        self._pending: deque[tuple[Any, str, Callable[[Totals], None] | None]] = deque()

    def __call__(self, line: Line) -> None:
        name = 'profiling' if self._timeline.profilers else line.name
        if not line.light and not (self._pending and self._pending[-1][1] == name):
            self._stamp(name, None)

    def mark(self, line: Line, deliver: Callable[[Totals], None]) -> None:
        """Have `deliver` called, later, with the totals as they stand at this instant."""
        self._stamp(line.name, deliver)

    def _stamp(self, name: str, deliver: Callable[[Totals], None] | None) -> None:
        event = self._spare.pop() if self._spare else self._make_event()
        event.record()
        self._pending.append((event, name, deliver))
        if len(self._pending) > _BACKLOG:
            self.read()

    def read(self, *, wait: bool = False) -> None:
        pending = self._pending
        if wait and pending:
            pending[-1][0].synchronize()
        while len(pending) > 1 and pending[1][0].query():
            event, name, deliver = pending.popleft()
            if deliver:
                deliver(dict(self.totals))
            seconds = event.elapsed_time(pending[0][0]) / 1000
            self.totals[name] = self.totals.get(name, 0.0) + seconds
            self._spare.append(event)
