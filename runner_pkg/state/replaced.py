"""Best models that a better one has replaced, in a run that may go back to before that.

Each waits in a private folder beside its place, which is named after the step that replaced it.
"""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from runner_pkg.files import PRIVATE_DIR


def folder_for(step: int) -> str:
    return f'{PRIVATE_DIR}/replaced/{step}'


def _waiting(folders: Iterable[Path]) -> Iterator[tuple[int, Path, Path]]:
    """Each step, its private folder, and the folder that the files came from."""
    for home in folders:
        for folder in (home / folder_for(0)).parent.glob('[0-9]*'):
            yield int(folder.name), folder, home


def bring_back(folders: Iterable[Path], *, since: int) -> None:
    for step, folder, home in _waiting(folders):
        if step >= since:
            for path in folder.glob('[!.]*'):
                path.replace(home / path.name)
            shutil.rmtree(folder, ignore_errors=True)


def remove(folders: Iterable[Path], *, before: float = float('inf')) -> None:
    for step, folder, _ in _waiting(folders):
        if step < before:
            shutil.rmtree(folder, ignore_errors=True)
