"""`metrics.jsonl`. Across restarts, each step has one record."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypedDict, get_args

import orjson

from runner_pkg.files import jsonable
from runner_pkg.logs.run_info import RunInfo
from runner_pkg.logs.sinks.base import Kind, Media, MediaKind, Record, Sink, SinkContext
from runner_pkg.logs.stored import encodable

FORMAT = 1
NAME = 'metrics.jsonl'
SUPERSEDED = 'metrics.superseded'
_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS


class FilePosition(TypedDict):
    """The size of a run folder's file at a save. The step would not say whether the record of its
    validation had been written by then."""

    folder: str
    size_bytes: int


class JsonLinesSink(Sink):
    def __init__(self) -> None:
        self.resumed_at: FilePosition | None = None
        self._path: Path | None = None
        self._file: BinaryIO | None = None

    def open(self, context: SinkContext) -> None:
        self._path = context.log_dir / NAME

    def mark(self) -> FilePosition | None:
        if self.resumed_at or self._path is None:
            return self.resumed_at
        size = self._path.stat().st_size if self._path.exists() else 0
        return {'folder': self._path.parent.name, 'size_bytes': size}

    def rewind(self, step: int) -> None:
        """Move aside what was logged after `resumed_at`, which is finer than `step`."""
        mark, self.resumed_at = self.resumed_at, None
        if mark is None or self._path is None:
            return
        for folder in self._path.parent.parent.iterdir():
            if not (folder / NAME).is_file():
                continue
            if folder.name == mark['folder']:
                _cut(folder, mark['size_bytes'])
            elif mark['folder'] in (RunInfo.read(folder) or RunInfo()).continues:
                _cut(folder, 0)

    def write(self, record: Record) -> None:
        self._append(_as_json(record))

    write_number = write

    def write_media(self, media: Media) -> None:
        place = {'format': FORMAT, 'kind': media.kind, 'iter': media.iter, 'epoch': media.epoch}
        file = '/'.join(media.path.parts[-3:])
        self._append({**place, 'name': encodable(media.name), 'file': file})

    def _append(self, line: dict[str, Any]) -> None:
        assert self._path is not None
        if self._file is None:
            self._file = open(self._path, 'ab', buffering=0)  # noqa: SIM115
        self._file.write(orjson.dumps(line, jsonable, _OPTIONS))

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None


@cache
def _say_once_that_lines_are_left_out(path: Path) -> None:
    logging.getLogger(__name__).warning(
        f'{path} has lines that are left out. Each must be one JSON object in UTF-8, with a whole '
        'number as "iter", and null in place of NaN.'
    )


def _parsed(line: bytes, path: Path) -> dict[str, Any] | None:
    """`line` has its newline, unless it is the last and a kill has cut it short."""
    text = line.removeprefix(b'\xef\xbb\xbf')
    with suppress(ValueError):
        record = orjson.loads(text)
        if isinstance(record, dict) and isinstance(record.get('iter'), int):
            return record
    is_cut_short = text.startswith(b'{') and not text.endswith((b'\n', b'}'))
    if text.strip() and not is_cut_short:
        _say_once_that_lines_are_left_out(path.absolute())
    return None


def _line_at(data: bytes, start: int) -> bytes:
    return data[start : data.find(b'\n', start) + 1 or None]


def read_records(folders: Iterable[Path]) -> Iterator[dict[str, Any]]:
    for folder in folders:
        path = folder / NAME
        with suppress(OSError), open(path, 'rb') as file:
            yield from filter(None, (_parsed(line, path) for line in file))


def read_media(folders: Iterable[Path]) -> Iterator[Media]:
    for folder in folders:
        for line in read_records([folder]):
            path = (folder / str(line.get('file'))).resolve()
            if is_media(line) and path.is_relative_to(folder.resolve() / 'media'):
                epoch = line.get('epoch', 0)
                yield Media(line['kind'], str(line.get('name')), line['iter'], epoch, path)


def is_media(line: dict[str, Any]) -> bool:
    return line.get('kind') in get_args(MediaKind)


def newest_first(folders: Sequence[Path], kind: Kind) -> Iterator[dict[str, Any]]:
    """The records of one kind. Lines without that word are not parsed, to save time."""
    word = f'"{kind}"'.encode()
    for folder in reversed(folders):
        path = folder / NAME
        try:
            data = path.read_bytes()
        except OSError:
            continue
        found = data.rfind(word)
        if found < 0:  # the whole file may be in another encoding, which this warns of
            _parsed(_line_at(data, 0), path)
        while found >= 0:
            start = data.rfind(b'\n', 0, found) + 1
            record = _parsed(_line_at(data, start), path)
            if record and record.get('kind') == kind:
                yield record
            found = data.rfind(word, 0, start)


def _as_json(record: Record) -> dict[str, Any]:
    place = {'format': FORMAT, 'kind': record.kind, 'iter': record.iter, 'epoch': record.epoch}
    measured, prefix = {} if record.kind == 'log' else {'duration_s': record.duration_s}, 'metric_'
    if record.kind in ('train', 'epoch'):
        measured = {
            'samples_per_s': record.samples_per_s,
            'memory_mb': record.memory_mb,
            'eta_s': record.eta_s,
        }
        prefix = 'step_'
    values = {
        prefix + name if name in place or name in measured else name: value
        for name, value in record.values.items()
    }
    return {**place, **values, **measured}


def _cut(folder: Path, size_bytes: int) -> None:
    with open(folder / NAME, 'rb') as file:
        file.seek(size_bytes)
        tail = file.read()
    if tail:
        with open(folder / SUPERSEDED, 'ab') as file:
            file.write(tail)
        os.truncate(folder / NAME, size_bytes)
