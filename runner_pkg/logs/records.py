"""The JSON lines of a run. Across restarts, each step has one record."""

import os
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from runner_pkg.filesystem.files import jsonable, read_json

NAME = 'metrics.jsonl'
SUPERSEDED = 'metrics.superseded'
_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS


class Records:
    def __init__(self, log_dir: str) -> None:
        self._path = Path(log_dir, NAME)
        self._file: BinaryIO | None = None

    def write(self, *records: dict[str, Any]) -> None:
        if self._file is None:
            self._file = open(self._path, 'ab', buffering=0)  # noqa: SIM115
        self._file.write(b''.join([orjson.dumps(each, jsonable, _OPTIONS) for each in records]))

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def mark(self) -> dict[str, Any]:
        size = self._path.stat().st_size if self._path.exists() else 0
        return {'folder': self._path.parent.name, 'size_bytes': size}

    def rewind(self, mark: dict[str, Any]) -> None:
        """Move aside what earlier runs logged after `mark`, since those steps will run again."""
        own = self._path.parent
        for folder in own.parent.iterdir():
            if folder == own or not (folder / NAME).is_file():
                continue
            if folder.name == mark['folder']:
                _cut(folder, mark['size_bytes'])
            elif mark['folder'] in (read_json(folder / 'run.json') or {}).get('continues', ()):
                _cut(folder, 0)


def _cut(folder: Path, size_bytes: int) -> None:
    with open(folder / NAME, 'rb') as file:
        file.seek(size_bytes)
        tail = file.read()
    if tail:
        with open(folder / SUPERSEDED, 'ab') as file:
            file.write(tail)
        os.truncate(folder / NAME, size_bytes)
