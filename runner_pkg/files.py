"""Writing files so that a kill at any instant leaves either the old content or the new."""

import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from runner_pkg.errors import ConfigError, InputError

TEMP_SUFFIX = '.writing'
OUR_JSON = b'{"format":'  # how those begin
PRIVATE_DIR = '.runner_pkg'


def temp_name(path: Path) -> Path:
    return path.with_name(f'.{path.name}.{os.getpid()}{TEMP_SUFFIX}')


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Write beside `path`, then rename. With `durable`, the result also survives a power cut."""
    temp = temp_name(path)
    try:
        with open(temp, 'wb') as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temp, path)
    except BaseException:
        temp.unlink(missing_ok=True)
        raise
    if durable:
        sync(path.parent)


def is_someone_elses(path: Path, beginning: bytes) -> bool:
    """Whether a file is there that does not begin as ours of that name do."""
    with suppress(OSError), open(path, 'rb') if path.is_file() else io.BytesIO() as file:
        start = file.read(len(beginning) + 64)
        return bool(start) and not b''.join(start.split()).startswith(b''.join(beginning.split()))
    return False


def make_way(path: Path, beginning: bytes) -> None:
    """For a file of ours. Someone else's is renamed, as `name.1.html`."""
    if is_someone_elses(path, beginning):
        others = (path.with_name(f'{path.stem}.{number}{path.suffix}') for number in count(1))
        path.rename(next(other for other in others if not os.path.lexists(other)))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def jsonable(value: Any) -> Any:
    """A `default` for orjson: tensors and arrays as lists, and anything else as text."""
    return value.tolist() if hasattr(value, 'tolist') else str(value)


def write_json(path: Path, value: object, *, indent: bool = False) -> None:
    """A dataclass is written as an object, and a NamedTuple as a row."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(orjson.dumps(value, list, orjson.OPT_INDENT_2 if indent else None) + b'\n')


def read_json(path: Path) -> Any:
    """The content of a file that we wrote, or None if it is missing or damaged."""
    try:
        return orjson.loads(path.read_text('utf-8-sig'))
    except (OSError, ValueError):
        return None


def check_writable(folder: str | os.PathLike[str], what: str) -> None:
    """Fail now if files could not be made in `folder`. It creates nothing that stays."""
    path = Path(folder).absolute()
    try:
        existing = next(each for each in (path, *path.parents) if os.path.lexists(each))
        with tempfile.TemporaryFile(dir=existing) as probe:
            os.write(probe.fileno(), b'.')
    except OSError as error:
        raise InputError(f'{what}: cannot write to {path}: {error.strerror}.') from None


def path_argument(name: str, value: object) -> Path:
    """`value` as a path, or an error that names the argument."""
    if not isinstance(value, str | Path) or not str(value):
        raise ConfigError(f'{name} must be a path, not {value!r}.')
    return Path(value).expanduser()


def make_folder(name: str, folder: Path) -> Path:
    """Create the folder that the argument `name` asks for, and prove that it can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(
            f'{name}: cannot write in {folder} ({error.strerror}). Choose another {name}.'
        ) from error
    return folder
