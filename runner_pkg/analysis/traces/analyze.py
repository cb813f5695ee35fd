"""Analyse a trace file, or every trace in a folder."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from runner_pkg.analysis.finding import Finding
from runner_pkg.analysis.traces.breakdown import Breakdown, break_down
from runner_pkg.analysis.traces.reader import read_trace
from runner_pkg.analysis.traces.rules import find
from runner_pkg.analysis.traces.source import NotATraceError, TraceError

FORMAT = 1

_SUFFIXES = ('.json', '.gz')


@dataclass(frozen=True)
class Analysis:
    traces: list[Breakdown]
    findings: list[Finding]
    skipped: list[str]

    def to_json(self) -> dict[str, Any]:
        return {'format': FORMAT, **asdict(self)}


def analyze(path: str | Path) -> Analysis:
    """Raises InputError if there is no trace to read. In a folder, bad files are only skipped."""
    path = Path(path)
    if os.path.isdir(path):
        traces, skipped = _read_folder(path)
    else:
        traces, skipped = [break_down(read_trace(path))], []
    return Analysis(traces, find(traces), skipped)


def _read_folder(folder: Path) -> tuple[list[Breakdown], list[str]]:
    traces, errors = [], []
    for path in _candidates(folder):
        try:
            traces.append(break_down(read_trace(path)))
        except TraceError as error:
            # A run's folder holds other JSON files too, which are not worth a message.
            if not isinstance(error, NotATraceError) or 'trace' in path.name.lower():
                errors.append(error)
    if not traces:
        raise errors[0] if errors else TraceError(folder, 'holds no trace (*.json or *.json.gz).')
    traces.sort(key=lambda trace: (trace.rank is None, trace.rank or 0))
    return traces, list(map(str, errors))


def _candidates(folder: Path) -> list[Path]:
    """Each file once, however many links lead to it. macOS leaves `._` files beside real ones."""
    found: dict[str, Path] = {}
    for path in sorted(Path(root, name) for root, _, names in os.walk(folder) for name in names):
        wanted = path.suffix.lower() in _SUFFIXES and not path.name.startswith('._')
        if wanted and os.path.isfile(path):
            found.setdefault(os.path.realpath(path), path)
    return list(found.values())
