"""Bringing a loader back to its saved place by reading it, and checking what comes out.

It starts from the latest point that proves right: the loader's own `state_dict` of a few batches
earlier; else the start of the pass; else the start of the run.
"""

import math
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from mmengine.logging import MMLogger

from runner_pkg.data.fingerprints import Fingerprint, fingerprint_of, has_the_same_samples
from runner_pkg.data.loader_state import LoaderState, SeekPoint
from runner_pkg.data.probe import END
from runner_pkg.data.seeking import set_epoch
from runner_pkg.distributed import rng
from runner_pkg.errors import ResumeWarning

if TYPE_CHECKING:
    from runner_pkg.data.loader import ResumableLoader
    from runner_pkg.data.streams import StreamReader

SYNC_EVERY_S, FIRST_REPORT_S, REPORT_EVERY_S = 0.5, 5.0, 60.0
FEW_BATCHES = 8  # as from a seek point, which are not worth a line


class ReadingAgain:
    """The place is after `_batches` of the pass `_epoch`; if that has ended, after all of them."""

    def __init__(
        self,
        loader: 'ResumableLoader',
        reader: 'StreamReader',
        saved: LoaderState,
        *,
        is_divided_alike: bool,
    ) -> None:
        self._loader, self._reader, self._saved, self._notes = loader, reader, saved, reader.notes
        self._starts, self._is_divided_alike = reader.notes['starts'], is_divided_alike
        self._epoch = loader.epoch if loader.batch else max(self._starts, default=loader.epoch)
        self._first_epoch = min(self._starts, default=self._epoch)
        self._batches = loader.batch if loader.batch and not loader.stand_ins else math.inf
        self._is_inside = loader.batch > 0
        self._clock = loader.timeline.clock
        self._began = self._synced_at = self._clock()
        self._report_at, self._read = self._began + FIRST_REPORT_S, 0
        self._round = self._sync_after = 1
        self._first_that_differs: tuple[Fingerprint, Fingerprint] | None = None

    def run(self) -> None:
        self._go_to_the_place()
        while self._loader.while_reading_again(None):  # other ranks may have more to read
            self._loader.timeline.switch(self._loader.timeline.current)
        if self._read > FEW_BATCHES or self._clock() > self._began + FIRST_REPORT_S:
            self._say(f'Read {self._read:,} batches again in {self._clock() - self._began:.1f} s.')

    def _go_to_the_place(self) -> None:
        reader, kept, point = self._reader, self._saved.get('kept'), self._notes['seek_point']
        can_check = self._is_divided_alike and any('first' in s for s in self._starts.values())
        takes_it_on_trust = not can_check or self._loader.resume_data == 'state_dict'
        if kept is not None and reader.source is not None and takes_it_on_trust:
            self._load(kept)
            return
        if point and reader.source is not None and self._from_seek_point(point):
            return
        if not can_check:
            if self._is_inside:
                self._from_start_of(self._epoch, must_match=False)
            return
        has_state = point is not None or self._notes['spans_passes']
        if not (self._is_inside or has_state):
            self._look_at_the_first_batch()
            return
        for epoch in dict.fromkeys((self._epoch, self._first_epoch)):
            if self._from_start_of(epoch, must_match=True):
                return
        self._note_other_data()
        if kept is not None and reader.source is not None:
            self._load(kept)
        elif self._is_inside:  # not the very batches, but as far into the data as the run had come
            self._from_start_of(self._epoch, must_match=False)
        else:
            reader.forget_place()

    def _load(self, state: Any) -> None:
        loader, reader = self._loader, self._reader
        reader.start_pass(self._epoch, loader.batch, self._seeded_from(self._epoch))
        reader.forget_place()
        reader.load_own_state(state, may_be_at_its_end=not self._is_inside)
        if self._is_inside and loader.workers:
            self._may_differ('the state_dict of train_dataloader was taken on trust')

    def _seeded_from(self, epoch: int) -> dict[str, int]:
        return self._starts.get(epoch, {}).get('seeded_from', {})

    def _open(self, epoch: int) -> None:
        loader = self._loader
        self._reader.start_pass(epoch, 0, self._seeded_from(epoch))
        set_epoch(loader.dataloader, epoch)
        if start := self._starts.get(epoch):
            rng.restore(start['rng'])
            loader.objects.restore(start.get('order'), start.get('content'))
            loader.seed_drawn = start['seed_drawn']

    def _start_afresh(self, epoch: int) -> None:
        self._reader.start_pass(epoch, 0, {})
        self._reader.forget_place()
        if epoch == self._first_epoch < self._epoch:
            self._reader.empty_buffers()
        self._open(epoch)

    def _from_seek_point(self, point: SeekPoint) -> bool:
        reader, before = self._reader, point['following']
        self._start_afresh(point['epoch'])
        reader.start_pass(point['epoch'], point['batch'], self._seeded_from(point['epoch']))
        rng.restore(point['rng'])
        self._loader.seed_drawn = True  # the run drew none at that point
        try:
            reader.load_own_state(point['state'])
            now = [fingerprint_of(self._fetch()) for _ in before]
        except Exception:  # if the fault is in the data, reading from the start meets it too
            return False
        if now != before and self._is_divided_alike:
            if not has_the_same_samples(before, now):
                return False
            if self._loader.workers:
                self._may_differ("the state_dict of train_dataloader lacks its workers' generators")
        self._read_on(point['epoch'])
        return True

    def _from_start_of(self, epoch: int, *, must_match: bool) -> bool:
        self._start_afresh(epoch)
        before = self._starts.get(epoch, {}).get('first')
        if before and must_match and (now := fingerprint_of(self._fetch())) != before:
            self._first_that_differs = self._first_that_differs or (before, now)
            if now != self._starts[self._first_epoch].get('first'):
                return False
            epoch = self._reader.epoch = self._first_epoch  # it counts its passes by itself
        self._read_on(epoch, checks=must_match)
        return True

    def _read_on(self, epoch: int, *, checks: bool = True) -> None:
        reader, recent = self._reader, self._notes['recent']
        for current in range(epoch, self._epoch + 1):
            if current > epoch:
                self._open(current)
            last = self._batches if current == self._epoch else math.inf
            while reader.number < last and (batch := self._fetch()) is not END:
                is_recent = checks and recent and (current, reader.number) == recent[:2]
                if recent and is_recent and fingerprint_of(batch) != recent[2]:
                    self._may_differ('train_dataloader gave other batches when it was read again')
            if reader.number < last < math.inf:
                text = f'train_dataloader now ends after {reader.number} batches, before its place'
                self._loader.check.difference = ResumeWarning(text)

    def _look_at_the_first_batch(self) -> None:
        """The next pass needs nothing of the earlier ones, so this only checks the data."""
        start = self._starts[self._first_epoch]
        is_restorable = not (start['order']['unheld'] or start['content']['unheld'])
        if self._loader.check.is_due and is_restorable and 'first' in start:
            self._start_afresh(self._first_epoch)
            self._loader.check.compare(start['first'], fingerprint_of(self._fetch()))
            self._reader.forget_place()

    def _note_other_data(self) -> None:
        if self._first_that_differs:
            self._loader.check.compare(*self._first_that_differs)

    def _may_differ(self, text: str) -> None:
        check = self._loader.check
        check.difference = check.difference or ResumeWarning(text, certain=False)

    def _fetch(self) -> Any:
        loader, batch = self._loader, self._reader.fetch()
        self._read += 1
        loader.timeline.switch(loader.timeline.current)  # a sign of life, for the watchdog
        now = loader.timeline.since
        if self._read >= self._sync_after:
            self._sync(now)
        if now >= self._report_at:
            self._report(now)
        return batch

    def _sync(self, now: float) -> None:
        """By the count of batches, since a loader may make exchanges of its own in each."""
        fitting = self._round * SYNC_EVERY_S / max(now - self._synced_at, 1e-9)
        self._round = (
            self._loader.while_reading_again(max(1, min(int(fitting), 2 * self._round))) or 1
        )
        self._synced_at, self._sync_after = now, self._read + self._round

    def _report(self, now: float) -> None:
        reader, is_first = self._reader, self._report_at == self._began + FIRST_REPORT_S
        self._report_at = now + REPORT_EVERY_S
        text = f'Reading train_dataloader again up to its place: batch {reader.number:,}'
        if reader.epoch < self._epoch or self._batches == math.inf:
            text += f' of pass {reader.epoch + 1}, and pass {self._epoch + 1} is the last to read.'
        else:
            left_s = (self._batches - reader.number) * (now - self._began) / self._read
            text += f' of {self._batches:,}, with about {timedelta(seconds=int(left_s))} to go.'
        if is_first:
            text += (
                ' A loader with a state_dict() that holds its whole place resumes at once. To start'
                " the pass anew instead, set resume_data='new_pass'."
            )
        self._say(text)

    def _say(self, text: str) -> None:
        MMLogger.get_current_instance().info(text)
