"""One training run to a work_dir. The kernel holds the lock, so a killed run leaves none."""

import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from runner_pkg.errors import InputError
from runner_pkg.files import PRIVATE_DIR, check_writable
from runner_pkg.unix import try_to_lock

_open: set[int] = set()


def _drop_in_child() -> None:
    """A forked loader worker would otherwise keep the lock after its parent was killed."""
    while _open:
        os.close(_open.pop())


os.register_at_fork(after_in_child=_drop_in_child)


@contextmanager
def locked(work_dir: Path) -> Iterator[bool]:
    """Hold the folder. Gives False where the file system has no locks."""
    path = work_dir / PRIVATE_DIR / 'lock'
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    _open.add(descriptor)
    try:
        yield _hold(descriptor, path)
    finally:
        if descriptor in _open:
            _open.remove(descriptor)
            os.close(descriptor)


def _hold(descriptor: int, path: Path) -> bool:
    try:
        for _ in range(10):  # `is_running` holds it for an instant
            if try_to_lock(descriptor):
                break
            time.sleep(0.05)
        else:
            raise InputError(
                f'Another run ({path.read_text() or "starting"}) is training in {path.parents[1]}. '
                'Stop it, or choose another work_dir.'
            )
    except OSError:
        return False
    os.ftruncate(descriptor, 0)
    os.write(descriptor, f'process {os.getpid()} on {socket.gethostname()}'.encode())
    return True


def is_running(work_dir: Path) -> bool:
    try:
        with open(work_dir / PRIVATE_DIR / 'lock') as file:
            return not try_to_lock(file.fileno(), shared=True)
    except OSError:
        return False


@contextmanager
def holding(folders: Sequence[Path], warn: Callable[[str], None]) -> Iterator[None]:
    """Hold all the folders that a run writes checkpoints to."""
    for folder in folders:
        check_writable(folder, 'checkpoints')
    with ExitStack() as stack:
        for folder in folders:
            if not stack.enter_context(locked(folder)):
                warn(f'{folder} cannot be locked against a second run.')
        yield
