"""The indices that a loader is given during a pass, from its saved place on."""

import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from runner_pkg.data import workers
from runner_pkg.data.samples import number_of, numbers_of
from runner_pkg.data.seeking import batch_size_of, is_large, seek
from runner_pkg.distributed import comm, rng
from runner_pkg.errors import ResumeWarning, RunError

if TYPE_CHECKING:
    from runner_pkg.data.loader import ResumableLoader

_ANOTHER_ORDER = "train_dataloader's sampler gives another order than before"


def checksum_of(indices: Any) -> int | None:
    numbers = numbers_of(indices if isinstance(indices, list | tuple) else [indices])
    return zlib.crc32(repr(numbers).encode()) if numbers else None


class Indices:
    """Stands in for a loader's sampler while an iterator is made. It notes what it hands out."""

    def __init__(self, loader: 'ResumableLoader') -> None:
        self._recent: deque[tuple[int, Any]] = deque()
        self.emptied: set[int] = set()  # the batches of which every sample is skipped
        self.first_rng: dict[str, Any] | None = None  # as the run's first batch began to load
        self._loader = loader
        self._sampler: Any = None
        self._last: int | None = None
        self._first_batch = self._skipped_samples = self._batch_size = 0
        self._batches: Iterable[Any] | None = None
        self._rest: Iterator[tuple[int, Any]] | None = None
        self._again: deque[tuple[int, Any]] = deque()

    def begin_pass(
        self, sampler: Any, first_batch: int, skipped_samples: int, last: int | None
    ) -> None:
        """`last` is the checksum that the last of the skipped batches should have, if known."""
        self._last = last
        self._sampler, self._first_batch = sampler, first_batch
        self._skipped_samples, self._batches = skipped_samples, None
        self._rest, self._again, self.emptied = None, deque(), set()
        self._batch_size = batch_size_of(self._loader.dataloader) or 1
        # For the watchdog: the batch in the step, and those that workers are making.
        ahead = self._loader.workers * (self._loader.dataloader.prefetch_factor or 0)
        self._recent = deque(maxlen=2 + ahead)

    def find_place(self) -> Iterable[Any]:
        """The rest of the pass. It must be found after the loader has drawn its own seed."""
        if self._batches is None:
            self._batches = self._sampler
            if self._skipped_samples or is_large(self._sampler):
                skipped, size = self._skipped_samples, self._batch_size
                skipped -= 0 if self._last is None else size * comm.world_size()
                self._batches = seek(self._sampler, skipped, size, comm.world_size())
                if self._last is not None and checksum_of(next(self._batches, None)) != self._last:
                    self._loader.check.difference = ResumeWarning(_ANOTHER_ORDER)
        assert self._batches is not None
        return self._batches

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        # Loaders call this twice and use the second, so nothing may happen before a `next`.
        loader, probe, worker_count = self._loader, self._loader.probe, self._loader.workers
        self._rest = rest = self._rest or enumerate(self.find_place(), self._first_batch)
        room = loader.most_samples
        while entry := self._again.popleft() if self._again else next(rest, None):
            number, indices = entry
            if loader.skips.samples:
                indices = self._less_the_skipped(number, indices)
            if room is not None:
                if room <= 0:
                    return
                is_list = loader.dataloader.batch_sampler is not None or isinstance(indices, list)
                indices = indices[:room] if is_list else indices
                room -= len(indices) if is_list else 1
            self._recent.append((number, indices))
            if worker_count:
                seed = (loader.seed, loader.name, comm.rank(), loader.epoch, number)
                state = loader.objects.for_worker(number % worker_count)
                timer = probe.timer_for(number - self._first_batch)
                indices = workers.IndicesWithSeed(indices, seed, timer, state)
            elif not number and loader.check.wants_first_batch:
                self.first_rng = rng.capture()
            yield indices

    def of(self, number: int) -> Any:
        """What was handed out for that batch, or None if it is not recent."""
        for found, indices in tuple(self._recent):  # a copy: the watchdog's thread asks too
            if found == number:
                return indices
        return None

    def hand_out_again(self, first: int) -> None:
        """The batches from that number on."""
        while self._recent and self._recent[-1][0] >= first:
            self._again.appendleft(self._recent.pop())

    def _less_the_skipped(self, number: int, indices: Any) -> Any:
        """A loader cannot make a batch of nothing, so the next sample then stands in."""
        loader = self._loader
        step, is_single = loader.step_of(number), loader.dataloader.batch_sampler is None
        given = [indices] if is_single else list(indices)
        kept = [each for each in given if not loader.skips.has_sample(each, step)]
        if len(kept) == len(given):
            return indices
        if not kept:
            self.emptied.add(number)
            kept = [self._next_sample(given[0], step)]
        return kept[0] if is_single else kept

    def _next_sample(self, index: Any, step: int) -> Any:
        size, first = len(self._loader.dataloader.dataset), number_of(index) or 0
        for later in range(first + 1, first + size):
            if not self._loader.skips.has_sample(later % size, step):
                return (later % size, *index[1:]) if isinstance(index, tuple) else later % size
        raise RunError('Every sample of train_dataloader is skipped.')
