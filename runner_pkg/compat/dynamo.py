"""What torch.compile has done in this process. Asking imports nothing."""

import re
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, TypeVar

import torch

from runner_pkg.compat.patching import replaced

F = TypeVar('F', bound=Callable[..., Any])


def compilations() -> int:
    return sum(_read('convert_frame', 'FRAME_COMPILE_COUNTER').values())


def recompiled() -> dict[CodeType, list[str]]:
    """For each function that was compiled again, the conditions that no longer held."""
    return {
        code: [
            re.sub(r'^\d+/\d+: |\s+#.*', '', str(each).split('\n')[0]).strip() for each in failed
        ]
        for code, failed in _read('utils', 'guard_failures').items()
        if failed and isinstance(code, CodeType)
    }


def _read(module: str, table: str) -> dict[Any, Any]:
    return dict(getattr(sys.modules.get(f'torch._dynamo.{module}'), table, {}))


def never_compiled(function: F) -> F:
    """As `torch.compiler.disable`, but the slow import waits for the first call."""

    def call(*args: Any, **kwargs: Any) -> Any:  # torch marks it, which a method does not allow
        return function(*args, **kwargs)

    disabled: F = getattr(torch, '_disable_dynamo', torch.compiler.disable)(call)
    return disabled


def compiling_train_step(model: Any, options: Mapping[str, Any]) -> AbstractContextManager[None]:
    """The model's `train_step` is compiled for a while, as under mmengine's Runner."""
    return replaced(model, train_step=torch.compile(model.train_step, **options))
