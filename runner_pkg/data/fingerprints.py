"""Short digests of batches, which tell whether data are the same and give no sample away."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

MOST_FIELDS, MOST_DEPTH = 32, 5
_VALUES_OF_A_FIELD, _VALUES_OF_A_ROW = 256, 64


class Field(NamedTuple):
    """A checkpoint gives it back as a plain tuple."""

    checksum: int
    size: int
    axes: int
    is_whole_numbers: bool
    distinct_values: int


# The largest field comes first. It is empty if nothing of the batch can be read on the host.
Fingerprint = list[Field]


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, torch.Tensor | np.ndarray | Number | str | bytes):
        yield value
        return
    if hasattr(type(value), '__array_interface__'):  # an image
        yield np.asarray(value)
        return
    if isinstance(value, list | tuple):
        parts: Any = value
    elif isinstance(value, Mapping):
        parts = _by_key(value)
    elif hasattr(type(value), 'to_dict'):  # a graph, or one of mmengine's data elements
        parts = [value.to_dict()]
    else:
        parts = _by_key(getattr(value, '__dict__', {}))
    for part in parts if depth < MOST_DEPTH else ():
        yield from _leaves(part, depth + 1)


def _by_key(fields: Mapping[Any, Any]) -> list[Any]:
    """Keys that come from a set, as a data element's do, have another order in each process."""
    return [value for _, value in sorted(fields.items(), key=lambda item: str(item[0]))]


def _as_array(leaf: Any) -> NDArray[Any] | None:
    """None for what lies on a device, since reading it would make the step wait."""
    if isinstance(leaf, torch.Tensor):
        with suppress(TypeError, RuntimeError):  # a device, layout or type that numpy lacks
            tensor = leaf.detach()
            if tensor.is_cpu:
                return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()
        return None
    array = np.asarray(leaf)
    return None if array.dtype.hasobject else array


def _arrays_in(batch: Any) -> list[NDArray[Any]]:
    """Text counts only where there is no tensor, since it often holds a path of this machine."""
    leaves = list(islice(_leaves(batch), 8 * MOST_FIELDS))
    if any(isinstance(leaf, torch.Tensor | np.ndarray) for leaf in leaves):
        leaves = [leaf for leaf in leaves if not isinstance(leaf, str | bytes)]
    arrays = [array for array in map(_as_array, leaves[:MOST_FIELDS]) if array is not None]
    return sorted(arrays, key=lambda array: -array.size)


def fingerprint_of(batch: Any) -> Fingerprint:
    fields = []
    for array in _arrays_in(batch):
        values = array.flat[:: array.size // _VALUES_OF_A_FIELD | 1]
        checksum = zlib.crc32(values.tobytes(), array.size)
        kind = array.dtype.kind
        is_whole = kind in 'iub' or (kind == 'f' and bool((values == values.round()).all()))
        fields.append(Field(checksum, array.size, array.ndim, is_whole, len(np.unique(values))))
    return fields


def row_checksums(batch: Any) -> list[int]:
    """One for each sample of a batch whose fields are stacked, whatever its place in the batch."""
    arrays = [array for array in _arrays_in(batch) if array.ndim and array.size]
    checksums = [0] * len(arrays[0]) if arrays else []
    for array in arrays:
        if len(array) == len(checksums):
            rows = array.reshape(len(array), -1)
            for number, row in enumerate(rows[:, :: rows.shape[1] // _VALUES_OF_A_ROW | 1]):
                checksums[number] = zlib.crc32(row.tobytes(), checksums[number])
    return checksums


def content_of(batch: Any) -> int:
    """Its sum over a pass is the same for the same samples, in any order."""
    return sum(row_checksums(batch)) or sum(field.checksum for field in fingerprint_of(batch))


def is_varied(batch: Any) -> bool:
    """Made-up batches of zeros are alike everywhere, and that proves nothing."""
    arrays = _arrays_in(batch)
    if not (arrays and arrays[0].size):
        return False
    return arrays[0].size == 1 or bool((arrays[0] != arrays[0].flat[0]).any())


def without_noise(before: Fingerprint, now: Fingerprint, again: Fingerprint) -> Fingerprint:
    """`before`, in which a field that differs between two loads takes the value that it has now."""
    if not len(before) == len(now) == len(again):
        return before
    return [
        old if new == other else new for old, new, other in zip(before, now, again, strict=True)
    ]


def has_other_labels(before: Fingerprint, now: Fingerprint) -> bool:
    """Whether the inputs are the same, and whole numbers that come with them are not."""
    if len(before) != len(now) or not now:
        return False
    # Of token ids, their mask and their tags, which have one size, the ids vary most.
    inputs = max(range(len(now)), key=lambda index: (now[index].size, now[index].distinct_values))
    if before[inputs] != now[inputs] or now[inputs].axes < 2:
        return False
    changed = [new for old, new in zip(before, now, strict=True) if old != new]
    return bool(changed) and all(field.is_whole_numbers for field in changed)


def has_the_same_samples(before: list[Fingerprint], now: list[Fingerprint]) -> bool:
    """Of two runs of batches whose random transforms may differ: whether a field that changes from
    batch to batch, such as the labels, is the same in both, in too many values to be chance."""
    for old, new in zip(zip(*before, strict=False), zip(*now, strict=False), strict=False):
        if old == new and len(set(new)) > 1 and sum(field.size for field in new) >= 32:
            return True
    return False
