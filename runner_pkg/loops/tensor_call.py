"""A model as a function from tensors to tensors, which is all that tracers accept."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from runner_pkg.compat.modules import pytree


class _Reads(TorchFunctionMode):
    """Notes every object that a torch function is given."""

    def __init__(self) -> None:
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, pytree.tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


class TensorCall(nn.Module):
    """Takes the tensors in `args` and `kwargs` that the model reads, in order.

    All else is fixed as given, which covers `mode='tensor'` and labels that go unused.
    """

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self._leaves, self._layout = pytree.tree_flatten((args, kwargs))
        tensors = [i for i, leaf in enumerate(self._leaves) if isinstance(leaf, torch.Tensor)]
        with _Reads() as reads:
            model(*args, **kwargs)
        # What scripted code reads cannot be seen from here.
        hidden = any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())
        self._slots = [i for i in tensors if hidden or id(self._leaves[i]) in reads.ids]
        if not self._slots:
            raise RuntimeError('the model reads no tensor from the batch.')

    def example(self) -> tuple[torch.Tensor, ...]:
        return tuple(self._leaves[slot] for slot in self._slots)

    def arguments(self, tensors: tuple[torch.Tensor, ...]) -> Any:
        """The model's own (args, kwargs), with `tensors` in the places of the example's."""
        leaves = list(self._leaves)
        for slot, tensor in zip(self._slots, tensors, strict=True):
            leaves[slot] = tensor
        return pytree.tree_unflatten(leaves, self._layout)

    def forward(self, *tensors: torch.Tensor) -> Any:
        args, kwargs = self.arguments(tensors)
        output = only_tensors(self.model(*args, **kwargs))
        if output is None:
            raise RuntimeError("the model returns no tensor (a BaseModel gets mode='tensor').")
        return output


def only_tensors(output: Any) -> Any:
    """The tensors in `output`, in plain dicts and tuples; None if there are none."""
    if isinstance(output, Mapping):
        named = {key: only_tensors(item) for key, item in output.items()}
        return {key: item for key, item in named.items() if item is not None} or None
    if isinstance(output, list | tuple):
        return tuple(item for item in map(only_tensors, output) if item is not None) or None
    return output if isinstance(output, torch.Tensor) else None
