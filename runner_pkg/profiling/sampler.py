"""Which line the time goes to, from the stack at random moments.

The samples come by a signal, whose handler runs in the main thread. A sampling thread would run
only when the interpreter lock is dropped, and so blame whichever line happens to call torch.
"""

import dis
import math
import random
import sys
from collections.abc import Callable
from time import perf_counter
from types import FrameType

from runner_pkg.analysis.timeline import FIRST_STEP, IMPORTING, LOOP_CODE, Stack
from runner_pkg.profiling.interrupts import Timer, awake_s, has_wakeup_fd
from runner_pkg.profiling.stacks import Path, path_of
from runner_pkg.timer import HOOK, Timeline

LEAST_GAP_S, MOST_GAP_S = 0.005, 0.1
MAX_PATHS = 5000
_RESUME = dis.opmap.get('RESUME')
# Seconds and samples, by phase and path.
_Counts = dict[tuple[str, Path], tuple[float, int]]


def gap_after(elapsed_s: float) -> float:
    """The mean time between samples. It grows, so that a long run pays next to nothing."""
    return min(MOST_GAP_S, max(LEAST_GAP_S, elapsed_s / 200))


def _add(counts: _Counts, key: tuple[str, Path], seconds: float, samples: int) -> None:
    before_s, before = counts.get(key, (0.0, 0))
    counts[key] = before_s + seconds, before + samples
    if len(counts) > MAX_PATHS:
        for small in sorted(counts, key=counts.__getitem__)[: MAX_PATHS // 2]:
            del counts[small]


class Sampler:
    """`phase_of` names the account for a sample of so many seconds, or gives '' to drop it."""

    def __init__(self, phase_of: Callable[[float], str]) -> None:
        self.gap_s: float | None = None  # None lets it grow from `began`
        self.began = perf_counter()
        self.has_run = self._is_sampling = False
        self.counts: _Counts = {}
        self._phase_of = phase_of
        self._timer, self._random = Timer(self._sample), random.Random()
        self._due = self._mean_s = self._slept_s = self._late_s = 0.0

    def start(self) -> None:
        if not self._timer.is_open:
            self._is_sampling, self._due = True, math.inf
            if self._timer.open():
                self.has_run, awake_now_s = True, awake_s()
                self._slept_s = perf_counter() - awake_now_s
                self._is_sampling = False
                self._plan(awake_now_s)
                self._timer.sleeps.clear()

    def stop(self) -> None:
        self._timer.close()

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _plan(self, awake_now_s: float) -> None:
        """At random, so that the samples cannot fall into step with the loop."""
        self._mean_s = self.gap_s or gap_after(perf_counter() - self.began)
        delay_s = self._random.expovariate(1 / self._mean_s)
        self._due = awake_now_s + delay_s
        self._timer.look_every_s = 2 * self._mean_s
        self._timer.ring_in(delay_s)

    def _sample(self, frame: FrameType) -> None:
        """Python handles a signal only once a call into C returns, so the delay is that call's."""
        if self._is_sampling or hasattr(getattr(sys.gettrace(), '__self__', None), 'set_step'):
            return  # a debugger would step into this handler
        if has_wakeup_fd():
            self.stop()
            return
        try:
            self._is_sampling = True
            self._take_what_is_due(frame)
        finally:  # the handler of another signal may raise in here
            self._is_sampling = False
            self._timer.sleeps.clear()

    def _take_what_is_due(self, frame: FrameType) -> None:
        awake_now_s, now, sleeps = awake_s(), perf_counter(), self._timer.sleeps
        if sleeps:
            # All the sleep since the last that was seen, unless that is too much for this line.
            most_s = now - sleeps[0] + 4 * self._timer.look_every_s
            slept_s, self._slept_s = now - awake_now_s - self._slept_s, now - awake_now_s
            self._late_s = now - sleeps[-1]
            self._count(self._timer.slept_at, min(max(0.0, slept_s), most_s), len(sleeps))
        if awake_now_s >= self._due:
            self._late_s = awake_now_s - self._due
            self._count(_path_at(frame), self._mean_s + self._late_s, 1)
            self._plan(awake_now_s)
        elif self._due < math.inf:  # its signal may have been merged with this one
            self._timer.ring_in(self._due - awake_now_s)

    def _count(self, path: Path, seconds: float, samples: int) -> None:
        if phase := self._phase_of(seconds):
            _add(self.counts, (phase, path), seconds, samples)

    def stacks(self, most: int) -> list[Stack]:
        """The `most` costliest, and the rest as sums."""
        return _described(self.counts.copy(), most)


def _path_at(frame: FrameType) -> Path:
    """Python looks for signals on entering a function, which has then spent nothing yet."""
    code, at = frame.f_code, frame.f_lasti
    entering = at < 0 or (code.co_code[at] == _RESUME and not code.co_code[at + 1] & 3)
    return path_of(frame.f_back if entering else frame)


def _described(counts: _Counts, most: int) -> list[Stack]:
    """What is cut off stays in each phase's sum, as a stack with no frames: one for imports, which
    have many small paths, and one for the rest."""
    ranked = sorted(counts.items(), key=lambda item: -item[1][0])
    rest: _Counts = {}
    for (phase, path), figures in ranked[most:]:
        _add(rest, (phase, Path((), '', path.modules & {IMPORTING})), *figures)
    return [
        Stack(phase, path.described(), round(seconds, 6), samples)
        for (phase, path), (seconds, samples) in (*ranked[:most], *rest.items())
    ]


class RunSampler(Sampler):
    """By the phases of a timeline. What happens once, at either end of training, is kept apart."""

    def __init__(self, timeline: Timeline) -> None:
        super().__init__(self._phase)
        # A script's evaluation with no loader shows only in samples, which then move its time.
        self.is_evaluating: Callable[[], bool] = lambda: False
        self._validated_at = -1
        self._kept_s = 0.0  # forward's time, as of its last sample outside an evaluation
        self._timeline = timeline
        self._first_step = self._step = timeline.steps
        self._earlier: _Counts = {}  # `counts` has those since the last step

    def begin_training(self) -> None:
        self._settle()
        self._earlier = {key: each for key, each in self._earlier.items() if key[0] == 'startup'}
        self.began, self._first_step = perf_counter(), self._timeline.steps

    def _settle(self) -> None:
        recent, self.counts, self._step = self.counts, {}, self._timeline.steps
        for key, figures in recent.items():
            _add(self._earlier, key, *figures)

    def _phase(self, seconds: float) -> str:
        timeline = self._timeline
        if timeline.profilers or timeline.current in (timeline.idle, timeline.profiling):
            return ''
        if timeline.steps != self._step:
            self._settle()
        if timeline.current is timeline.startup:
            return 'startup'
        if timeline.steps == self._first_step:
            return FIRST_STEP
        if timeline.was_collecting(self._late_s):
            return timeline.garbage.name
        phase = timeline.current
        if not (phase is timeline.forward and self.is_evaluating()):
            if phase is timeline.forward:
                self._kept_s = phase.seconds + timeline.clock() - timeline.since
            return phase.name
        # A collection inside this handler makes a sample late, and has been moved already.
        so_far_s = phase.seconds + timeline.clock() - timeline.since
        seconds = max(0.0, min(seconds, so_far_s - self._kept_s))
        phase.seconds -= seconds
        timeline.validation.seconds += seconds
        timeline.validations += self._validated_at != timeline.steps
        self._validated_at = timeline.steps
        return timeline.validation.name

    def stacks(self, most: int) -> list[Stack]:
        counts, is_last = self._earlier.copy(), self._step == self._timeline.steps
        for key, figures in self.counts.copy().items():
            if not (is_last and key[0].startswith((HOOK, LOOP_CODE))):
                _add(counts, key, *figures)
        # Imports have many paths, which must not crowd out those of the steps.
        once = {key: counts.pop(key) for key in list(counts) if key[0] in ('startup', FIRST_STEP)}
        return _described(counts, most) + _described(once, most // 4)
