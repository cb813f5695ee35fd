"""The runs under some folders. A training and its resumes and tests are one run."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from runner_pkg.analysis.run import leads_to, state_of
from runner_pkg.analysis.timeline import FORMAT
from runner_pkg.config.diff import flatten, value_of
from runner_pkg.errors import InputError
from runner_pkg.files import read_json
from runner_pkg.logs.run_info import RunInfo
from runner_pkg.logs.sinks.json_lines import NAME

MAX_DEPTH = 5  # of a work_dir; its run folders are one deeper
# The rest is large, and a thousand copies of it would keep the garbage collector busy.
_OF_A_TIMELINE = (
    *('format', 'state', 'host', 'pid', 'saved_at'),
    *('first_iter', 'steps', 'profiled_steps', 'steady'),
)


@dataclass(frozen=True)
class Start:
    """One run folder. Its timeline stays plain JSON, since checking all of it takes too long."""

    folder: Path

    @cached_property
    def info(self) -> RunInfo:
        return RunInfo.read(self.folder) or RunInfo()

    @cached_property
    def settings(self) -> dict[str, str]:
        return {**flatten(self.info.config or ''), **self.info.of_objects}

    @cached_property
    def timeline(self) -> dict[str, Any]:
        content = read_json(self.folder / 'timeline/rank0.json')
        saved = content if isinstance(content, dict) else {}
        return {key: saved[key] for key in _OF_A_TIMELINE if key in saved}

    @property
    def trains(self) -> bool:
        return self.info.phase == 'train' or (self.folder / 'timeline').exists()

    @property
    def state(self) -> str:
        """As `Run.state`; or evaluated, damaged, or unknown for a later release's format."""
        saved = self.timeline
        if not self.trains:
            return 'evaluated'
        if not saved and (self.folder / 'timeline/rank0.json').exists():
            return 'damaged'
        try:
            if saved.get('format', FORMAT) > FORMAT:
                return 'unknown'
            state = str(saved.get('state', 'running'))
            where = saved.get('host', ''), saved.get('pid', 0), saved.get('saved_at', 0.0)
            return state_of(self.folder, state, *where, locks=bool(self.info.phase))
        except TypeError:
            return 'damaged'

    def scores_own_weights(self) -> bool:
        """Whether a lone test loaded a checkpoint of its own work_dir."""
        source, home = (value_of(self.settings.get(k, 'None')) for k in ('load_from', 'work_dir'))
        names = {self.folder.resolve().parent.name, PurePath(str(home)).name}
        folders = PurePath(str(source)).parent.parts
        return not folders or bool(names & set(folders))


@dataclass(frozen=True)
class FoundRun:
    """`last` is its newest start, and `tests` are the folders of its later lone tests."""

    name: str
    last: Start
    tests: list[Path] = field(default_factory=list)

    @property
    def folders(self) -> list[Path]:
        return self.last.info.lineage(self.last.folder)


def _run_folders(folder: str, depth: int, seen: set[tuple[int, int]]) -> Iterator[str]:
    try:
        status = os.stat(folder)
        entries = list(os.scandir(folder))
    except OSError:
        return
    if (identity := (status.st_dev, status.st_ino)) in seen:  # a link leads here too
        return
    seen.add(identity)
    names = {entry.name for entry in entries}
    is_ours = 'run.json' in names and names & {'config.py', NAME}
    if is_ours or ('timeline' in names and os.path.exists(f'{folder}/timeline/rank0.json')):
        yield folder
    elif depth:
        for entry in entries:
            if not entry.name.startswith('.') and entry.is_dir():
                yield from _run_folders(entry.path, depth - 1, seen)


def _runs_of(work_dir: str, folders: list[str]) -> list[FoundRun]:
    runs: list[tuple[Start, list[Path]]] = []
    for start in (Start(Path(each)) for each in sorted(folders)):
        trained = [each for each in runs if each[0].trains]
        if start.trains:
            tests: list[Path] = []
            for earlier, its_tests in reversed(trained):
                if leads_to(earlier.folder.name, earlier.info, earlier.state, start.info):
                    runs.remove((earlier, its_tests))
                    tests = its_tests + tests
                elif not start.info.continues:
                    break
            runs.append((start, tests))
        elif trained and start.scores_own_weights():
            trained[-1][1].append(start.folder)
        elif (start.folder / NAME).exists():
            runs.append((start, []))
    return [
        FoundRun(work_dir if len(runs) == 1 else str(last.folder), last, tests)
        for last, tests in runs
    ]


def find_runs(roots: Iterable[Path], depth: int = MAX_DEPTH) -> list[FoundRun]:
    """In the order of their names. A run has its work_dir's name, unless that holds several."""
    by_work_dir: dict[str, list[str]] = {}
    seen: set[tuple[int, int]] = set()
    roots = list(roots)
    for root in roots:
        if not root.exists():
            raise InputError(f'{root}: no such folder.')
        for folder in _run_folders(str(root), depth + 1, seen):
            folder = os.path.abspath(folder) if folder in ('.', '..') else os.path.normpath(folder)
            by_work_dir.setdefault(os.path.dirname(folder) or '.', []).append(folder)
    runs = [run for home in sorted(by_work_dir) for run in _runs_of(home, by_work_dir[home])]
    if not runs:
        verb = 'holds' if len(roots) == 1 else 'hold'
        raise InputError(
            f'{", ".join(map(str, roots[:3]))}{" and the rest" * (len(roots) > 3)} {verb} no '
            f'training run, down to {depth} levels. Give the work_dir of one, or a folder of them.'
        )
    return runs
