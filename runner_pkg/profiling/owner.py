"""One profiler at a time.

torch's profiler crashes the process when a second one starts beside it, or when the interpreter
exits while it records.
"""

import atexit
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from runner_pkg.compat.profiler import any_profiler_runs, watching_starts
from runner_pkg.errors import RunError

_ADVICE = 'Only one can run in a process: remove one, or give them windows that do not overlap.'


class ProfilerBusy(RunError):
    """Another profiler is running."""


@dataclass
class _Claim:
    owner: object
    stop: Callable[[], None]
    cleanup: ExitStack = field(default_factory=ExitStack)
    started: bool = False

    def note_start(self) -> None:
        if self.started:
            raise ProfilerBusy(f'A profiler cannot start while a profiler hook runs. {_ADVICE}')
        self.started = True


_claim: _Claim | None = None


def claim(owner: object, stop: Callable[[], None]) -> None:
    """Take the profiler. `stop` is called if the interpreter exits before `release`."""
    global _claim
    if _claim and _claim.owner is owner:
        return
    if _claim or any_profiler_runs():
        raise ProfilerBusy(f'Another profiler is already running. {_ADVICE}')
    _claim = _Claim(owner, stop)
    _claim.cleanup.enter_context(watching_starts(_claim.note_start))
    if 'KINETO_LOG_LEVEL' not in os.environ:  # or each start and stop prints a line
        os.environ['KINETO_LOG_LEVEL'] = '6'
        _claim.cleanup.callback(os.environ.pop, 'KINETO_LOG_LEVEL', None)


def release(owner: object) -> None:
    global _claim
    if _claim and _claim.owner is owner:
        _claim.cleanup.close()
        _claim = None


@atexit.register
def _stop_at_exit() -> None:
    if _claim:
        _claim.stop()
