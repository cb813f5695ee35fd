"""Each use of mmengine's private parts, and each workaround for it, in one place."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, zip_longest
from types import MethodType
from typing import Any
from unittest.mock import patch

import mmengine.config.config as config_module
import mmengine.evaluator.metric as metric_module
import torch
from mmengine.config.utils import MODULE2PACKAGE
from mmengine.hooks import EarlyStoppingHook, EMAHook
from mmengine.optim import OptimWrapper, OptimWrapperDict

from runner_pkg.distributed import comm


def make_current(instance: Any, manager: Any) -> None:
    """Make this what `get_current_instance()` returns, even if an older one has its name."""
    instances = manager._instance_dict
    instances.pop(instance.instance_name, None)
    instances[instance.instance_name] = instance


def _package_folder(package: str) -> str | None:
    module = next((m for m, p in MODULE2PACKAGE.items() if p == package), package)
    spec = importlib.util.find_spec(module)
    return os.path.dirname(spec.origin) if spec and spec.origin else None


@contextmanager
def config_reading(opener: Callable[..., Any], parser: Callable[[str], Any]) -> Iterator[None]:
    """Have `Config.fromfile` read each file, bases included, through our functions."""
    replacements = {
        'open': opener,
        'load': parser,
        # mmengine finds `package::` bases through pkg_resources, which setuptools has dropped.
        'is_installed': lambda package: _package_folder(package) is not None,
        'get_installed_path': _package_folder,
        # It would log the value of each environment variable that a config uses.
        'print_log': lambda *args, **kwargs: None,
    }
    with ExitStack() as stack:
        for name, value in replacements.items():
            stack.enter_context(patch.object(config_module, name, value, create=True))
        yield


@contextmanager
def gathering_in_memory() -> Iterator[None]:
    """Have metrics collect their results without mmengine's folder on a shared disk."""
    missing = object()

    def collect(results: list[Any], size: int, *args: Any, **kwargs: Any) -> list[Any]:
        parts = comm.gather(metric_module._to_cpu(results))
        dealt = chain.from_iterable(zip_longest(*parts, fillvalue=missing))
        return [result for result in dealt if result is not missing][:size]

    with patch.object(metric_module, 'collect_results', collect):
        yield


def wrappers_of(optim_wrapper: Any) -> list[Any]:
    if isinstance(optim_wrapper, OptimWrapperDict):
        return list(optim_wrapper.values())
    return [optim_wrapper]


def clip_without_sync(wrapper: Any) -> None:
    """mmengine reads the gradient's norm on each step. Ours hands the tensor to the history."""

    def clip(self: Any) -> None:
        groups = self.optimizer.param_groups
        params = [p for g in groups for p in g['params'] if p.requires_grad and p.grad is not None]
        norm = self.clip_func(params, **self.clip_grad_kwargs) if params else None
        if norm is not None:
            norm = norm.full_tensor() if hasattr(norm, 'full_tensor') else norm
            self.message_hub.update_scalar(f'train/{self.grad_name}', norm)

    if getattr(type(wrapper), '_clip_grad', None) is OptimWrapper._clip_grad:
        wrapper._clip_grad = MethodType(clip, wrapper)


def accumulation(wrapper: Any) -> int:
    return int(getattr(wrapper, '_accumulative_counts', 1))


def count_from(wrapper: Any, step: int, max_steps: int) -> None:
    """`initialize_count_status`, less its warning that a resume loses pending gradients."""
    wrapper._inner_count, wrapper._max_counts = step, max_steps
    wrapper._remainder_counts = max_steps % accumulation(wrapper)
    if getattr(wrapper, '_global_step', 0) < 0:  # or a scheduler warns, inside an accumulation
        wrapper._global_step = 0


def extend_schedule(scheduler: Any, old_end: int | None) -> None:
    """A scheduler makes no update at its `end`. If the end has moved on, make that update now."""
    at_old_end = old_end is not None and getattr(scheduler, '_global_step', None) == old_end
    if at_old_end and scheduler.end > old_end and not getattr(scheduler, 'need_val_args', False):
        scheduler._global_step -= 1
        scheduler.step()


def hook_state(hook: Any) -> Any:
    """A hook's state, or None. EarlyStoppingHook has some but does not offer it."""
    if hasattr(hook, 'state_dict'):
        return hook.state_dict()
    if isinstance(hook, EarlyStoppingHook):
        return {'wait_count': hook.wait_count, 'best_score': hook.best_score}
    return None


def set_hook_state(hook: Any, state: Any) -> None:
    if hasattr(hook, 'load_state_dict'):
        hook.load_state_dict(state)
    elif isinstance(hook, EarlyStoppingHook):
        vars(hook).update(state)


def undo_evaluation(hook: Any) -> None:
    """EMAHook swaps its weights in for a validation, and back only if that runs to its end."""
    if isinstance(hook, EMAHook):
        with torch.no_grad():
            hook._swap_ema_parameters()
