"""Steps that grow slower and memory that keeps growing, with the step where each began."""

from dataclasses import dataclass
from statistics import median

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


def step_times(series: list[list[float]]) -> list[tuple[float, float]]:
    """(step, mean seconds for a step) between each pair of samples."""
    pairs = zip(series, series[1:], strict=False)
    return [(b[0], (b[2] - a[2]) / (b[1] - a[1])) for a, b in pairs if b[1] > a[1]]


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


def _slowdown(series: list[list[float]]) -> list[Trend]:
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


def _growth(series: list[list[float]], column: int, kind: str) -> list[Trend]:
    points = [(row[0], row[column]) for row in series]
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
    if total < GROWTH_MB or any(b - a < total / 10 for a, b in zip(marks, marks[1:], strict=False)):
        return []
    since = int(rest[0][0])
    summary = (
        f'{kind.replace("_", " ").capitalize()} keeps growing from about step {since}: '
        f'{marks[0]:.0f} MB, now {marks[-1]:.0f} MB.'
    )
    return [Trend(kind, since, marks[0], marks[-1], summary)]


def find(series: list[list[float]]) -> list[Trend]:
    return [*_slowdown(series), *_growth(series, 4, 'memory'), *_growth(series, 5, 'device_memory')]
