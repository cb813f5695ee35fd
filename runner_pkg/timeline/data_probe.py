"""Looking inside the making of one batch: which transform, dataset or collate function took it.

It traces calls and does not sample stacks: a sampling thread runs only when the interpreter lock
is dropped, so it would blame whichever transform happens to call torch.
"""

import os
import sys
import sysconfig
from collections import defaultdict
from dataclasses import dataclass, field
from time import perf_counter, thread_time
from types import CodeType, FrameType
from typing import Any

from runner_pkg.timeline.record import BatchCosts, Place

MAX_CALLS = 50_000
_UNITS = frozenset(
    ('transform', '__call__', 'forward', '__getitem__', '__getitems__', '__iter__', '__next__')
)
_STDLIB = sysconfig.get_paths()['stdlib']
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_PLUMBING = tuple(
    f'{os.sep}{name}{os.sep}'
    for name in ('torch', 'numpy', 'PIL', 'scipy', 'pandas', 'cv2', 'mmengine', 'addict')
)
# What a frame is: library plumbing; a transform or dataset; the collate function; or a plain
# function of the user's, which is reported with the transform or dataset that called it.
_IGNORED, _UNIT, _COLLATE, _HELPER = range(4)


def queued_s() -> float:
    """How long this thread has been ready to run but kept off a core. Linux alone says."""
    try:
        with open('/proc/thread-self/schedstat', 'rb', buffering=0) as file:
            return int(file.read().split()[1]) / 1e9
    except (OSError, IndexError):
        return 0.0


@dataclass(frozen=True)
class BatchCost:
    """`places` maps (function, the helper it was in or '') to seconds; only traced ones have it."""

    wall_s: float
    cpu_s: float
    queued_s: float
    places: dict[tuple[str, str], float] = field(default_factory=dict)


def describe(name: str, code: CodeType) -> str:
    return f'{name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})'


class BatchTimer:
    """Times the work between its construction and `finish`, in this thread."""

    def __init__(self, *, trace: bool = False, collate: CodeType | None = None) -> None:
        self._collate = collate
        self._kinds: dict[CodeType, int] = {}
        self._stack: list[tuple[str, str]] = [('', '')]
        self._places: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._calls = 0
        self._traced = trace
        self._outer_trace = sys.gettrace()
        self._queued = queued_s()
        self._cpu = thread_time()
        self._began = self._last = perf_counter()
        if trace:
            sys.settrace(self._on_call)

    def finish(self) -> BatchCost:
        if self._traced:
            sys.settrace(self._outer_trace)
        wall_s = perf_counter() - self._began
        places = {place: seconds for place, seconds in self._places.items() if place[0]}
        return BatchCost(wall_s, thread_time() - self._cpu, queued_s() - self._queued, places)

    def _kind(self, code: CodeType) -> int:
        if code is self._collate:
            return _COLLATE
        path = code.co_filename
        installed = 'site-packages' in path or 'dist-packages' in path
        if (
            path.startswith('<frozen')
            or (path.startswith(_STDLIB) and not installed)
            or (path.startswith(_PACKAGE) and f'{os.sep}examples{os.sep}' not in path)
            or (installed and any(name in path for name in _PLUMBING))
        ):
            return _IGNORED
        if code.co_name in _UNITS and code.co_argcount:
            return _UNIT
        return _IGNORED if installed or code.co_name.startswith('<') else _HELPER

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        kind = self._kinds.get(code)
        if kind is None:
            kind = self._kinds[code] = self._kind(code)
        if kind == _IGNORED:
            return None
        unit, helper = self._stack[-1]
        if kind == _HELPER and helper:
            return None
        self._calls += 1
        if self._calls > MAX_CALLS:
            self._bill()
            self._stack = [('', '')]
            sys.settrace(None)
            return None
        self._bill()
        if kind == _UNIT:
            owner = type(frame.f_locals.get(code.co_varnames[0])).__name__
            self._stack.append((describe(f'{owner}.{code.co_name}', code), ''))
        elif kind == _HELPER and unit:
            self._stack.append((unit, describe(code.co_name, code)))
        else:
            self._stack.append((describe(code.co_name, code), ''))
        frame.f_trace_lines = False
        self._last = perf_counter()  # so that our own work above is not counted
        return self._on_return

    def _on_return(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == 'return' and len(self._stack) > 1:
            self._bill()
            self._stack.pop()
        return self._on_return

    def _bill(self) -> None:
        now = perf_counter()
        self._places[self._stack[-1]] += now - self._last
        self._last = now


class LoaderProbe:
    """Where the monitor asks a stream to look into its batches, and the stream answers."""

    def __init__(self) -> None:
        self.timing_wanted = False  # of each batch that a worker makes
        self.trace_wanted = False  # of the next batch
        self.workers = self.passes = 0
        # The first step of each pass that started workers again. After a fork, a step must copy
        # each page of memory that it writes.
        self.first_steps_s = 0.0
        self.batches = self.traced = 0
        self.wall_s = self.cpu_s = self.queued_s = self.traced_s = 0.0
        self.places: defaultdict[tuple[str, str], float] = defaultdict(float)

    def begin_pass(self, workers: int) -> None:
        self.passes += 1
        self.workers = workers

    def add(self, cost: BatchCost) -> None:
        if not cost.places:  # tracing slows a batch, so it stays out of the mean cost
            self.batches += 1
            self.wall_s += cost.wall_s
            self.cpu_s += cost.cpu_s
            self.queued_s += cost.queued_s
            return
        self.traced += 1
        self.traced_s += cost.wall_s
        for place, seconds in cost.places.items():
            self.places[place] += seconds

    def costs(self) -> BatchCosts:
        top = sorted(self.places.items(), key=lambda item: -item[1])[:30]
        return BatchCosts(
            batches=self.batches,
            wall_s=self.wall_s,
            cpu_s=self.cpu_s,
            queued_s=self.queued_s,
            traced=self.traced,
            traced_s=self.traced_s,
            places=[Place(function, helper, seconds) for (function, helper), seconds in top],
        )
