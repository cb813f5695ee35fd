"""One profiler at a time.

torch's profiler crashes the process when a second one starts beside it, or when the interpreter
exits while it records.
"""

import atexit
import gc
from collections.abc import Callable
from typing import Any

import torch

from runner_pkg.errors import RunError

_held: list[tuple[object, Callable[[], None], Any]] = []
_ADVICE = 'Only one can run in a process: remove one, or give them windows that do not overlap.'


class ProfilerBusy(RunError):
    """Another profiler is running."""


def claim(owner: object, stop: Callable[[], None]) -> None:
    """Take the profiler. `stop` is called if the interpreter exits before `release`."""
    if _held and _held[0][0] is owner:
        return
    if _held or _foreign_profiler():
        raise ProfilerBusy(f'Another profiler is already running. {_ADVICE}')
    autograd_profile: Any = torch.autograd.profiler.profile
    prepare = autograd_profile._prepare_trace
    started: list[object] = []

    def prepare_once(profile: object) -> None:
        if started:
            raise ProfilerBusy(f'A profiler cannot start while a profiler hook runs. {_ADVICE}')
        started.append(profile)
        prepare(profile)

    # Every torch profiler starts here, so one that user code starts gets an error too.
    autograd_profile._prepare_trace = prepare_once
    _held.append((owner, stop, prepare))


def release(owner: object) -> None:
    if _held and _held[0][0] is owner:
        torch.autograd.profiler.profile._prepare_trace = _held.pop()[2]  # type: ignore[method-assign]


def _foreign_profiler() -> bool:
    if torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
        return True
    # One in warm-up shows only on its own object. The tracker says whether any was ever made.
    if not torch.autograd.profiler.KinetoStepTracker._step_dict:
        return False
    return any(
        issubclass(type(each), torch.profiler.profile)
        and each.current_action == torch.profiler.ProfilerAction.WARMUP
        and each.step_rec_fn is not None
        for each in gc.get_objects()
    )


@atexit.register
def _stop_at_exit() -> None:
    if _held:
        _held[0][1]()
