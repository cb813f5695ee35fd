"""Splitting a step that is not ours, such as a model's `train_step`, into its phases.

Such a step calls the optimizer wrapper, so the wrapper's methods are replaced on the instance by
ones that switch the timeline. A proxy would not work, because the wrapper calls them on itself.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from mmengine.optim import OptimWrapper

from runner_pkg.compat.collectives import before_ddp_waits
from runner_pkg.compat.optim import wrappers_of
from runner_pkg.compat.patching import replaced
from runner_pkg.timeline.recorder import Phase, Timeline


def time_the_wait_for_ranks(loss: torch.Tensor, timeline: Timeline) -> None:
    """Count the end of this loss's backward, after the last local gradient, as waiting."""
    before_ddp_waits(loss, lambda: timeline.switch(timeline.ranks))


def _timed(
    method: Callable[..., Any], timeline: Timeline, phase: Phase, *, waits_for_ranks: bool
) -> Callable[..., Any]:
    @functools.wraps(method)  # schedulers look for a mark that they have put on `step`
    def timed(wrapper: OptimWrapper, *args: Any, **kwargs: Any) -> Any:
        if waits_for_ranks:
            time_the_wait_for_ranks(args[0] if args else kwargs['loss'], timeline)
        previous = timeline.switch(phase)
        result = method(*args, **kwargs)
        timeline.switch(previous)
        return result

    return timed


@contextmanager
def timed_wrapper(
    optim_wrapper: OptimWrapper, timeline: Timeline, *, ddp: bool, compiled: bool
) -> Iterator[None]:
    phases = {
        'backward': timeline.backward,
        'step': timeline.optimizer,
        'zero_grad': timeline.phase('optimizer', 'zero_grad'),
    }
    with ExitStack() as stack:
        for wrapper in wrappers_of(optim_wrapper):
            for name, phase in phases.items():
                waits = ddp and name == 'backward'
                timed = _timed(getattr(wrapper, name), timeline, phase, waits_for_ranks=waits)
                if compiled:
                    timed = torch.compiler.disable(timed)  # type: ignore[no-untyped-call]
                stack.enter_context(replaced(wrapper, **{name: MethodType(timed, wrapper)}))
        yield
