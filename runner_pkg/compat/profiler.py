"""The state that torch's profiler keeps for the whole process."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from runner_pkg.compat import private
from runner_pkg.compat.patching import wrapping


def any_profiler_runs() -> bool:
    if not private.PROFILERS:
        return False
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


def keeping_stacks() -> dict[str, Any]:
    """Options without which `export_stacks` writes an empty file, even `with_stack`."""
    return {'experimental_config': torch._C._profiler._ExperimentalConfig(verbose=True)}


@contextmanager
def watching_starts(on_start: Callable[[], None]) -> Iterator[None]:
    """Call `on_start` just before any torch profiler starts, one in user code included."""
    if not private.PROFILERS:
        yield
        return

    def around(prepare: Callable[[object], None]) -> Callable[[object], None]:
        def announced(self: object) -> None:
            on_start()
            prepare(self)

        return announced

    with wrapping(torch.autograd.profiler.profile, '_prepare_trace', around):
        yield
