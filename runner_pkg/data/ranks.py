"""Comparing the ranks' data. Every rank must make each of these calls."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from runner_pkg.data.batches import length_of
from runner_pkg.data.fingerprints import Field, Fingerprint, fingerprint_of, is_varied
from runner_pkg.data.samples import chosen_indices, load_aside
from runner_pkg.data.seeking import has_indices
from runner_pkg.distributed import comm, rng
from runner_pkg.errors import ConfigError

_SAMPLES_COMPARED, _SAMPLES_SOUGHT, _SEARCH_S = 4, 16, 2.0
SHARE_A_STREAM = (
    'Give each rank its share: items[torch.distributed.get_rank() :: torch.distributed.'
    'get_world_size()] in __iter__, split_dataset_by_node for Hugging Face, or '
    'nodesplitter=wds.split_by_node for WebDataset.'
)


def _fingerprints(loader: Any, indices: Sequence[int], **options: Any) -> Iterator[Fingerprint]:
    requests = [index if loader.batch_sampler is None else [index] for index in indices]
    return load_aside(loader, requests, ('ranks',), collate_fn=fingerprint_of, **options)


def _steady_fields(loader: Any, dataset: Any, count: int) -> list[list[Field | None]]:
    """Of samples from all over the dataset. None stands for a field that has noise of its own."""
    indices = sorted({len(dataset) * part // count for part in range(count)})
    with suppress(Exception), rng.preserved():  # a bad sample is for training to name
        found = list(_fingerprints(loader, indices * 2, dataset=dataset))
        return [
            [field if field == again else None for field, again in zip(*pair, strict=False)]
            for pair in zip(found[: len(indices)], found[len(indices) :], strict=True)
        ]
    return []


def ranks_have_the_same(loader: Any, dataset: Any = None) -> bool:
    """Of the loader's indexed dataset, or of another that is loaded as it is."""
    dataset = loader.dataset if dataset is None else dataset
    if not comm.all_equal(size := length_of(dataset)) or not size:
        return False
    every = comm.all_gather(_steady_fields(loader, dataset, _SAMPLES_COMPARED))
    return all(
        None in fields or len(set(fields)) == 1
        for samples in zip(*every, strict=False)
        for fields in zip(*samples, strict=False)
    )


def refuse_other_splits(train: Any, held_out: Any) -> None:
    """As after a `random_split` with another seed on each rank."""
    if comm.world_size() == 1 or not (has_indices(train) and has_indices(held_out)):
        return
    (base, trained), (other_base, kept) = chosen_indices(train), chosen_indices(held_out)
    are_parts = (
        trained is not None and kept is not None and length_of(base) == length_of(other_base)
    )
    if all(comm.all_gather(are_parts and not np.isin(kept[:1000], trained).any())):
        theirs = np.concatenate(comm.all_gather(kept[:1000]))
        overlaps = np.isin(np.setdiff1d(theirs, kept), trained).any()
        is_mixed = any(comm.all_gather(bool(overlaps))) and ranks_have_the_same(train, base)
    else:
        is_mixed = not ranks_have_the_same(held_out) and _trains_on_theirs(train, held_out)
    if is_mixed:
        raise ConfigError(
            'val_dataloader: the ranks hold out different samples, so each trains on what another '
            'scores. Split alike on all of them, as in random_split(data, sizes, '
            'generator=torch.Generator().manual_seed(0)).'
        )


def _trains_on_theirs(train: Any, held_out: Any) -> bool:
    """It looks for a few of the other ranks' held-out samples, for a short while."""
    samples = _steady_fields(held_out, held_out.dataset, _SAMPLES_SOUGHT)
    mine = {tuple(fields) for fields in samples if fields and None not in fields}
    theirs = set().union(*comm.all_gather(mine)) - mine
    found, seen, deadline = set(), set(), time.monotonic() + _SEARCH_S
    size = min(length_of(train.dataset) or 0, 100_000) if theirs else 0
    with suppress(Exception), rng.preserved():
        for count, fields in enumerate(map(tuple, _fingerprints(train, range(size))), 1):
            seen.add(fields)
            found |= {fields} & theirs
            # Data with few possible values repeat by chance.
            if len(seen) < 0.9 * count or time.monotonic() > deadline:
                found = found if len(seen) >= 0.9 * count else set()
                break
    return any(comm.all_gather(len(found) >= max(2, len(theirs) // 4)))


def refuse_the_same_batch(batch: Any, *, is_divided: bool) -> None:
    """Of the first batch of training. With a sampler that `is_divided`, it is so by chance."""
    if comm.world_size() == 1 or not comm.all_equal(fingerprint_of(batch)):
        return
    if is_varied(batch) and not is_divided:
        raise ConfigError(
            f'train_dataloader: every rank begins with the same batch, so they would repeat each '
            f'other. {SHARE_A_STREAM}'
        )
