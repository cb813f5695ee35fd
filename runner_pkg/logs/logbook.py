"""Numbers, images, text and tables that are logged by name, on their way to files and sinks."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner_pkg import files
from runner_pkg.distributed import comm
from runner_pkg.distributed.transfer import Download
from runner_pkg.errors import InputError
from runner_pkg.logs import media
from runner_pkg.logs.sinks.base import Media, MediaKind, Record

Listener = Callable[[Record | Media], None]
_is_muted = ContextVar('is_muted', default=False)


@contextmanager
def muted() -> Iterator[None]:
    """Around a pass that is not part of the run."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


def takes(name: object) -> bool:
    """Whether anything is logged now. It refuses a name that is no text."""
    if not (isinstance(name, str) and name.strip()):
        raise InputError(f'What is logged needs a name first, not {name!r:.40}.')
    return not _is_muted.get()


@dataclass(frozen=True)
class _Entry:
    kind: MediaKind | None  # None for a number
    name: str
    content: Any
    step: int
    epoch: int
    download: Download


class Logbook:
    """Of rank 0. An entry waits until its tensors have come from the device, so none costs a sync.

    `listeners` hear of each while `is_open`. `progress` gives the step and the epoch.
    """

    def __init__(self, folder: Path, progress: Callable[[], tuple[int, int]]) -> None:
        self.listeners: dict[object, Listener] = {}
        self.is_open = False
        self._folder, self._progress = folder, progress
        self._waiting: deque[_Entry] = deque()
        self._counts, self._counted_step = Counter[str](), -1

    def add(self, kind: MediaKind | None, name: str, content: Any) -> None:
        """`content` must be the logbook's own, or on the device."""
        if comm.rank() == 0:
            download = Download()
            content = download.copy_all(content)
            download.close()
            self._waiting.append(_Entry(kind, name, content, *self._progress(), download))
            self.hand_over(wait=False)

    def open(self) -> None:
        self.is_open = True
        self.hand_over(wait=False)

    def hand_over(self, *, wait: bool = True) -> None:
        while self.is_open and self._waiting and (wait or self._waiting[0].download.is_done):
            entry = self._waiting.popleft()
            entry.download.wait()
            item = self._written(entry)
            for listener in list(self.listeners.values()):
                listener(item)

    def go_back_to(self, step: int) -> None:
        self._waiting = deque(entry for entry in self._waiting if entry.step <= step)
        self._counted_step = -1

    def _written(self, entry: _Entry) -> Record | Media:
        if entry.kind is None:
            return Record('log', entry.step, entry.epoch, {entry.name: float(entry.content)})
        if entry.step != self._counted_step:
            self._counts, self._counted_step = Counter(), entry.step
        suffix, content = media.encoded(entry.kind, entry.content)
        folder = re.sub(r'[^\w-]', '_', entry.name)[:60]
        self._counts[folder] += 1
        repeat = f'_{self._counts[folder]}' if self._counts[folder] > 1 else ''
        path = self._folder / 'media' / folder / f'step_{entry.step}{repeat}{suffix}'
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as file:
            file.write(content)
        return Media(entry.kind, entry.name, entry.step, entry.epoch, path)
