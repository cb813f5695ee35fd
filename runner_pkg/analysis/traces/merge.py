"""Joining the traces of several ranks into one file, on one clock."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runner_pkg.analysis.traces.intervals import covered_by
from runner_pkg.analysis.traces.kinds import Kind
from runner_pkg.analysis.traces.reader import exact_ns
from runner_pkg.analysis.traces.scanner import MERGED_START, Scanner
from runner_pkg.analysis.traces.trace import Ints, Trace

FORMAT = 1
# No rank can finish one of these before every rank has begun it. A broadcast or a send can.
_NEEDS_ALL = re.compile(r'all_?(reduce|gather|to_?all)|reduce_?scatter|barrier', re.IGNORECASE)


@dataclass(frozen=True)
class Recorded:
    """What the merge needs of one trace. Times are Unix times.

    `collectives` has the starts and the ends of those with each step and name, in order.
    """

    path: Path
    rank: int | None
    base_ns: int
    first_ns: int
    collectives: dict[tuple[str, str], tuple[Ints, Ints]]


@dataclass(frozen=True)
class Clock:
    """`shift_us` is added to a trace's times.

    It has that many `collectives` in common with the lowest rank, of which some are `overlapping`.
    """

    file: str
    rank: int
    shift_us: float
    collectives: int
    overlapping: int


def recorded(trace: Trace) -> Recorded:
    """Of a trace that was read with its origins. A kernel is in the step that launched it."""
    is_collective = trace.of_kind(Kind.COMMUNICATION) | trace.ranges('gloo:')
    events = np.flatnonzero(is_collective)
    events = events[np.argsort(trace.start_ns[events], kind='stable')]
    steps = ['', *map(trace.name_of, trace.steps)]
    calls = trace.of_kind(Kind.RUNTIME) & (trace.launch > 0)
    launched_ns = dict(zip(trace.launch[calls].tolist(), trace.start_ns[calls], strict=True))
    issued = [launched_ns.get(int(trace.launch[at]), trace.start_ns[at]) for at in events]
    issued_ns = np.array(issued, dtype=np.int64)
    begun = np.searchsorted(trace.start_ns[trace.steps], issued_ns, side='right')
    # NCCL's kernel may be named as that of a send, whatever the range around its launch says.
    names = [trace.name_of(event) for event in events.tolist()]
    for name in (name for name in trace.names if name.startswith('nccl:')):
        ranges = covered_by(trace, trace.ranges(name) & trace.named(name.__eq__))
        for position in np.flatnonzero(ranges.within_ns(issued_ns, issued_ns + 1)):
            names[position] = name
    groups: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for event, step, name in zip(events.tolist(), begun.tolist(), names, strict=True):
        if _NEEDS_ALL.search(name):
            groups[steps[step], name].append(event)
    base_ns = trace.base_ns
    collectives = {
        key: (trace.start_ns[same] + base_ns, trace.end_ns[same] + base_ns)
        for key, same in groups.items()
    }
    return Recorded(
        trace.path, trace.rank, base_ns, int(trace.start_ns.min()) + base_ns, collectives
    )


def _matched(trace: Recorded, reference: Recorded) -> Ints:
    """Four rows: the starts and the ends of the trace's collectives, and of the reference's."""
    pairs = [
        np.array([*own, *reference.collectives[key]])
        for key, own in trace.collectives.items()
        if key in reference.collectives and len(own[0]) == len(reference.collectives[key][0])
    ]
    return np.concatenate([np.zeros((4, 0), dtype=np.int64), *pairs], axis=1)


def _clock(file: str, rank: int, matched: Ints) -> Clock:
    """A collective is under way on both ranks at some moment, and ends on both at about the same.

    The machines' own clocks stand, unless nearly all ends differ by the same time, and removing
    that makes more collectives overlap. The ends of other groups' collectives do not agree so.
    """
    start_ns, end_ns, other_start_ns, other_end_ns = matched

    def overlapping(shift_ns: int) -> int:
        has_begun = start_ns + shift_ns <= other_end_ns
        return int((has_begun & (other_start_ns <= end_ns + shift_ns)).sum())

    shift_ns = 0
    if len(end_ns) > 1:
        apart_ns = other_end_ns - end_ns
        usual_ns = int(np.median(apart_ns))
        agreeing = (np.abs(apart_ns - usual_ns) <= abs(usual_ns) / 2).sum()
        if agreeing >= 0.75 * len(end_ns):
            shift_ns = max((0, usual_ns), key=overlapping)
    return Clock(file, rank, shift_ns / 1000, len(end_ns), overlapping(shift_ns))


def clocks_of(traces: Sequence[Recorded]) -> list[Clock]:
    """Against the lowest rank. Traces that give no rank are numbered after those that do."""
    spare = iter(range(max(t.rank if t.rank is not None else -1 for t in traces) + 1, 1 << 30))
    ranks = [next(spare) if trace.rank is None else trace.rank for trace in traces]
    references = [trace for trace, rank in zip(traces, ranks, strict=True) if rank == min(ranks)]
    clocks = []
    for trace, rank in zip(traces, ranks, strict=True):
        # A folder may hold several windows, or several runs with the same steps.
        nearest_first = sorted(references, key=lambda other: abs(other.first_ns - trace.first_ns))
        candidates = [_matched(trace, other) for other in nearest_first]
        matched = next((pairs for pairs in candidates if pairs.size), candidates[0])
        clocks.append(_clock(str(trace.path), rank, matched))
    return clocks


class _Renumbering:
    """Ranks on different machines may have the same process ids, and all have the same flow ids."""

    def __init__(self) -> None:
        self._pids: dict[tuple[int, str], int] = {}
        self._flows: dict[tuple[str, str, str], int] = {}
        self._names: dict[int, dict[str, str]] = {}

    def apply(self, event: dict[str, Any], clock: Clock) -> bool:
        """False for an event that is left out."""
        old = str(event.get('pid'))
        pid = event['pid'] = self._pids.setdefault((clock.rank, old), len(self._pids) + 1)
        if pid not in self._names:
            self._names[pid] = {'rank': f'rank {clock.rank}', 'name': old}
        if event.get('ph') == 'M' and str(event.get('name')).startswith('process_'):
            about = self._names[pid]
            args = event['args'] if isinstance(event.get('args'), dict) else {}
            about.update({key: str(args[key]) for key in ('name', 'labels') if key in args})
            return False
        if 'id' in event:
            flow = clock.file, str(event.get('cat')), str(event['id'])
            event['id'] = self._flows.setdefault(flow, len(self._flows) + 1)
        return True

    def process_events(self) -> Iterator[dict[str, Any]]:
        for pid, about in self._names.items():
            name = f'{about["rank"]}: {about["name"]} {about.get("labels", "")}'.strip()
            common = {'ph': 'M', 'pid': pid, 'tid': 0}
            yield {**common, 'name': 'process_name', 'args': {'name': name}}
            yield {**common, 'name': 'process_sort_index', 'args': {'sort_index': pid}}


def merged(traces: Sequence[Recorded], clocks: Sequence[Clock]) -> Iterator[bytes]:
    """The file's text, a piece at a time, since all ranks' events may not fit in memory."""
    origin_ns = min(
        t.first_ns + round(c.shift_us * 1000) for t, c in zip(traces, clocks, strict=True)
    )
    ranks = [{'rank': clock.rank, 'shift_us': clock.shift_us} for clock in clocks]
    yield MERGED_START + _json({'format': FORMAT, 'traces': ranks})
    yield b',"displayTimeUnit":"ms","baseTimeNanoseconds":%d,"traceEvents":[' % origin_ns
    renumbering = _Renumbering()
    for trace, clock in zip(traces, clocks, strict=True):
        offset_ns = trace.base_ns + round(clock.shift_us * 1000) - origin_ns
        for batch in Scanner(trace.path).batches():
            kept = [e for e in batch if _move(e, offset_ns) and renumbering.apply(e, clock)]
            if kept:
                yield _json(kept)[1:-1] + b',\n'
    yield _json(list(renumbering.process_events()))[1:] + b'}\n'


def _json(value: object) -> bytes:
    """orjson would refuse a name that holds half of a surrogate pair."""
    return json.dumps(value, separators=(',', ':')).encode()


def _move(event: Any, offset_ns: int) -> bool:
    """False for an event with no usable time, which the analysis has dropped too."""
    if not isinstance(event, dict):
        return False
    if event.get('ph') == 'M':
        event.pop('ts', None)
        return True
    try:
        event['ts'] = (exact_ns(event['ts']) + offset_ns) / 1000
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return False
    return True
