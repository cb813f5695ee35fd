"""All that is meant for one run of a tracker, as a file that only grows. It needs no torch."""

import math
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import orjson

from runner_pkg import files
from runner_pkg.logs.names import is_loss
from runner_pkg.logs.stored import parse_stored

FORMAT = 1
_SAME_WITHIN = 1e-3
_HOME = Path(files.PRIVATE_DIR, 'trackers')


@dataclass(frozen=True)
class Entry:
    """A log record, or facts about the whole run: its settings, notes, files or state.

    A value that is not finite is held as text, since JSON has no number for it. `files` gives, for
    each name on the tracker, a path from the work_dir.
    """

    kind: str = ''  # of a record
    step: int = 0
    values: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    media: dict[str, str] = field(default_factory=dict)  # like `files`, of that kind and step
    state: str = ''  # of the training, from now on
    time_s: float = field(default_factory=time.time)

    def numbers(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.values.items()}


def storable(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def difference(step: int, held: Mapping[str, float], values: Mapping[str, float]) -> str:
    """What to say of a tracker that holds another loss or metric for a step. Times always vary."""
    for name in sorted(values.keys() & held.keys()):
        old, new = held[name], values[name]
        is_same = math.isclose(old, new, rel_tol=_SAME_WITHIN) or str(old) == str(new)
        if not is_same and (is_loss(name) or name.startswith(('val/', 'test/'))):
            return (
                f'keeps the {name} that it has for step {step}, {old:.5g}, though it is now '
                f'{new:.5g}. metrics.jsonl has the new values.'
            )
    return ''


@dataclass(frozen=True, kw_only=True)
class Target:
    """Where the entries go. `cwd` is where a relative path among the `options` starts."""

    format: int = FORMAT
    tracker: str
    run_id: str
    options: dict[str, Any]
    cwd: str


@dataclass(frozen=True)
class Progress:
    """`closed` says that the tracker has also been told how the run ended.

    What follows `queued_from` was only handed to a client that sends in the background.
    `unsent_files` are the places of entries whose files the tracker has not taken.
    """

    sent_bytes: int = 0
    closed: bool = False
    queued_from: int | None = None
    unsent_files: tuple[int, ...] = ()


@dataclass(frozen=True)
class Outbox:
    folder: Path

    @classmethod
    def of(cls, work_dir: Path, slot: str, run_id: str) -> 'Outbox':
        return cls(work_dir / _HOME / slot / run_id)

    @classmethod
    def all_in(cls, work_dir: Path, slot: str = '*') -> list['Outbox']:
        """The one that was last written to comes last."""
        paths = work_dir.glob(f'{_HOME}/{slot}/*/entries.jsonl')
        return [cls(each.parent) for each in sorted(paths, key=os.path.getmtime)]

    @property
    def work_dir(self) -> Path:
        return self.folder.parents[len(_HOME.parts) + 1]

    @property
    def path(self) -> Path:
        return self.folder / 'entries.jsonl'

    def set_target(self, target: Target) -> None:
        files.write_json(self.folder / 'target.json', target, indent=True)
        self.path.touch()

    def target(self) -> Target:
        path = self.folder / 'target.json'
        return parse_stored(Target, files.read_json(path), path, FORMAT)

    def append(self, entry: Entry) -> None:
        """A newline goes first too, in case a kill has cut the line before it short."""
        content = {name: value for name, value in vars(entry).items() if value}
        with open(self.path, 'ab', buffering=0) as file:
            file.write(b'\n' + orjson.dumps(content, files.jsonable) + b'\n')

    def entries(self, start_bytes: int = 0) -> Iterator[tuple[Entry | None, int]]:
        """Each whole line, with the place where it ends. An empty or damaged one gives None."""
        with open(self.path, 'rb') as file:
            end_bytes = file.seek(start_bytes)
            for line in file:
                if not line.endswith(b'\n'):
                    return
                end_bytes += len(line)
                try:
                    yield msgspec.json.decode(line, type=Entry), end_bytes
                except (msgspec.DecodeError, UnicodeDecodeError):
                    yield None, end_bytes

    def state(self) -> str:
        """The newest `Entry.state`, such as running or finished, or '' if there is none."""
        states = [entry.state for entry, _ in self.entries() if entry and entry.state]
        return states[-1] if states else ''

    def progress(self) -> Progress:
        return msgspec.convert(files.read_json(self.folder / 'sent.json') or {}, Progress)

    def set_progress(self, progress: Progress) -> None:
        files.write_json(self.folder / 'sent.json', progress)

    def is_caught_up(self) -> bool:
        progress = self.progress()
        return not (progress.unsent_files or any(e for e, _ in self.entries(progress.sent_bytes)))
