"""Finding the checkpoint that `resume` means, and getting it to every rank."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

from runner_pkg.distributed import bulk, comm, launch
from runner_pkg.errors import CheckpointError, ConfigError, suggest
from runner_pkg.state import reading
from runner_pkg.state.catalog import POINTER, Catalog, Found, follow
from runner_pkg.state.layout import Sidecar
from runner_pkg.state.remote import Remote, Unreachable
from runner_pkg.state.sources import HUB_FILES
from runner_pkg.state.store import Place, is_remote, sidecar_path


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
    for _, problem in reports:
        if isinstance(problem, Unreachable):  # that machine would lack the shards
            raise problem
    source = -max(holders)[1]
    if comm.rank() != source:
        found = None  # before the other one arrives
    elif found and peek:
        found = replace(found, content={'meta': found.content['meta']})
    return bulk.broadcast(found, source)


def _locate_here(
    catalog: Catalog, name: str | None, warn: Callable[[str], None], peek: bool
) -> Found | None:
    if name is None:
        found = catalog.newest(warn, peek=peek)
    elif is_remote(name):
        found = catalog.open(Remote(name, catalog.arguments_for(name)), peek=peek)
    else:
        found = catalog.open(_path_of(catalog, name), peek=peek)
    if found and not peek:
        _add_notes(found, catalog)
    return found


def _path_of(catalog: Catalog, name: str) -> Place:
    given = [Path(os.path.expanduser(name)), *(folder / name for folder in catalog.folders)]
    path = next(filter(os.path.exists, given), None)
    if path is None:
        known = {each.name: each for family in catalog.families() for each in family}
        if name in known:
            return known[name]
        raise ConfigError(f'resume: there is no {name:.200}.{suggest(given[0].name, known)}')
    if any((path / each).exists() for each in HUB_FILES):
        raise ConfigError(
            f'resume: {path} was saved by transformers or peft, and cannot be resumed. To start '
            'from its weights, use load_from.'
        )
    if path.is_dir() and not (path / reading.SHARDED_INDEX).exists():
        raise ConfigError(
            f'resume: {path} is a folder. Name it with --work-dir, and give --resume alone.'
        )
    return follow(path) if path.name == POINTER else path


def _add_notes(found: Found, catalog: Catalog) -> None:
    ours, path = found.content.get('runner_pkg'), sidecar_path(found.path)
    if found.url and catalog.holds(found):
        remote = sidecar_path(Remote(found.url, catalog.arguments_for(found.url)))
        path = (
            remote.fetch(catalog.downloads) if remote.client.is_ours and remote.exists() else path
        )
    try:
        sidecar = reading.read_file(path)
    except CheckpointError:  # without them, what they noted is simply done again
        return
    if ours and isinstance(sidecar, dict) and sidecar.get('id') == ours['id']:
        ours['sidecar'] = cast(Sidecar, sidecar)
