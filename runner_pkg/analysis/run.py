"""A run folder, as saved: one timeline for each rank, the run's description and its log records."""

import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from runner_pkg.analysis.finding import Finding
from runner_pkg.analysis.timeline import FORMAT, RankTimeline
from runner_pkg.errors import InputError
from runner_pkg.files import read_json
from runner_pkg.logs.lock import is_running
from runner_pkg.logs.run_info import RunInfo
from runner_pkg.logs.sinks.base import Media
from runner_pkg.logs.sinks.json_lines import read_media, read_records
from runner_pkg.logs.stored import parse_stored


@dataclass(frozen=True)
class Run:
    folder: Path
    ranks: list[RankTimeline]

    @classmethod
    def at(cls, path: Path) -> 'Run':
        """A run folder, or the newest run in a work_dir that has trained."""
        if not path.is_dir():
            raise InputError(f'{path}: no such folder.')
        found = [*path.glob('timeline'), *sorted(path.glob('*/timeline'), reverse=True)]
        runs = (cls(each.parent, _read_ranks(each)) for each in found)
        fallback = None
        for run in runs:
            if run.ranks and run.ranks[0].steps:
                return run
            fallback = fallback or (run if run.ranks else None)
        if fallback is None:
            raise InputError(f'{path} holds no training run. Give the work_dir of one.')
        return fallback

    @cached_property
    def info(self) -> RunInfo | None:
        return RunInfo.read(self.folder)

    @property
    def state(self) -> str:
        """finished, stopped, failed, running or killed."""
        first = self.ranks[0]
        where = first.host, first.pid, first.saved_at
        return state_of(self.folder, first.state, *where, locks=bool(self.info))

    def saved_findings(self) -> list[Finding]:
        """Those that the run ended with, if it has ended."""
        content = read_json(self.folder / 'diagnosis.json')
        try:
            return msgspec.convert(content['findings'], list[Finding])
        except (TypeError, KeyError, msgspec.ValidationError):
            return []

    def records(self) -> Iterator[dict[str, Any]]:
        """The log's JSON lines, from the runs that this one continues and then its own."""
        return read_records((self.info or RunInfo()).lineage(self.folder))

    def media(self) -> Iterator[Media]:
        return read_media((self.info or RunInfo()).lineage(self.folder))


def is_work_dir(path: Path) -> bool:
    """Whether it is a work_dir or a run folder, so that `Run.at` has something to read."""
    return (path / 'timeline').exists() or any(path.glob('*/timeline'))


def state_of(folder: Path, saved: str, host: str, pid: int, saved_at: float, *, locks: bool) -> str:
    """A killed run's timeline still says `running`. `locks` is whether the run would be holding
    the lock of its work_dir, as our Runner does and mmengine's or a script does not."""
    if saved != 'running':
        return saved
    if host == socket.gethostname():
        alive = os.path.exists(f'/proc/{pid}') or not os.path.exists('/proc')
        return 'running' if alive and (is_running(folder.parent) or not locks) else 'killed'
    return 'running' if time.time() - saved_at < 300 or is_running(folder.parent) else 'killed'


def leads_to(name: str, before: RunInfo, state: str, later: RunInfo) -> bool:
    """Whether `later` resumed the run in the folder `name`. Also if that died before it could
    save, so that both went on from the same place."""
    if later.continues:
        return bool({name, *before.continues} & set(later.continues))
    return later.resumes and not before.continues and state != 'finished'


def _read_ranks(folder: Path) -> list[RankTimeline]:
    ranks = []
    for path in folder.glob('rank*.json'):
        content = read_json(path)
        if not (isinstance(content, dict) and isinstance(content.get('format'), int)):
            raise InputError(f'{path} is damaged: it is not a timeline.')
        ranks.append(parse_stored(RankTimeline, content, path, FORMAT))
    return sorted(ranks, key=lambda timeline: timeline.rank)
