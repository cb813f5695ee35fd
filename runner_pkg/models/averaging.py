"""Averaging, over ranks, the gradients that neither DDP nor FSDP holds."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

from mmengine.optim import OptimWrapper
from torch import nn

from runner_pkg.compat.patching import replaced
from runner_pkg.distributed import comm
from runner_pkg.distributed.fsdp import is_sharded
from runner_pkg.distributed.wrappers import average_gradients
from runner_pkg.models.learner import Learner
from runner_pkg.models.loss import loss_parameters_in


def parameters_of(wrapper: OptimWrapper) -> list[nn.Parameter]:
    groups = wrapper.optimizer.param_groups
    return [each for group in groups for each in group['params'] if each.requires_grad]


def unsynced_parameters(learner: Learner, wrapper: OptimWrapper) -> list[nn.Parameter]:
    """The loss's; and the model's too, if it has no wrapper around it."""
    if comm.world_size() == 1:
        return []
    if learner.model is learner.module and not is_sharded(learner.model):
        return parameters_of(wrapper)
    return loss_parameters_in(wrapper, learner)


@contextmanager
def averaging_before_updates(learner: Learner) -> Iterator[None]:
    def averaged(step: Callable[..., Any], parameters: list[nn.Parameter]) -> Any:
        @functools.wraps(step)
        def average_and_step(wrapper: OptimWrapper, *args: Any, **kwargs: Any) -> Any:
            average_gradients(parameters)
            return step(*args, **kwargs)

        return average_and_step

    with ExitStack() as stack:
        for wrapper in learner.wrappers:
            if parameters := unsynced_parameters(learner, wrapper):
                step = MethodType(averaged(wrapper.step, parameters), wrapper)
                stack.enter_context(replaced(wrapper, step=step))
        yield
