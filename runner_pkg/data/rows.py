"""Taking some of a batch's samples out of it."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from mmengine.structures import BaseDataElement

from runner_pkg.data.batches import is_stacked
from runner_pkg.distributed import rng

Rows = slice | list[int]


class Indivisible(ValueError):
    """A field of the batch has no row for each sample."""


class Cutter:
    """For the batches of one loader, or with None of an unknown one."""

    def __init__(self, loader: Any = None) -> None:
        self._loader = loader

    def take(self, batch: Any, rows: Rows, count: int) -> Any:
        """Those of its `count` samples."""
        return _take(batch, rows, count, partial(self._lists_samples, batch), 'batch')

    def _lists_samples(self, batch: Any, path: str) -> bool:
        """Whether the list at `path` has an item for each sample, or is a list of fields.

        Shapes do not tell for n tensors of n rows in a batch of n, such as three images in colour.
        """
        if self._lengths_for_one is not None and path in self._lengths_for_one:
            return self._lengths_for_one[path] == 1
        fields = batch.values() if isinstance(batch, Mapping) else batch
        return not any(isinstance(each, torch.Tensor) for each in fields)

    @cached_property
    def _lengths_for_one(self) -> dict[str, int] | None:
        """The length of each list in a batch of one sample, by its path."""
        with suppress(Exception), rng.preserved():  # it may have no indices, or need its workers
            return dict(_lengths(self._loader.collate_fn([self._loader.dataset[0]]), 'batch'))
        return None


def _lengths(value: Any, path: str) -> Iterator[tuple[str, int]]:
    if isinstance(value, list | tuple):
        yield path, len(value)
    if isinstance(value, Mapping | list | tuple):
        for key, field in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _lengths(field, f'{path}[{key!r}]')


def _take(
    value: Any, rows: Rows, count: int, lists_samples: Callable[[str], bool], path: str
) -> Any:
    def part(key: object, field: Any) -> Any:
        return _take(field, rows, count, lists_samples, f'{path}[{key!r}]')

    if isinstance(value, torch.Tensor | np.ndarray):
        if is_stacked(value, count):
            return value[rows]
        if value.shape[:1] in ((), (1,)):  # it holds for all samples
            return value
        raise Indivisible(f'{path} has the shape {tuple(value.shape)}, for {count} samples')
    if isinstance(value, Mapping):
        fields = {key: part(key, field) for key, field in value.items()}
        if not isinstance(value, UserDict):
            return fields
        value = copy.copy(value)
        value.data = fields
        return value
    if hasattr(value, '_fields'):
        return type(value)(*map(part, value._fields, value))
    if isinstance(value, list | tuple):
        has_fields = len(value) != count or (
            any(_has_rows(each, count) for each in value)
            if path == 'batch'
            else all(_has_rows(each, count) for each in value) and not lists_samples(path)
        )
        if has_fields:
            return type(value)(part(key, field) for key, field in enumerate(value))
        return value[rows] if isinstance(rows, slice) else type(value)(value[row] for row in rows)
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    raise Indivisible(f'{path} is a {type(value).__name__}')


def _has_rows(value: Any, count: int) -> bool:
    if isinstance(value, Mapping):
        return any(_has_rows(each, count) for each in value.values())
    if isinstance(value, list | tuple):
        return len(value) == count or any(_has_rows(each, count) for each in value)
    return is_stacked(value, count)


def tensors_in(data: Any, path: str = '') -> list[tuple[str, torch.Tensor]]:
    """Each with its path, such as `['image']`."""
    if isinstance(data, torch.Tensor):
        return [(path, data)]
    if isinstance(data, np.ndarray) and data.dtype.kind == 'f':
        return [(path, torch.from_numpy(data.astype(np.float64)))]
    if isinstance(data, Mapping | BaseDataElement):
        fields = list(data.items())
    else:
        fields = list(enumerate(data)) if isinstance(data, list | tuple) else []
    return [each for key, field in fields for each in tensors_in(field, f'{path}[{key!r}]')]
