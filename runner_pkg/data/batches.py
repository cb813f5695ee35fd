"""What can be said of a batch without knowing its shape."""

import copy
import hashlib
from collections import UserDict
from collections.abc import Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from mmengine.structures import BaseDataElement

from runner_pkg.distributed.transfer import upload

# The names under which a batch may hold its targets, in the order they are tried.
TARGET_KEYS = ('labels', 'label', 'target', 'targets', 'y')


def to_device(data: Any, device: torch.device, *, is_new: bool = False) -> Any:
    """`data` with every tensor in it on `device`. If it `is_new`, nothing will write to it."""
    if isinstance(data, torch.Tensor):
        return upload(data, device, is_new=is_new)
    move = partial(to_device, device=device, is_new=is_new)
    if isinstance(data, BaseDataElement):
        moved = data.new()
        moved.set_data({key: move(value) for key, value in data.items()})
        return moved
    if isinstance(data, UserDict):  # such as a tokenizer's output, whose own `to` would block
        moved = copy.copy(data)
        moved.data = {key: move(value) for key, value in data.items()}
        return moved
    if hasattr(type(data), 'to'):  # some dicts answer to any attribute
        return data.to(device)
    if isinstance(data, Mapping):
        moved = copy.copy(data) if isinstance(data, MutableMapping) else {}
        for key, value in data.items():
            moved[key] = move(value)
        return moved
    if isinstance(data, list | tuple):
        items = [move(item) for item in data]
        return type(data)(*items) if hasattr(data, '_fields') else type(data)(items)
    if isinstance(data, SimpleNamespace) or (is_dataclass(data) and not isinstance(data, type)):
        moved = copy.copy(data)
        for name in getattr(data, '__dict__', None) or [field.name for field in fields(data)]:  # type: ignore[arg-type]
            object.__setattr__(moved, name, move(getattr(data, name)))  # frozen or not
        return moved
    return data


def as_arguments(data: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """How a plain module is called with `data`: `**` for a dict and `*` for a tuple."""
    if isinstance(data, list | tuple):
        return tuple(data), {}
    if isinstance(data, Mapping):
        return (), dict(data)
    return (data,), {}


def is_stacked(value: Any, count: int) -> bool:
    """Whether it is a tensor or an array of `count` rows."""
    return tuple(getattr(value, 'shape', ()))[:1] == (count,)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, ValueError, NotImplementedError):
        return None


def count_samples(batch: Any) -> int | None:
    """The number of samples in a batch, or None if nothing in it says."""
    is_an_object = not (isinstance(batch, Mapping | list | tuple | str) or hasattr(batch, 'shape'))
    return length_of(batch) if is_an_object else _rows_in(batch)


def _rows_in(value: Any) -> int | None:
    if not isinstance(value, Mapping) and (shape := getattr(value, 'shape', None)) is not None:
        return int(shape[0]) if len(shape) else None
    parts = list(value.values()) if isinstance(value, Mapping) else value
    if not isinstance(parts, list | tuple):
        return None
    # A stacked field says it best. A list is either a field that was left unstacked, with an item
    # for each sample, or a nested batch.
    for part in parts:
        if not isinstance(part, list | tuple) and (count := _rows_in(part)):
            return count
    for part in parts:
        if isinstance(part, list | tuple) and part:
            return len(part)
    return None


def digest_of(data: Any) -> str:
    """Equal for equal tensors, arrays and plain values, however they are nested."""
    if isinstance(data, Mapping):
        data = list(data.values())
    if isinstance(data, list | tuple):
        content = ','.join(map(digest_of, data)).encode()
    elif isinstance(data, torch.Tensor):
        flat = data.detach().to_dense().cpu().flatten().contiguous()
        content = flat.view(torch.uint8).numpy().tobytes()
    elif hasattr(data, 'tobytes'):  # an array or an image
        content = data.tobytes()
    else:  # any other object's text has its address, which differs between ranks
        content = repr(data).encode(errors='replace')
    return hashlib.blake2b(content, digest_size=8).hexdigest()
