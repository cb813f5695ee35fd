"""Finding what a script trains. Nothing says where it keeps that, so all objects are searched."""

import gc
from collections.abc import Callable, Collection

import torch
from torch import nn
from torch.optim import Optimizer

from runner_pkg.profiling.graphs import nodes_behind


def leaves_of(losses: object) -> list[torch.Tensor]:
    """The tensors that a backward from these would give a gradient."""
    given = losses if isinstance(losses, list | tuple) else [losses]
    nodes = nodes_behind(getattr(each, 'grad_fn', None) for each in given)
    return [node.variable for node in nodes if hasattr(node, 'variable')]


def all_models_and_optimizers() -> tuple[list[nn.Module], list[Optimizer]]:
    """The process's outermost modules, and its optimizers."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module | Optimizer)}
    found = [each for each in objects if type(each) in kinds]
    modules = [each for each in found if isinstance(each, nn.Module) and '_modules' in vars(each)]
    inner = {id(child) for each in modules for child in nn.Module.children(each)}
    outermost = [each for each in modules if id(each) not in inner]
    return outermost, [each for each in found if isinstance(each, Optimizer)]


def models_and_optimizers(trained: Collection[int]) -> tuple[list[nn.Module], list[Optimizer]]:
    """The outermost modules, largest first, and the optimizers that hold one of these tensors.

    Under FSDP no module does, and then any with a gradient counts.
    """
    outermost, optimizers = all_models_and_optimizers()

    def holding(counts: Callable[[torch.Tensor], bool]) -> tuple[list[nn.Module], list[Optimizer]]:
        sizes = {m: sum(p.numel() for p in nn.Module.parameters(m) if counts(p)) for m in outermost}
        models = sorted(filter(sizes.get, sizes), key=lambda each: -sizes[each])
        return models, [each for each in optimizers if any(map(counts, parameters_of(each)))]

    exact = holding(lambda each: id(each) in trained)
    return exact if exact[0] else holding(lambda each: each.is_leaf and each.grad is not None)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for group in vars(optimizer).get('param_groups', ()) for each in group['params']]
