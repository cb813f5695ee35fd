"""Averaging, over ranks, the gradients that neither DDP nor FSDP holds."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from mmengine.optim import OptimWrapper
from torch import nn

from runner_pkg.compat.optim import wrapping_method
from runner_pkg.distributed import comm
from runner_pkg.distributed.fsdp import is_sharded
from runner_pkg.distributed.wrappers import average_gradients, exchanged_by
from runner_pkg.loops.loss import loss_parameters_in
from runner_pkg.loops.train_module import TrainModule


def parameters_of(wrapper: OptimWrapper) -> list[nn.Parameter]:
    groups = wrapper.optimizer.param_groups
    return [each for group in groups for each in group['params'] if each.requires_grad]


def unsynced_parameters(train_module: TrainModule, wrapper: OptimWrapper) -> list[nn.Parameter]:
    """The loss's, and those that a hook has thawed or added; all, if the model has no wrapper."""
    if comm.world_size() == 1:
        return []
    if (exchanged := exchanged_by(train_module.model)) is not None:
        return [parameter for parameter in parameters_of(wrapper) if parameter not in exchanged]
    if train_module.model is train_module.module and not is_sharded(train_module.model):
        return parameters_of(wrapper)
    return loss_parameters_in(wrapper, train_module)


@contextmanager
def averaging_before_updates(train_module: TrainModule) -> Iterator[None]:
    def averaged(step: Callable[..., Any]) -> Callable[..., Any]:
        def average_and_step(wrapper: OptimWrapper, *args: Any, **kwargs: Any) -> Any:
            if parameters := unsynced_parameters(train_module, wrapper):
                average_gradients(parameters)
            return step(*args, **kwargs)

        return average_and_step

    is_under_ddp = exchanged_by(train_module.model) is not None
    with ExitStack() as stack:
        for wrapper in train_module.wrappers:
            if is_under_ddp or unsynced_parameters(train_module, wrapper):
                stack.enter_context(wrapping_method(wrapper, 'step', averaged))
        yield
