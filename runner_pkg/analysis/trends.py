"""Steps that grow slower and memory that keeps growing, with the step where each began."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median

from runner_pkg.analysis.timeline import Holder, Sample

SLOWDOWN = 1.5
GROWTH_MB = 50
_LEAST_POINTS = 10


@dataclass(frozen=True)
class Trend:
    kind: str
    since_step: int
    before: float
    after: float
    summary: str
    holder: str | None = None


def step_times(series: list[Sample]) -> list[tuple[float, float]]:
    """(step, mean seconds for a step) between each pair of samples."""
    return [(b.iter, (b.step_s - a.step_s) / (b.steps - a.steps)) for a, b in _stretches(series)]


def data_waits(series: list[Sample]) -> list[tuple[float, float]]:
    """The same for the wait for data."""
    return [(b.iter, (b.data_s - a.data_s) / (b.steps - a.steps)) for a, b in _stretches(series)]


def _stretches(series: list[Sample]) -> list[tuple[Sample, Sample]]:
    return [(a, b) for a, b in pairwise(series) if b.steps > a.steps]


def _onset(points: list[tuple[float, float]]) -> int:
    """The index after which a flat line best gives way to a jump or a ramp."""

    def error(split: int) -> float:
        flat, rest = points[: split + 1], points[split + 1 :]
        level, origin = median(y for _, y in flat), flat[-1][0]
        jump = median(y for _, y in rest)
        slope = median((y - level) / max(x - origin, 1) for x, y in rest)
        return sum(abs(y - level) for _, y in flat) + min(
            sum(abs(y - jump) for _, y in rest),
            sum(abs(y - level - slope * (x - origin)) for x, y in rest),
        )

    return min(range(len(points) - 3), key=error)


def _slowdown(series: list[Sample]) -> list[Trend]:
    points = step_times(series)
    if len(points) < _LEAST_POINTS:
        return []
    fifth = max(3, len(points) // 5)
    # Every late stretch must be slow, so that a busy moment on the machine does not count.
    before, late = median(y for _, y in points[:fifth]), [y for _, y in points[-fifth:]]
    if min(late) < SLOWDOWN * before:
        return []
    since, after = int(points[_onset(points)][0]), median(late)
    summary = (
        f'Steps grow slower from about step {since}: {before * 1e3:.3g} '
        f'ms, now {after * 1e3:.3g} ms.'
    )
    return [Trend('step_time', since, before, after, summary)]


def _growth(points: list[tuple[float, float]], kind: str) -> list[Trend]:
    if len(points) < _LEAST_POINTS:
        return []
    split = _onset(points)
    rest = points[split:]
    # Caches and buffers level off. A leak grows in every quarter of the time since it began.
    marks = [
        min(y for x, y in rest if x >= rest[0][0] + part * (rest[-1][0] - rest[0][0]))
        for part in (0, 0.25, 0.5, 0.75, 1)
    ]
    total = marks[-1] - marks[0]
    if total < GROWTH_MB or any(b - a < total / 10 for a, b in pairwise(marks)):
        return []
    since = int(rest[0][0])
    summary = (
        f'{kind.replace("_", " ").capitalize()} keeps growing from about step {since}: '
        f'{marks[0]:.0f} MB, now {marks[-1]:.0f} MB.'
    )
    return [Trend(kind, since, marks[0], marks[-1], summary)]


_HELD = {
    'graphs': 'has {0.items:,} items that keep their autograd graphs. Store .detach() or .item().',
    'graph': 'keeps one autograd graph that grows with each step. Add .detach() or .item() to it.',
    'items': 'has grown to {0.items:,} items, about {0.size_mb:,.0f} MB. Clear it, or bound it.',
    'tensor': 'has grown to {0.size_mb:,.0f} MB. Clear it, or bound it.',
}


def _with_holder(trend: Trend, holders: Sequence[Holder]) -> Trend:
    """Name the first holder that keeps graphs, or that is large enough to explain the growth."""
    for each in holders:
        if each.kind.startswith('graph') or each.size_mb > (trend.after - trend.before) / 5:
            text = f'{trend.summary} {each.name} {_HELD.get(each.kind, "grows.").format(each)}'
            return replace(trend, summary=text, holder=each.name)
    return trend


def of_workers(memory: Sequence[tuple[int, float]], copied: Holder | None) -> list[Trend]:
    """`memory` is a worker's, by its count of batches."""
    if len(memory) < 3 or memory[-1][1] - memory[0][1] < GROWTH_MB:
        return []
    (since, before), (_, after) = memory[0], memory[-1]
    if after - memory[1][1] < (after - before) / 4:  # it levelled off at once, as buffers do
        return []
    summary = f'The memory of each loader worker has grown from {before:.0f} MB to {after:.0f} MB.'
    if copied:
        summary += (
            f' {copied.name} has {copied.items:,} Python objects, and a worker copies those that '
            'it reads. Keep them in a numpy array or a tensor.'
        )
    return [Trend('worker_memory', since, before, after, summary, copied.name if copied else None)]


def find(series: list[Sample], holders: Sequence[Holder] = ()) -> list[Trend]:
    growth = [
        *_growth([(each.iter, each.memory_mb) for each in series], 'memory'),
        *_growth([(each.iter, each.device_memory_mb) for each in series], 'device_memory'),
    ]
    return [*_slowdown(series), *(_with_holder(each, holders) for each in growth)]
