"""The page of one trace, or of the traces in a folder."""

from pathlib import Path
from statistics import median

from runner_pkg.analysis.report.charts import legend
from runner_pkg.analysis.report.findings import card
from runner_pkg.analysis.report.markup import (
    Html,
    document,
    duration,
    heading,
    note,
    number,
    percent,
    section,
    sortable,
    tag,
)
from runner_pkg.analysis.report.trace_sections import (
    COLOURS,
    activity_bar,
    name_cell,
    sections_of,
    time_cell,
)
from runner_pkg.analysis.traces.activity import activities_us
from runner_pkg.analysis.traces.analyze import Analysis, Comparison
from runner_pkg.analysis.traces.breakdown import Breakdown
from runner_pkg.analysis.traces.parts import steps_of
from runner_pkg.analysis.traces.reader import read_trace
from runner_pkg.analysis.traces.render import describe_pair

MAX_ROWS = 500
MAX_DETAILED = 4  # traces
PERFETTO = 'https://ui.perfetto.dev'


def render_page(path: Path, analysis: Analysis, comparison: Comparison | None) -> str:
    name = path.resolve().name
    detailed = _worth_a_look(analysis.traces)
    details: list[Html] = []
    for breakdown in detailed:
        file = Path(breakdown.file)
        sections = sections_of(read_trace(file, origins=True), file.name, MAX_ROWS)
        if details:  # ids must be unique, and links lead to the first trace's sections
            sections = [
                Html(s.replace('<section id="', f'<section id="{len(details)}-')) for s in sections
            ]
        if len(detailed) > 1:
            is_first = {} if details else {'open': ''}
            sections = [tag('details', tag('summary', _title(breakdown)), *sections, **is_first)]
        details += sections
    return document(
        name,
        _heading(name, analysis.traces),
        _changes(comparison) if comparison else '',
        _findings(analysis),
        _ranks(analysis.traces, len(detailed)) if len(analysis.traces) > 1 else '',
        *details,
        _timeline(analysis.traces),
    )


def _title(trace: Breakdown) -> str:
    name = Path(trace.file).name
    return name if trace.rank is None else f'Rank {trace.rank}: {name}'


def _worth_a_look(traces: list[Breakdown]) -> list[Breakdown]:
    """The first, and those that wait least for other ranks: a straggler is among them."""

    def waiting(trace: Breakdown) -> float:
        return (trace.stalls.communication_us or 0) / (trace.stalls.window_us or 1)

    chosen = [traces[0], *sorted(reversed(traces[1:]), key=waiting)][:MAX_DETAILED]
    return [trace for trace in traces if any(trace is other for other in chosen)]


def _heading(name: str, traces: list[Breakdown]) -> Html:
    first = traces[0]
    times_s = [step.duration_us / 1e6 for step in first.steps]
    figures = {
        'Steps': f'{len(times_s):,}' if times_s else 'not marked',
        'Median step': duration(median(times_s)) if times_s else 'not marked',
        'Device computes': 'no kernels' if first.use.busy is None else percent(first.use.busy),
    }
    if len(traces) > 1:
        figures['Traces'] = f'{len(traces):,}'
    if first.world_size and first.world_size > 1:
        figures['Ranks'] = f'{len({trace.rank for trace in traces}):,} of {first.world_size:,}'
    return heading(figures, name)


def _findings(analysis: Analysis) -> Html:
    cards = [card(finding) for finding in analysis.findings]
    cards = cards or [tag('article', tag('h3', 'No findings.'), class_='healthy')]
    first = analysis.traces[0]
    notes = [line.strip() for line in first.use.lines()]
    notes += [f'Of no known kind, and counted as compute: {k.name}' for k in first.unknown_kernels]
    notes += [f'{Path(t.file).name}: {text}' for t in analysis.traces for text in t.notes]
    notes += [f'Skipped {reason}' for reason in analysis.skipped]
    return section('Findings', *cards, *map(note, notes))


def _changes(comparison: Comparison) -> Html:
    notes = [
        note(line) for pair in comparison.compared[:MAX_DETAILED] for line in describe_pair(pair)
    ]
    if not comparison.changes:
        return section('Changes', tag('p', 'Nothing has changed beyond the noise.'), *notes)
    rows = []
    for change in comparison.changes[:MAX_ROWS]:
        old, new, sign = change.old, change.new, '−' if change.change_us < 0 else '+'
        rows.append(
            [name_cell(change.name), change.kind]
            + [number(change.change_us, sign + duration(abs(change.change_us) / 1e6))]
            + [time_cell(us) for us in (old.own_us, new.own_us, old.total_us, new.total_us)]
            + [number(new.calls - old.calls, f'{old.calls:g} → {new.calls:g}')]
        )
    times = 'Own, old', 'Own, new', 'In all, old', 'In all, new'
    return section(
        'Changes', sortable(('In a step', 'Kind', 'Change', *times, 'Calls'), rows), *notes
    )


def _ranks(traces: list[Breakdown], detailed: int) -> Html:
    means_us = []
    for breakdown in traces:
        trace = read_trace(Path(breakdown.file))
        by_step = activities_us(trace, steps_of(trace))
        means_us.append({name: float(times_us.mean()) for name, times_us in by_step.items()})
    longest_us = max(sum(times_us.values()) for times_us in means_us)
    rows = []
    for breakdown, times_us in zip(traces, means_us, strict=True):
        steps, stalls = max(len(breakdown.steps), 1), breakdown.stalls
        overlap = breakdown.device and breakdown.device.comm_overlap_pct
        rows.append(
            [_title(breakdown), activity_bar(times_us, longest_us)]
            + [time_cell(sum(times_us.values())), time_cell(stalls.data_us / steps)]
            + [time_cell((stalls.communication_us or 0) / steps)]
            + [number(overlap, f'{overlap:.1f}%') if isinstance(overlap, float) else '']
        )
    titles = 'Trace', '', 'Step', 'Waits for data', 'Waits in collectives', 'Overlapped'
    keys = legend({name: COLOURS[name] for times_us in means_us for name in times_us})
    remark = 'Means for a step. The rank that waits least in collectives is the last to arrive.'
    if detailed < len(traces):
        remark += f' {detailed} traces follow in detail. Give `analyze` any other as its PATH.'
    return section('Ranks', sortable(titles, rows), keys, note(remark))


def _timeline(traces: list[Breakdown]) -> Html:
    link = tag('a', 'Perfetto', href=PERFETTO, rel='noreferrer', target='_blank')
    parts = [tag('p', 'Open ', link, ', and drop this file on it:'), tag('pre', traces[0].file)]
    if len({trace.rank for trace in traces}) > 1:
        parts.append(note('For all ranks on one clock: runner-pkg analyze FOLDER --merge FILE'))
    return section('Timeline', *parts)
