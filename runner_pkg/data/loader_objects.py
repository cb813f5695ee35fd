"""The state inside a loader's sampler, dataset and collate function, and in its workers' copies."""

import pickle
from abc import ABC
from functools import partial
from typing import Any, TypedDict

from torch.utils.data import DataLoader

from runner_pkg.data.batches import digest_of
from runner_pkg.data.seeking import sampler_of
from runner_pkg.errors import ResumeWarning, a_few
from runner_pkg.snapshot import states
from runner_pkg.snapshot.kinds import keeps_state
from runner_pkg.snapshot.records import CODE, LEFT_OUT, Changes, mark_of, no_changes
from runner_pkg.snapshot.tracker import Tracker
from runner_pkg.snapshot.walk import Mode, Scope


class ObjectsState(TypedDict):
    """`workers` are as of the last batch that the loop took from each. `set_up` has a digest of
    each thing that a hook has put into the dataset, and that no checkpoint holds."""

    order: Changes
    content: Changes
    workers: list[Changes | None]
    set_up: dict[str, str]


class _NotIterable(ABC):  # noqa: B024
    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return not hasattr(kind, '__iter__')


class Elsewhere(dict[str, object]):
    """The model and the hooks, which a dataset may refer to. Workers are not sent them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Elsewhere, ()


def _joined(*tables: dict[str, object]) -> dict[str, object]:
    return {name: value for table in tables for name, value in table.items()}


class LoaderObjects:
    """`order` decides which samples come, and `content` what they hold."""

    def __init__(self, loader: Any, elsewhere: Elsewhere, *, is_stream: bool) -> None:
        content: dict[str, object] = {}
        order: dict[str, object] = {}
        if isinstance(loader, DataLoader):
            content = {'dataset': loader.dataset, 'collate_fn': loader.collate_fn}
            order = {'sampler': sampler_of(loader), 'batch_sampler': loader.batch_sampler}
            order['generator'] = loader.generator
        keepers: type = object
        if is_stream:
            order['loader'] = loader
            # The attributes of an inner stream are put back as they were when the pass began. Those
            # of one that keeps the loader's place are its own business.
            if not (keeps_state(loader) or keeps_state(content.get('dataset'))):
                keepers = _NotIterable
        scope = partial(Scope, mode=Mode.COUNTERS, keepers=keepers, of_a_stream=is_stream)
        apart = partial(_joined, elsewhere, content)
        self.order = Tracker(scope(order.copy, apart, holds_numbers=not is_stream))
        self.content = Tracker(scope(content.copy, partial(_joined, elsewhere)))
        self.is_watched = False
        self._has_workers = bool(getattr(loader, 'num_workers', 0))
        self._caches: set[str] = set()  # what loading has changed in the dataset
        self.filled: list[object] = []  # containers that nothing but loading can have filled
        self._set_up: dict[str, str] = {}  # what has changed in it between two passes
        # What workers have sent with batches that the loop has not taken yet, by pass and batch.
        self.arrived: dict[tuple[int, int], bytes] = {}
        self._of_workers: dict[int, bytes] = {}
        self._for_workers: dict[int, bytes] = {}
        self._undoes = False

    def begin(self) -> list[str]:
        """Returns the paths that are not as the saved run had them."""
        self.is_watched, undoes, self._undoes = True, self._undoes, False
        both = (tracker.begin(undo_others=undoes) for tracker in (self.order, self.content))
        return [path for restoration in both for path in restoration.take_missed()]

    def restore(self, order: Changes | None, content: Changes | None) -> None:
        """What these lack goes back to as built."""
        self.order.restore(order or no_changes(), undo_others=True)
        self.content.restore(content or no_changes(), undo_others=True)

    def roots(self) -> dict[str, object]:
        return {**self.order.walker.scope.roots(), **self.content.walker.scope.roots()}

    def values(self) -> list[Any]:
        return [*self.order.values(), *self.content.values()]

    # Telling a cache from what a hook has set. A checkpoint holds neither.

    def note_loaded(self, *, nothing_else_ran: bool) -> None:
        """After a batch or a pass."""
        self.content.look()
        if nothing_else_ran:
            changed = self.content.left_out.items()
            known = self._caches | self._set_up.keys()
            self.filled += [value for path, (_, value) in changed if path not in known]
        self._caches |= {
            path
            for path, (why, _) in self.content.left_out.items()
            if nothing_else_ran or not (why == CODE or self._has_workers)
        } - self._set_up.keys()

    def note_set_up(self) -> None:
        """As a pass begins."""
        self._set_up = {
            path: digest_of(value) if states.is_plain(value) else ''
            for path, value in self.set_up(is_between_passes=True).items()
        }

    def set_up(self, *, is_between_passes: bool = False) -> dict[str, object]:
        """What hooks have put into the dataset."""
        self.content.look()
        only_hooks_ran = is_between_passes or self._has_workers
        return {
            path: value
            for path, (why, value) in self.content.left_out.items()
            if path not in self._caches and (only_hooks_ran or why == CODE or path in self._set_up)
        }

    def compare_set_up(self, before: ObjectsState) -> ResumeWarning | None:
        """Inside a pass, once hooks have set it up again."""
        other = [
            p for p, digest in before['set_up'].items() if self._set_up.get(p, digest) != digest
        ]
        text = f'a hook has set {a_few(other)} to other values than before'
        return ResumeWarning(text, certain=False) if other else None

    # Workers

    def note_taken(self, passes: int, batch: int, worker: int) -> None:
        if sent := self.arrived.pop((passes, batch), None):
            self._of_workers[worker] = sent

    def forget_workers(self) -> None:
        self.arrived.clear()
        self._of_workers, self._for_workers = {}, {}

    def restart_workers(self) -> None:
        """New workers go on from the last batches that the loop has taken."""
        self.arrived.clear()
        self._for_workers = dict(self._of_workers)

    def reset(self) -> None:
        self.forget_workers()
        self._undoes = True

    def for_worker(self, worker: int) -> bytes | None:
        """What a worker must restore before its first batch."""
        return self._for_workers.pop(worker, None)

    def state_dict(self, workers: int) -> ObjectsState:
        sent = (self._of_workers.get(worker) for worker in range(workers))
        return {
            'order': self.order.changes(),
            'content': self.content.changes(),
            'workers': [pickle.loads(state) if state else None for state in sent],
            'set_up': self._set_up,
        }

    def load_workers(
        self, state: ObjectsState, workers: int, *, persistent: bool
    ) -> list[ResumeWarning]:
        self.forget_workers()
        saved = {worker: changes for worker, changes in enumerate(state['workers']) if changes}
        if saved and len(state['workers']) != workers:
            text = 'the dataset has state in its workers, whose number has changed'
            return (
                [ResumeWarning(text, certain=False)] if any(map(has_state, saved.values())) else []
            )
        self._of_workers = {worker: pickle.dumps(changes) for worker, changes in saved.items()}
        self._for_workers = dict(self._of_workers)
        text = 'persistent workers kept the dataset as it was when they started'
        has_missed_some = persistent and saved and state['content']['arrays']
        return [ResumeWarning(text, certain=False)] if has_missed_some else []


class WorkerWatch:
    """A worker's copy of the dataset and of the collate function."""

    def __init__(self, content: Tracker) -> None:
        self.batch: tuple[Any, ...] = ()
        self._content, self._has_state = content, False

    def restore(self, state: bytes) -> None:
        self._content.restore(pickle.loads(state), undo_others=True)

    def report(self, batches_made: int) -> bytes | None:
        """Its changes, pickled. Most datasets have none, so those are checked ever more rarely."""
        if not (self._has_state or batches_made.bit_count() == 1):
            return None
        changes = self._content.changes(quickly=True)
        self._has_state = has_state(changes)
        return pickle.dumps(changes)


def has_state(changes: Changes) -> bool:
    """Beside caches."""
    attributes = (edit.get('attributes', {}).values() for edit in changes['edits'].values())
    has_counters = any(mark_of(item) != LEFT_OUT for items in attributes for item in items)
    return bool(changes['generators'] or changes['states']) or has_counters
