"""The functions of torch through which every layer, backward pass and compiled function goes."""

from contextlib import AbstractContextManager
from types import CodeType, FrameType
from typing import Any

import torch


def calls_a_layer(code: CodeType) -> bool:
    return code is torch.nn.Module._call_impl.__code__


def runs_backward(code: CodeType) -> bool:
    """For `backward` and for `autograd.grad`."""
    return code is torch.autograd.graph._engine_run_backward.__code__


def runs_compiled_code(code: CodeType, module: str) -> bool:
    name: str = getattr(code, 'co_qualname', '')
    return module == 'torch._dynamo.eval_frame' and name.startswith('_TorchDynamoContext.__call__')


def first_argument(frame: FrameType) -> Any:
    """The layer, or the tensors from which backward starts."""
    return frame.f_locals[frame.f_code.co_varnames[0]]


def is_transforming() -> bool:
    """Under `jit.trace`, `vmap` and their like, what is done to a tensor becomes part of that."""
    return bool(torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())  # type: ignore[attr-defined,no-untyped-call]


def unseen_by_modes() -> AbstractContextManager[None]:
    """A function mode of the user's hears of nothing that is done to a tensor meanwhile."""
    return torch._C.DisableTorchFunction()
