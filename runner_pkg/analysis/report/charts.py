"""Line charts as inline SVG, of a bounded size however many points there are."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from operator import add

from runner_pkg.analysis.report.markup import Html, tag

Point = tuple[float, float]

MAX_POINTS = 300
COLOURS = 8  # the last is grey
_DOTS_UP_TO = 30
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 20, 10, 24


def thin(points: Sequence[Point]) -> list[tuple[float, float, float, float]]:
    """(x, mean, least, most) for each stretch. The extremes keep a lone spike in sight."""
    size = math.ceil(len(points) / MAX_POINTS)
    stretches = []
    for start in range(0, len(points), size):
        xs, ys = zip(*points[start : start + size], strict=True)
        stretches.append((xs[-1], sum(ys) / len(ys), min(ys), max(ys)))
    return stretches


def ticks(low: float, high: float, least_step: float = 0.0) -> list[float]:
    """Round values that enclose the range."""
    if high - low <= abs(high) * 1e-6 + 1e-30:
        margin = abs(high) / 10 or 1
        low, high = low - margin, high + margin
    rough = max((high - low) / 5, least_step)
    scale = 10.0 ** math.floor(math.log10(rough))
    step = next(each * scale for each in (1, 2, 5, 10) if each * scale >= rough)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _number(value: float) -> str:
    for suffix, size in (('M', 1e6), ('k', 1e3)):
        if max(size, 1e4) <= abs(value) < 1e9:
            return f'{value / size:.6g}{suffix}'
    return f'{value:.6g}'


class _Frame:
    def __init__(self, xs: list[float], ys: list[float], width: int, height: int) -> None:
        self._first, self._last = min(xs), max(xs)
        if self._first == self._last:
            self._first, self._last = self._first - 1, self._last + 1
        self._levels = ticks(min(ys), max(ys))
        self._width, self._height = width, height

    def x(self, value: float) -> float:
        part = (value - self._first) / (self._last - self._first)
        return round(_LEFT + part * (self._width - _LEFT - _RIGHT), 1)

    def y(self, value: float) -> float:
        part = (self._levels[-1] - value) / (self._levels[-1] - self._levels[0])
        return round(_TOP + part * (self._height - _TOP - _BOTTOM), 1)

    def path(self, points: Sequence[Point]) -> str:
        return ' '.join(f'{self.x(x)},{self.y(y)}' for x, y in points)

    def axes(self) -> list[Html]:
        parts = []
        for level in self._levels:
            y = self.y(level)
            parts.append(tag('line', x1=_LEFT, x2=self._width - _RIGHT, y1=y, y2=y))
            parts.append(tag('text', _number(level), x=_LEFT - 8, y=y + 4, text_anchor='end'))
        return parts + [
            tag('text', _number(x), x=self.x(x), y=self._height - 5, text_anchor='middle')
            for x in ticks(self._first, self._last, least_step=1)
            if self._first <= x <= self._last
        ]


def stacked(
    title: str,
    xs: Sequence[float],
    layers: Mapping[str, Sequence[float]],
    colours: Mapping[str, str],
) -> Html:
    """Areas on top of one another. Each value holds until the next x."""
    width, height = 940, 220
    tops = list(accumulate(layers.values(), lambda below, own: list(map(add, below, own))))
    frame = _Frame(list(xs), [0.0, *tops[-1]], width, height)
    areas = []
    for name, top in reversed(list(zip(layers, tops, strict=True))):
        stairs = [(x, y) for y, ends in zip(top, pairwise(xs), strict=False) for x in ends]
        outline = frame.path([(xs[0], 0), *stairs, (xs[-1], 0)])
        areas.append(tag('polygon', tag('title', name), points=outline, class_=colours[name]))
    parts = *frame.axes(), tag('g', *areas, class_='stack')
    image = tag('svg', *parts, viewBox=f'0 0 {width} {height}', role='img', aria_label=title)
    keys = legend({name: colours[name] for name in layers})
    return tag('figure', tag('figcaption', tag('b', title), keys), image)


def legend(colours: Mapping[str, str]) -> Html:
    keys = (tag('span', tag('i', class_=colour), name) for name, colour in colours.items())
    return tag('div', *keys, class_='legend')


def chart(
    title: str,
    lines: Mapping[str, Sequence[Point]],
    *,
    wide: bool = False,
    from_zero: bool = False,
    colours: Mapping[str, str] | None = None,
) -> Html:
    """At least one line must have a point. Charts that share `colours` share a legend too."""
    width, height = (940, 190) if wide else (460, 180)
    thinned = {name: thin(points) for name, points in lines.items() if points}
    rows = [row for each in thinned.values() for row in each]
    ys = [y for row in rows for y in row[2:]]
    if from_zero:
        ys.append(0.0)
    frame = _Frame([row[0] for row in rows], ys, width, height)
    shares_legend = colours is not None
    colours = colours or {name: f'c{number}' for number, name in enumerate(thinned)}
    parts = frame.axes()
    for name, each in thinned.items():
        means = [(x, mean) for x, mean, _, _ in each]
        marks = [tag('polyline', tag('title', name), points=frame.path(means))]
        if len(each) < len(lines[name]):
            outline = [(row[0], row[2]) for row in each] + [(r[0], r[3]) for r in reversed(each)]
            marks.insert(0, tag('polygon', points=frame.path(outline)))
        for x, y in means if len(means) <= _DOTS_UP_TO else ():
            tip = tag('title', f'{y:.5g} at {x:,.0f}')
            marks.append(tag('circle', tip, cx=frame.x(x), cy=frame.y(y), r=3))
        parts.append(tag('g', *marks, class_=colours[name]))
    image = tag('svg', *parts, viewBox=f'0 0 {width} {height}', role='img', aria_label=title)
    caption = tag('figcaption', tag('b', title), '' if shares_legend else legend(colours))
    return tag('figure', caption, image)
