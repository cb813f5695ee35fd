"""Splitting a model's own `train_step` into forward, backward and optimizer.

The wrapper's methods are shadowed on the instance. A proxy would not work, because the wrapper
calls them on itself.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from mmengine.optim import OptimWrapper

from runner_pkg import compat
from runner_pkg.timeline.recorder import Line, Timeline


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


def _in_one_go(
    wrapper: Any, calls: dict[str, Callable[..., Any]], timeline: Timeline
) -> Callable[..., None]:
    """`update_params` of a plain wrapper, less its division of the loss by 1 and three shadows.

    It steps aside for accumulation, and for a hook that replaces one of the three methods.
    """
    general, switch = wrapper.update_params, timeline.switch
    backward, step, zero_grad = calls['backward'], calls['step'], calls['zero_grad']
    shadows = wrapper.backward, wrapper.step, wrapper.zero_grad

    def update_params(_: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        as_placed = (wrapper.backward, wrapper.step, wrapper.zero_grad) == shadows
        if args or kwargs or not as_placed or compat.accumulation(wrapper) != 1:
            general(loss, *args, **kwargs)
            return
        previous = switch(timeline.backward)
        backward(loss)
        switch(timeline.optimizer)
        step()
        zero_grad()
        switch(previous)

    return update_params


@contextmanager
def _placed(wrapper: Any, name: str, shadow: Any) -> Iterator[None]:
    own = vars(wrapper).get(name)
    setattr(wrapper, name, MethodType(shadow, wrapper))
    try:
        yield
    finally:
        if getattr(vars(wrapper).get(name), '__func__', None) is shadow:
            if own is None:
                delattr(wrapper, name)
            else:
                setattr(wrapper, name, own)


@contextmanager
def shadowed(
    optim_wrapper: Any, timeline: Timeline, *, ddp: bool, compiled: bool
) -> Iterator[None]:
    lines = {
        'backward': timeline.backward,
        'step': timeline.optimizer,
        'zero_grad': timeline.line('optimizer', 'zero_grad'),
    }
    with ExitStack() as stack:
        for wrapper in compat.wrappers_of(optim_wrapper):
            calls = {name: getattr(wrapper, name) for name in lines}
            if ddp:
                calls['backward'] = _noting_the_wait(calls['backward'], timeline)
            for name, line in lines.items():
                # Schedulers look for a mark on `step`, and for a bound method if there is none.
                shadow = functools.wraps(getattr(wrapper, name))(
                    _timed(calls[name], timeline, line)
                )
                if compiled:
                    shadow = torch.compiler.disable(shadow)  # type: ignore[no-untyped-call]
                stack.enter_context(_placed(wrapper, name, shadow))
            patched = vars(wrapper).keys() & {'update_params', 'scale_loss', 'should_update'}
            if type(wrapper) is OptimWrapper and not compiled and not patched:
                whole = _in_one_go(wrapper, calls, timeline)
                stack.enter_context(_placed(wrapper, 'update_params', whole))
        yield
