"""Splitting a model's own `train_step` into forward, backward and optimizer.

The wrapper's methods are shadowed on the instance. A proxy would not work, because the wrapper
calls them on itself.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from mmengine.optim import OptimWrapperDict

from runner_pkg.timeline.recorder import Line, Timeline


def wrappers_of(optim_wrapper: Any) -> list[Any]:
    if isinstance(optim_wrapper, OptimWrapperDict):
        return list(optim_wrapper.values())
    return [optim_wrapper]


def _timed(call: Callable[..., Any], timeline: Timeline, line: Line) -> Callable[..., Any]:
    switch = timeline.switch

    def shadow(_: Any, *args: Any, **kwargs: Any) -> Any:
        previous = switch(line)
        result = call(*args, **kwargs)
        switch(previous)
        return result

    return shadow


def _noting_the_wait(call: Callable[..., Any], timeline: Timeline) -> Callable[..., Any]:
    """Bill the tail of a DDP backward, after the last local gradient, to waiting for ranks.

    DDP waits in an end-of-backward callback. Ours is queued earlier, so it runs first.
    """
    engine = torch.autograd.Variable._execution_engine

    def queue(_: torch.Tensor) -> None:
        engine.queue_callback(lambda: timeline.switch(timeline.ranks))  # type: ignore[arg-type]

    def backward(loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        loss.register_hook(queue)  # type: ignore[no-untyped-call]
        return call(loss, *args, **kwargs)

    return backward


@contextmanager
def shadowed(
    optim_wrapper: Any, timeline: Timeline, *, ddp: bool, compiled: bool
) -> Iterator[None]:
    lines = {
        'backward': timeline.backward,
        'step': timeline.optimizer,
        'zero_grad': timeline.line('optimizer', 'zero_grad'),
    }
    placed = []
    for wrapper in wrappers_of(optim_wrapper):
        for name, line in lines.items():
            original = getattr(wrapper, name)
            call = _noting_the_wait(original, timeline) if ddp and name == 'backward' else original
            # Schedulers look for a mark on `step`, and for a bound method if there is none.
            shadow: Any = functools.wraps(original)(_timed(call, timeline, line))
            if compiled:
                shadow = torch.compiler.disable(shadow)  # type: ignore[no-untyped-call]
            placed.append((wrapper, name, vars(wrapper).get(name), shadow))
            setattr(wrapper, name, MethodType(shadow, wrapper))
    try:
        yield
    finally:
        for wrapper, name, own, shadow in placed:
            if getattr(vars(wrapper).get(name), '__func__', None) is shadow:
                if own is None:
                    delattr(wrapper, name)
                else:
                    setattr(wrapper, name, own)
