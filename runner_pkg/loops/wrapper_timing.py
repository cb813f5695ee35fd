"""Splitting a step that is not ours, such as a model's `train_step`, into its phases.

Such a step calls the optimizer wrapper, so the wrapper's methods switch the timeline.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from mmengine.optim import OptimWrapper

from runner_pkg.compat.collectives import before_ddp_waits
from runner_pkg.compat.optim import wrappers_of, wrapping_method
from runner_pkg.timer import Phase, Timeline


def time_the_wait_for_ranks(loss: torch.Tensor, timeline: Timeline) -> None:
    """Count the end of this loss's backward, after the last local gradient, as waiting."""
    before_ddp_waits(loss, lambda: timeline.switch(timeline.ranks))


def _timed(
    timeline: Timeline, phase: Phase, waits_for_ranks: bool, compiled: bool, method: Any
) -> Callable[..., Any]:
    def timed(wrapper: OptimWrapper, *args: Any, **kwargs: Any) -> Any:
        if waits_for_ranks:
            time_the_wait_for_ranks(args[0] if args else kwargs['loss'], timeline)
        previous = timeline.switch(phase)
        result = method(*args, **kwargs)
        timeline.switch(previous)
        return result

    return torch.compiler.disable(timed) if compiled else timed  # type: ignore[no-untyped-call]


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
                timed = partial(_timed, timeline, phase, ddp and name == 'backward', compiled)
                stack.enter_context(wrapping_method(wrapper, name, timed))
        yield
