"""The classes of torch, mmengine and this package that run a training and are no user's state."""

import dis
from collections import OrderedDict
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

T = TypeVar('T')
_MODULES = (
    *('runner_pkg.', 'torch.distributed.', 'torch._', 'torch.fx.', 'torch.jit.', 'torch.profiler.'),
    *('torch.nn.parallel.', 'torch.autograd.', 'torch.utils.hooks.', 'torch.utils._'),
    *('torch.utils.data.dataloader._', 'torchdata.stateful_dataloader.stateful_dataloader._'),
    *('mmengine.hooks.', 'mmengine.logging.', 'mmengine.runner.runner.', 'mmengine.runner.loops.'),
    *('mmengine.visualization.', 'mmengine.config.', 'mmengine.optim.optimizer.optimizer_w'),
    *('mmengine.evaluator.', 'mmengine.fileio.', 'mmengine.registry.', 'mmengine.model.wrappers.'),
)
# What users' own classes are, or build on.
_OPEN = ('runner_pkg.examples.', 'runner_pkg.hooks.base.', 'mmengine.hooks.hook.')
# A subclass of one of these is machinery too.
_BASES = (
    *('runner_pkg.runner.Runner', 'runner_pkg.loops.train.TrainLoop'),
    *('runner_pkg.loops.evaluation.EvalLoop', 'mmengine.runner.runner.Runner'),
    *('mmengine.runner.base_loop.BaseLoop', 'mmengine.utils.manager.ManagerMixin'),
    *('mmengine.evaluator.metric.BaseMetric', 'mmengine.evaluator.evaluator.Evaluator'),
)
_OPTIMIZER_HOOKS = [name for name in Optimizer.__annotations__ if name.endswith('_hooks')]
_OF_OPTIMIZERS = (*_OPTIMIZER_HOOKS, 'step', '_opt_called', '_zero_grad_profile_name')
_OF_LOADERS = ('_iterator', '_IterableDataset_len_called', '_DataLoader__initialized')
_answers: list[Any] = []


def per_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Remembers the answer for each class, until `forget_classes`."""
    _answers.append(remembering := cache(function))
    return remembering


def forget_classes() -> None:
    """After a run. A class that was defined in a function may hold a model in its closure."""
    for answers in _answers:
        answers.cache_clear()


def _path_of(kind: type) -> str:
    return f'{kind.__module__}.{kind.__qualname__}'


def _is_listed(kind: type) -> bool:
    return _path_of(kind).startswith(_MODULES) and not _path_of(kind).startswith(_OPEN)


@per_class
def is_machinery(kind: type) -> bool:
    return _is_listed(kind) or any(_path_of(base) in _BASES for base in kind.__mro__)


def is_instrument(value: Any) -> bool:
    """A function of ours, which stands on a user's object while something is timed or compiled."""
    while type(value) in (MethodType, partial):
        value = value.func if type(value) is partial else value.__func__
    is_function = type(value) is FunctionType
    module = value.__globals__.get('__name__') if is_function else type(value).__module__
    return f'{module}.'.startswith('runner_pkg.') and not f'{module}.'.startswith(_OPEN)


@per_class
def inherited_names(kind: type) -> frozenset[str]:
    """The attributes that belong to its base classes, where those are machinery."""
    names: set[str] = set()
    for base in filter(_is_listed, kind.__mro__):
        for method in (member for member in vars(base).values() if type(member) is FunctionType):
            for owner, step in pairwise(dis.get_instructions(method)):
                if step.opname == 'STORE_ATTR' and 'self' in (owner.argval, owner.argrepr[-4:]):
                    names.add(step.argval)
    names.update(_OF_OPTIMIZERS if issubclass(kind, Optimizer) else ())
    names.update(_OF_LOADERS if issubclass(kind, DataLoader) else ())
    return frozenset(names)


def add_bookkeeping(made: object) -> None:
    """To a module or an optimizer that was made without its constructor."""
    if isinstance(made, torch.nn.Module):
        torch.nn.Module.__init__(made)
    elif isinstance(made, Optimizer):
        vars(made).update({name: OrderedDict() for name in _OPTIMIZER_HOOKS})
        vars(made)['defaults'] = {}
        made._patch_step_function()
