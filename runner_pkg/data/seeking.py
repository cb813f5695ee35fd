"""Finding a place in a sampler's order without reading a sample."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from mmengine.dataset import DefaultSampler, InfiniteSampler
from torch.utils.data import BatchSampler, ChainDataset, ConcatDataset, Subset


def sampler_of(loader: Any) -> Any:
    """The sampler that gives single indices."""
    inner = getattr(getattr(loader, 'batch_sampler', None), 'sampler', None)
    return getattr(loader, 'sampler', None) if inner is None else inner


def batch_size_of(loader: Any) -> int | None:
    size: int | None = getattr(getattr(loader, 'batch_sampler', None), 'batch_size', None)
    return size


def set_epoch(loader: Any, epoch: int) -> None:
    """Tell each part of a loader that wants to know, through subsets and joined datasets too."""
    parts = [loader, getattr(loader, 'batch_sampler', None), sampler_of(loader)]
    parts += [getattr(loader, 'collate_fn', None), *_datasets(getattr(loader, 'dataset', None))]
    for part in {id(part): part for part in parts}.values():
        if part is not None and hasattr(part, 'set_epoch'):
            part.set_epoch(epoch)


def _datasets(dataset: object) -> list[object]:
    if isinstance(dataset, Subset):
        return [dataset, *_datasets(dataset.dataset)]
    inner = dataset.datasets if isinstance(dataset, ConcatDataset | ChainDataset) else ()
    return [dataset, *(each for part in inner for each in _datasets(part))]


def seek(source: Any, samples: int, batch_size: int, world_size: int) -> Iterator[Any]:
    """The batches of `source` that follow once all ranks together have taken `samples`.

    mmengine's two samplers deal out one shared order, so for them it is the same place whatever
    the batch size and the number of ranks were. Others are advanced by whole batches.
    """
    if isinstance(source, BatchSampler):
        sampler: Any = source.sampler
        if type(sampler) is InfiniteSampler:
            sampler.indices = _endless(sampler, samples)
            return iter(source)
        if type(sampler) is DefaultSampler and type(source) is BatchSampler:
            rest = _rest_of_epoch(sampler, samples)
            return iter(BatchSampler(rest, source.batch_size, source.drop_last))
    batches: Iterator[Any] = iter(source)
    # Skipping now, and not at the first `next`, keeps the sampler's draws where they were.
    for _ in islice(batches, samples // (batch_size * world_size)):
        pass
    return batches


def _rest_of_epoch(sampler: Any, samples: int) -> list[int]:
    whole = copy.copy(sampler)
    whole.rank, whole.world_size, whole.total_size = 0, 1, len(sampler.dataset)
    order = list(whole)
    rest = order[samples:]
    if sampler.round_up:
        rest += (order * sampler.world_size)[: -len(rest) % sampler.world_size]
    return rest[sampler.rank :: sampler.world_size]


def _endless(sampler: Any, samples: int) -> Iterator[int]:
    """InfiniteSampler's order from a given place, skipping a whole pass at a time."""
    generator = torch.Generator().manual_seed(sampler.seed)
    passes, offset = divmod(samples + sampler.rank, sampler.size)
    order = torch.arange(sampler.size)
    for _ in range(passes if sampler.shuffle else 0):
        torch.randperm(sampler.size, generator=generator, out=order)
    while True:
        if sampler.shuffle:
            torch.randperm(sampler.size, generator=generator, out=order)
        if offset < sampler.size:
            yield from order[offset :: sampler.world_size].tolist()
            offset += -(-(sampler.size - offset) // sampler.world_size) * sampler.world_size
        offset -= sampler.size
