"""Giving each rank its own share of a loader that was made for one process."""

import copy
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from mmengine.dataset import DefaultSampler, InfiniteSampler
from torch.utils import data

from runner_pkg.compat.loaders import fit_to_its_dataset, with_batches, with_sampler
from runner_pkg.data.batches import length_of
from runner_pkg.data.fingerprints import fingerprint_of
from runner_pkg.data.orders import Block, Shuffles, picked
from runner_pkg.data.ranks import ranks_have_the_same
from runner_pkg.data.seeking import batches_of, dealt, has_indices, sampler_of, shuffles_plainly
from runner_pkg.distributed import comm, rng
from runner_pkg.errors import ConfigError

# Their order depends on nothing but their generator, so all ranks can draw the same one.
_SHARDABLE = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_BATCHES_COMPARED = 100


class ShardedSampler(data.Sampler[int]):
    """Deals out another sampler's order. With `pad`, every rank gets equally many."""

    def __init__(self, sampler: Any, seed: int, *, pad: bool) -> None:
        self.whole, self.seed, self.pad, self.epoch = sampler, seed, pad, 0
        self.rank, self.world_size = comm.rank(), comm.world_size()

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def whole_order(self) -> Iterator[int]:
        if shuffles_plainly(self.whole):
            return picked(self._blocks(), 0, 1)
        sampler = copy.copy(self.whole)
        sampler.generator = torch.Generator().manual_seed(self.seed + self.epoch)
        return map(int, sampler)

    def _blocks(self) -> Iterator[Block]:
        return Shuffles(len(self.whole), self.seed + self.epoch).blocks()

    def __iter__(self) -> Iterator[int]:
        share = self.rank, self.world_size
        if shuffles_plainly(self.whole):
            return dealt(self._blocks, len(self.whole), 0, share, self.pad)
        order = np.fromiter(self.whole_order(), np.int64)
        return dealt(lambda: iter([order]), len(order), 0, share, self.pad)

    def __len__(self) -> int:
        return math.ceil((len(self.whole) - (0 if self.pad else self.rank)) / self.world_size)


class DealtBatches:
    """Deals out whole batches of a user's sampler, which all ranks run from one seed."""

    def __init__(self, batches: Any, seed: int) -> None:
        self.sampler, self.seed, self.epoch = batches, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if hasattr(inner := getattr(self.sampler, 'sampler', None), 'set_epoch'):
            inner.set_epoch(epoch)  # type: ignore[union-attr]

    def __iter__(self) -> Iterator[Any]:
        with rng.preserved():
            rng.seed_host(self.seed, 'batches', self.epoch)
            batches = list(self.sampler)
        yield from batches[comm.rank() :: comm.world_size()]

    def __len__(self) -> int:
        return len(range(comm.rank(), len(self.sampler), comm.world_size()))


_DIVIDING = (data.DistributedSampler, DefaultSampler, InfiniteSampler, ShardedSampler)


def is_divided(loader: Any) -> bool:
    """By a sampler that is known to give each rank its share."""
    return isinstance(sampler_of(loader), _DIVIDING) or isinstance(batches_of(loader), DealtBatches)


def has_an_exact_length(loader: Any) -> bool:
    """Whether torch's or mmengine's own code counts its batches."""
    if type(loader) in (list, tuple):
        return True
    is_known = type(sampler_of(loader)) in (*_SHARDABLE, *_DIVIDING)
    return is_known and has_indices(loader) and type(loader.batch_sampler) is data.BatchSampler


def takes_other_batches(loader: Any) -> bool:
    """Whether it is a DataLoader or a subclass, over indices, whose samplers can be replaced."""
    is_real = issubclass(type(loader), data.DataLoader)  # accelerate's only pass for one
    return is_real and has_indices(loader) and length_of(batches_of(loader)) is not None


def order_of(loader: Any, most: int | None = None) -> list[Any] | None:
    """The indices of its next pass, from a copy of its samplers; None if they cannot be copied."""
    with suppress(Exception), rng.preserved():
        batches = copy.deepcopy(batches_of(loader), {id(loader.dataset): loader.dataset})
        rng.seed_host('sharding')
        found = [torch.as_tensor(indices).tolist() for indices in islice(batches, most)]
        return [indices if isinstance(indices, list) else [indices] for indices in found]
    return None


def sharded(loader: Any, seed: int, *, training: bool, sampler_is_ours: bool = False) -> Any:
    """A loader of this rank's share. Every rank must call it.

    Where the ranks' data or orders differ, the user has divided them already.
    """
    if comm.world_size() == 1:
        return loader
    seed = comm.broadcast(seed)
    if type(loader) in (list, tuple):
        ends = [fingerprint_of(batch) for batch in (*loader[:1], *loader[-1:])]
        is_shared = comm.all_equal((len(loader), ends)) and len(loader) >= comm.world_size()
        return loader[comm.rank() :: comm.world_size()] if is_shared else loader
    if not has_indices(loader) or (is_divided(loader) and not sampler_is_ours):
        return loader
    sampler, has_the_same_data = sampler_of(loader), ranks_have_the_same(loader)
    if sampler_is_ours and not has_the_same_data:
        sampler.rank, sampler.world_size = 0, 1
        fit_to_its_dataset(sampler)
    if sampler_is_ours or not has_the_same_data:
        return loader
    if not takes_other_batches(loader):
        if training:
            _refuse_if_each_reads_all(loader)
        return loader
    if type(sampler) in _SHARDABLE and type(loader.batch_sampler) in (
        data.BatchSampler,
        type(None),
    ):
        share = ShardedSampler(sampler, seed, pad=training)
        is_shared = comm.all_equal([len(sampler), *islice(share.whole_order(), 1000)])
        return with_sampler(loader, share) if is_shared else loader
    order = order_of(loader, _BATCHES_COMPARED)
    if comm.all_equal((len(loader), order)) and order:
        return with_batches(loader, DealtBatches(batches_of(loader), seed))
    if training:
        _refuse_if_each_reads_all(loader)
    return loader


def _refuse_if_each_reads_all(loader: Any) -> None:
    size, batch_size = len(loader.dataset), getattr(loader, 'batch_size', None) or 0
    whole_batches = size // batch_size if batch_size else 0
    if all(comm.all_gather(whole_batches > 2 and (length_of(loader) or 0) >= whole_batches)):
        raise ConfigError(
            f'each rank would read all {size:,} samples, and this {type(loader).__name__} cannot '
            'be divided for you. Give it sampler=torch.utils.data.DistributedSampler(dataset).'
        )
