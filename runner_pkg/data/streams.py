"""Reading a loader of which nothing is known, and noting what it takes to read it again."""

import copy
import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from runner_pkg.compat.loaders import iterates_as_torchs
from runner_pkg.data.batches import count_samples
from runner_pkg.data.fingerprints import fingerprint_of, is_varied
from runner_pkg.data.loader_state import EpochStartState, LoaderState, SeekPoint, StreamState
from runner_pkg.data.probe import END
from runner_pkg.data.reading_again import ReadingAgain
from runner_pkg.data.rows import Cutter
from runner_pkg.data.shared_rng import SharedRng
from runner_pkg.data.workers import IndicesWithSeed
from runner_pkg.distributed import comm, rng
from runner_pkg.errors import ConfigError, ResumeWarning
from runner_pkg.snapshot.kinds import Kind, keeps_state, kind_of_class

if TYPE_CHECKING:
    from runner_pkg.data.loader import ResumableLoader

BATCHES_AFTER_A_SEEK_POINT = 4  # whose fingerprints show whether a state_dict holds the whole place
SEEK_POINT_BUDGET = 0.01  # of the run's time
RECENT_EVERY = 16


class StreamReader:
    """It is its own iterator over the pass in hand, of which `number` batches have been read."""

    def __init__(self, loader: 'ResumableLoader') -> None:
        self.notes: StreamState = _no_notes()
        self.source = _source_in(loader.dataloader)  # what keeps a place of its own, if anything
        self.epoch = self.number = 0
        self._loader, self._dataloader, self._objects = loader, loader.dataloader, loader.objects
        self._is_trained_on = loader.name == 'train'
        self._iterator: Iterator[Any] | None = None
        self._ahead: list[Any] = []
        self._rng: SharedRng | None = None
        self._seek_points: list[SeekPoint] = []
        self._seek_point_at = 0.0
        self._requested = self._samples = 0
        self._saved: LoaderState | None = None
        self._is_divided_alike = True
        self._is_paused = self._has_loaded_state = self._may_be_at_its_end = False
        self._has_failed = self._has_loaded = False
        self._as_built: list[tuple[Any, dict[str, Any]]] | None = None
        self._buffers: list[tuple[Any, str]] = []  # owners and names of what was built empty

    @property
    def is_waiting(self) -> bool:
        """Whether it has a place inside a pass to go on from, and has not done so yet."""
        return self._is_paused or (self._saved is not None and self._loader.batch > 0)

    def begin(self) -> list[ResumeWarning]:
        """Attributes that cannot be restored are no concern, since reading again rebuilds them."""
        self._objects.begin()
        return []

    def samples_of(self, batch: Any, number: int) -> int:
        return count_samples(batch) or 0

    # One pass

    def open(self) -> Iterator[Any]:
        """Begin a new pass, or go back into the saved one."""
        loader, is_paused, self._is_paused = self._loader, self._is_paused, False
        self._has_failed = False
        if self._saved is not None:
            self._read_again()
            if loader.batch:
                return self
        elif is_paused:
            return self
        start: EpochStartState = {'seed_drawn': loader.seed_drawn, 'seeded_from': {}}
        if self._is_trained_on:
            order, content = self._objects.order.changes(), self._objects.content.changes()
            start.update({'rng': rng.capture(), 'order': order, 'content': content})
            starts = self.notes['starts']
            kept = [epoch for epoch in starts if epoch in (min(starts), loader.epoch - 1)]
            self.notes['starts'] = {**{epoch: starts[epoch] for epoch in kept}, loader.epoch: start}
        self.start_pass(loader.epoch, 0, start.get('seeded_from', {}))
        return self

    def start_pass(self, epoch: int, number: int, seeded_from: dict[str, int]) -> None:
        """The loader is asked for its iterator with the first batch."""
        loader = self._loader
        if self._as_built is None:
            owners = [value for value in self._objects.values() if _is_an_owner(value)]
            self._as_built = [(owner, dict(vars(owner))) for owner in owners]
            self._buffers = [
                (owner, name)
                for owner, attributes in self._as_built
                for name, value in attributes.items()
                if type(value) in (list, deque) and not value
            ]
        self._drop_iterator()
        self.epoch, self.number, self._requested, self._samples = epoch, number, number, 0
        cannot_draw = type(self._dataloader) in (list, tuple) or (
            iterates_as_torchs(self._dataloader) and loader.workers
        )
        self._rng = None
        if self._is_trained_on and not (cannot_draw or self.notes['shares_rng']):
            self._rng = SharedRng(seeded_from, loader.seed, loader.name, comm.rank(), epoch)

    def fetch(self) -> Any:
        """The next batch, or END."""
        if self._ahead:
            batch = self._ahead.pop()
        elif self._rng and self._saved is None:
            with self._rng.loading(self.number):
                batch = self._load()
        else:
            if self._rng:
                self._rng.seed_again(self.number)
            batch = self._load()
        self.number += batch is not END
        if not self._has_loaded:
            self._has_loaded = True
            self._objects.note_loaded(nothing_else_ran=True)
        return batch

    def _load(self) -> Any:
        if self._iterator is not None:
            return next(self._iterator, END)
        loader, timed = self._loader, iterates_as_torchs(self._dataloader)
        if not self.notes['shares_rng']:
            loader.pool.seed_pass(self.epoch)
        with loader.pool.finding(timed=timed, wrap=self._for_a_worker):
            self._iterator = iter(self._dataloader)
            batch = next(self._iterator, END)
        loader.seed_drawn = loader.pool.is_persistent
        if batch is END and self._may_be_at_its_end:
            self._iterator, self._may_be_at_its_end = None, False
            return self._load()
        self._may_be_at_its_end = False
        return batch

    def _for_a_worker(self, dataloader: Any, indices: Any) -> IndicesWithSeed:
        """Workers that begin in the middle of a pass, or outlive one, are seeded for each batch.
        Others have the seeds that torch gives them, which the start of the pass decides."""
        loader, number, seed, timer = self._loader, self._requested, None, None
        self._requested += 1
        if dataloader.persistent_workers or (self.source is not None and self._is_trained_on):
            seed = (loader.seed, loader.name, comm.rank(), self.epoch, number)
        if self._saved is None and iterates_as_torchs(self._dataloader):
            timer = loader.probe.timer_for(number)
        return IndicesWithSeed(indices, seed, timer)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        loader, most_samples = self._loader, self._loader.most_samples
        if (most_samples is not None and self._samples >= most_samples) or (
            batch := self.fetch()
        ) is END:
            raise StopIteration
        if self.number == 1 and loader.passes_begun == 1:
            self._refuse_workers_that_repeat(batch)
        if self._is_trained_on:
            self._note(batch)
        if most_samples is not None:
            count, room = count_samples(batch) or 1, most_samples - self._samples
            self._samples += count
            return batch if count <= room else Cutter().take(batch, slice(room), count)
        return batch

    def _refuse_workers_that_repeat(self, first: Any) -> None:
        loader, dataset = self._loader, getattr(self._dataloader, 'dataset', None)
        if loader.workers < 2 or not isinstance(dataset, IterableDataset):
            return
        assert self._iterator is not None
        self._ahead.append(second := next(self._iterator, END))
        if (
            second is not END
            and fingerprint_of(first) == fingerprint_of(second)
            and is_varied(first)
        ):
            raise ConfigError(
                f'{loader.name}_dataloader: each of its {loader.workers} workers reads the whole '
                f'of {type(dataset).__name__}, so every sample would come {loader.workers} times. '
                'Set num_workers=1; or in __iter__, take worker = torch.utils.data.'
                'get_worker_info(), and read only items[worker.id :: worker.num_workers].'
            )

    def _note(self, batch: Any) -> None:
        number, points = self.number, self._seek_points
        point = points[-1] if points and points[-1]['epoch'] == self.epoch else None
        is_following = point is not None and (
            number - point['batch'] == len(point['following']) + 1 <= BATCHES_AFTER_A_SEEK_POINT
        )
        if is_following or number.bit_count() == 1 or not number % RECENT_EVERY:
            fingerprint = fingerprint_of(batch)
            self.notes['recent'] = self.epoch, number, fingerprint
            if number == 1 and self.epoch in self.notes['starts']:
                self.notes['starts'][self.epoch]['first'] = fingerprint
            if point and is_following and fingerprint:
                point['following'].append(fingerprint)
        if self.source is None or self._ahead:
            return
        began = self._loader.timeline.clock()
        if point is None or (
            number - point['batch'] >= BATCHES_AFTER_A_SEEK_POINT and began >= self._seek_point_at
        ):
            if (state := self._own_state()) is not None:
                place = {'epoch': self.epoch, 'batch': number}
                new = SeekPoint(**place, state=state, rng=rng.capture(), following=[])  # type: ignore[typeddict-item]
                self._seek_points = [*points[-2:], new]
            spent_s = self._loader.timeline.clock() - began
            self._seek_point_at = began + spent_s / SEEK_POINT_BUDGET

    def _own_state(self) -> Any:
        """None if it has a `state_dict` that does not work, as accelerate's loaders may."""
        try:
            return copy.deepcopy(self.source.state_dict())
        except Exception:
            self.source = None
            return None

    def end_pass(self) -> None:
        self._drop_iterator()
        if self._is_trained_on and not self.notes['spans_passes']:
            objects = self._objects
            has_leftovers = objects.content.changes()['unheld'] or objects.order.changes()['unheld']
            self.notes['spans_passes'] = bool(has_leftovers) or any(
                map(_spans_passes, objects.values())
            )

    def _drop_iterator(self) -> None:
        iterator, self._iterator, self._ahead = self._iterator, None, []
        if inspect.isgenerator(iterator) and iterator is not self._dataloader:
            with suppress(Exception):  # its clean-up may find its workers gone
                iterator.close()

    # Stopping, and going on

    def undo_failed_load(self) -> None:
        """Inside a pass, its counters and its own state are wrong now. Reading again mends them."""
        loader = self._loader
        self._has_failed = loader.batch > 0
        if not loader.batch and (start := self.notes['starts'].pop(loader.epoch, None)):
            rng.restore(start['rng'])
            self._objects.restore(start['order'], start['content'])
            loader.seed_drawn = start['seed_drawn']

    def suspend(self) -> None:
        """With no workers to stop, the iterator can simply wait."""
        if self._saved is None and not (self._loader.pool.iterators or self._has_failed):
            self._is_paused = True
        else:
            self._loader.load_state_dict(self._loader.state_dict())

    def close(self, *, at_once: bool) -> None:
        if self._is_paused:
            return
        with_workers = list(self._loader.pool.iterators)  # held, so that none ends by itself
        # First, since a thread that reads ahead would wait for ever for workers that are gone.
        self._drop_iterator()
        self._loader.pool.stop(at_once=at_once)
        if with_workers:  # a loader may hold their iterator, which is dead now
            self._rebind(of_sources=False)

    def reset(self) -> None:
        self._is_paused, self._saved = False, None

    def forget_place(self) -> None:
        """Drop the iterators that the loader holds, and any state that it was given."""
        self._is_paused = False
        self.close(at_once=True)
        self._rebind(of_sources=self._has_loaded_state)

    def empty_buffers(self) -> None:
        """Before the run's first pass is read again: other tries may have left samples in them."""
        for owner, name in self._buffers:
            if type(value := vars(owner).get(name)) in (list, deque):
                value.clear()

    def _rebind(self, *, of_sources: bool) -> None:
        for owner, as_built in self._as_built or ():
            attributes = vars(owner)
            for name, value in list(attributes.items()):
                if isinstance(value, Iterator) or (of_sources and keeps_state(owner)):
                    if name in as_built:
                        attributes[name] = as_built[name]
                    else:
                        del attributes[name]

    def load_own_state(self, state: Any, *, may_be_at_its_end: bool = False) -> None:
        self._has_loaded_state, self._may_be_at_its_end = True, may_be_at_its_end
        self.source.load_state_dict(copy.deepcopy(state))

    def catch_up(self) -> None:
        """Between two passes. A place inside one waits for `open`, since hooks set that pass up."""
        if self._saved is not None and not self._loader.batch:
            self._read_again()

    def _read_again(self) -> None:
        loader, saved = self._loader, self._saved
        assert saved is not None
        timeline = loader.timeline
        with rng.preserved(), timeline.during(timeline.phase('startup', 'reading again')):
            ReadingAgain(loader, self, saved, is_divided_alike=self._is_divided_alike).run()
            if self._rng and self.number:
                self._rng.note_left()
        if objects := saved.get('objects'):
            self._objects.restore(objects['order'], objects['content'])
        # A pass that goes on from a state has drawn its seed, though its loader has not started.
        starts_late = loader.batch > 0 and self._iterator is None
        self._saved, loader.seed_drawn = None, saved['seed_drawn'] or starts_late

    def state_dict(self, common: LoaderState) -> LoaderState:
        if self._saved is not None:
            return self._saved
        state: LoaderState = {**common, 'objects': self._objects.state_dict(0)}
        if not self._is_trained_on:
            return {**state, 'batch': 0, 'samples': 0}
        has_a_place = self.source is not None and common['batch'] and not self._ahead
        points = [point for point in self._seek_points if point['epoch'] >= self.epoch - 1]
        # The newest of those that enough batches have followed to put it to the test.
        point = max(reversed(points), key=lambda p: min(2, len(p['following'])), default=None)
        self.notes['seek_point'] = point if point and point['following'] else None
        if self._has_failed:
            del state['objects']
        kept = self._own_state() if has_a_place and not self._has_failed else None
        return {**state, 'stream': _copied(self.notes), 'kept': kept}

    def load_state_dict(self, state: LoaderState, *, is_divided_alike: bool) -> list[ResumeWarning]:
        self._is_paused, self._is_divided_alike = False, is_divided_alike
        if not self._is_trained_on:  # an evaluation always starts from its first batch
            self._loader.batch = 0
            if 'objects' in state:
                self._objects.order.load(state['objects']['order'])
                self._objects.content.load(state['objects']['content'])
            return []
        self.notes = _copied(state.get('stream') or _no_notes())
        self._seek_points = [point for point in [self.notes['seek_point']] if point]
        self._saved, self.epoch = state, state['passes']
        return []


def _no_notes() -> StreamState:
    return StreamState(
        starts={}, seek_point=None, recent=None, spans_passes=False, shares_rng=False
    )


def _copied(notes: StreamState) -> StreamState:
    """As deep as a pass goes on changing them."""
    starts = {epoch: start.copy() for epoch, start in notes['starts'].items()}
    for start in starts.values():
        start['seeded_from'] = dict(start.get('seeded_from', {}))
    if point := notes['seek_point']:
        point = {**point, 'following': list(point['following'])}
    return {**notes, 'starts': starts, 'seek_point': point}


def _source_in(dataloader: Any) -> Any:
    """The state of a dataset that runs in workers would not move in this process."""
    if keeps_state(dataloader):
        return dataloader
    dataset = getattr(dataloader, 'dataset', None)
    is_here = isinstance(dataset, IterableDataset) and not getattr(dataloader, 'num_workers', 0)
    return dataset if is_here and keeps_state(dataset) else None


def _is_an_owner(value: Any) -> bool:
    return bool(type(value).__dictoffset__) and kind_of_class(type(value)) is Kind.HOLDER


def _spans_passes(value: Any) -> bool:
    """A live iterator; or a stream whose `state_dict` only its own loader can call."""
    if inspect.isgenerator(value):
        return inspect.getgeneratorstate(value) != inspect.GEN_CLOSED
    if isinstance(value, IterableDataset) and keeps_state(value):
        try:
            inspect.signature(value.state_dict).bind()  # type: ignore[attr-defined]
        except TypeError:
            return True
    return isinstance(value, Iterator)
