"""Running a trial in a process of its own, which on a CPU starts with torch already loaded."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from runner_pkg.errors import InputError

# Optimizers import dynamo on first use, which takes a second.
PRELOAD = ['runner_pkg.runner', 'runner_pkg.hooks', 'torch._dynamo']


@dataclass(frozen=True)
class Outcome:
    """`error` is one line; the whole of it is in the trial's output file."""

    value: Any = None
    error: str | None = None
    status: int | None = 0
    bad_input: bool = False


def _child(sender: Any, output: Path, function: Callable[..., Any], arguments: Any) -> None:
    # The way in which this process was started would else become that of its loader workers.
    multiprocessing.set_start_method(None, force=True)
    os.setpgid(0, 0)  # a group of its own, so that its workers can be ended with it
    # Libraries take any other name for a loader worker's.
    multiprocessing.current_process().name = 'MainProcess'
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    try:
        outcome = Outcome(function(*arguments))
    except Exception as error:
        traceback.print_exc()
        bad_input = isinstance(error, InputError)
        reason = str(error) if bad_input else f'{type(error).__name__}: {error}'
        outcome = Outcome(error=reason.strip().split('\n')[0], status=1, bad_input=bad_input)
    sys.stdout.flush()
    sender.send(outcome)


class Trial:
    def __init__(self, output: Path, function: Callable[..., Any], *arguments: Any) -> None:
        from runner_pkg.distributed.device import survives_fork  # `verify` does without torch

        multiprocessing.set_forkserver_preload(PRELOAD)
        context: Any = multiprocessing.get_context('forkserver' if survives_fork() else 'spawn')
        self._receiver, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_child, args=(sender, output, function, arguments))
        self._process.start()
        sender.close()
        self.pid = self._process.pid or 0

    def alive(self) -> bool:
        return bool(self._process.is_alive())

    def kill(self, number: int = signal.SIGKILL) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def result(self, timeout_s: float | None = None) -> Outcome:
        try:
            # A dead trial's workers hold the pipe open, so its own end is waited for too.
            ready = wait([self._receiver, self._process.sentinel], timeout_s)
            outcome: Outcome | None = None
            with suppress(EOFError):
                outcome = self._receiver.recv() if self._receiver.poll() else None
            self._process.join(10 if ready else 0)
        finally:
            self.kill()
            self._process.kill()
            self._process.join()
            self._receiver.close()
        status = self._process.exitcode
        reason = f'it ended with status {status}' if ready else 'it ran out of time'
        return outcome or Outcome(error=reason, status=status)
