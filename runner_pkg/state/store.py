"""Where a checkpoint lies: on a disk, or in a bucket."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import TypeVar

from runner_pkg import files
from runner_pkg.distributed import comm
from runner_pkg.errors import InputError
from runner_pkg.state.clients import Arguments
from runner_pkg.state.remote import Remote, Unreachable, is_remote

__all__ = [
    'Place',
    'check_folder',
    'copy',
    'is_remote',
    'move',
    'sidecar_path',
    'place_of',
    'put',
    'remove',
]

Place = Path | Remote
P = TypeVar('P', Path, Remote)


def place_of(path: str | Path, backend_args: Arguments = None) -> Place:
    return Remote(str(path), backend_args) if is_remote(path) else Path(path)


def check_folder(folder: str | Path, backend_args: Arguments, what: str) -> None:
    """Fail now, and on every rank, if files could not be kept there."""
    if not is_remote(folder):
        files.check_writable(folder, what)
        return
    problem = None
    try:
        if comm.rank() == 0:
            Remote(str(folder), backend_args).check()
    except Unreachable as error:
        problem = f'{what}: {error}'
    if problem := comm.broadcast(problem):
        raise InputError(problem)


def put(data: bytes | memoryview, path: str, backend_args: Arguments) -> None:
    """It takes the name only once it is whole."""
    if is_remote(path):
        with tempfile.NamedTemporaryFile() as local:
            local.write(data)
            local.flush()
            Remote(path, backend_args).upload(Path(local.name))
    else:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(Path(path), durable=True) as file:
            file.write(data)


def sidecar_path(checkpoint: P) -> P:
    """Where it is noted that validation, or the run, was completed after this checkpoint."""
    return checkpoint.parent / files.PRIVATE_DIR / f'{checkpoint.name}.notes'


def remove(place: Place) -> None:
    """With its sidecar. One that does not exist is no error."""
    if isinstance(place, Remote):
        place.remove()
        if place.client.is_ours:
            sidecar_path(place).remove()
        return
    if place.is_dir():
        # Renamed first, so that a kill cannot leave half a checkpoint under a whole one's name.
        shutil.rmtree(place.rename(files.temp_name(place)))
    else:
        place.unlink(missing_ok=True)
    sidecar_path(place).unlink(missing_ok=True)


def copy(source: Place, target: Place, cache: Path) -> None:
    """It takes the name only once it is whole."""
    path = source.fetch(cache) if isinstance(source, Remote) else source
    if isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
        aside = files.temp_name(target)
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, aside)
        aside.replace(target)
    elif path.is_dir():  # a sharded checkpoint, whose index says that it is whole
        for part in sorted(path.iterdir(), key=lambda part: part.suffix == '.pth'):
            (target / part.name).upload(part)
    else:
        target.upload(path)


def move(place: Place, folder: str) -> Place:
    """With its sidecar, into a folder of this name beside it."""
    if isinstance(place, Remote):
        moved = place.parent / folder / place.name
        if place.client.is_ours and sidecar_path(place).exists():
            sidecar_path(place).move(sidecar_path(moved))
        place.move(moved)
        return moved
    target = place.parent / folder / place.name
    sidecar_path(target).parent.mkdir(parents=True, exist_ok=True)
    if sidecar_path(place).exists():
        os.replace(sidecar_path(place), sidecar_path(target))
    return place.replace(target)
