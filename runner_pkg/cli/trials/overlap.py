"""Finding validation samples that are in the training set, for `--smoke`."""

import os
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from runner_pkg.data.batches import digest_of
from runner_pkg.data.rows import tensors_in
from runner_pkg.data.samples import file_of, lineage, rows_of, sample_text
from runner_pkg.distributed import rng

SECONDS_FOR_A_SET = 1.0  # in each of the ways below
_LEAST_BYTES = 16  # two different samples may well be equal in less
_SHARE_BY_CHANCE = 0.005  # text repeats itself here and there

Key = Callable[[Any, int], Hashable | None]


def _same_place(dataset: Any, index: int) -> Hashable:
    """As in two subsets of one dataset."""
    *_, (inner, at) = lineage(dataset, index)
    return id(inner), at


def _same_file(dataset: Any, index: int) -> Hashable | None:
    """A bare name may stand under another folder in each set."""
    path = file_of(dataset, index)
    return os.path.realpath(path) if path and os.path.isfile(path) else None


def _same_stored_row(dataset: Any, index: int) -> Hashable | None:
    """From before any random transform."""
    *_, (inner, at) = lineage(dataset, index)
    rows = [each for each in rows_of(inner, at) if isinstance(each, torch.Tensor | np.ndarray)]
    return digest_of(rows) if sum(each.nbytes for each in rows) >= _LEAST_BYTES else None


def _same_as_loaded(dataset: Any, index: int) -> Hashable | None:
    sample = dataset[index]
    size = sum(tensor.nbytes for _, tensor in tensors_in(sample))
    return digest_of([tensor for _, tensor in tensors_in(sample)]) if size >= _LEAST_BYTES else None


def _keys(dataset: Any, key: Key) -> Iterator[tuple[int, Hashable]]:
    deadline = time.monotonic() + SECONDS_FOR_A_SET
    for index in range(len(dataset)):
        if (found := key(dataset, index)) is None or time.monotonic() > deadline:
            return
        yield index, found


def _shared(train: Any, val: Any, key: Key) -> tuple[list[tuple[int, int]], int]:
    """Pairs of indices, and how many validation samples were looked at."""
    of_val = list(_keys(val, key))
    of_train = list(_keys(train, key)) if of_val else []
    known = {found: index for index, found in reversed(of_train)}
    # Many samples with one key are clips of one file, or data with few possible values.
    if key is not _same_place and len(known) < 0.9 * len(of_train):
        return [], 0
    return [(index, known[found]) for index, found in of_val if found in known], len(of_val)


def overlap_warning(train: Any, val: Any) -> str | None:
    """Of two datasets. Large ones are looked at in part."""
    if not all(
        hasattr(each, '__len__') and not isinstance(each, IterableDataset) for each in (train, val)
    ):
        return None
    for key in (_same_place, _same_file, _same_stored_row, _same_as_loaded):
        with rng.preserved(), suppress(Exception):  # a sample that raises is for training to name
            pairs, seen = _shared(train, val, key)
            by_chance = _SHARE_BY_CHANCE * seen if key in (_same_stored_row, _same_as_loaded) else 0
            if len(pairs) > by_chance:
                part = '' if seen == len(val) else 'first '
                return (
                    f'{len(pairs):,} of the {part}{seen:,} validation samples are in the training '
                    f'set: {sample_text(val, pairs[0][0])} is its sample {pairs[0][1]}.'
                )
    return None
