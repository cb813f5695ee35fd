"""The repeats that make the ranks' shares even, which evaluation and `predict` leave out."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from mmengine.dataset import DefaultSampler
from torch.utils.data import DistributedSampler

from runner_pkg.compat.loader_events import iterating_with
from runner_pkg.compat.loaders import not_padding, pads_a_stream, redirect_persistent_workers
from runner_pkg.data.batches import length_of
from runner_pkg.data.seeking import (
    batches_of,
    has_indices,
    iterables_inside,
    loaders_inside,
    sampler_of,
)
from runner_pkg.data.sharding import DealtBatches, ShardedSampler, order_of
from runner_pkg.distributed import comm
from runner_pkg.errors import ConfigError

if TYPE_CHECKING:
    from runner_pkg.data.loader import ResumableLoader


@contextmanager
def without_padding(loader: 'ResumableLoader') -> Iterator[None]:
    """Around a pass, on every rank."""
    loader.most_samples = _samples_before_padding(loader.dataloader)
    with ExitStack() as stack:
        if comm.world_size() > 1 and not has_indices(loader.dataloader):
            _end_the_parts_early(loader.dataloader, stack)
        yield


def _end_the_parts_early(wrapper: Any, stack: ExitStack) -> None:
    """What it makes of its batches is unknown, so its samplers and DataLoaders stop short."""
    for part in iterables_inside(wrapper, enter_loaders=True):
        if isinstance(part, DistributedSampler):
            stack.enter_context(not_padding(part))
    inside = loaders_inside(wrapper)
    if not comm.all_equal(list(map(has_indices, inside))):
        return
    for inner in inside:
        if (count := _samples_before_padding(inner)) is not None:
            slot = 'sampler' if inner.batch_sampler is None else 'batch_sampler'
            batches = list(_first(batches_of(inner), count))
            stack.callback(redirect_persistent_workers, inner, batches_of(inner))
            stack.enter_context(iterating_with(inner, **{slot: batches}))
            redirect_persistent_workers(inner, batches)


def _first(batches: Any, samples: int) -> Iterator[Any]:
    for indices in batches:
        if samples <= 0:
            return
        yield indices[:samples] if isinstance(indices, list) else indices
        samples -= len(indices) if isinstance(indices, list) else 1


def _samples_before_padding(loader: Any) -> int | None:
    """Of this rank's next pass, if the ranks' shares end in repeats that make them even."""
    if comm.world_size() > 1 and pads_a_stream(loader):
        raise ConfigError(
            'this stream is padded to make the ranks even, so some samples would count twice. For '
            'evaluation, give the DataLoader without accelerator.prepare or IterableDatasetShard.'
        )
    if comm.world_size() == 1 or not has_indices(loader) or not _may_pad(loader):
        return None
    size, order = length_of(loader.dataset), order_of(loader, length_of(loader))
    mine = [index for batch in order or () for index in batch]
    answers = comm.all_gather((size, mine, max(map(len, order or [[]]))))
    shares = [share for _, share, _ in answers]
    sampler = sampler_of(loader)
    ranks_dealt_to = getattr(sampler, 'num_replicas', getattr(sampler, 'world_size', 1))
    whole = None if size == 1 < ranks_dealt_to else size
    if any(other != size or not share or len(set(share)) == whole for other, share, _ in answers):
        return None  # the ranks have other data, or all have the whole of it
    seen: set[int] = set()
    counts = [0] * len(shares)
    for place in range(max(map(len, shares))):
        for rank, share in enumerate(shares):
            if place < len(share) and share[place] not in seen:
                seen.add(share[place])
                counts[rank] = place + 1
    surplus = sum(map(len, shares)) - sum(counts)
    is_padding = 0 < surplus < len(shares) * max(largest for *_, largest in answers)
    return counts[comm.rank()] if is_padding else None


def _may_pad(loader: Any) -> bool:
    sampler = sampler_of(loader)
    if type(sampler) is DefaultSampler:
        return bool(sampler.round_up)
    return not isinstance(sampler, ShardedSampler) and type(batches_of(loader)) is not DealtBatches
