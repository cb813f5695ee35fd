"""Analyse a trace file, or every trace in a folder."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from runner_pkg.analysis.finding import Finding
from runner_pkg.analysis.traces.breakdown import Breakdown, break_down
from runner_pkg.analysis.traces.changes import Change, Pair, compare
from runner_pkg.analysis.traces.reader import read_trace
from runner_pkg.analysis.traces.rules import find
from runner_pkg.analysis.traces.source import NotATraceError, TraceError
from runner_pkg.analysis.traces.trace import Trace
from runner_pkg.files import PRIVATE_DIR

FORMAT = 1

_SUFFIXES = ('.json', '.gz')


@dataclass(frozen=True)
class Analysis:
    traces: list[Breakdown]
    findings: list[Finding]
    skipped: list[str]

    def to_json(self) -> dict[str, Any]:
        return {'format': FORMAT, **asdict(self)}


@dataclass(frozen=True)
class Comparison:
    compared: list[Pair]
    changes: list[Change]


def analyze(path: str | Path) -> Analysis:
    """Say where the time went in a trace, or in every trace of a folder.

    Args:
        path: A `torch.profiler` trace, plain or gzipped, or a folder with traces at any depth.

    Raises:
        InputError: If there is no trace to read. In a folder, bad files are only skipped.

    Example:
        >>> for finding in analyze('out/profile').findings:
        ...     print(finding.summary)
    """
    skipped: list[str] = []
    traces = [_break_down(trace) for trace in traces_in(Path(path), skipped)]
    traces.sort(key=lambda trace: (trace.rank is None, trace.rank or 0))
    return Analysis(traces, find(traces), skipped)


def _break_down(trace: Trace) -> Breakdown:
    """Reading memory events and origins takes time, so only our own memory profiles get that."""
    return break_down(read_trace(trace.path, origins=True) if trace.tensors else trace)


def changes_between(new: Path, old: Path) -> Comparison:
    """Between the latest traces of each rank. Of each part, the rank that changed most counts."""
    has_a_choice = os.path.isdir(new) or os.path.isdir(old)
    news, olds = (_latest_by_rank(path) if has_a_choice else {0: path} for path in (new, old))
    ranks = [(rank, rank) for rank in news if rank in olds]
    pairs, changes = [], []
    for new_rank, old_rank in ranks or [(next(iter(news)), next(iter(olds)))]:
        files = news[new_rank], olds[old_rank]
        pair, found = compare(*(read_trace(file, origins=True) for file in files))
        pairs.append(pair)
        changes += found
    largest: dict[tuple[str, str], Change] = {}
    for change in sorted(changes, key=lambda change: -abs(change.change_us)):
        largest.setdefault((change.kind, change.name), change)
    return Comparison(pairs, list(largest.values()))


def _latest_by_rank(path: Path) -> dict[int, Path]:
    found = [
        (trace.rank or 0, trace.base_ns + int(trace.end_ns.max()), trace.path)
        for trace in traces_in(path, [])
    ]
    return {rank: file for rank, _, file in sorted(found)}


def traces_in(path: Path, skipped: list[str], *, origins: bool = False) -> Iterator[Trace]:
    """One at a time. Why a file in a folder cannot be read is added to `skipped`."""
    if not os.path.isdir(path):
        yield read_trace(path, origins=origins)
        return
    errors, seen = [], set()
    for file in _candidates(path):
        try:
            trace = read_trace(file, origins=origins)
        except TraceError as error:
            # A run's folder holds other JSON files too, which are not worth a message.
            if not isinstance(error, NotATraceError) or 'trace' in file.name.lower():
                errors.append(error)
            continue
        # One window may be saved twice, as with `json_trace_path` and `tb_trace`.
        content = trace.rank, trace.base_ns, hash((trace.start_ns + trace.end_ns).tobytes())
        if not trace.base_ns or content not in seen:
            seen.add(content)
            yield trace
    if not seen:
        raise errors[0] if errors else TraceError(path, 'holds no trace (*.json or *.json.gz).')
    skipped += map(str, errors)


def _candidates(folder: Path) -> list[Path]:
    """Each file once, however many links lead to it. macOS leaves `._` files beside real ones."""
    found: dict[str, Path] = {}
    paths = (Path(root, name) for root, _, names in os.walk(folder) for name in names)
    for path in sorted(paths, key=lambda path: (PRIVATE_DIR in path.parts, path)):
        wanted = path.suffix.lower() in _SUFFIXES and not path.name.startswith('._')
        if wanted and os.path.isfile(path):
            found.setdefault(os.path.realpath(path), path)
    return list(found.values())
