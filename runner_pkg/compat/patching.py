"""Changing another library's object for a while."""

from collections.abc import Iterator
from contextlib import contextmanager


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
