"""`journal.bin`: the loss and a digest of the batch of each recent step. It needs no torch.

After a header, step n has the place n modulo `SLOTS`, so the file never passes 1.3 MB.
"""

import math
import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

NAME = 'journal.bin'
FORMAT = 1
SLOTS = 1 << 16
_HEADER, _ENTRY = struct.Struct('<4sI32s'), struct.Struct('<QdI')
_MAGIC = b'RPKJ'


class Entry(NamedTuple):
    """`loss` is NaN if the step gave none, and `batch` is 0 if no digest was taken."""

    step: int
    loss: float
    batch: int


@dataclass(frozen=True)
class Journal:
    """`origin` is the id of the checkpoint that its run went on from unchanged, or ''."""

    origin: str
    entries: dict[int, Entry]

    @classmethod
    def read(cls, folder: Path, after: int = 0) -> 'Journal':
        """The steps `after` one. Empty if the file is missing, damaged or of a later format."""
        with suppress(OSError, struct.error):
            data = (folder / NAME).read_bytes()
            magic, version, origin = _HEADER.unpack_from(data)
            end = len(data) - (len(data) - _HEADER.size) % _ENTRY.size
            rows = enumerate(_ENTRY.iter_unpack(data[_HEADER.size : end]))
            if (magic, version) == (_MAGIC, FORMAT):
                found = {
                    row[0]: Entry(*row)
                    for slot, row in rows
                    if row[0] > after and row[0] % SLOTS == slot
                }
                return cls(origin.rstrip(b'\0').decode(errors='replace'), found)
        return cls('', {})


def losses_in(folders: Iterable[Path]) -> dict[int, float]:
    """By step, of a run whose folders are given oldest first. A resume replaces the later steps."""
    losses: dict[int, float] = {}
    for entries in (Journal.read(folder).entries for folder in folders):
        first = min(entries, default=math.inf)
        losses = {step: loss for step, loss in losses.items() if step < first}
        losses.update({step: entries[step].loss for step in sorted(entries)})
    return losses


class JournalFile:
    """A kill loses no entry that was flushed. A full disk ends the file."""

    def __init__(self, folder: Path, origin: str) -> None:
        self._descriptor = -1
        self._waiting: list[bytes] = []  # for adjacent slots, up to `_last_slot`
        self._last_slot = 0
        with suppress(OSError):
            self._descriptor = os.open(folder / NAME, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            os.write(self._descriptor, _HEADER.pack(_MAGIC, FORMAT, origin.encode()))

    def add(self, step: int, loss: float, batch: int) -> None:
        self._put(step % SLOTS, _ENTRY.pack(step, loss, batch))

    def erase(self, step: int) -> None:
        self._put(step % SLOTS, bytes(_ENTRY.size))

    def _put(self, slot: int, entry: bytes) -> None:
        if slot != self._last_slot + 1:
            self.flush()
        self._waiting.append(entry)
        self._last_slot = slot

    def flush(self) -> None:
        entries, self._waiting = self._waiting, []
        if entries:
            place = _HEADER.size + (self._last_slot + 1 - len(entries)) * _ENTRY.size
            try:
                os.pwrite(self._descriptor, b''.join(entries), place)
            except OSError:
                self.close()

    def close(self) -> None:
        self.flush()
        descriptor, self._descriptor = self._descriptor, -1
        with suppress(OSError):
            os.close(descriptor)
