"""The process that sends an outbox to its tracker.

Trackers' libraries are slow to import, retry for minutes, and draw from `random`. In a process of
their own they can neither hold up training nor change it, and they outlive a kill of it.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, cast

import msgspec

from runner_pkg.logs.failure import in_one_line
from runner_pkg.logs.lock import is_running
from runner_pkg.logs.sinks.base import Media, MediaKind
from runner_pkg.logs.trackers.client import Client, Queueing, Refused
from runner_pkg.logs.trackers.outbox import Entry, Outbox, Target
from runner_pkg.unix import try_to_lock

_CLIENTS = {
    'mlflow': 'runner_pkg.logs.trackers.mlflow_client:MLflowRun',
    'wandb': 'runner_pkg.logs.trackers.wandb_client:WandbRun',
}
# We try again ourselves, and say so at the first failure.
_DEFAULTS = {'MLFLOW_HTTP_REQUEST_MAX_RETRIES': '0', 'MLFLOW_HTTP_REQUEST_TIMEOUT': '60'}
_ROUND_S = 1.0
_LONGEST_PAUSE_S = 30.0
_FILES_PAUSE_S = 60.0
_LAST_TRIES = 3
_LINES_AT_ONCE = 400

Say = Callable[
    [str, str], None
]  # a topic (url, refused, unstored, failing or sending), and its text


class Sender:
    def __init__(self, outbox: Outbox, target: Target, say: Say) -> None:
        self._outbox, self._target, self._say = outbox, target, say
        self._client: Client | None = None
        self._is_failing, self._files_due = False, 0.0
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)

    def run(self, ended: threading.Event) -> bool:
        """Send entries as they come, until `ended`. Returns whether all were sent."""
        with open(self._outbox.folder / 'lock', 'w') as lock:
            if not self._wait_for_turn(lock.fileno(), ended):
                return True
            pause_s, tries_left = _ROUND_S, _LAST_TRIES
            while tries_left:
                is_last = ended.is_set()
                if self._try_to_send(closing=is_last):
                    if is_last:
                        return not self._outbox.progress().unsent_files
                    pause_s = _ROUND_S
                else:
                    pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
                tries_left -= is_last
                if is_last:
                    time.sleep(_ROUND_S)
                ended.wait(pause_s)
        return False

    def _wait_for_turn(self, lock: int, ended: threading.Event) -> bool:
        """False if another sender, such as that of a run still training, has done our work."""
        with suppress(OSError):  # this file system has no locks
            while not try_to_lock(lock):
                if ended.is_set() and self._outbox.is_caught_up():
                    return False
                time.sleep(_ROUND_S / 4)
        return True

    def _try_to_send(self, *, closing: bool) -> bool:
        try:
            client = self._connected()
            self._send_new(client)
            self._send_files(client, now=closing)
            if closing:
                self._close(client)
        except Exception as error:
            self._is_failing = True
            self._say('failing', in_one_line(error))
            return False
        if self._is_failing:
            self._is_failing = False
            self._say('sending', '')
        return True

    def _connected(self) -> Client:
        if self._client is None:
            make = resolve_name(_CLIENTS[self._target.tracker])
            client: Client = make(self._target, self._outbox.work_dir)
            self._say('url', client.url)
            self._send_what_was_queued(client)
            self._client = client
        return self._client

    def _send_what_was_queued(self, client: Client) -> None:
        """An earlier sender was killed, perhaps before its client had sent all."""
        progress = self._outbox.progress()
        if progress.queued_from is None or not isinstance(client, Queueing):
            return
        start = progress.queued_from
        for entry, end in self._outbox.entries(start):
            if end <= progress.sent_bytes and entry and client.may_lack(entry):
                self._send(client, [entry], start)
            start = end

    def _send_new(self, client: Client) -> None:
        outbox = self._outbox
        while True:
            start = outbox.progress().sent_bytes
            if not (lines := list(islice(outbox.entries(start), _LINES_AT_ONCE))):
                return
            is_of_facts = lines[0][0] and not lines[0][0].values
            records = takewhile(lambda line: not line[0] or line[0].values, lines)
            batch = lines[:1] if is_of_facts else list(records)
            if isinstance(client, Queueing) and outbox.progress().queued_from is None:
                self._note(queued_from=start)
            self._send(client, [entry for entry, _ in batch if entry], start)
            self._note(sent_bytes=batch[-1][1], closed=False)

    def _note(self, **changes: Any) -> None:
        self._outbox.set_progress(replace(self._outbox.progress(), **changes))

    def _send(self, client: Client, entries: list[Entry], start: int) -> None:
        """Records, or one entry of facts. Files that fail wait, and hold up nothing else."""
        if entries and entries[0].values:
            with self._unless_refused():
                client.records(entries)
            return
        for entry in entries:
            with self._unless_refused():
                if entry.settings:
                    client.settings(entry.settings)
            with self._unless_refused():
                if entry.notes:
                    client.notes(entry.notes)
            if entry.state:
                client.state(entry.state)
            unsent = self._outbox.progress().unsent_files
            if not self._took_the_files(client, entry) and start not in unsent:
                self._note(unsent_files=(*unsent, start))

    def _took_the_files(self, client: Client, entry: Entry) -> bool:
        took_all = True
        for name, place in (*entry.files.items(), *entry.media.items()):
            path = (self._outbox.work_dir / place).resolve()
            if not path.exists():  # a later best has replaced it
                continue
            try:
                with self._unless_refused():
                    if name in entry.files:
                        client.file(name, path)
                    else:
                        client.media(Media(cast(MediaKind, entry.kind), name, entry.step, 0, path))
            except Exception as error:
                self._say('unstored', f'{name} ({in_one_line(error)})')
                self._files_due, took_all = time.monotonic() + _FILES_PAUSE_S, False
        return took_all

    def _send_files(self, client: Client, *, now: bool) -> None:
        """Those that have failed before. While it trains, one failure ends the round."""
        if not (now or time.monotonic() >= self._files_due):
            return
        for start in self._outbox.progress().unsent_files:
            entry, _ = next(self._outbox.entries(start))
            if entry is None or self._took_the_files(client, entry):
                unsent = self._outbox.progress().unsent_files
                self._note(unsent_files=tuple(place for place in unsent if place != start))
            elif not now:
                return

    @contextmanager
    def _unless_refused(self) -> Iterator[None]:
        try:
            yield
        except Refused as error:
            self._say('refused', in_one_line(error))

    def _close(self, client: Client) -> None:
        state = self._outbox.state()
        if state == 'running' and not is_running(self._outbox.work_dir):
            state = 'killed'
        if state:
            client.state(state)
        client.close()
        self._note(closed=True, queued_from=None)


def _watch_parent(parent: int, ended: threading.Event) -> None:
    """Its forked workers hold our input open too, so its death need not close that."""
    while os.getppid() == parent and not ended.wait(_ROUND_S / 4):
        pass
    ended.set()


def _watch_input(ended: threading.Event) -> None:
    os.read(0, 1)
    ended.set()


def main(folder: str, parent: str, descriptor: str) -> None:
    """The target comes in an open file, since its copy on disk has no secrets. A byte on
    standard input ends the process, once all is sent. It reports in lines on standard output."""
    with open(int(descriptor), 'rb') as file:
        target = msgspec.json.decode(file.read(), type=Target)
    reports, ended = os.dup(1), threading.Event()
    os.dup2(2, 1)  # what the libraries print is no report

    def say(topic: str, text: str) -> None:
        with suppress(OSError):
            os.write(reports, f'{topic} {text}\n'.encode(errors='replace'))

    threading.Thread(target=_watch_input, args=[ended], daemon=True).start()
    threading.Thread(target=_watch_parent, args=[int(parent), ended], daemon=True).start()
    is_sent = Sender(Outbox(Path(folder)), target, say).run(ended)
    say('done' if is_sent else 'failing', '')


if __name__ == '__main__':
    main(*sys.argv[1:])
