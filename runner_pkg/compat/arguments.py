"""Changing what another program passes to torch, for a trial of that program."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from runner_pkg.compat.patching import wrapping


def editing_arguments(
    kind: type, edit: Callable[[dict[str, Any]], None]
) -> AbstractContextManager[None]:
    """`edit` may change the arguments of each call of that class's `__init__`, by their names."""

    def around(original: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def initialise(*args: Any, **kwargs: Any) -> None:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            edit(bound.arguments)
            original(*bound.args, **bound.kwargs)

        return initialise

    return wrapping(kind, '__init__', around)


def editing_threads(edit: Callable[[int], int]) -> AbstractContextManager[None]:
    """`torch.set_num_threads(count)` then sets `edit(count)`."""
    return wrapping(torch, 'set_num_threads', lambda original: lambda count: original(edit(count)))
