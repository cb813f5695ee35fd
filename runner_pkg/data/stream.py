"""A loader's batches, with a place in them that can be saved and found again."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from runner_pkg.data import workers
from runner_pkg.data.seeking import batch_size_of, sampler_of, seek
from runner_pkg.devices import rng
from runner_pkg.distributed import comm
from runner_pkg.timeline.data_probe import BatchTimer, DataCosts
from runner_pkg.timeline.recorder import Line, Timeline

_END = object()


class _Indices:
    """Stands in for a loader's sampler while an iterator is made. It notes what it hands out."""

    def __init__(self, stream: 'Stream') -> None:
        self.source: Any = None
        self.resumed: Iterator[Any] | None = None
        self.first_batch = 0
        self.recent: deque[tuple[int, Any]] = deque(maxlen=512)
        self._stream = stream

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        # Loaders call this twice and use the second, so nothing may happen before a `next`.
        stream, note = self._stream, self.recent.append
        batches, self.resumed = self.resumed or self.source, None
        remote = stream.loader.num_workers > 0
        for number, indices in enumerate(batches, self.first_batch):
            note((number, indices))
            if remote:
                seed = (stream.seed, stream.name, comm.rank(), stream.passes, number)
                # A worker's first batch pays for cold caches, which would mislead a trace.
                traced = stream.probe and number >= self.first_batch + stream.loader.num_workers
                stream.probe = stream.probe and not traced
                indices = workers.Ticket(indices, seed, stream.timed, traced)
            yield indices


class Stream:
    """`batch` counts the batches consumed, not prefetched, in the unfinished pass."""

    def __init__(self, loader: Any, name: str, seed: int, timeline: Timeline) -> None:
        self.loader, self.name, self.seed = loader, name, seed
        self.passes = self.batch = self.opened = 0
        self.limit: int | None = None  # ends each pass early, for rehearsals
        self.costs = DataCosts()
        self.first_steps_s = 0.0  # of each pass with workers, but the first
        self.timed = self.probe = False
        self.stacks_path: str | None = None
        # Whether the next `iter(loader)` would draw no worker seed in a run that never stopped.
        self.seed_drawn = False
        self._timeline = timeline
        self._indices = _Indices(self)
        self._iterator: Any = None
        self._start: workers.WorkerStart | None = None
        self._opening: dict[str, Any] = {}
        self._resume: dict[str, Any] | None = None
        self._offset_samples = 0
        workers.inboxes[id(self.costs)] = self.costs

    @property
    def workers(self) -> int:
        return int(getattr(self.loader, 'num_workers', 0))

    @property
    def samples_per_step(self) -> int:
        return (batch_size_of(self.loader) or 1) * comm.world_size()

    def batches_left(self) -> int:
        """In this pass. After a change of batch size or ranks, the place may be inside a batch."""
        size = batch_size_of(self.loader)
        if not (self._offset_samples and size):
            return len(self.loader) - self.batch
        samples = self._offset_samples + self.batch * self.samples_per_step
        with rng.preserved():
            return sum(1 for _ in seek(self.loader.batch_sampler, samples, size, comm.world_size()))

    def set_epoch(self, epoch: int) -> None:
        for part in (sampler_of(self.loader), self._iterable()):
            if hasattr(part, 'set_epoch'):
                part.set_epoch(epoch)

    def batches(self, starting: Line, waiting: Line) -> Iterator[Any]:
        """The rest of the current pass."""
        timeline = self._timeline
        switch = timeline.switch
        outer = switch(starting)
        iterator = self._open()
        if self.limit is not None:
            iterator = islice(iterator, max(0, self.limit - self.batch))
        if self.workers:  # the first batch waits for the workers to start
            first = list(islice(iterator, 1))
            iterator = chain(first, self._noting_the_step(timeline.compute_s()), iterator)
        while True:
            switch(waiting)
            batch = (
                self._timed(iterator) if self.probe and not self.workers else next(iterator, _END)
            )
            if batch is _END:
                break
            self.batch += 1
            switch(outer)
            yield batch
        if self.workers:  # that last wait was for the workers to stop
            timeline.current = starting
        if not getattr(self.loader, 'persistent_workers', False):
            self.close()
        self.batch = self._offset_samples = 0
        switch(outer)

    def _noting_the_step(self, before_s: float) -> Iterator[Any]:
        """Yields nothing. After a fork, a step must copy each page of memory that it writes."""
        if self.opened > 1:
            self.first_steps_s += self._timeline.compute_s() - before_s
        yield from ()

    def _timed(self, iterator: Iterator[Any]) -> Any:
        """Time one batch as it is, and then trace the next."""
        trace = self.costs.batches > self.costs.traced
        self.probe = not trace
        collate = workers.code_of(getattr(self.loader, 'collate_fn', None))
        timer = BatchTimer(trace=trace, collate=collate)
        try:
            batch = next(iterator, _END)
        finally:
            cost = timer.finish()
        if batch is not _END:
            self.costs.add(cost)
        return batch

    def _open(self) -> Iterator[Any]:
        saved, self._resume = self._resume, None
        self.opened += 1
        if saved is None:
            self.batch = self._offset_samples = 0
            self._opening = {
                'rng': rng.capture(),
                'generators': rng.capture_owned(self._order_owners()),
                'seed_drawn': self.seed_drawn,
            }
            return self._iterate(None)
        # Replay the opening of the pass, so that a sampler which draws its order draws the same.
        with rng.preserved():
            if saved['opening']:
                self._opening = saved['opening']
                self.seed_drawn = self._opening['seed_drawn']
                rng.restore(self._opening['rng'])
                rng.restore_owned(self._order_owners(), self._opening['generators'])
            return self._iterate(saved)

    def _iterate(self, saved: dict[str, Any] | None) -> Iterator[Any]:
        loader, indices = self.loader, self._indices
        if hasattr(loader, 'state_dict') or not isinstance(loader, DataLoader):
            with self._workers_prepared(timed=False):
                self._iterator = iter(loader)
            if saved and not hasattr(loader, 'state_dict'):
                deque(islice(self._iterator, saved['batch']), maxlen=0)
        else:
            slot = 'sampler' if loader.batch_sampler is None else 'batch_sampler'
            indices.source, indices.first_batch = getattr(loader, slot), self.batch
            indices.resumed = None
            indices.recent.clear()
            seeks = saved is not None and self._iterable() is None
            if saved and seeks:
                indices.resumed = self._lazy_seek(saved['samples'], batch_size_of(loader) or 1)
            if loader._iterator is not None:
                loader._iterator._index_sampler = indices
            with _swapped(loader, **{slot: indices}), self._workers_prepared(timed=True):
                self._iterator = iter(loader)
            if seeks and not self.workers and indices.resumed:
                next(indices.resumed)
        self.seed_drawn = bool(getattr(loader, 'persistent_workers', False))
        iterator: Iterator[Any] = self._iterator
        return iterator

    def _lazy_seek(self, samples: int, size: int) -> Iterator[Any]:
        """Seeks after the loader has drawn its own seed, which is when a sampler draws too.

        With workers that is inside `iter(loader)`. Without, `_iterate` takes one empty item to
        make it happen before the generators are put back.
        """
        rest = seek(self._indices.source, samples, size, comm.world_size())
        if not self.workers:
            yield None
        yield from rest

    @contextmanager
    def _workers_prepared(self, *, timed: bool) -> Iterator[None]:
        loader, changes = self.loader, dict[str, Any]()
        if isinstance(loader, DataLoader):
            if self.seed_drawn:
                seed = rng.derive(self.seed, self.name, comm.rank())[0]
                changes['generator'] = torch.Generator().manual_seed(seed)
            if self.workers:
                self._start = self._start or workers.WorkerStart(loader, self.stacks_path)
                self._start.shielded.value = 1
                changes['worker_init_fn'] = self._start
                if timed:
                    changes['collate_fn'] = workers.Collate(loader.collate_fn, id(self.costs))
        held = workers.signals_held() if 'worker_init_fn' in changes else nullcontext()
        with _swapped(loader, **changes), held:
            yield

    def _order_owners(self) -> list[Any]:
        loader = self.loader
        return [loader, getattr(loader, 'batch_sampler', None), sampler_of(loader)]

    def _iterable(self) -> Any:
        dataset = getattr(self.loader, 'dataset', None)
        return dataset if isinstance(dataset, IterableDataset) else None

    def _keeper(self) -> Any:
        """The loader or iterable dataset that keeps the place by itself, if one does."""
        if hasattr(self.loader, 'state_dict'):
            return self.loader
        return self._iterable() if hasattr(self._iterable(), 'state_dict') else None

    def worker_pids(self) -> list[int]:
        return [each.pid for each in getattr(self._iterator, '_workers', ()) if each.is_alive()]

    def awaited_indices(self, in_step: bool) -> Any:
        wanted = self.batch - 1 if in_step else self.batch
        return dict(list(self._indices.recent)).get(wanted)

    def close(self, *, at_once: bool = False) -> None:
        """Stop the workers. `at_once` does not wait for the batches that they are making."""
        iterator, self._iterator = self._iterator, None
        if self._start:
            self._start.shielded.value = 0
        if getattr(iterator, '_workers', None):
            workers.stop(iterator, at_once)
            if getattr(self.loader, '_iterator', None) is iterator:
                self.loader._iterator = None

    def state_dict(self) -> dict[str, Any]:
        if self._resume is not None:  # nothing was read since the resume
            return self._resume
        keeper, under_way = self._keeper(), self.batch > 0
        dataset = getattr(self.loader, 'dataset', None)
        return {
            'seed': self.seed,
            'sampler_seed': getattr(sampler_of(self.loader), 'seed', None),
            'passes': self.passes,
            'batch': self.batch,
            'samples': self._offset_samples + self.batch * self.samples_per_step,
            'samples_per_step': self.samples_per_step,
            'dataset_size': _size(dataset),
            'in_workers': self.workers > 0,
            'seed_drawn': self.seed_drawn,
            'opening': self._opening if under_way else None,
            'generators': rng.capture_owned([*self._order_owners(), dataset]),
            'kept': keeper.state_dict()
            if keeper is not None and (under_way or keeper is not self.loader)
            else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Go to a saved place. Returns the reasons, if any, why what follows will differ."""
        self.seed, self.passes, self.batch = state['seed'], state['passes'], state['batch']
        self.seed_drawn = state['seed_drawn']
        sampler, dataset = sampler_of(self.loader), getattr(self.loader, 'dataset', None)
        if state['sampler_seed'] is not None and hasattr(sampler, 'seed'):
            sampler.seed = state['sampler_seed']
        rng.restore_owned([*self._order_owners(), dataset], state['generators'])
        keeper, reasons = self._keeper(), []
        if keeper is not None and state['kept'] is not None:
            keeper.load_state_dict(state['kept'])
        if state['samples_per_step'] != self.samples_per_step:
            reasons.append(
                f'a step took {state["samples_per_step"]} samples and now takes '
                f'{self.samples_per_step} (another batch size or world size)'
            )
            self.batch = -(-state['samples'] // self.samples_per_step)
        if state['dataset_size'] != _size(dataset):
            reasons.append(
                f'the dataset had {state["dataset_size"]} samples and has {_size(dataset)}'
            )
        if state['in_workers'] != (self.workers > 0):
            reasons.append('loading moved into or out of workers, so random transforms differ')
        if self.workers and (keeper is not None or rng.capture_owned([dataset])):
            reasons.append("the workers' own random generators cannot be saved")
        if self.batch and self._iterable() is not None and keeper is None:
            reasons.append('the iterable dataset has no state_dict(), so its data starts over')
        self._offset_samples = state['samples'] - self.batch * self.samples_per_step
        self._resume = state if self.batch else None
        return reasons


def _size(dataset: Any) -> int | None:
    return len(dataset) if hasattr(dataset, '__len__') else None


@contextmanager
def _swapped(loader: Any, **changes: Any) -> Iterator[None]:
    """Change a loader just while it makes an iterator. DataLoader forbids plain assignment."""
    attributes = vars(loader) if changes else {}
    before = {name: attributes[name] for name in changes}
    attributes.update(changes)
    try:
        yield
    finally:
        attributes.update(before)
