"""A run folder, as saved: one timeline for each rank, the run's description and its log records."""

import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson

from runner_pkg.errors import InputError
from runner_pkg.filesystem.files import read_json
from runner_pkg.filesystem.lock import is_running

TIMELINE_FORMAT = 1
# The columns of a timeline's `series`. Steps and seconds are running sums, after the first step.
SERIES = ('iter', 'steps', 'step_s', 'data_s', 'memory_mb', 'device_memory_mb')
_NEEDED = ('rank', 'state', 'steps', 'totals', 'train', 'steady', 'facts', 'series')


@dataclass(frozen=True)
class Run:
    folder: Path
    ranks: list[dict[str, Any]]

    @classmethod
    def at(cls, path: Path) -> 'Run':
        """A run folder, or the newest run in a work_dir that has trained."""
        if not path.is_dir():
            raise InputError(f'{path}: no such folder.')
        found = [*path.glob('timeline'), *sorted(path.glob('*/timeline'), reverse=True)]
        runs = (cls(each.parent, _read_ranks(each)) for each in found)
        fallback = None
        for run in runs:
            if run.ranks and run.ranks[0]['steps']:
                return run
            fallback = fallback or (run if run.ranks else None)
        if fallback is None:
            raise InputError(f'{path} holds no training run. Give the work_dir of one.')
        return fallback

    @cached_property
    def info(self) -> dict[str, Any]:
        """run.json. A run of mmengine's own Runner has none."""
        info = read_json(self.folder / 'run.json')
        return info if isinstance(info, dict) else {}

    @property
    def state(self) -> str:
        """finished, stopped, failed, running or killed."""
        first = self.ranks[0]
        if first['state'] != 'running':
            return str(first['state'])
        if first['host'] == socket.gethostname():
            alive = os.path.exists(f'/proc/{first["pid"]}') or not os.path.exists('/proc')
            held = is_running(self.folder.parent) or not self.info
            return 'running' if alive and held else 'killed'
        recent = time.time() - first['saved_at'] < 300
        return 'running' if recent or is_running(self.folder.parent) else 'killed'

    def records(self) -> Iterator[dict[str, Any]]:
        """The log's JSON lines, from the runs that this one continues and then its own."""
        for name in [*self.info.get('continues', []), self.folder.name]:
            try:
                with open(self.folder.with_name(name) / 'metrics.jsonl', 'rb') as file:
                    for line in file:
                        try:
                            yield orjson.loads(line.removeprefix(b'\xef\xbb\xbf'))
                        except ValueError:  # a kill can cut the last line short
                            continue
            except OSError:
                continue


def _read_ranks(folder: Path) -> list[dict[str, Any]]:
    ranks = []
    for path in folder.glob('rank*.json'):
        timeline = read_json(path)
        version = timeline.get('format') if isinstance(timeline, dict) else None
        if isinstance(version, int) and version > TIMELINE_FORMAT:
            raise InputError(f'{path} has format {version}. Upgrade runner_pkg to read it.')
        if version is None or any(key not in timeline for key in _NEEDED):
            raise InputError(f'{path} is damaged: it is not a timeline.')
        ranks.append(timeline)
    return sorted(ranks, key=lambda timeline: timeline['rank'])
