"""Looking at single samples of an indexed dataset, outside a pass."""

import bisect
import copy
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, SubsetRandomSampler

from runner_pkg.data.batches import count_samples
from runner_pkg.data.seeking import sampler_of
from runner_pkg.data.workers import IndicesWithSeed
from runner_pkg.distributed.rng import seed_host

_FILE_NAME = re.compile(r'[^\n]{1,1000}\.[A-Za-z][A-Za-z0-9]{0,7}')


def load_aside(
    dataloader: Any, batches: list[Any], seed: tuple[object, ...] | None, **options: Any
) -> Iterator[Any]:
    """Load the batches with these indices, each from `seed` if there is one.

    A loader that has workers uses one, since a dataset may open files that they must not inherit.
    """
    count = min(1, dataloader.num_workers)
    requests = [IndicesWithSeed(indices, seed, None) for indices in batches] if count else batches
    is_single = dataloader.batch_sampler is None
    arguments = dict(dataset=dataloader.dataset, collate_fn=dataloader.collate_fn) | options
    aside: DataLoader[Any] = DataLoader(
        **arguments,
        **(dict(sampler=requests, batch_size=None) if is_single else dict(batch_sampler=requests)),
        num_workers=count,
        worker_init_fn=dataloader.worker_init_fn,
        multiprocessing_context=dataloader.multiprocessing_context,
        generator=torch.Generator().manual_seed(secrets.randbits(63)),  # for the worker's own seed
    )
    iterator = iter(aside)
    for _ in batches:
        if seed is not None and not count:
            seed_host(*seed)
        yield next(iterator)


def first_axis_grows(dataloader: Any, indices: Any) -> bool:
    """Whether collating each of these samples twice makes the batch's first axis longer."""
    collate = partial(_rows_once_and_twice, dataloader.collate_fn)
    once, twice = next(load_aside(dataloader, [indices], ('axis',), collate_fn=collate))
    return bool(twice >= 1.5 * once > 0)


def _rows_once_and_twice(collate: Callable[[Any], Any], samples: Any) -> tuple[int, int]:
    """A dataset's `__getitems__` may give a batch that is no list, and cannot be doubled."""
    if not isinstance(samples, list):
        return 0, 0
    doubled = copy.deepcopy(samples) + copy.deepcopy(samples)  # collate may change them
    return count_samples(collate(samples)) or 0, count_samples(collate(doubled)) or 0


def chosen_indices(loader: Any) -> tuple[Any, Any]:
    """The dataset under the loader's Subsets, and the indices that it reads of it; or None."""
    sampler = sampler_of(loader)
    sampler = getattr(sampler, 'whole', sampler)  # which we have divided among the ranks
    dataset, indices = loader.dataset, None
    if isinstance(sampler, SubsetRandomSampler | list | range):
        indices = np.asarray(getattr(sampler, 'indices', sampler))
    while isinstance(dataset, Subset):
        own = np.asarray(dataset.indices)
        dataset, indices = dataset.dataset, own if indices is None else own[indices]
    return dataset, indices


def number_of(index: Any) -> int | None:
    """A sampler may give a tensor, or pair an index with something else, such as a size."""
    if isinstance(index, tuple) and index:
        index = index[0]
    is_one = isinstance(index, torch.Tensor) and index.numel() == 1
    return int(index) if is_one or isinstance(index, Integral) else None


def numbers_of(indices: Iterable[Any] | None) -> list[int] | None:
    """None unless each is a number."""
    numbers = [number_of(each) for each in indices or ()]
    return (
        [each for each in numbers if each is not None] if numbers and None not in numbers else None
    )


def lineage(dataset: Any, index: int) -> Iterator[tuple[Any, int]]:
    """The sample's dataset and index, and then the same inside each subset and joined dataset."""
    yield dataset, index
    if isinstance(dataset, Subset):
        yield from lineage(dataset.dataset, int(dataset.indices[index]))
    elif isinstance(dataset, ConcatDataset):
        ends = dataset.cumulative_sizes
        part = bisect.bisect_right(ends, index)
        yield from lineage(dataset.datasets[part], index - (ends[part - 1] if part else 0))


def rows_of(dataset: Any, index: int) -> Iterator[Any]:
    """Its entry in each list, array or table of the dataset that has one for every sample."""
    size = len(dataset)
    for column in list(getattr(dataset, '__dict__', {}).values()):
        is_column = isinstance(column, list | tuple) or bool(getattr(column, 'ndim', None))
        if is_column and len(column) == size:
            yield getattr(column, 'iloc', column)[index]


def file_of(dataset: Any, index: int) -> str | None:
    with suppress(Exception):  # all of it is the user's code and data
        *_, (dataset, index) = lineage(dataset, index)
        if hasattr(dataset, 'get_data_info'):  # mmengine's
            rows: Iterable[Any] = [dataset.get_data_info(index)]
        else:
            rows = rows_of(dataset, index)
        return next(filter(None, map(_file_in, rows)), None)
    return None


def _file_in(row: Any) -> str | None:
    row = row.to_dict() if hasattr(row, 'iloc') else row
    fields = row.values() if isinstance(row, Mapping) else row
    for each in fields if isinstance(row, Mapping | list | tuple) else [row]:
        if isinstance(each, os.PathLike) or (isinstance(each, str) and _FILE_NAME.fullmatch(each)):
            return os.fsdecode(each)
    return None


def sample_text(dataset: Any, index: int) -> str:
    """For a message: its index, and its file or its index in the dataset underneath."""
    about = file_of(dataset, index)
    with suppress(IndexError, TypeError):
        *_, (inner, inner_index) = lineage(dataset, index)
        if about is None and inner is not dataset:
            about = f'{inner_index} of its {type(inner).__name__}'
    return f'sample {index} ({about})' if about else f'sample {index}'
