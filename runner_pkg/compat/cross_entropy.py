"""Hearing of the cross-entropies of a pass, at no cost to its other operations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from runner_pkg.compat.patching import wrapping

Listener = Callable[[dict[str, Any]], None]
_LEADING = ('input', 'target', 'weight', 'size_average', 'ignore_index')  # of both functions


def _telling(listener: Listener, function: Callable[..., Any]) -> Callable[..., Any]:
    def tell_and_call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            listener(dict(zip(_LEADING, args, strict=False), **kwargs))
        return function(*args, **kwargs)

    return tell_and_call


@contextmanager
def hearing_of_cross_entropies(listener: Listener) -> Iterator[None]:
    """`listener` gets the arguments of each call by name, but not of one in compiled code."""
    wrap = partial(_telling, listener)
    with wrapping(functional, 'cross_entropy', wrap), wrapping(functional, 'nll_loss', wrap):
        yield
