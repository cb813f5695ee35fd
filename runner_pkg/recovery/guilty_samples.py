"""Finding the guilty samples of a batch, by trying parts of it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from typing import Any

from runner_pkg.data.batches import count_samples
from runner_pkg.data.rows import Cutter, Indivisible
from runner_pkg.data.samples import file_of, numbers_of, sample_text
from runner_pkg.distributed import comm, rng
from runner_pkg.logs.failure import in_one_line, samples_text
from runner_pkg.recovery.dry_run import DryRunStep, Outcome

MOST_GUILTY = 16
MOST_TOGETHER = 4


@dataclass(frozen=True)
class BatchAtStep:
    """The batch that `rank` had at `step`. `indices` are None if the loader has none."""

    step: int
    rank: int
    batch: Any
    indices: list[Any] | None
    loader: Any

    def of_rank(self, rank: int) -> 'BatchAtStep':
        """All ranks then try the same batch, so that a step fails on all of them or on none."""
        batch, indices = comm.broadcast((self.batch, self.indices), rank)
        return BatchAtStep(self.step, rank, batch, indices, self.loader)

    @property
    def count(self) -> int:
        return len(self.indices) if self.indices else count_samples(self.batch) or 1

    @property
    def when(self) -> str:
        return f'at step {self.step}' + (f' on rank {self.rank}' if comm.world_size() > 1 else '')

    @property
    def can_load_again(self) -> bool:
        return bool(self.indices) and self.loader.batch_sampler is not None

    @cached_property
    def cutter(self) -> Cutter:
        return Cutter(self.loader)

    def part(self, rows: list[int]) -> Any:
        """A batch that cannot be cut, such as one with time as its first axis, is loaded again."""
        try:
            return self.cutter.take(self.batch, rows, self.count)
        except Indivisible:
            if not self.can_load_again:
                raise
            return self.loaded(rows)

    def loaded(self, rows: list[int]) -> Any:
        """Those samples, loaded and collated anew, and so with no padding for the others."""
        indices = self.indices or []
        try:
            with rng.preserved():
                return self.loader.collate_fn([self.loader.dataset[indices[row]] for row in rows])
        except Exception as error:  # the dataset may need its workers
            raise Indivisible(in_one_line(error)) from None

    def samples(self, rows: list[int]) -> list[int] | None:
        numbers = numbers_of(self.indices)
        return sorted({numbers[row] for row in rows}) if numbers and rows else None

    def naming(self, rows: list[int]) -> str:
        if not (samples := self.samples(rows)):
            return f"the batch's {samples_text(rows).replace('sample', 'row')}"
        dataset = self.loader.dataset
        if len(samples) <= 3 and (len(samples) == 1 or file_of(dataset, samples[0])):
            return ' and '.join(sample_text(dataset, each) for each in samples)
        return samples_text(samples)


class _GiveUp(Exception):
    pass


class Splitting:
    """`fails` says whether an outcome shows the fault. The batch's rank decides for all."""

    def __init__(
        self, dry_run: DryRunStep, at_step: BatchAtStep, fails: Callable[[Outcome], bool]
    ) -> None:
        self._dry_run, self._at_step, self._is_failure = dry_run, at_step, fails
        self._innocent: list[int] = []
        self._least = 2  # BatchNorm refuses a single sample
        self._loads_again = False

    def guilty_rows(self) -> list[int]:
        """None of them if most of the batch fails, since then the samples are not to blame."""
        rows = list(range(self._at_step.count))
        if len(rows) == 1:
            return rows
        # Some models take only batches of one size, so the last round repeats rows to fill it.
        rounds = [(2, False), (2, self._at_step.can_load_again), (len(rows), False)]
        for least, loads_again in dict.fromkeys(rounds):
            self._least, self._loads_again = least, loads_again
            self._innocent, guilty = [], list[int]()
            with suppress(Indivisible, _GiveUp):
                self._search(rows, guilty)
                return guilty
        return []

    def fails(self, rows: list[int]) -> bool:
        at_step = self._at_step
        part = at_step.loaded(rows) if self._loads_again else at_step.part(rows)
        return comm.broadcast(self._is_failure(self._dry_run.attempt(part)), at_step.rank)

    def _fails_with_filling(self, rows: list[int]) -> bool:
        if not self._dry_run.has_time:
            raise _GiveUp
        filling = cycle([each for each in self._innocent if each not in rows] or rows)
        return self.fails([*rows, *islice(filling, max(0, self._least - len(rows)))])

    def _search(self, rows: list[int], guilty: list[int]) -> None:
        """`rows` are known to fail."""
        if len(rows) == 1:
            guilty += rows
            if len(guilty) > min(MOST_GUILTY, self._at_step.count // 2):
                raise _GiveUp
            return
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        failing = [half for half in halves if self._fails_with_filling(half)]
        if not failing:
            guilty += self._fewest_that_fail(rows)
        elif len(failing) == 1:
            self._innocent += [row for row in rows if row not in failing[0]]
        for half in failing:
            self._search(half, guilty)

    def _fewest_that_fail(self, rows: list[int]) -> list[int]:
        """Samples that fail only together, such as two equal ones in a distance."""
        for row in list(rows):
            if len(rows) > 2 and self._fails_with_filling(rest := [r for r in rows if r != row]):
                rows = rest
        if len(rows) > MOST_TOGETHER or len(rows) == self._at_step.count:
            raise _GiveUp
        return rows
