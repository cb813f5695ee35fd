"""Writing the model's outputs for unlabelled data: one line for each sample, in order."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import orjson
import torch
from mmengine.dataset import DefaultSampler
from mmengine.structures import BaseDataElement
from torch.utils.data import DistributedSampler

from runner_pkg.data.batches import digest_of, length_of
from runner_pkg.data.seeking import sampler_of
from runner_pkg.data.sharding import ShardedSampler
from runner_pkg.devices.transfer import fetched
from runner_pkg.distributed import comm
from runner_pkg.errors import RunError
from runner_pkg.filesystem.files import jsonable
from runner_pkg.loops.steps import Step

# They deal samples out in turn: the first to rank 0, the second to rank 1, and so on.
_DEALING = (DefaultSampler, DistributedSampler, ShardedSampler)


@torch.no_grad()
def write_predictions(step: Step, loader: Any, path: Path, between: Callable[[], None]) -> int:
    """Every rank calls this. Rank 0 writes, and returns the number of samples.

    Each round, every rank predicts one batch, and rank 0 writes what is next in order.
    """
    dealt = isinstance(sampler_of(loader), _DEALING)
    limit = length_of(loader.dataset) if dealt else None  # a sampler may pad
    batches = iter(loader) if dealt else _own_share(iter(loader))
    waiting: list[deque[bytes]] = [deque() for _ in range(comm.world_size())]
    count = 0
    with open(path, 'wb') if comm.rank() == 0 else nullcontext() as file:
        going = True
        while going:
            between()
            batch = next(batches, None)
            going = comm.any_rank([batch is not None])[0]
            lines = [] if batch is None else list(map(_encoded, fetched(step.predict(batch))))
            for queue, more in zip(waiting, comm.gather(lines), strict=False):
                queue.extend(more)
            if file is not None:
                for line in _in_turn(waiting, count) if dealt and going else _drained(waiting):
                    if count != limit:
                        file.write(b'{"index":%d,%s\n' % (count, line[1:]))
                        count += 1
                file.flush()
    return count


def _own_share(batches: Iterator[Any]) -> Iterator[Any]:
    """Ranks that begin with the same batches have the same data, and take its batches in turn."""
    ranks = comm.world_size()
    turn = list(itertools.islice(batches, ranks))
    if ranks == 1 or not comm.all_equal(digest_of(turn)):
        yield from itertools.chain(turn, batches)
        return
    while turn:
        # A rank that gets none of the last turn must still take part in the next comparison.
        yield turn[comm.rank()] if comm.rank() < len(turn) else None
        turn = list(itertools.islice(batches, ranks))
        if not comm.all_equal(digest_of(turn)):
            raise RunError(
                'predict(): the ranks began with the same batches, so each predicted a share of '
                'them, but their later batches differ. The output lacks samples. Give every rank '
                'the same data, or predict on one process.'
            )


def _in_turn(waiting: list[deque[bytes]], done: int) -> Iterator[bytes]:
    while queue := waiting[done % len(waiting)]:
        yield queue.popleft()
        done += 1


def _drained(waiting: list[deque[bytes]]) -> Iterator[bytes]:
    for queue in waiting:
        while queue:
            yield queue.popleft()


def _encoded(sample: Mapping[str, Any]) -> bytes:
    return orjson.dumps(sample, _plain, orjson.OPT_NON_STR_KEYS)


def _plain(value: Any) -> Any:
    return value.to_dict() if isinstance(value, BaseDataElement) else jsonable(value)
