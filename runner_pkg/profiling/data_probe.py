"""What making one batch takes, in this process or in a worker."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter, thread_time
from typing import Any

from runner_pkg.analysis.timeline import BatchCosts, Padding, Stack
from runner_pkg.data.probe import END, BatchTimerFactory, LoaderProbe
from runner_pkg.profiling.interrupts import queued_s
from runner_pkg.profiling.padding import padding_in
from runner_pkg.profiling.sampler import Sampler, gap_after
from runner_pkg.unix import faults_and_system_s

MAX_STACKS, MAX_SIZES, MAX_PADDINGS = 60, 200, 16


def private_mb() -> float:
    """The memory that this process has written to, and so does not share with its parent."""
    try:
        with open('/proc/self/smaps_rollup') as file:
            return next(int(row.split()[1]) for row in file if 'Private_Dirty' in row) / 2**10
    except (OSError, StopIteration):
        return 0.0


@dataclass(frozen=True)
class BatchCost:
    """`memory` is a worker's count of batches and its private MB, now and then."""

    wall_s: float
    cpu_s: float
    queued_s: float
    page_faults: int
    stacks: list[Stack]
    memory: tuple[int, float] | None = None


class _WorkerSampler(Sampler):
    """It runs on from batch to batch, since its clock moves in ticks that may outlast one."""

    def __init__(self) -> None:
        super().__init__(lambda _: 'data_wait' if self.is_in_a_batch else '')
        self.is_in_a_batch = False


_worker_sampler = _WorkerSampler()


class BatchTimer:
    """Times the work between its construction and `finish`, in this thread. With `gap_s` it also
    samples the lines."""

    def __init__(self, gap_s: float = 0.0) -> None:
        self._samples = gap_s > 0
        if self._samples:
            _worker_sampler.gap_s, _worker_sampler.counts = gap_s, {}
            _worker_sampler.start()
            _worker_sampler.is_in_a_batch = True
        self._faults = faults_and_system_s()[0]
        self._queued, self._cpu, self._began = queued_s(), thread_time(), perf_counter()

    def finish(self) -> BatchCost:
        wall_s, cpu_s = perf_counter() - self._began, thread_time() - self._cpu
        waited_s, stacks = queued_s() - self._queued, []
        if self._samples:
            _worker_sampler.is_in_a_batch = False
            stacks = _worker_sampler.stacks(MAX_STACKS)
        return BatchCost(wall_s, cpu_s, waited_s, faults_and_system_s()[0] - self._faults, stacks)


def _time_in_worker(gap_s: float, made: int) -> Callable[[], BatchCost] | None:
    """Reading memory takes some milliseconds, so it is done at each doubling of `made`."""
    reads_memory = made >= 8 and made.bit_count() == 1
    if not gap_s:
        _worker_sampler.stop()
    if not (gap_s or reads_memory):
        return None
    timer = BatchTimer(gap_s)

    def finish() -> BatchCost:
        cost = timer.finish()
        return replace(cost, memory=(made, private_mb())) if reads_memory else cost

    return finish


class BatchCostProbe(LoaderProbe):
    """Where the monitor asks a loader to look into its batches, and the loader answers."""

    def __init__(self) -> None:
        self.timing_wanted = False  # of each batch that a worker makes, or else of the next one
        self.sizes_wanted = False
        self.paddings_wanted = 0  # of this many more batches
        self.paddings: list[Padding] = []
        self.workers = self.passes = 0
        self.restarts_workers = False  # in this pass
        # The first step of each pass that started workers again. After a fork, a step must copy
        # each page of memory that it writes.
        self.first_steps_s = 0.0
        self.sizes: list[int] = []  # the numbers in each of the first batches
        self._sums = BatchCosts()
        self._stacks: dict[str, Stack] = {}
        self._memory: dict[int, float] = {}

    @property
    def batches(self) -> int:
        return self._sums.batches

    @property
    def workers_grow(self) -> bool:
        sizes_mb = list(self._memory.values())
        return bool(sizes_mb) and max(sizes_mb) - min(sizes_mb) > 20

    def begin_pass(self, workers: int, *, persistent: bool) -> None:
        self.passes += 1
        self.workers = workers
        self.restarts_workers = workers > 0 and self.passes > 1 and not persistent

    def timer_for(self, number: int) -> BatchTimerFactory:
        """The very first batches are not timed, since they pay for cold caches."""
        is_cold = self.passes == 1 and number < self.workers
        gap_s = gap_after(self._sums.wall_s) if self.timing_wanted and not is_cold else 0.0
        return partial(_time_in_worker, gap_s)

    def add_first_step(self, seconds: float) -> None:
        self.first_steps_s += seconds

    def next_of(self, iterator: Iterator[Any]) -> Any:
        """The next batch, or END."""
        if self.timing_wanted and not self.workers:
            self.timing_wanted, timer = False, BatchTimer()
            if (batch := next(iterator, END)) is not END:
                self.add(timer.finish())
        else:
            batch = next(iterator, END)
        if self.sizes_wanted and batch is not END:
            self.sizes.append(_numbers_in(batch))
            self.sizes_wanted = len(self.sizes) < MAX_SIZES
        if self.paddings_wanted and batch is not END:
            self.paddings_wanted -= 1
            self.paddings += filter(None, [padding_in(batch)])
        return batch

    def add(self, cost: BatchCost) -> None:
        sums = self._sums
        self._sums = BatchCosts(
            batches=sums.batches + 1,
            wall_s=sums.wall_s + cost.wall_s,
            cpu_s=sums.cpu_s + cost.cpu_s,
            queued_s=sums.queued_s + cost.queued_s,
            page_faults=sums.page_faults + cost.page_faults,
        )
        if cost.memory:
            self._memory[cost.memory[0]] = cost.memory[1]
        for stack in cost.stacks:
            key = repr(stack.site)
            if known := self._stacks.get(key):
                seconds, samples = known.seconds + stack.seconds, known.samples + stack.samples
                stack = replace(stack, seconds=seconds, samples=samples)
            self._stacks[key] = stack

    def costs(self) -> BatchCosts:
        top = sorted(list(self._stacks.values()), key=lambda each: -each.seconds)[:MAX_STACKS]
        memory = sorted(self._memory.copy().items())
        return replace(self._sums, stacks=top, worker_memory=memory, sizes=list(self.sizes))


def _numbers_in(batch: Any, depth: int = 3) -> int:
    if hasattr(batch, 'numel'):
        return int(batch.numel())
    parts = list(batch.values()) if hasattr(batch, 'keys') else batch
    if depth and isinstance(parts, list | tuple):
        return sum(_numbers_in(each, depth - 1) for each in parts)
    return 0
