"""Writing the model's outputs for unlabelled data: one line for each sample, in order."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import orjson
import torch
from mmengine.structures import BaseDataElement

from runner_pkg.data.fingerprints import content_of, fingerprint_of
from runner_pkg.data.in_order import PredictionPlan
from runner_pkg.data.loader import ResumableLoader
from runner_pkg.data.padding import without_padding
from runner_pkg.distributed import comm
from runner_pkg.distributed.transfer import fetched
from runner_pkg.errors import RunError
from runner_pkg.files import jsonable
from runner_pkg.loops.steps import Step


def partial_path(path: Path) -> Path:
    """Where the lines are until the last one is written."""
    return path.with_name(f'{path.name}.partial')


@torch.no_grad()
def write_predictions(
    step: Step,
    loader: ResumableLoader,
    plan: PredictionPlan,
    path: Path,
    between: Callable[[], None],
) -> int:
    """Every rank calls this. Rank 0 writes, and returns the number of samples.

    Each round, every rank predicts one batch, and rank 0 writes what is next in order.
    """
    lines, count, phase = _Order(plan.indices), 0, loader.timeline.current
    batches: Iterator[Any] = loader.batches(phase, phase)
    contents: list[int] = []
    with ExitStack() as stack:
        if plan.indices is None:
            stack.enter_context(without_padding(loader))
            batches = _own_share(batches, contents)
        stack.enter_context(closing(loader))
        stack.callback(setattr, step, 'loader', step.loader)
        step.loader = loader
        file = stack.enter_context(open(partial_path(path), 'wb')) if comm.rank() == 0 else None
        going = True
        while going:
            between()
            batch = next(batches, None)
            going = comm.any_rank([batch is not None])[0]
            mine = [] if batch is None else list(map(_encoded, fetched(step.predict(batch))))
            indices = plan.of_batch(loader.batch - 1, len(mine)) if mine else None
            for theirs in comm.gather((indices, mine)):
                lines.add(*theirs)
            if file is not None:
                for index, line in lines.ready():
                    file.write(b'{"index":%d,%s\n' % (index, line[1:]))
                    count += 1
                file.flush()
    total = sum(contents)
    if comm.all_equal(total) and total:
        raise RunError(
            'predict(): every rank has read the same samples, in another order, so the output has '
            'each several times. Turn the shuffling off, or give each rank its share.'
        )
    if comm.rank() == 0:
        partial_path(path).replace(path)
    return count


class _Order:
    """Holds lines back until those before them have come. With no `indices`, it numbers them."""

    def __init__(self, indices: Any) -> None:
        self._expected = iter(itertools.count() if indices is None else indices)
        self._next, self._numbers = next(self._expected, None), itertools.count()
        self._waiting: dict[int | None, bytes] = {}

    def add(self, indices: list[int] | None, lines: list[bytes]) -> None:
        numbers = itertools.islice(self._numbers, len(lines)) if indices is None else indices
        self._waiting.update(zip(numbers, lines, strict=True))

    def ready(self) -> Iterator[tuple[int, bytes]]:
        while self._next is not None and self._next in self._waiting:
            yield self._next, self._waiting.pop(self._next)
            self._next = next(self._expected, None)


def _own_share(batches: Iterator[Any], contents: list[int]) -> Iterator[Any]:
    """Ranks that begin with the same batches have the same data, and take its batches in turn.

    Others predict all that they have, and add a digest of each batch to `contents`.
    """
    ranks = comm.world_size()
    if ranks == 1:
        yield from batches
        return
    turn = list(itertools.islice(batches, ranks))
    if not comm.all_equal(list(map(fingerprint_of, turn))):
        for batch in itertools.chain(turn, batches):
            contents.append(content_of(batch))
            yield batch
        return
    while turn:
        # A rank that gets none of the last turn must still take part in the next comparison.
        yield turn[comm.rank()] if comm.rank() < len(turn) else None
        turn = list(itertools.islice(batches, ranks))
        if not comm.all_equal(list(map(fingerprint_of, turn))):
            raise RunError(
                'predict(): the ranks began with the same batches, so each predicted a share of '
                'them, but their later batches differ. The output lacks samples. Give every rank '
                'the same data, or predict on one process.'
            )


def _encoded(sample: Mapping[str, Any]) -> bytes:
    return orjson.dumps(sample, _plain, orjson.OPT_NON_STR_KEYS)


def _plain(value: Any) -> Any:
    return value.to_dict() if isinstance(value, BaseDataElement) else jsonable(value)
