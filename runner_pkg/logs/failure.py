"""`failure.json`: why a run failed. Reading it needs no torch."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runner_pkg import files
from runner_pkg.logs.redact import redact_text
from runner_pkg.logs.stored import encodable, parse_stored

NAME = 'failure.json'
FORMAT = 1
_MOST_NAMED = 8


@dataclass(frozen=True)
class Failure:
    """None is what is not known. `step` is where the fault began, and `failed_at` where it showed.

    `samples` and `batch` are indices into the loader's dataset. `where` is `file:line`.
    `reproduced` says whether a second try failed in the same way, if there was one.
    """

    format: int = FORMAT
    cause: str = 'error'
    step: int | None = None
    rank: int | None = None
    samples: list[int] | None = None
    layer: str | None = None
    where: str | None = None
    summary: str = ''
    details: list[str] = field(default_factory=list)
    failed_at: int | None = None
    batch: list[int] | None = None
    reproduced: bool | None = None
    run: str = ''  # the name of the run folder
    skip: dict[str, list[Any]] | None = None  # what the run had passed over, as a config says it

    def adding(self, *details: str) -> 'Failure':
        return replace(self, details=[*self.details, *filter(None, details)])

    def masked(self) -> 'Failure':
        """Errors, file names and lines of code may hold secrets, and bytes that are no text."""
        where = self.where and _clean(self.where)
        details = list(map(_clean, self.details))
        return replace(self, summary=_clean(self.summary), details=details, where=where)

    def lines(self) -> list[str]:
        return [self.summary, *(f'  {each}' for each in self.details)]

    def write(self, work_dir: Path) -> None:
        for folder in (work_dir / self.run, work_dir):
            files.make_way(folder / NAME, files.OUR_JSON)
            files.write_json(folder / NAME, self, indent=True)

    @classmethod
    def read(cls, folder: Path) -> 'Failure | None':
        """None if the folder has none."""
        path = folder / NAME
        if not path.exists():
            return None
        return parse_stored(cls, files.read_json(path), path, FORMAT)


def _clean(text: str) -> str:
    return re.sub(r'[\x00-\x1f\x7f]', ' ', encodable(redact_text(text)))


def in_one_line(error: BaseException) -> str:
    """Its type, and the start of its message."""
    try:
        message = redact_text(str(error)).strip().split('\n')[0]
    except Exception:  # its `__str__` is the user's
        message = ''
    return f'{type(error).__name__}: {message:.240}' if message else type(error).__name__


def samples_text(samples: list[int]) -> str:
    more = f' and {len(samples) - _MOST_NAMED} more' if len(samples) > _MOST_NAMED else ''
    word = 'sample' if len(samples) == 1 else 'samples'
    return f'{word} {", ".join(map(str, samples[:_MOST_NAMED]))}{more}'
