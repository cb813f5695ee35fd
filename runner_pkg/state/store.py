"""Where checkpoint files lie: on a disk, or behind one of mmengine's file backends."""

import io
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, Protocol

from mmengine import fileio

from runner_pkg.filesystem import files


class Store(Protocol):
    def writing(self, path: str) -> AbstractContextManager[BinaryIO]:
        """A file that takes the name `path` only once it is whole."""

    def local_copy(self, path: str) -> AbstractContextManager[Path]: ...

    def remove(self, path: str) -> None:
        """A path that does not exist is no error."""


def is_remote(path: str | Path) -> bool:
    return '://' in str(path)


def store_of(path: str | Path, backend_args: dict[str, Any] | None = None) -> Store:
    return Remote(backend_args) if is_remote(path) else Disk()


def notes_path(checkpoint: Path) -> Path:
    """Where it is noted that validation, or the run, was completed after this checkpoint."""
    return checkpoint.parent / files.PRIVATE_DIR / f'{checkpoint.name}.notes'


class Disk:
    def writing(self, path: str) -> AbstractContextManager[BinaryIO]:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        return files.replacing(Path(path), durable=True)

    @contextmanager
    def local_copy(self, path: str) -> Iterator[Path]:
        yield Path(path)

    def remove(self, path: str) -> None:
        target = Path(path)
        if target.is_dir():
            # Renamed first, so that a kill cannot leave half a checkpoint under a whole one's name.
            shutil.rmtree(target.rename(files.temp_name(target)))
        else:
            target.unlink(missing_ok=True)
        notes_path(target).unlink(missing_ok=True)


@dataclass(frozen=True)
class Remote:
    backend_args: dict[str, Any] | None

    @contextmanager
    def writing(self, path: str) -> Iterator[BinaryIO]:
        data = io.BytesIO()
        yield data
        fileio.put(data.getvalue(), path, backend_args=self.backend_args)

    @contextmanager
    def local_copy(self, path: str) -> Iterator[Path]:
        with TemporaryDirectory() as folder:
            copy = Path(folder, 'checkpoint')
            copy.write_bytes(fileio.get(path, backend_args=self.backend_args))
            yield copy

    def remove(self, path: str) -> None:
        if fileio.exists(path, backend_args=self.backend_args):
            fileio.remove(path, backend_args=self.backend_args)
