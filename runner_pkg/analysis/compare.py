"""What changed between two runs, and whether the change in time is more than noise."""

import math
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from statistics import stdev
from typing import Any

from runner_pkg.analysis.diagnosis import label, phases_of
from runner_pkg.analysis.many.rows import Row, Score, metric_names, row_of
from runner_pkg.analysis.many.search import FoundRun, Start, find_runs
from runner_pkg.analysis.many.table import number
from runner_pkg.analysis.noise import STUDENT_T
from runner_pkg.analysis.run import Run
from runner_pkg.analysis.timeline import Sample
from runner_pkg.analysis.traces.text import format_table, shorten
from runner_pkg.config.diff import differences
from runner_pkg.errors import InputError

FORMAT = 1
# Two runs of one config differ by more than either varies within itself.
NOISE_FLOOR = 0.02
_MAX_STRETCHES = 8
_NOT_SAMPLED = ('validation', 'checkpoint', 'loader_start')
_SHOWN_SHARE = 0.001


@dataclass(frozen=True)
class Pace:
    """Rank 0's seconds for a step, after the first. A margin is half a 95% interval."""

    run: Run
    phases: dict[str, float]
    step_margin_s: float | None
    data_margin_s: float | None
    rest_margin_s: float | None

    @classmethod
    def of(cls, run: Run) -> 'Pace':
        first = run.ranks[0]
        spent = {n: s for n, s in phases_of(first, steady=True).items() if s and n != 'startup'}
        if first.steps < 2 or not spent:
            raise InputError(f'{run.folder}: the run has too few steps to compare.')
        stretches = _stretches(first.series)
        return cls(
            run,
            {name: seconds / (first.steps - 1) for name, seconds in spent.items()},
            _margin([step for step, _ in stretches]),
            _margin([data for _, data in stretches]),
            _margin([step - data for step, data in stretches]),
        )

    def total(self) -> tuple[float, float | None]:
        """What happens between steps is taken to vary as much, for its size, as the steps do."""
        total_s = sum(self.phases.values())
        step_s = total_s - sum(self.phases.get(name, 0.0) for name in _NOT_SAMPLED)
        if self.step_margin_s is None or step_s <= 0:
            return total_s, None
        return total_s, self.step_margin_s * total_s / step_s

    def phase(self, name: str) -> tuple[float | None, float | None]:
        """Only data wait is sampled alone. The other phases of a step share one margin."""
        margin_s = self.data_margin_s if name == 'data_wait' else self.rest_margin_s
        return self.phases.get(name), None if name in _NOT_SAMPLED else margin_s


def _stretches(series: list[Sample]) -> list[tuple[float, float]]:
    """Mean step and data wait in a few long stretches. Close samples are too alike to count."""
    count = min(_MAX_STRETCHES, len(series) - 1)
    edges = [series[n * (len(series) - 1) // count] for n in range(count + 1)] if count > 0 else []
    return [
        ((b.step_s - a.step_s) / steps, (b.data_s - a.data_s) / steps)
        for a, b in pairwise(edges)
        if (steps := b.steps - a.steps) > 0
    ]


def _margin(means: list[float]) -> float | None:
    count = len(means)
    return STUDENT_T[count - 1] * stdev(means) / math.sqrt(count) if count >= 3 else None


@dataclass(frozen=True)
class Change:
    """Seconds for a step. None is a phase that did not run, or a noise that is not known."""

    name: str
    a_s: float | None
    b_s: float | None
    change: float | None
    noise_s: float | None
    beyond_noise: bool | None

    @classmethod
    def between(
        cls, name: str, a: tuple[float | None, float | None], b: tuple[float | None, float | None]
    ) -> 'Change':
        (a_s, a_margin), (b_s, b_margin) = a, b
        change = b_s / a_s - 1 if a_s and b_s else None
        if a_margin is None or b_margin is None:
            return cls(name, a_s, b_s, change, None, None)
        noise_s = max(math.hypot(a_margin, b_margin), NOISE_FLOOR * (a_s or 0))
        return cls(name, a_s, b_s, change, noise_s, abs((b_s or 0) - (a_s or 0)) > noise_s)

    @property
    def verdict(self) -> str:
        if not self.beyond_noise:
            return 'noise not measured' if self.beyond_noise is None else 'within noise'
        return 'slower' if (self.b_s or 0) > (self.a_s or 0) else 'faster'

    def cells(self) -> list[str]:
        times = ('did not run' if s is None else f'{s * 1e3:.3f}' for s in (self.a_s, self.b_s))
        change = '' if self.change is None else f'{self.change:+.1%}'
        noise = '' if self.noise_s is None else f'{self.noise_s * 1e3:.3f}'
        return [shorten(label(self.name), 40), *times, change, noise, self.verdict]


@dataclass(frozen=True)
class MetricPair:
    """None is a metric that the run lacks."""

    name: str
    a: Score | None
    b: Score | None

    def rows(self) -> list[list[str]]:
        name, sides = shorten(self.name, 40), {'A': self.a, 'B': self.b}
        lasts = {side: score.last for side, score in sides.items() if score}
        bests = {side: score.best for side, score in sides.items() if score and score.rule}
        pairs = {f'{name}, last': lasts, f'{name}, best': bests} if bests else {name: lasts}
        return [[title, *_side_by_side(values)] for title, values in pairs.items()]


def _side_by_side(values: dict[str, float | None]) -> list[str]:
    a, b = values.get('A'), values.get('B')
    change = '' if a is None or b is None else f'{b - a:+.4g}'
    return [*(number(values[side]) if side in values else '' for side in 'AB'), change]


def _row_for(run: Run) -> Row:
    """Its row as `runs` lists it, which has the later tests if it is the run's newest start."""
    home = run.folder.resolve()
    try:
        others = find_runs([home.parent], depth=0)
    except InputError:
        others = []
    found = (each for each in others if each.last.folder == home)
    return row_of(next(found, FoundRun(home.name, Start(home))))


@dataclass(frozen=True)
class Comparison:
    """`config` is None when a run has no record of its config."""

    a: str
    b: str
    config: list[dict[str, str | None]] | None
    total: Change
    phases: list[Change]
    notes: list[str]
    metrics: list[MetricPair] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {'format': FORMAT, **asdict(self)}

    def lines(self) -> list[str]:
        lines = [f'A: {self.a}', f'B: {self.b}']
        if self.config is None:
            lines.append('Config: not known, since a run has no readable run.json.')
        else:
            lines.append('Config:' if self.config else 'Config: the same.')
        for each in self.config or ():
            lines.append(
                f'  {each["key"]}: {each["a"] or "unset":.80} -> {each["b"] or "unset":.80}'
            )
        least_s = _SHOWN_SHARE * min(self.total.a_s or 0, self.total.b_s or 0)
        shown = [each for each in self.phases if max(each.a_s or 0, each.b_s or 0) >= least_s]
        titles = ('ms per step', 'A', 'B', 'Change', 'Noise', 'B is')
        lines += format_table(titles, [c.cells() for c in (*shown, self.total)])
        if rows := [row for each in self.metrics for row in each.rows()]:
            lines += format_table(('Metric', 'A', 'B', 'B - A'), rows)[1:]
        return lines + self.notes


def compare(a: Pace, b: Pace) -> Comparison:
    texts = [pace.run.info and pace.run.info.config for pace in (a, b)]
    config = None
    if all(isinstance(text, str) for text in texts):
        settings = (Start(pace.run.folder).settings for pace in (a, b))
        config = [{'key': key, 'a': old, 'b': new} for key, old, new in differences(*settings)]
    names = {**a.phases, **b.phases}
    phases = [Change.between(name, a.phase(name), b.phase(name)) for name in names]
    phases.sort(key=lambda each: -max(each.a_s or 0, each.b_s or 0))
    first_a, first_b = a.run.ranks[0], b.run.ranks[0]
    setups = {
        'clock': (first_a.clock, first_b.clock),
        'device': (first_a.device, first_b.device),
        'world size': (first_a.world_size, first_b.world_size),
    }
    notes = [
        f'The {what} differs: {x} in A, {y} in B.' for what, (x, y) in setups.items() if x != y
    ]
    if any(each['key'] == 'train_dataloader.batch_size' for each in config or ()):
        notes.append('The batch size differs, so a step is not the same work in both.')
    if any(" object>'" in (text or '') for text in texts):
        notes.append('The configs hold Python objects, which may differ in more than is shown.')
    total = Change.between('total', a.total(), b.total())
    row_a, row_b = _row_for(a.run), _row_for(b.run)
    metrics = [
        MetricPair(name, row_a.metrics.get(name), row_b.metrics.get(name))
        for name in metric_names([row_a, row_b])
    ]
    if metrics and row_a.steps != row_b.steps:
        notes.append(f'The metrics are after {row_a.steps:,} steps in A, and {row_b.steps:,} in B.')
    return Comparison(str(a.run.folder), str(b.run.folder), config, total, phases, notes, metrics)
