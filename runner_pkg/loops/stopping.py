"""Ending a run early, at a step boundary that all ranks agree on."""

import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from runner_pkg.distributed import comm
from runner_pkg.errors import StepError
from runner_pkg.timer import Timeline

ROUND_S = 0.5  # how often ranks ask each other whether to stop
# Schedulers send these ahead of the time limit.
_NOTICES = (signal.SIGUSR1, signal.SIGHUP)
# A second Ctrl-C within this time is the launcher passing on the first.
_ECHO_S = 0.05


class Interrupted(SystemExit, KeyboardInterrupt):
    """After Ctrl-C. A script exits with 130 and no traceback, and a notebook can catch it."""


class Halt(BaseException):
    """Unwinds the loops after a stop. `signal` is 0 if the run ends cleanly.

    `requeue` says that the job ran out of time, and that nobody wants it to end.
    """

    def __init__(
        self,
        reason: str,
        signal: int = 0,
        save: bool = True,
        requeue: bool = False,
        asked_after: int = 0,
    ) -> None:
        super().__init__(reason, signal, save, requeue, asked_after)
        self.reason, self.signal, self.save, self.requeue = reason, signal, save, requeue
        self.checkpoint: str | None = None  # once it is saved
        self.asked_after = asked_after  # the steps that were done, if a hook has asked for it

    def as_exit(self) -> SystemExit:
        """What `train()` raises after a signal."""
        return (Interrupted if self.signal == signal.SIGINT else SystemExit)(128 + self.signal)


class Refusal(Halt):
    """A mistake that has only shown in training. The run saves, and raises a ConfigError."""


class BadStep(NamedTuple):
    """A step whose result must not be kept, such as one with a NaN loss."""

    step: int
    message: str
    kind: type[StepError]


def _refuse(failures: list[BadStep | None]) -> None:
    """`failures` are by rank. A NaN spreads with the gradients, so the earliest is its source."""
    found = [(rank, failure) for rank, failure in enumerate(failures) if failure]
    if found:
        rank, (step, message, kind) = min(found, key=lambda each: each[1].step)
        raise kind(f'On rank {rank}: {message}' if len(failures) > 1 else message, step, rank)


class Stopper:
    """Call `check` between steps, once the count of steps reaches `check_at`.

    Every rank calls `on_sync` soon after any of them has called `request_sync`.
    """

    def __init__(self, timeline: Timeline, on_sync: Callable[[], None]) -> None:
        self.check_at: float = math.inf
        self.wanted: Halt | None = None
        self.halted: Halt | None = None  # the stop that is ending this run
        self.failure: BadStep | None = None
        self._on_sync = on_sync
        self._wants_sync = self._is_suspended = False
        self._timeline = timeline
        self._many = comm.world_size() > 1
        self._round: tuple[Any, torch.Tensor] | None = None
        self._last_round = (0, perf_counter())
        self._interrupted_at: float | None = None
        if self._many:
            self._group = comm.side_group('stopping')
            self.check_at = 0

    def reset(self) -> None:
        self.wanted = self.halted = self.failure = self._interrupted_at = None
        self._plan_check()

    def _plan_check(self) -> None:
        is_due = self._many or self.wanted or self.failure or self._wants_sync
        self.check_at = 0 if is_due and not self._is_suspended else math.inf

    def request(self, halt: Halt) -> None:
        """Stop at the next step boundary."""
        if (self.wanted is None or halt.signal) and not self._is_suspended:
            self.wanted = halt
        if not self._many:
            self._plan_check()

    def fail(self, step: int, message: str, kind: type[StepError] = StepError) -> None:
        """What was done from `step` on must not be kept. All ranks raise `kind`, between steps."""
        if (self.failure is None or step < self.failure.step) and not self._is_suspended:
            self.failure = BadStep(step, message, kind)
        if not self._many:
            self._plan_check()

    def request_sync(self) -> None:
        """This rank has something that the others must hear of, though nothing needs to stop."""
        self._wants_sync = True
        if not self._many:
            self._plan_check()

    def go_back(self, step: int) -> None:
        """The failure is dealt with. A stop that a later step has asked for goes with that step."""
        stops = (self.halted, self.wanted)  # the first could not save, and tries again
        self.halted = self.wanted = self.failure = None
        for halt in stops:
            if halt and halt.asked_after <= step:
                self.request(halt)
        self._plan_check()
        self._last_round = (0, perf_counter())

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Forget what was asked for, and take no request for a while."""
        self._is_suspended = True
        self.reset()
        try:
            yield
        finally:
            self._is_suspended = False
            self._plan_check()

    def check(self, step: int) -> None:
        """Raise if it is time to stop.

        Ranks post their stop flag in the background and read the answer a round later, when it has
        long arrived, so agreeing blocks no step. The length of a round travels with it.
        """
        if not self._many:
            self.sync_and_raise()
            return
        with self._timeline.during(self._timeline.ranks):
            stop, steps = self._finish_round()
            if not stop:
                now, (then_step, then) = perf_counter(), self._last_round
                # Rounds grow by doubling, because the first steps say little about the rest.
                fitting = ROUND_S * (step - then_step) / (now - then)
                proposal = max(1, min(int(fitting), 2 * steps))
                stop_flag = torch.tensor(
                    [int(bool(self.wanted or self.failure or self._wants_sync)), -proposal]
                )
                work = dist.all_reduce(stop_flag, dist.ReduceOp.MAX, self._group, async_op=True)
                self._round, self._last_round = (work, stop_flag), (step, now)
                self.check_at = step + steps
        if stop:
            self.sync_and_raise()

    def _finish_round(self) -> tuple[bool, int]:
        if self._round is None:
            return False, 1
        (work, stop_flag), self._round = self._round, None
        work.wait()
        stop, steps = stop_flag.tolist()
        return bool(stop), -steps

    def sync_and_raise(self) -> None:
        """Ask all ranks now, and raise on each if any wants to stop. For rare moments only."""
        if halts := self._all_gather_requests(self.wanted):
            self.wanted = None
            raise max(halts, key=lambda halt: halt.signal)

    def refuse_if_failed(self, *, together: bool) -> None:
        if together:
            self._all_gather_requests(None)
        else:
            _refuse([self.failure])

    def _all_gather_requests(self, wanted: Halt | None) -> list[Halt]:
        """Call `on_sync` if it is due, raise any failure, and return the stops that ranks want."""
        mine = self.failure, wanted, self._wants_sync
        answers = [each or (None, None, False) for each in self._ask(mine if any(mine) else None)]
        self._wants_sync = False
        if not self._many:
            self._plan_check()
        if any(wants_sync for _, _, wants_sync in answers):
            self._on_sync()
        _refuse([failure for failure, _, _ in answers])
        return [halt for _, halt, _ in answers if halt]

    def _ask(self, value: Any) -> list[Any]:
        """Every rank's value; or no value, for one small reduction, if all are None."""
        if not self._many:
            return [value]
        with self._timeline.during(self._timeline.ranks):
            return comm.all_gather(value) if comm.any_rank([value is not None])[0] else []

    def close(self) -> None:
        self._finish_round()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        owner = os.getpid()
        before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        # These stay as they are under nohup, or if the program has a use for them.
        before |= {n: signal.SIG_DFL for n in _NOTICES if signal.getsignal(n) == signal.SIG_DFL}

        def on_signal(number: int, frame: FrameType | None) -> None:
            if os.getpid() != owner:  # a process that user code forked: act as if we were not here
                signal.signal(number, before[signal.Signals(number)] or signal.SIG_DFL)
                signal.raise_signal(number)
                return
            if number == signal.SIGINT:
                self._on_ctrl_c()
            self.request(Halt(signal.Signals(number).name, number, requeue=number in _NOTICES))

        for number in before:
            signal.signal(number, on_signal)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_ctrl_c(self) -> None:
        if self._interrupted_at is None:
            self._interrupted_at = perf_counter()
            os.write(2, b'\nFinishing this step and saving. Press Ctrl-C again to stop at once.\n')
        # A launcher may pass on the Ctrl-C that the terminal has already sent to us.
        elif not self._many or perf_counter() - self._interrupted_at > _ECHO_S:
            raise KeyboardInterrupt
