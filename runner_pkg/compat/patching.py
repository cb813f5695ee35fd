"""Changing another library's object for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any


@contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """Give an instance or a module other attributes, and put its own back afterwards.

    It writes to `__dict__`, because a DataLoader refuses plain assignment. An attribute that
    someone else has replaced in the meantime is left as they set it.
    """
    namespace = vars(owner) if attributes else {}
    before = {name: namespace[name] for name in attributes if name in namespace}
    namespace.update(attributes)
    try:
        yield
    finally:
        for name, ours in attributes.items():
            if namespace.get(name) is not ours:
                continue
            if name in before:
                namespace[name] = before[name]
            else:
                del namespace[name]


@contextmanager
def wrapping(owner: object, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Put `wrap(original)` in the place of a class's or a module's function."""
    original = getattr(owner, name)
    wrapped = wrap(original)
    if isinstance(wrapped, FunctionType):  # so that `compat/private.py` can check the original
        wrapped.__wrapped__ = original  # type: ignore[attr-defined]
    setattr(owner, name, wrapped)
    try:
        yield
    finally:
        if getattr(owner, name) is wrapped:
            setattr(owner, name, original)
