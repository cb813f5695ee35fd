"""Turning what torch exported into a trace that other tools read rightly."""

import gzip
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import orjson

from runner_pkg import files
from runner_pkg.distributed import comm

Event = dict[str, Any]

# TensorBoard's plugin drops user annotations, and with them its only sign of the loader.
_AS_OPERATORS = ('enumerate(DataLoader)#', 'enumerate(DataPipe)#', 'Optimizer.')
_NAME_LINE = re.compile(
    rb'^(\s*(?:"ph": "\w",(?: "cat": "\w+",)? )?"name": ")(.*?)(",(?: "(?:pid|id|ph)":.*|))$',
    re.MULTILINE,
)


def _parse(data: bytes) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:  # torch does not escape the names of ranges
        pass

    def escape(match: re.Match[bytes]) -> bytes:
        return match[1] + orjson.dumps(match[2].decode(errors='replace'))[1:-1] + match[3]

    return orjson.loads(_NAME_LINE.sub(escape, data).decode(errors='replace'))


class Export:
    """A trace on its way to a file, to which events can be added. Times are Unix times."""

    def __init__(self, content: dict[str, Any]) -> None:
        self.content, self.events = content, content['traceEvents']
        self.base_ns = int(content.get('baseTimeNanoseconds', 0))
        self.steps = sorted(_steps_among(self.events), key=lambda step: step['ts'])

    def span_ns(self, event: Event) -> tuple[int, int]:
        start_ns, end_ns = _span_ns(event)
        return self.base_ns + start_ns, self.base_ns + end_ns

    def step_at(self, time_ns: int) -> Event | None:
        begun = bisect_right(self.steps, time_ns, key=lambda step: self.span_ns(step)[0])
        if begun and time_ns <= self.span_ns(self.steps[begun - 1])[1]:
            return self.steps[begun - 1]
        return None

    @staticmethod
    def track_of(event: Event) -> Event:
        return {'pid': event['pid'], 'tid': event['tid']}

    def add(self, time_ns: int, **fields: Any) -> None:
        self.events.append({**fields, 'ts': (time_ns - self.base_ns) / 1000})

    def add_range(self, start_ns: int, end_ns: int, **fields: Any) -> None:
        self.add(start_ns, ph='X', **fields, dur=(end_ns - start_ns) / 1000)

    def to_bytes(self) -> bytes:
        return orjson.dumps(self.content)


def _steps_among(events: list[Event]) -> list[Event]:
    ranges = (event for event in events if event.get('cat') == 'user_annotation')
    return [event for event in ranges if event['name'].startswith('ProfilerStep#')]


def polish(exported: Path, unfinished_step: int | None) -> Export:
    """Strict JSON with the rank inside, less a step that was opened but never ran."""
    trace = _parse(exported.read_bytes())
    events = trace['traceEvents']
    marks = [e for e in events if e.get('name') == f'ProfilerStep#{unfinished_step}']
    if marks:
        began = min(mark['ts'] for mark in marks)
        host = marks[0]['pid']
        events[:] = [
            e
            for e in events
            if e.get('name') != marks[0]['name']
            and (e.get('ph') != 'X' or e.get('pid') != host or e['ts'] < began)
        ]
    # A step whose start lay before a validation was opened again after it.
    spans = _steps_among(events)
    last = {span['name']: span for span in sorted(spans, key=lambda span: span['ts'])}
    stale = {id(span) for span in spans if last[span['name']] is not span}
    events[:] = [event for event in events if id(event) not in stale]
    events[:] = _nested(events)
    for event in events:
        if event.get('cat') == 'user_annotation' and event['name'].startswith(_AS_OPERATORS):
            event['cat'] = 'cpu_op'
    info = trace.get('distributedInfo') or {'backend': 'none'}
    trace['distributedInfo'] = {**info, 'rank': comm.rank(), 'world_size': comm.world_size()}
    trace.pop('traceName', None)
    return Export(trace)


def _span_ns(event: Event) -> tuple[int, int]:
    start_ns = round(event['ts'] * 1000)
    return start_ns, start_ns + round(event['dur'] * 1000)


def _nested(events: list[Event]) -> Iterator[Event]:
    """A range begins inside one Python call and ends inside another, and viewers drop what crosses.

    So each such call is cut in two where the range begins or ends.
    """
    edges: defaultdict[object, list[tuple[int, int]]] = defaultdict(list)  # each with its other end
    for event in events:
        if event.get('cat') == 'user_annotation' and event.get('ph') == 'X':
            start_ns, end_ns = _span_ns(event)
            edges[event['pid'], event['tid']] += [(start_ns, end_ns), (end_ns, start_ns)]
    for of_a_thread in edges.values():
        of_a_thread.sort()
    for event in events:
        cuts = []
        if event.get('cat') == 'python_function' and event.get('ph') == 'X':
            (start_ns, end_ns), near = _span_ns(event), edges[event['pid'], event['tid']]
            inside = near[bisect_left(near, (start_ns + 1,)) : bisect_left(near, (end_ns,))]
            cuts = sorted({at for at, other in inside if not start_ns <= other <= end_ns})
        if not cuts:
            yield event
        for first_ns, last_ns in pairwise([start_ns, *cuts, end_ns] if cuts else ()):
            yield {**event, 'ts': first_ns / 1000, 'dur': (last_ns - first_ns) / 1000}


def save(trace: bytes, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(path) as file:
        file.write(gzip.compress(trace, compresslevel=3) if path.suffix == '.gz' else trace)
