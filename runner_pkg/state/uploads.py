"""Taking files from the local disk to a bucket, in order, while training goes on."""

import shutil
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from runner_pkg import files
from runner_pkg.errors import CheckpointError
from runner_pkg.state import store
from runner_pkg.state.remote import Remote


def outbox(work_dir: Path, folder: Remote) -> Path:
    """Where the files for `folder` wait. Each has a folder of its own, named by its time."""
    return work_dir / files.PRIVATE_DIR / 'uploads' / folder.key


def new_place(work_dir: Path, target: Remote) -> Path:
    return outbox(work_dir, target.parent) / str(time.time_ns()) / target.name


def left_behind(work_dir: Path, folder: Remote) -> list[Path]:
    """The whole files that a killed run had not uploaded yet, oldest first."""
    return sorted(each for each in outbox(work_dir, folder).glob('*/*') if each.name[0] != '.')


def send_what_was_left(work_dir: Path, folder: Remote) -> None:
    waiting = left_behind(work_dir, folder)
    there = folder.names() if waiting else []
    for path in waiting:
        if path.name not in there:
            (folder / path.name).upload(path)
    for each in (folder, folder / files.PRIVATE_DIR):
        shutil.rmtree(outbox(work_dir, each), ignore_errors=True)


@dataclass
class Upload:
    """Once it is there, `then` is called and `remove` is deleted."""

    source: Path
    target: Remote
    then: Callable[[], None] = lambda: None
    remove: list[store.Place] = field(default_factory=list)


class Uploads:
    """A queue of uploads. Its thread is a daemon, so that Ctrl-C ends a process whose bucket
    hangs: Python would wait at exit for the thread of a `ThreadPoolExecutor`."""

    def __init__(self) -> None:
        self._waiting: deque[Upload] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def add(self, upload: Upload) -> None:
        """A waiting file that this one would prune is never sent, so an outage fills no disk."""
        with self._lock:
            pruned = [each for each in upload.remove if isinstance(each, Remote)]
            needless = [*pruned, *map(store.sidecar_path, pruned)]
            for each in [each for each in self._waiting if each.target in needless]:
                self._waiting.remove(each)
                upload.remove += [old for old in each.remove if old not in upload.remove]
                shutil.rmtree(each.source.parent, ignore_errors=True)
            self._waiting.append(upload)
            if self._thread is None and self._error is None:
                self._thread = threading.Thread(target=self._work, name='uploads', daemon=True)
                self._thread.start()

    def _next(self) -> Upload | None:
        with self._lock:
            if self._waiting and self._error is None:
                return self._waiting.popleft()
            self._thread = None
            return None

    def _work(self) -> None:
        while upload := self._next():
            try:
                upload.target.upload(upload.source)
                upload.then()
                for each in upload.remove:
                    if each != upload.target:
                        store.remove(each)
                shutil.rmtree(upload.source.parent, ignore_errors=True)
            except Exception as error:
                self._error = CheckpointError(f'{error} Its local copy is {upload.source}.')

    def wait(self, while_waiting: Callable[[], object]) -> None:
        while thread := self._thread:
            thread.join(0.2)
            while_waiting()
        self.check()

    def check(self) -> None:
        if self._error and self._thread is None:
            error, self._error = self._error, None
            self._waiting.clear()
            raise error
