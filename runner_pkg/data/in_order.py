"""A loader for `predict`: each sample once and in the dataset's order, whatever it was made for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mmengine.dataset import DefaultSampler, InfiniteSampler
from torch.utils import data

from runner_pkg.compat.loaders import iterates_as_torchs, with_batches, with_options
from runner_pkg.data.ranks import ranks_have_the_same
from runner_pkg.data.seeking import batches_of, has_indices, loaders_inside, sampler_of, samplers_of
from runner_pkg.data.sharding import is_divided, order_of, takes_other_batches
from runner_pkg.distributed import comm
from runner_pkg.errors import ConfigError, RunError

# They stand for the whole dataset.
_WHOLE = (
    *(data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler),
    *(data.DistributedSampler, DefaultSampler, InfiniteSampler),
)


@dataclass(frozen=True)
class PredictionPlan:
    """`indices` are those of all ranks in rising order, and `batches` this rank's. Without them,
    samples are numbered as they come."""

    dataloader: Any
    indices: Sequence[int] | None = None
    batches: Sequence[Sequence[int]] = ()

    def of_batch(self, number: int, predictions: int) -> list[int] | None:
        if self.indices is None:
            return None
        if len(self.batches[number]) != predictions:
            raise RunError(
                f'predict(): a batch of {len(self.batches[number])} samples, from sample '
                f'{self.batches[number][0]} on, gave {predictions} predictions.'
            )
        return list(self.batches[number])


def plan_prediction(loader: Any) -> PredictionPlan:
    """Every rank must call it."""
    sampler = sampler_of(loader)
    if takes_other_batches(loader) and (
        loader.batch_sampler is not None or isinstance(sampler, data.BatchSampler)
    ):
        is_shared = comm.world_size() == 1 or ranks_have_the_same(loader)
        if (found := _every_batch(loader, is_shared)) is not None:
            indices, batches = found
            mine = batches[comm.rank() :: comm.world_size()] if is_shared else batches
            ordered = with_batches(loader, _AsLists(mine))
            return PredictionPlan(ordered, indices, mine) if is_shared else PredictionPlan(ordered)
    if iterates_as_torchs(loader) and not has_indices(loader):
        return PredictionPlan(with_options(loader, drop_last=False))
    if takes_other_batches(loader) and _shuffles(loader):  # a dataset of whole batches
        return PredictionPlan(with_batches(loader, range(len(loader.dataset))))
    inside = loaders_inside(loader)
    if any(_shuffles(each) or getattr(each, 'drop_last', 0) is True for each in (loader, *inside)):
        raise ConfigError(
            f'this {type(loader).__name__} shuffles or drops samples, and cannot be read in order. '
            'Make it with shuffle=False and drop_last=False.'
        )
    if comm.world_size() > 1 and any(map(is_divided, inside)):
        raise ConfigError(
            f'this {type(loader).__name__} hides which samples each rank has, so it cannot be read '
            'in order. Give predict the DataLoader inside it, or make that one with no sampler.'
        )
    return PredictionPlan(loader)


def _shuffles(loader: Any) -> bool:
    return any(
        isinstance(sampler, data.RandomSampler) or getattr(sampler, 'shuffle', False)
        for sampler in samplers_of(loader)
    )


def _every_batch(loader: Any, is_shared: bool) -> tuple[Sequence[int], list[Sequence[int]]] | None:
    """A batch sampler of the user's keeps its batches, which may be what fits in memory."""
    source, indices = batches_of(loader), None
    size = getattr(source, 'batch_size', None) if isinstance(source, data.BatchSampler) else None
    if size and isinstance(getattr(source, 'sampler', sampler_of(loader)), _WHOLE):
        indices = range(len(loader.dataset))
    else:
        orders = comm.all_gather(order_of(loader)) if is_shared else [order_of(loader)]
        if None in orders:
            return None
        seen: set[int] = set()
        batches: list[Sequence[int]] = []
        for batch in (batch for order in orders for batch in order or ()):
            if new := sorted(set(batch) - seen):
                seen.update(new)
                batches.append(new)
        if not size:
            return sorted(seen), sorted(batches, key=lambda batch: batch[0])
    every: Sequence[int] = sorted(seen) if indices is None else indices
    assert size is not None
    return every, [every[start : start + size] for start in range(0, len(every), size)]


class _AsLists:
    def __init__(self, batches: Sequence[Sequence[int]]) -> None:
        self._batches = batches

    def __iter__(self) -> Any:
        return map(list, self._batches)

    def __len__(self) -> int:
        return len(self._batches)
