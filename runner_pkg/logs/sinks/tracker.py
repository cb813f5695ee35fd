"""Log records for W&B or MLflow. Neither can delete a point, so no step is sent twice."""

import math
import os
import shlex
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from runner_pkg.logs.redact import redact
from runner_pkg.logs.sinks.base import Media, Record, Sink, SinkContext
from runner_pkg.logs.stored import encodable
from runner_pkg.logs.trackers.outbox import Entry, Outbox, Target, difference, storable
from runner_pkg.logs.trackers.process import SenderProcess


class TrackerSink(Sink):
    """Writes to `outbox`, which is set before `open`. A step that it holds is not written again."""

    def __init__(self, title: str, tracker: str, options: dict[str, Any], wait_s: float) -> None:
        self.outbox: Outbox
        self._title, self._tracker, self._options, self._wait_s = title, tracker, options, wait_s
        self._written: dict[tuple[str, int], dict[str, float]] = {}  # of steps that may come again
        self._held_back: list[Entry] = []  # from a value that is not finite on; see `write`
        self._sent_media: set[tuple[str, ...]] = set()
        self._has_differed = False

    def open(self, context: SinkContext) -> None:
        self._context = context
        options = {'name': context.work_dir.name, **self._options}
        run_id, cwd = self.outbox.folder.name, os.getcwd()
        target = Target(tracker=self._tracker, run_id=run_id, options=options, cwd=cwd)
        self.outbox.set_target(replace(target, options=redact(options)))
        self._read_written(math.inf)
        self._sender = SenderProcess(self.outbox, target, self._hear)

    def _hear(self, topic: str, text: str) -> None:
        if topic == 'url':
            self._context.inform(f'{self._title}: {text}')
        elif topic == 'refused':
            self._context.warn(f'{self._title} has refused some records: {text}')
        elif topic == 'unstored':
            self._context.warn(f'{self._title} could not store {text}. It is tried again later.')
        else:
            self._context.warn(
                f'Cannot send to {self._title} ({text}). The run goes on, and its records are kept '
                'until they can be sent.'
            )

    def _read_written(self, training_from: float) -> None:
        """Note the evaluations in the outbox, and its training records after that step."""
        self._written, self._sent_media = {}, set()
        for entry, _ in self.outbox.entries():
            if entry and entry.media:
                self._sent_media.update(_place_of(path) for path in entry.media.values())
            if entry and entry.values and (entry.kind != 'train' or entry.step > training_from):
                self._written.setdefault((entry.kind, entry.step), {}).update(entry.numbers())

    def rewind(self, step: int) -> None:
        self._held_back = [entry for entry in self._held_back if entry.step <= step]
        self._read_written(step)

    def write(self, record: Record) -> None:
        values, earlier = record.curves(), self._written.get((record.kind, record.iter), {})
        if not self._has_differed and (text := difference(record.iter, earlier, values)):
            self._has_differed = True
            self._context.warn(f'{self._title} {text}')
        new = {name: value for name, value in values.items() if name not in earlier}
        if not new or (earlier and record.kind == 'train'):
            return
        if record.kind != 'train':
            self._written[record.kind, record.iter] = {**earlier, **new}
        # `skip_bad` may yet go back to before a NaN, so such a record waits for a later step.
        if self._held_back and record.iter > self._held_back[0].step:
            self.flush()
        stored = {name: storable(value) for name, value in new.items()}
        self._held_back.append(Entry(record.kind, record.iter, stored))
        if all(math.isfinite(n) for each in self._held_back for n in each.numbers().values()):
            self.flush()

    write_number = write

    def write_media(self, media: Media) -> None:
        path = os.path.relpath(media.path, self.outbox.work_dir)
        if _place_of(path) not in self._sent_media:
            self._sent_media.add(_place_of(path))
            self.outbox.append(Entry(media.kind, media.iter, media={encodable(media.name): path}))

    def flush(self) -> None:
        while self._held_back:
            self.outbox.append(self._held_back.pop(0))

    def close(self) -> None:
        try:
            self.flush()
        finally:
            if not self._sender.finish(self._wait_s):
                self._context.warn(
                    f'{self._title} does not have all of this run yet. To send the rest: '
                    f'runner-pkg sync {shlex.quote(str(self._context.work_dir))}'
                )


def _place_of(path: str) -> tuple[str, ...]:
    """Its name and step, whichever start of the run has written it."""
    return PurePath(path).parts[-2:]
