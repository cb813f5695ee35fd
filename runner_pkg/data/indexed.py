"""Reading torch's own DataLoader over an indexed dataset, where a resume seeks its place."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import repeat
from typing import TYPE_CHECKING, Any

import torch

from runner_pkg.compat import loaders
from runner_pkg.compat.loader_events import iterating_with
from runner_pkg.data.batches import count_samples, length_of
from runner_pkg.data.fingerprints import Fingerprint, fingerprint_of, without_noise
from runner_pkg.data.indices import Indices, checksum_of
from runner_pkg.data.loader_objects import WorkerWatch, has_state
from runner_pkg.data.loader_state import EpochStartState, FirstBatch, LoaderState
from runner_pkg.data.samples import load_aside
from runner_pkg.data.seeking import batches_of, sampler_of
from runner_pkg.distributed import comm, rng
from runner_pkg.errors import ResumeWarning
from runner_pkg.snapshot import states
from runner_pkg.snapshot.kinds import ATOMS
from runner_pkg.snapshot.records import Changes, no_changes
from runner_pkg.snapshot.snapshot import Snapshot
from runner_pkg.snapshot.tracker import warnings_about

if TYPE_CHECKING:
    from runner_pkg.data.loader import ResumableLoader


class IndexedReader:
    def __init__(self, loader: 'ResumableLoader') -> None:
        self.indices = Indices(loader)
        self._loader, self._dataloader, self._objects = loader, loader.dataloader, loader.objects
        self._iterator: Any = None
        self._epoch_start: EpochStartState | None = None
        self._resume: LoaderState | None = None
        self._size_in_workers: int | None = None
        self._order_left_out: list[str] = []
        # Before the batch that is being loaded, if loading moves generators or counters.
        self._before_load: Snapshot | None = None
        self._loading_moves, self._has_counters, self._loads = True, True, 0

    @property
    def is_waiting(self) -> bool:
        """Whether it has a saved place, and has not gone there yet."""
        return self._resume is not None

    def begin(self) -> list[ResumeWarning]:
        loader = self._loader
        if loader.check.is_due and (first := loader.check.identity.get('first_batch')):
            self._objects.content.note_as_built()
            with suppress(Exception), rng.preserved():  # a bad sample is for training to name
                if (now := self._load_again(first)) != first['fingerprint']:
                    before = without_noise(first['fingerprint'], now, self._load_again(first))
                    loader.check.compare(before, now)
            self._objects.content.restore(no_changes(), undo_others=True)
        missed, left_out, self._order_left_out = self._objects.begin(), self._order_left_out, []
        # A pass that a rehearsal cuts short leaves its sampler in the middle.
        missed += left_out if loader.limit is None else []
        return warnings_about([f'{loader.name}_dataloader.{path}' for path in missed])

    def _load_again(self, first: FirstBatch) -> Fingerprint:
        loader = self._loader
        self._objects.content.restore(first['content'])
        if first['rng']:
            rng.restore(first['rng'])
        seed = None if first['rng'] else (loader.seed, loader.name, comm.rank(), first['epoch'], 0)
        return fingerprint_of(next(load_aside(self._dataloader, [first['indices']], seed)))

    def note_first_batch(self, batch: Any) -> None:
        """Unless its indices are objects, or a hook has changed what no checkpoint holds."""
        loader, indices = self._loader, self.indices.of(0)
        are_plain = all(type(index) in ATOMS for index in loader.indices_of(0) or [batch])
        if are_plain and not self._first_content['unheld']:
            loader.check.identity['first_batch'] = {
                'indices': indices,
                'epoch': loader.epoch,
                'rng': self.indices.first_rng,
                'content': self._first_content,
                'fingerprint': fingerprint_of(batch),
            }

    def samples_of(self, batch: Any, number: int) -> int:
        """For the log, and so from what is quickest to see."""
        indices = None if self._dataloader.batch_sampler is None else self.indices.of(number)
        return length_of(indices) or count_samples(batch) or 0

    def catch_up(self) -> None:
        """It has nothing to read again."""

    def open(self) -> Iterator[Any]:
        """Begin a new pass, or go back into the saved one."""
        loader, order = self._loader, self._objects.order
        saved, self._resume = self._resume, None
        if (size := length_of(self._dataloader.dataset)) != self._size_in_workers:
            self._size_in_workers = size
            loader.pool.stop(at_once=False)  # persistent workers hold the dataset as it was
        loaders.fit_to_its_dataset(sampler_of(self._dataloader))
        if loader.name == 'train':
            self._objects.note_set_up()
        if saved is None:
            if loader.check.wants_first_batch:
                self._first_content = self._objects.content.changes()
            self._epoch_start = {
                'rng': rng.capture(),
                'order': order.changes(),
                'seed_drawn': loader.seed_drawn,
            }
            return self._iterate(0, None)
        # Replay the opening of the pass, so that a sampler which draws its order draws the same.
        now = _order_to_resume(saved, order.changes())
        check = loader.check
        check.difference = check.difference or self._objects.compare_set_up(saved['objects'])
        with rng.preserved():
            if epoch_start := saved['opening']:
                self._epoch_start, loader.seed_drawn = epoch_start, epoch_start['seed_drawn']
                rng.restore(epoch_start['rng'])
                order.restore(epoch_start['order'])
            iterator = self._iterate(saved['samples'], saved.get('last_indices'))
        # A hook, or a loader that shares a generator, may have changed things since the opening.
        if saved['opening']:
            order.restore(now)
        return iterator

    def _iterate(self, skipped_samples: int, last: int | None) -> Iterator[Any]:
        loader = self._loader
        self.indices.begin_pass(batches_of(self._dataloader), loader.batch, skipped_samples, last)
        # Each batch goes to the worker that it would have gone to, which may have state.
        iterator = self._start(turn=loader.batch % loader.workers if loader.workers else 0)
        # Without workers nothing has asked for indices yet, and by the first batch the
        # generators of the replayed opening would be gone.
        self.indices.find_place()
        return self._undoable(iterator)

    def _start(self, turn: int) -> Iterator[Any]:
        loader, dataloader = self._loader, self._dataloader
        slot = 'sampler' if dataloader.batch_sampler is None else 'batch_sampler'
        watched = WorkerWatch(self._objects.content) if self._objects.is_watched else None
        loaders.redirect_persistent_workers(dataloader, self.indices)
        with (
            iterating_with(dataloader, **{slot: self.indices}),
            loader.pool.preparing(dataloader, timed=True, watched=watched),
            loaders.beginning_with_worker(turn),
        ):
            iterator: Iterator[Any] = iter(dataloader)
        self._iterator, loader.seed_drawn = iterator, dataloader.persistent_workers
        loader.pool.add(dataloader, iterator)
        return iterator

    def try_again(self) -> Iterator[Any]:
        """From the batch that has failed. New workers get the seeds and the state of the old."""
        loader, order, epoch_start = self._loader, self._objects.order, self._epoch_start
        assert epoch_start is not None
        self.indices.hand_out_again(loader.batch)
        if loader.workers:
            now = _only_generators(order.changes())
            self.close(at_once=True)
            self._objects.restart_workers()
            with rng.preserved():
                rng.restore(epoch_start['rng'])
                order.restore(_only_generators(epoch_start['order']))
                loader.seed_drawn = epoch_start['seed_drawn']
                self._start(turn=loader.batch % loader.workers)
            order.restore(now)
        return self._undoable(self._iterator)

    def _undoable(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Keep what it takes to undo a load that fails. Most loaders need nothing."""
        is_needed = (
            self._loading_moves and self._loader.name == 'train' and not self._loader.workers
        )
        return map(self._load, repeat(iterator)) if is_needed else iterator

    def _load(self, iterator: Iterator[Any]) -> Any:
        """The first two batches show whether loading moves generators or counters."""
        objects, self._loads = self._objects, self._loads + 1
        if not self._loading_moves:
            return next(iterator)
        walkers = [objects.content.walker] if self._has_counters else []
        self._before_load = Snapshot(*walkers, device=torch.device('cpu'))
        before = rng.capture() if self._loads == 2 else None
        batch = next(iterator)
        if self._loads == 1:
            objects.note_loaded(nothing_else_ran=True)
        elif before:
            self._has_counters = has_state(objects.content.changes(quickly=True))
            self._loading_moves = self._has_counters or not states.is_same(before, rng.capture())
            self._before_load = self._before_load if self._loading_moves else None
        return batch

    def undo_failed_load(self) -> None:
        loader, before, start = self._loader, self._before_load, self._epoch_start
        if before:
            before.restore()
        if not loader.batch and start:
            rng.restore(start['rng'])
            self._objects.order.restore(start['order'], undo_others=True)
            loader.seed_drawn = start['seed_drawn']

    def end_pass(self) -> None:
        if self._loader.name == 'train':
            self._objects.note_loaded(nothing_else_ran=False)
        if not self._dataloader.persistent_workers:
            self.close(at_once=False)
            self._objects.forget_workers()

    def suspend(self) -> None:
        self._loader.load_state_dict(self._loader.state_dict())

    def close(self, *, at_once: bool) -> None:
        self._loader.pool.stop(at_once=at_once)
        self._iterator = self._before_load = None

    def reset(self) -> None:
        loaders.restart_endless(sampler_of(self._dataloader))
        self._resume = None

    def state_dict(self, common: LoaderState) -> LoaderState:
        objects = self._objects.state_dict(self._loader.workers)
        if self._resume is None:
            opening = self._epoch_start if common['batch'] else None
            # A pass that a rehearsal cuts short may leave indices in the sampler for the next.
            is_as_sampled = common['batch'] and not (
                common['stand_ins'] or self._loader.skips.samples or self._loader.limit
            )
            last = checksum_of(self.indices.of(common['batch'] - 1)) if is_as_sampled else None
            return {**common, 'opening': opening, 'objects': objects, 'last_indices': last}
        objects['order'] = _order_to_resume(self._resume, objects['order'])
        objects['set_up'] = self._resume['objects']['set_up']
        return {**self._resume, 'objects': objects}

    def load_state_dict(self, state: LoaderState, *, is_divided_alike: bool) -> list[ResumeWarning]:
        loader, dataloader = self._loader, self._dataloader
        state.setdefault('objects', self._objects.state_dict(loader.workers))
        self._resume = state if loader.batch else None
        if not is_divided_alike or state['samples'] != loader.batch * loader.samples_per_step:
            state['last_indices'] = None
        order, content = state['objects']['order'], state['objects']['content']
        self._order_left_out = (state['opening'] or state['objects'])['order']['unheld']
        if state['batch']:  # the rest of the order comes from replaying the pass
            order = _only_generators(order)
        self._objects.order.load(order)
        self._objects.content.load(content)
        return self._objects.load_workers(
            state['objects'], loader.workers, persistent=dataloader.persistent_workers
        )


def _order_to_resume(saved: LoaderState, live: Changes) -> Changes:
    """The sampler's saved state, with its generators as they are now: a hook may have drawn."""
    return {**saved['objects']['order'], 'generators': live['generators']}


def _only_generators(changes: Changes) -> Changes:
    return {**no_changes(), 'generators': changes['generators']}
