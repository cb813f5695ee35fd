"""Saying what a run is doing when it hangs. If asked, it then ends the process."""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import orjson
import psutil

from runner_pkg.compat.collectives import rendezvous_store
from runner_pkg.config.sections import read_section
from runner_pkg.config.values import seconds
from runner_pkg.data.workers import DUMP_SIGNAL
from runner_pkg.distributed import comm, launch
from runner_pkg.distributed.failed_ranks import FailedRanks
from runner_pkg.loops.evaluation import EvalLoop
from runner_pkg.loops.train import TrainLoop
from runner_pkg.recovery.base import RecoveryHook, find_hook
from runner_pkg.recovery.time_limits import RequeueHook
from runner_pkg.runner import Runner

LEAST_S = 60.0
FIRST_STEP_S = 600.0
TIMES_USUAL = 20
# With no `timeout`, only a process that has done nothing at all for so many limits is ended.
IDLE_LIMITS = 30
_BUSY_SHARE, _WINDOW_S = 0.02, 10.0  # of a core, over at least so long
HUNG_STATUS = 124
# How much longer a hang that holds the interpreter lock lasts, before a thread in C ends it.
BACKSTOP_S = 10.0
# A job that hangs before it can save is put back in the queue only so often.
MOST_FRUITLESS_RESTARTS = 3


@dataclass(eq=False)
class WatchdogHook(RecoveryHook):
    """Reports when one phase has lasted for `timeout`, and with `exit` ends the process.

    By default that is `TIMES_USUAL` times the mean step, and at least `LEAST_S`. No time
    says that a save or a compilation hangs, so `exit` then waits until the process stands idle.
    """

    timeout: str | float | None = None
    exit: bool = False

    def __post_init__(self) -> None:
        is_default = self.timeout is None or self.timeout is True
        self._limit_s = None if is_default else seconds('watchdog', self.timeout)
        self._running = ExitStack()
        self._runs_ended = 0

    @classmethod
    def from_setting(cls, watchdog: object) -> 'WatchdogHook | None':
        if watchdog is False:
            return None
        options = watchdog if isinstance(watchdog, Mapping) else {'timeout': watchdog}
        return read_section(cls, options, 'watchdog')

    def _failures(self, runner: Runner) -> FailedRanks | None:
        if not (self.exit and runner.phase == 'train' and comm.world_size() > 1):
            return None
        return FailedRanks(f'{runner.timestamp}/{self._runs_ended}')

    def before_run(self, runner: Runner) -> None:
        if runner.phase == 'train':
            self._watch = _Watch(runner, self._limit_s, self.exit, self._failures(runner))
            self._running.enter_context(self._watch.watching())

    def before_train(self, runner: Runner) -> None:
        self._watch.is_training = True

    def after_run(self, runner: Runner) -> None:
        self._runs_ended += runner.phase == 'train'
        self._running.close()

    def on_exception(self, runner: Runner, exception: BaseException) -> None:
        self._running.close()

    def after_failure(self, runner: Runner, exception: BaseException) -> None:
        if isinstance(exception, Exception) and (failures := self._failures(runner)):
            failures.announce()
        self._runs_ended += runner.phase == 'train'


class _Watch:
    """The thread of one call of `train()`."""

    def __init__(
        self, runner: Runner, limit_s: float | None, exits: bool, failures: FailedRanks | None
    ) -> None:
        self._failures, self._activity = failures, _Activity()
        self._runner, self._loops, self._timeline = runner, runner.loops, runner.timeline
        self._limit_s, self._exits = limit_s, exits
        self._stacks = Path(runner.log_dir, f'.worker_stacks_{comm.rank()}')
        self._done = threading.Event()
        self._main = threading.get_ident()
        self._poll_s = min(1.0, (limit_s or LEAST_S) / 4)
        self._first_step = self._timeline.steps
        self._posted = self.is_training = False  # until then it only listens for a failure

    @contextmanager
    def watching(self) -> Iterator[None]:
        for loader in self._loops.loaders().values():
            loader.stacks_path = str(self._stacks)
        thread = threading.Thread(target=self._watch, name='watchdog', daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._done.set()
            thread.join(timeout=5)
            if self._exits and self._limit_s:
                faulthandler.cancel_dump_traceback_later()
            self._stacks.unlink(missing_ok=True)

    def _allowed_s(self, working_s: float) -> float:
        steps = self._timeline.steps - self._first_step
        if self._limit_s is not None:
            return self._limit_s
        return max(LEAST_S, TIMES_USUAL * working_s / steps) if steps else FIRST_STEP_S

    def _watch(self) -> None:
        began, reported = self._timeline.since, None
        while not self._done.wait(self._poll_s):
            since = self._timeline.since
            stuck_s = self._timeline.clock() - since
            if since != reported and self._posted:
                self._withdraw()
            allowed_s = self._allowed_s(since - began)
            if stuck_s > self._poll_s and self._failures and (rank := self._failures.first()):
                self._runner.logger.error(f'Rank {rank} has failed, so this one ends too.')
                self._end(1)
            if not self.is_training:
                began = since
                continue
            if self._exits and self._limit_s:
                faulthandler.dump_traceback_later(allowed_s + BACKSTOP_S, exit=True, file=2)
            if since != reported and stuck_s > allowed_s:
                reported = since
                self._runner.logger.error(self._report(stuck_s))
                self._activity.start()
            is_hung = self._exits and stuck_s > allowed_s and self._timeline.since == reported
            if is_hung and (self._limit_s or self._activity.idle_s() > IDLE_LIMITS * allowed_s):
                self._runner.logger.error(
                    f'Watchdog: ending this process with status {HUNG_STATUS}.'
                )
                self._end(HUNG_STATUS)

    def _end(self, status: int) -> None:
        """With no save: the state is in the middle of a step. Nothing else can unwind a hang."""
        faulthandler.cancel_dump_traceback_later()
        saver, activity = self._runner.checkpointer.saver, _Activity()
        activity.start()
        while not saver.writer.is_idle and activity.idle_s(cpu_counts=False) < BACKSTOP_S / 2:
            time.sleep(0.1)
        is_worth_it = saver.finished or launch.slurm_restarts() < MOST_FRUITLESS_RESTARTS
        if status == HUNG_STATUS and is_worth_it and (hook := find_hook(self._runner, RequeueHook)):
            hook.requeue(self._runner)
        for loader in self._loops.loaders().values():
            for pid in loader.pool.pids():
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
        os._exit(status)

    def _report(self, stuck_s: float) -> str:
        # First, since the stall may end while the other ranks are being asked.
        frame, phase = sys._current_frames().get(self._main), self._timeline.current
        stack = ''.join(traceback.format_stack(frame, limit=25)).rstrip()
        del frame  # which would keep the step's tensors
        validating = self._runner.message_hub.get_info('loop_stage') == 'val'
        loop = self._loops.val if validating else self._loops.train
        loader = loop.loader if isinstance(loop, TrainLoop | EvalLoop) else None
        doing = phase.label + (' (validation)' if validating and phase.name != 'validation' else '')
        place = f'{phase.when(self._loops.iter)}, in {doing}'
        lines = [f'Watchdog: no progress for {stuck_s:.1f} s {place}.']
        if comm.world_size() > 1:
            lines[0] = f'[rank {comm.rank()}] {lines[0]}'
            with suppress(RuntimeError):  # the store goes down with its rank
                lines.append(self._who_is_behind(place, phase is self._timeline.ranks))
        if loader:
            waiting = (
                phase.name in ('data_wait', 'loader_start') or phase.label == 'validation data'
            )
            indices = loader.awaited_indices(in_step=not waiting)
            if indices is not None:
                lines.append(f'Indices of the batch: {indices!s:.2000}')
        lines.append(f'Main thread:\n{stack}')
        for pid in loader.pool.pids() if loader and loader.stacks_path else ():
            lines.append(f'Loader worker {pid}:\n{self._worker_stack(pid)}')
        return '\n'.join(lines)

    def _worker_stack(self, pid: int) -> str:
        """Workers answer a signal from C, so this works even if one holds the interpreter lock."""
        with suppress(OSError):
            self._stacks.write_bytes(b'')
            os.kill(pid, DUMP_SIGNAL)
            for _ in range(20):
                time.sleep(0.05)
                if self._stacks.stat().st_size:
                    return self._stacks.read_text(errors='replace').rstrip()
        return '  (no answer)'

    def _who_is_behind(self, place: str, waiting: bool) -> str:
        """Ranks meet in the rendezvous store, since a collective would hang with the rest.

        The rank behind has entered the fewest collectives. Its phase would not tell, because
        FSDP and SyncBatchNorm wait for other ranks inside forward.
        """
        store = rendezvous_store()
        mine = [comm.collectives_entered(), waiting, self._loops.iter, comm.rank(), place]
        store.set(_key(comm.rank()), orjson.dumps(mine).decode())
        self._posted = True
        self._done.wait(3 * self._poll_s)
        states = []
        for rank in range(comm.world_size()):
            state = store.check([_key(rank)]) and store.get(_key(rank))
            if not state:
                return f'Behind: rank {rank}, which reports no stall: it is slow, frozen or dead.'
            states.append(orjson.loads(state))
        *_, rank, place = min(states)
        return f'Behind: rank {rank}, {place}.'

    def _withdraw(self) -> None:
        """So that this stall is not taken for a later one. A deleted key would block a reader."""
        self._posted = False
        with suppress(RuntimeError):
            rendezvous_store().set(_key(comm.rank()), '')


class _Activity:
    """Whether this process and its children compute or write."""

    def start(self) -> None:
        self._since, self._was = time.monotonic(), self._totals()

    def idle_s(self, *, cpu_counts: bool = True) -> float:
        (cpu_s, written), idle_s = self._totals(), time.monotonic() - self._since
        is_busy = cpu_counts and abs(cpu_s - self._was[0]) > _BUSY_SHARE * max(idle_s, _WINDOW_S)
        if is_busy or written != self._was[1]:
            self.start()
            return 0.0
        return idle_s

    def _totals(self) -> tuple[float, int]:
        cpu_s, written, own = -time.thread_time(), 0, psutil.Process()
        for process in (own, *own.children(recursive=True)):
            with suppress(psutil.Error, AttributeError):  # it has ended; or macOS does not say
                cpu_s += sum(process.cpu_times()[:2])
                written += process.io_counters().write_bytes
        return cpu_s, written


def _key(rank: int) -> str:
    return f'watchdog/{rank}'
