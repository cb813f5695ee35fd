"""Noticing that all ranks get the same data."""

from typing import Any

from mmengine.logging import MMLogger

from runner_pkg.data.batches import digest_of
from runner_pkg.distributed import comm


def first_batch_digest(batch: Any) -> str | None:
    return digest_of(batch) if comm.world_size() > 1 else None


def warn_if_ranks_share(digest: str | None, key: str) -> None:
    """Every rank calls this, with None if it had no batch."""
    if comm.world_size() > 1 and comm.all_equal(digest) and digest:
        MMLogger.get_current_instance().warning(
            f'{key}: every rank began with the same batch, so they repeat each other. Have the '
            'dataset or the sampler give each rank its share, by torch.distributed.get_rank().'
        )
