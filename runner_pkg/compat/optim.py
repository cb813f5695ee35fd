"""mmengine's optimizer wrappers and schedulers."""

import functools
import inspect
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import MethodType
from typing import Any, TypeAlias

import torch
from mmengine.optim import OptimWrapper, OptimWrapperDict, _ParamScheduler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runner_pkg.compat import private
from runner_pkg.compat.patching import replaced

Scheduler: TypeAlias = _ParamScheduler
# With several optimizers, a list under the name of each.
Schedulers: TypeAlias = list[Scheduler] | dict[str, list[Scheduler]] | None


def wrappers_of(optim_wrapper: OptimWrapper) -> list[OptimWrapper]:
    """One wrapper for each optimizer."""
    if isinstance(optim_wrapper, OptimWrapperDict):
        return list(optim_wrapper.values())
    return [optim_wrapper]


def clip_without_sync(wrapper: OptimWrapper) -> None:
    """mmengine reads the gradient's norm on each step. Ours hands the tensor to the history."""

    def clip(self: OptimWrapper) -> None:
        groups = self.optimizer.param_groups
        params = [p for g in groups for p in g['params'] if p.requires_grad and p.grad is not None]
        norm = self.clip_func(params, **self.clip_grad_kwargs) if params else None
        if norm is not None:
            norm = norm.full_tensor() if hasattr(norm, 'full_tensor') else norm
            self.message_hub.update_scalar(f'train/{self.grad_name}', norm)

    if getattr(type(wrapper), '_clip_grad', None) is OptimWrapper._clip_grad:
        wrapper._clip_grad = MethodType(clip, wrapper)


def accumulation(wrapper: OptimWrapper) -> int:
    return int(getattr(wrapper, '_accumulative_counts', 1))


def pending_steps(wrapper: OptimWrapper) -> int:
    """The steps whose gradients wait for the next update."""
    return int(wrapper._inner_count) % accumulation(wrapper)


def count_a_step(wrapper: OptimWrapper, steps: int = 1) -> None:
    """As `backward` does. Updates fall on the steps that this count says."""
    wrapper._inner_count += steps


def steps_counted(wrapper: OptimWrapper) -> int:
    return int(wrapper._inner_count)


def count_from(wrapper: OptimWrapper, step: int, max_steps: int) -> None:
    """`initialize_count_status`, less its warning that a resume loses pending gradients."""
    wrapper._inner_count, wrapper._max_counts = step, max_steps
    wrapper._remainder_counts = max_steps % accumulation(wrapper)
    if getattr(wrapper, '_global_step', 0) < 0:  # or a scheduler warns, inside an accumulation
        wrapper._global_step = 0


def end_at(wrapper: OptimWrapper, last_step: int | None) -> None:
    """That step makes an update, however few have accumulated. None if it is not known."""
    wrapper._max_counts = -1 if last_step is None else last_step
    wrapper._remainder_counts = wrapper._max_counts % accumulation(wrapper)


def has_pending_gradients(wrapper: OptimWrapper) -> bool:
    return pending_steps(wrapper) > 0 and wrapper._inner_count != wrapper._max_counts


def steps_taken_by(state: Mapping[str, Any]) -> int | None:
    """Of the state of a scheduler of mmengine's or of torch's."""
    steps: int | None = state.get('_global_step', state.get('last_epoch'))
    return steps


def last_rates_of(scheduler: LRScheduler) -> list[float]:
    return [float(rate) for rate in scheduler._last_lr]


def schedulers_inside(scheduler: LRScheduler) -> list[LRScheduler]:
    """Of torch's SequentialLR and ChainedScheduler."""
    return list(getattr(scheduler, '_schedulers', ()))


def scales_gradients(wrapper: OptimWrapper) -> bool:
    return bool(getattr(getattr(wrapper, 'loss_scaler', None), '_enabled', False))


@contextmanager
def unscaled(wrapper: OptimWrapper) -> Iterator[bool]:
    """Around its `step`. Yields whether the gradient scaler will let the update happen."""
    if not scales_gradients(wrapper):
        yield True
        return
    scaler = wrapper.loss_scaler
    scaler.unscale_(wrapper.optimizer)
    overflows = scaler._found_inf_per_device(wrapper.optimizer).values()
    with replaced(scaler, unscale_=lambda optimizer: None):  # a second call is an error
        yield not any(overflows)


def is_being_skipped(optimizer: Optimizer) -> bool:
    """Inside its `step`. A gradient scaler calls that of a fused optimizer all the same."""
    return bool(getattr(optimizer, 'found_inf', False))


def has_own_update(wrapper: OptimWrapper) -> bool:
    """Whether a subclass or a hook has changed `update_params`, or the scaling inside it."""
    return (
        getattr(wrapper.update_params, '__func__', None) is not OptimWrapper.update_params
        or getattr(wrapper.scale_loss, '__func__', None) is not OptimWrapper.scale_loss
    )


def changes_to(parameter: torch.Tensor) -> int:
    """A counter that moves whenever the tensor is changed in place, as by an optimizer."""
    return parameter._version if private.VERSIONS else time.monotonic_ns()


def wrapping_method(
    wrapper: OptimWrapper, name: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> AbstractContextManager[None]:
    """Put `wrap(method)` in the place of one of this wrapper's methods for a while.

    Like any method, the new one gets the wrapper first. A proxy would not work, because the wrapper
    calls its methods on itself.
    """
    method = getattr(wrapper, name)
    wrapped = functools.wraps(method)(wrap(method))  # schedulers look for a mark on `step`
    return replaced(wrapper, **{name: MethodType(wrapped, wrapper)})


def flat_schedulers(found: Schedulers) -> list[Scheduler]:
    if isinstance(found, dict):
        return [scheduler for group in found.values() for scheduler in group]
    return found or []


def nested_schedulers(scheduler: Any) -> list[Any]:
    """It and those inside it, if it is one of torch's."""
    if not isinstance(getattr(scheduler, 'optimizer', None), torch.optim.Optimizer):
        return []
    inner = getattr(scheduler, '_schedulers', ())
    return [scheduler, *(each for part in inner for each in nested_schedulers(part))]


_AVERAGING = re.compile(r'torch\.optim\.swa_utils:(get_(?:ema|swa)_(?:multi_)?avg_fn)\.<locals>')


def arguments_of_averaging(function: Any) -> list[float] | None:
    """What torch's `get_ema_multi_avg_fn` or its like was given to make this; else None."""
    if not _AVERAGING.match(f'{function.__module__}:{function.__qualname__}'):
        return None
    return [float(cell.cell_contents) for cell in inspect.unwrap(function).__closure__ or ()]


def make_averaging(name: str, arguments: list[float]) -> Any:
    """By its `module:name`. Raises LookupError."""
    if not (match := _AVERAGING.match(name)):
        raise LookupError(name)
    return getattr(torch.optim.swa_utils, match[1])(*arguments)


def scale_all(tensors: list[torch.Tensor], factor: float | torch.Tensor) -> None:
    """In place, and with one kernel for all that are alike."""
    kinds: dict[object, list[torch.Tensor]] = {}
    for tensor in tensors:
        if type(tensor) is torch.Tensor and tensor.layout == torch.strided:
            kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        else:
            tensor.mul_(factor)
    for alike in kinds.values():
        there = factor.to(alike[0].device) if isinstance(factor, torch.Tensor) else factor
        torch._foreach_mul_(alike, there)
