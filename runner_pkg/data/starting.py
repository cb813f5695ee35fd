"""Starting a DataLoader's workers with what they need from us, and stopping them."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from runner_pkg.compat import loader_events, loaders
from runner_pkg.data import workers
from runner_pkg.distributed import comm, rng

if TYPE_CHECKING:
    from runner_pkg.data.loader import ResumableLoader
    from runner_pkg.data.loader_objects import WorkerWatch


class WorkerPool:
    """The workers of one `ResumableLoader`: its DataLoader's, or those of any inside it."""

    def __init__(self, owner: 'ResumableLoader') -> None:
        self._owner = owner
        self._starts: dict[int, workers.WorkerStart] = {}  # by the id of a DataLoader
        self._running: list[tuple[Any, weakref.ref[Any]]] = []  # DataLoaders and their iterators
        self._pass_seed = [0, 0]

    def seed_pass(self, epoch: int) -> None:
        """Before a pass over a stream: persistent workers begin it from a seed of its own."""
        seed = rng.derive(self._owner.seed, self._owner.name, comm.rank(), epoch)[1]
        self._pass_seed = [self._pass_seed[0] + 1, seed]
        for start in self._starts.values():
            start.pass_seed[:] = self._pass_seed

    @contextmanager
    def preparing(
        self, dataloader: Any, *, timed: bool, watched: 'WorkerWatch | None' = None
    ) -> Iterator[None]:
        """Around the making of its iterator."""
        owner, changes = self._owner, dict[str, Any]()
        if owner.seed_drawn:
            seed = rng.derive(owner.seed, owner.name, comm.rank())[0]
            changes['generator'] = torch.Generator().manual_seed(seed)
        with ExitStack() as stack:
            if dataloader.num_workers:
                if id(dataloader) not in self._starts:
                    self._starts[id(dataloader)] = workers.WorkerStart(
                        dataloader, owner.stacks_path, watched, owner.fault_finder
                    )
                start = changes['worker_init_fn'] = self._starts[id(dataloader)]
                start.shielded.value, start.pass_seed[:] = 1, self._pass_seed
                if timed:
                    changes['collate_fn'] = workers.Collate(dataloader.collate_fn, id(owner))
                stack.enter_context(workers.signals_held(dataloader.multiprocessing_context))
            stack.enter_context(loader_events.iterating_with(dataloader, **changes))
            yield

    @contextmanager
    def finding(self, *, timed: bool, wrap: Callable[[Any, Any], Any]) -> Iterator[None]:
        """Prepare each DataLoader that starts meanwhile, however deep inside another loader.

        `wrap(dataloader, indices)` stands for the indices of each batch on their way to a worker.
        """

        def prepare(dataloader: Any, iterator: Any) -> Any:
            self.add(dataloader, iterator)
            return self.preparing(dataloader, timed=timed)

        with loader_events.preparing_iterators(prepare, wrap):
            yield

    def add(self, dataloader: Any, iterator: Any) -> None:
        if dataloader.num_workers:
            others = [pair for pair in self._running if pair[1]() not in (None, iterator)]
            self._running = [*others, (dataloader, weakref.ref(iterator))]

    @property
    def is_persistent(self) -> bool:
        return any(dataloader.persistent_workers for dataloader, _ in self._running)

    @property
    def iterators(self) -> list[Any]:
        return [found for _, reference in self._running if (found := reference()) is not None]

    def pids(self) -> list[int]:
        return [pid for iterator in self.iterators for pid in loaders.worker_pids(iterator)]

    def dead_worker(self) -> tuple[int, int, int | None] | None:
        """Its number, its exit code and the batch that it had begun last."""
        for dataloader, iterator in self._running:
            if dead := loaders.dead_worker(iterator()):
                batch = self._starts[id(dataloader)].last_batches[dead[0]]
                return *dead, batch if batch >= 0 else None
        return None

    def stop(self, *, at_once: bool) -> None:
        """`at_once` does not wait for the batches that they are making."""
        running, self._running = self._running, []
        for start in self._starts.values():
            start.shielded.value = 0
        for dataloader, iterator in running:
            loaders.stop_workers(dataloader, iterator(), at_once=at_once)
