"""What runs inside loader workers: seeding and timing for each batch, and safety from signals.

The user's dataset is never wrapped. Our part rides on the pickles that already travel: unpickling
`IndicesWithSeed` starts a batch in the worker, and unpickling a `_BatchWithStats` hands its cost to
the parent.
"""

import faulthandler
import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.utils.data import get_worker_info

from runner_pkg.compat.helper_processes import start_helpers
from runner_pkg.compat.loader_events import before_each_pass
from runner_pkg.compat.worker_errors import Finding, passing_on_with
from runner_pkg.data.probe import BatchTimerFactory, LoaderProbe
from runner_pkg.distributed.rng import seed_host

if TYPE_CHECKING:  # they bring in mmengine, which a script under `diagnose` does without
    from runner_pkg.data.loader_objects import LoaderObjects, WorkerWatch

DUMP_SIGNAL = signal.SIGUSR2
_IGNORED = (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, DUMP_SIGNAL)
_HELD = {signal.SIGTERM, *_IGNORED}
# Of an error, the dataset, the batch's indices and the collate function. It runs in the worker.
FaultFinder = Callable[[BaseException, Any, Any, Any], Finding]

# In the parent: where the costs of each stream go. In a worker: the batch under way.
probes_by_id: weakref.WeakValueDictionary[int, LoaderProbe] = weakref.WeakValueDictionary()
objects: weakref.WeakValueDictionary[int, 'LoaderObjects'] = weakref.WeakValueDictionary()
_timers: list[Callable[[], Any]] = []
_watches: list['WorkerWatch'] = []
_starts: list['WorkerStart'] = []


@dataclass(frozen=True)
class IndicesWithSeed:
    """Stands for a batch's indices on their way to a worker. With no `seed` the generators are left
    alone. `state` is what the worker held at the checkpoint."""

    indices: Any
    seed: tuple[object, ...] | None
    timer: BatchTimerFactory | None
    state: bytes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _begin_batch, (self.indices, self.seed, self.timer, self.state)


def _begin_batch(
    indices: Any,
    seed: tuple[object, ...] | None,
    timer: BatchTimerFactory | None,
    state: bytes | None,
) -> Any:
    while _timers:  # the last batch failed or ran out of data
        _timers.pop()()
    if seed is not None:
        seed_host(*seed)
        for start in _starts:
            start.note_batch(indices, seed[-1])
        for watch in _watches:
            watch.batch = seed[-2:]
            if state:
                watch.restore(state)
    Collate.made += 1
    if timer and (finish := timer(Collate.made)):
        _timers.append(finish)
    return indices


class Collate:
    """The user's collate function, and the end of the batch's timing."""

    made = 0  # batches, by this worker

    def __init__(self, collate: Callable[[Any], Any], probe_id: int) -> None:
        self._collate, self._probe_id = collate, probe_id

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        cost = _timers.pop()() if _timers else None
        states = {watch.batch: state for watch in _watches if (state := watch.report(self.made))}
        return _BatchWithStats(batch, self._probe_id, cost, states) if cost or states else batch


@dataclass(frozen=True)
class _BatchWithStats:
    batch: Any
    probe_id: int
    cost: Any
    states: dict[Any, bytes]

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, (self.batch, self.probe_id, self.cost, self.states)


def _deliver(batch: Any, probe_id: int, cost: Any, states: dict[Any, bytes]) -> Any:
    if cost and (probe := probes_by_id.get(probe_id)) is not None:
        probe.add(cost)
    if states and (owner := objects.get(probe_id)) is not None:
        owner.arrived.update(states)
    return batch


class WorkerStart:
    """A `worker_init_fn` that goes on to call the user's.

    A scheduler or Ctrl-C signals the whole process group. While `shielded` is set, workers ignore
    that, so that the parent can finish its step and save.
    """

    def __init__(
        self,
        loader: Any,
        stacks_path: str | None,
        watched: 'WorkerWatch | None',
        find_fault: FaultFinder | None,
    ) -> None:
        self.shielded = multiprocessing.RawValue('b', 1)
        # The batch that each worker has begun last, which outlives a worker that is killed.
        self.last_batches = multiprocessing.RawArray('q', [-1] * loader.num_workers)
        # How many passes the parent has asked for, and the seed of the last; see `_seed_the_pass`.
        self.pass_seed, self._passes_seeded = multiprocessing.RawArray('q', 2), 0
        self._is_persistent = loader.persistent_workers
        self._init, self._parent = loader.worker_init_fn, os.getpid()
        self._collate = None if loader.batch_sampler is None else loader.collate_fn
        self._indices: Any = None
        self._stacks_path, self._watched, self._finder = stacks_path, watched, find_fault

    def __call__(self, worker_id: int) -> None:
        if os.getpid() != self._parent:  # some loaders run their workers as threads
            self._set_up_process(worker_id)
        if self._init is not None:
            self._init(worker_id)

    def _set_up_process(self, worker_id: int) -> None:
        Collate.made, self._worker, _starts[:] = 0, worker_id, [self]
        if self._is_persistent:
            before_each_pass(self._seed_the_pass)
        if self._finder:
            passing_on_with(partial(self._find_fault, self._finder))
        _watches[:] = [self._watched] if self._watched else []
        for number in _IGNORED:
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, self._on_term)
        if os.getppid() != self._parent:  # a fork server's, which torch would not see orphaned
            threading.Thread(target=_end_with_the_parent, daemon=True).start()
        if self._stacks_path:
            with suppress(OSError):
                flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
                faulthandler.register(DUMP_SIGNAL, os.open(self._stacks_path, flags, 0o600))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HELD)

    def _seed_the_pass(self) -> None:
        """A stream may draw in `__iter__`, which must not depend on what this worker did before."""
        passes, seed = self.pass_seed
        if passes != self._passes_seeded:
            self._passes_seeded = passes
            seed_host(seed, self._worker)

    def note_batch(self, indices: Any, number: Any) -> None:
        self._indices = [indices] if self._collate is None else indices
        self.last_batches[self._worker] = number

    def _find_fault(self, find_fault: FaultFinder, error: BaseException) -> Finding:
        dataset = getattr(get_worker_info(), 'dataset', None)
        return find_fault(error, dataset, self._indices, self._collate)

    def _on_term(self, number: int, frame: Any) -> None:
        if not self.shielded.value:
            os._exit(0)


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


@contextmanager
def signals_held(context: Any) -> Iterator[None]:
    """Workers inherit the mask, so no signal reaches one before its handlers are in place."""
    start_helpers(context)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _HELD)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
