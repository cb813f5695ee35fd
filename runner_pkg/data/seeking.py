"""Finding a place in a sampler's order without reading a sample."""

import inspect
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import torch
from mmengine.dataset import DefaultSampler, InfiniteSampler
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Subset,
)

from runner_pkg.compat.loaders import iterates_as_torchs
from runner_pkg.data.orders import LARGE, Block, Shuffles, in_sequence, picked

_MOST_JOINED = 1000  # loaders in one list; a longer one holds samples


def sampler_of(loader: Any) -> Any:
    """The sampler that gives single indices."""
    inner = getattr(getattr(loader, 'batch_sampler', None), 'sampler', None)
    return getattr(loader, 'sampler', None) if inner is None else inner


def samplers_of(loader: Any) -> list[Any]:
    """That one, and those inside it, as in `sampler=BatchSampler(...)` with no batch size."""
    found, sampler = list[Any](), sampler_of(loader)
    while sampler is not None and not any(sampler is other for other in found):
        found.append(sampler)
        sampler = getattr(sampler, 'sampler', None)
    return found


def iterables_inside(holder: Any, *, enter_loaders: bool) -> list[Any]:
    """The iterables among its attributes, those among theirs, and so on."""
    found, waiting = {id(holder): holder}, [holder]
    while waiting:
        if isinstance(owner := waiting.pop(), DataLoader) and not enter_loaders:
            continue
        for value in getattr(owner, '__dict__', {}).values():
            parts = value.values() if type(value) is dict else value
            is_joined = type(value) in (dict, list, tuple)
            for part in islice(parts, _MOST_JOINED) if is_joined else [value]:
                is_holder = hasattr(type(part), '__iter__') and hasattr(part, '__dict__')
                if is_holder and id(part) not in found:
                    found[id(part)] = part
                    waiting.append(part)
    return list(found.values())[1:]


def loaders_inside(wrapper: Any) -> list[DataLoader[Any]]:
    """The DataLoaders that a prefetcher or the like holds."""
    inside = iterables_inside(wrapper, enter_loaders=False)
    return [each for each in inside if isinstance(each, DataLoader)]


def batches_of(loader: Any) -> Any:
    """What gives the indices of each batch."""
    batches = getattr(loader, 'batch_sampler', None)
    return getattr(loader, 'sampler', None) if batches is None else batches


def has_indices(loader: Any) -> bool:
    """Whether it presents itself as a DataLoader over a dataset that is read by index."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def can_seek(loader: Any) -> bool:
    """Whether its batches are known to follow from its sampler's indices."""
    return iterates_as_torchs(loader) and has_indices(loader) and getattr(loader, 'in_order', True)


def batch_size_of(loader: Any) -> int | None:
    size: int | None = getattr(getattr(loader, 'batch_sampler', None), 'batch_size', None)
    return size


def set_epoch(loader: Any, epoch: int) -> None:
    """Tell each part of a loader that wants to know, through wrappers and joined datasets too."""
    for inner in () if hasattr(loader, 'set_epoch') else loaders_inside(loader):
        set_epoch(inner, epoch)
    parts = [loader, getattr(loader, 'batch_sampler', None), *samplers_of(loader)]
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
            rest = _rest_of_epoch(sampler, samples * sampler.world_size // world_size)
            return iter(BatchSampler(rest, source.batch_size, source.drop_last))
        if shuffles_plainly(sampler) and is_large(source):
            rest = _like_random_sampler(
                len(sampler), samples // (batch_size * world_size) * batch_size
            )
            rest = chain(list(islice(rest, 1 if samples else 0)), rest)  # it draws its seed now
            return iter(BatchSampler(rest, source.batch_size, source.drop_last))
    batches: Iterator[Any] = iter(source)
    # Skipping now, and not at the first `next`, keeps the sampler's draws where they were.
    for _ in islice(batches, samples // (batch_size * world_size)):
        pass
    return batches


def is_large(source: Any) -> bool:
    """Whether `seek` should be used from the very start, to spare a list of all indices."""
    if type(source) is not BatchSampler:
        return False
    sampler: Any = source.sampler
    if type(sampler) is InfiniteSampler:
        return bool(
            sampler.size >= LARGE and inspect.getgeneratorstate(sampler.indices) == 'GEN_CREATED'
        )
    return (
        len(sampler.dataset) >= LARGE
        if type(sampler) is DefaultSampler
        else shuffles_plainly(sampler) and len(sampler) >= LARGE
    )


def shuffles_plainly(sampler: Any) -> bool:
    """What `DataLoader(shuffle=True)` makes."""
    return (
        type(sampler) is RandomSampler
        and not (sampler.replacement or sampler.generator)
        and sampler.num_samples == len(sampler.data_source)
    )


def _like_random_sampler(size: int, samples: int) -> Iterator[int]:
    seed = int(torch.empty((), dtype=torch.int64).random_().item())
    yield from picked(Shuffles(size, seed).blocks(), samples, 1)


def dealt(
    blocks: Callable[[], Iterator[Block]],
    size: int,
    samples: int,
    share: tuple[int, int],
    pad: bool,
) -> Iterator[int]:
    """A rank's share of an order after its first `samples`. `share` is the rank and the number of
    ranks. With `pad`, the order begins again until every rank has equally many."""
    (rank, ranks), left = share, max(0, size - samples)
    yield from picked(blocks(), samples + rank, ranks)
    if pad and left % ranks and rank >= left % ranks:
        yield next(picked(blocks(), (rank - left % ranks) % size, 1))


def _rest_of_epoch(sampler: Any, samples: int) -> Iterator[int]:
    size, seed = len(sampler.dataset), sampler.seed + sampler.epoch

    def blocks() -> Iterator[Block]:
        return Shuffles(size, seed).blocks() if sampler.shuffle else in_sequence(size)

    return dealt(blocks, size, samples, (sampler.rank, sampler.world_size), sampler.round_up)


def _endless(sampler: Any, samples: int) -> Iterator[int]:
    """InfiniteSampler's order from a given place, skipping a whole pass at a time."""
    size, shuffles = sampler.size, Shuffles(sampler.size, sampler.seed)
    passes, offset = divmod(samples + sampler.rank, size)
    for _ in range(passes if sampler.shuffle else 0):
        shuffles.skip()
    while True:
        blocks = shuffles.blocks() if sampler.shuffle else in_sequence(size)
        yield from picked(blocks, offset, sampler.world_size)
        offset = offset - size if offset >= size else (offset - size) % sampler.world_size
