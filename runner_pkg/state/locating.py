"""Finding the checkpoint that `resume` means, and getting it to every rank."""

from collections.abc import Callable
from pathlib import Path

from runner_pkg.distributed import bulk, comm, launch
from runner_pkg.errors import CheckpointError, ConfigError, suggest
from runner_pkg.state import reading
from runner_pkg.state.catalog import POINTER, Catalog, Found, follow
from runner_pkg.state.store import is_remote, notes_path, store_of


def locate(
    catalog: Catalog, name: str | None, warn: Callable[[str], None], *, peek: bool = False
) -> Found | None:
    """The checkpoint `name`, or with None the newest. With `peek`, only its `meta` is read."""
    found, problem = None, None
    if launch.local_rank() == 0:  # one rank of each machine looks, and the furthest file wins
        try:
            found = _locate_here(catalog, name, warn, peek)
        except (CheckpointError, ConfigError) as error:
            problem = error
    reports = comm.all_gather((found.progress if found else None, problem))
    holders = [(progress, -rank) for rank, (progress, _) in enumerate(reports) if progress]
    if not holders:
        for _, problem in reports:
            if problem:
                raise problem
        return None
    source = -max(holders)[1]
    if comm.rank() != source:
        found = None  # before the other one arrives
    elif found and peek:
        found = Found(found.path, {'meta': found.content['meta']})
    return bulk.broadcast(found, source)


def _locate_here(
    catalog: Catalog, name: str | None, warn: Callable[[str], None], peek: bool
) -> Found | None:
    target = catalog.pointer() if name is None else name
    if is_remote(target):
        with store_of(target).local_copy(target) as path:
            return Found(Path(target), catalog.open(path).content)
    if name is None:
        found = catalog.newest(warn, peek=peek)
    else:
        found = catalog.open(_path_of(catalog, name), peek=peek)
    if found and not peek:
        _add_notes(found)
    return found


def _path_of(catalog: Catalog, name: str) -> Path:
    path = Path(name) if Path(name).exists() else catalog.folders[0] / name
    if not path.exists():
        names = [each.name for family in catalog.families() for each in family]
        raise ConfigError(f'resume: there is no {name}.{suggest(path.name, names)}')
    if path.is_dir() and not (path / reading.SHARDED_INDEX).exists():
        raise ConfigError(
            f'resume: {path} is a folder. Name it with --work-dir, and give --resume alone.'
        )
    return follow(path) if path.name == POINTER else path


def _add_notes(found: Found) -> None:
    ours = found.content.get('runner_pkg')
    try:
        notes = reading.read_file(notes_path(found.path))
    except CheckpointError:  # without them, what they noted is simply done again
        return
    if ours and notes['id'] == ours['id']:
        ours['notes'] = notes
