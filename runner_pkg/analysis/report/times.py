"""The sections on time: by phase, over the run, by layer and by rank."""

from statistics import median_low

from runner_pkg.analysis.diagnosis import Diagnosis, label
from runner_pkg.analysis.evidence import WAITING, own_work
from runner_pkg.analysis.report.charts import Point, chart, legend
from runner_pkg.analysis.report.markup import (
    Html,
    bar,
    duration,
    note,
    percent,
    section,
    table,
    tag,
)
from runner_pkg.analysis.run import Run
from runner_pkg.analysis.timeline import RankTimeline
from runner_pkg.analysis.trends import data_waits, step_times
from runner_pkg.timer import HOOK

MAX_LAYERS = 10
MAX_RANK_BARS = 8
_SMALL_HOOK = 0.001
_COLOURS = {
    'forward': 'c0',
    'forward+backward': 'c0',
    'data_wait': 'c1',
    'loader_start': 'c1',
    'to_device': 'c1',
    'backward': 'c2',
    'optimizer': 'c3',
    'validation': 'c4',
    'checkpoint': 'c4',
    WAITING: 'c6',
}


def _colour(phase: str) -> str:
    return _COLOURS.get(phase, 'c5' if phase.startswith(HOOK) else 'c7')


def phases(found: Diagnosis) -> Html:
    title = 'Where the time went'
    if not found.steps or not found.train_s:
        return section(title, note('Not measured: no step has run outside a profiler.'))
    spent = {name: s for name, s in found.phases.items() if s and name != 'startup'}
    small = [n for n in spent if n.startswith(HOOK) and spent[n] < _SMALL_HOOK * found.train_s]
    if len(small) > 1:
        spent[f'{HOOK}{len(small)} light hooks'] = sum(spent.pop(name) for name in small)
    rows = [
        [
            label(name),
            bar((seconds / found.train_s, _colour(name), '')),
            percent(seconds / found.train_s),
            duration(seconds),
            duration(seconds / found.steps),
        ]
        for name, seconds in sorted(spent.items(), key=lambda item: -item[1])
    ]
    notes = [f'Rank 0, on the {found.clock} clock.']
    if found.profiled_steps:
        notes.append(f'{found.profiled_steps:,} profiled steps are left out.')
    absent = [label(name) for name, seconds in found.phases.items() if seconds is None]
    if absent:
        notes.append(f'Did not run, or not measured apart: {", ".join(absent)}.')
    if found.not_measured:
        notes.append(f'Not measured: {"; ".join(found.not_measured)}.')
    titles = ('Phase', '', 'Share', 'Total', 'Per step')
    return section(title, table(titles, rows), note(' '.join(notes)))


def over_the_run(run: Run) -> Html:
    series = run.ranks[0].series
    steps = step_times(series)
    if not steps:
        return section('Step time', note('Not measured: the run has too few steps.'))
    times = {'whole step': steps, 'data wait': data_waits(series)}
    times_ms = {name: [(x, 1e3 * y) for x, y in points] for name, points in times.items()}
    memory: dict[str, list[Point]] = {'main process': [(row.iter, row.memory_mb) for row in series]}
    if any(row.device_memory_mb for row in series):
        memory['device'] = [(row.iter, row.device_memory_mb) for row in series]
    charts = chart('Time for a step, ms', times_ms, from_zero=True), chart('Memory, MB', memory)
    return section(
        'Step time',
        tag('div', *charts, class_='grid'),
        note('By step, on the host clock, without validation, checkpoints and loader start.'),
    )


def layers(found: Diagnosis) -> Html:
    shown = found.modules[:MAX_LAYERS]
    if not shown:
        return section('Layers', note('Not measured in this run.'))
    most = shown[0].step_s or 1
    rows = (
        [
            tag('code', each.title),
            bar((each.step_s / most, 'c0', '')),
            percent(each.share),
            duration(each.step_s),
        ]
        for each in shown
    )
    return section(
        'Layers',
        table(('Layer', '', 'Share of the run', 'Per probed step'), rows),
        note('Time of their own, without their children. They are hot spots, not findings.'),
    )


def _per_step(timeline: RankTimeline) -> dict[str, float]:
    steps = timeline.steps - 1
    return {name: s / steps for name, s in timeline.steady.items()} if steps > 0 else {}


def _spread(by_rank: dict[int, dict[str, float]]) -> Html:
    rows = []
    for name in dict.fromkeys(name for each in by_rank.values() for name in each):
        ran = {rank: each[name] for rank, each in by_rank.items() if name in each}
        slowest = max(ran, key=ran.__getitem__)
        figures = min(ran.values()), median_low(ran.values()), ran[slowest]
        rows.append((ran[slowest], [label(name), *map(duration, figures), f'rank {slowest}']))
    largest = [row for _, row in sorted(rows, reverse=True)[:8]]
    return table(('Per step', 'Least', 'Median', 'Most', 'Most on'), largest)


def ranks(run: Run) -> Html:
    by_rank = {each.rank: spent for each in run.ranks if (spent := _per_step(each))}
    if len(by_rank) < 2:
        alone = run.ranks[0].world_size == 1
        return section('Ranks', note('One process.' if alone else 'Not measured on other ranks.'))
    # Ranks move in step, so their totals are alike. What differs is how long each one waits.
    work = {rank: sum(own_work(spent).values()) for rank, spent in by_rank.items()}
    parts, shown = [], list(by_rank)
    if len(shown) > MAX_RANK_BARS:
        order = sorted(work, key=lambda rank: -work[rank])
        shown = [*order[: MAX_RANK_BARS - 2], order[len(order) // 2], order[-1]]
        lines = {'own work': [(rank, 1e3 * seconds) for rank, seconds in work.items()]}
        parts.append(chart('Time for a step by rank, ms', lines, wide=True, from_zero=True))
        parts.append(note(f'The busiest of {len(order):,} ranks, the median and the least busy:'))
    longest = max(sum(by_rank[rank].values()) for rank in shown) or 1
    rows, names = [], dict[str, str]()
    for rank in shown:
        own = sorted(by_rank[rank].items(), key=lambda item: _colour(item[0]))
        names.update({label(name): _colour(name) for name, s in own if s > longest / 100})
        pieces = ((s / longest, _colour(name), f'{label(name)} {duration(s)}') for name, s in own)
        rows.append([f'rank {rank}', bar(*pieces), duration(work[rank])])
    bars = table(('Rank', '', 'Own work per step'), rows)
    return section('Ranks', *parts, bars, legend(names), _spread(by_rank))
