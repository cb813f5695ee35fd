"""An analysis as text for a terminal."""

from statistics import mean, median

from runner_pkg.analysis.traces.analyze import Analysis, Comparison
from runner_pkg.analysis.traces.breakdown import Breakdown, DeviceTime, Step, Total
from runner_pkg.analysis.traces.changes import Change, Pair
from runner_pkg.analysis.traces.summary import peak_lines
from runner_pkg.analysis.traces.text import align_columns, format_time, printable, shorten
from runner_pkg.analysis.traces.workers import Workers

_TOP_SHOWN = 5
_CHANGES_SHOWN = 8  # of each kind
_NAME_WIDTH = 72


def render(analysis: Analysis) -> str:
    lines = []
    for trace in analysis.traces:
        lines += [*_trace_lines(trace), '']
    lines += [f'Skipped {reason}' for reason in analysis.skipped]
    lines.append('Findings:' if analysis.findings else 'No findings.')
    for finding in analysis.findings:
        lines += finding.lines()
    return '\n'.join(map(printable, lines))


def _trace_lines(trace: Breakdown) -> list[str]:
    lines = [*(f'Warning: {note}' for note in trace.notes), _steps_line(trace.steps)]
    if trace.device:
        lines += _device_lines(trace.device) + trace.use.lines()
    elif not trace.hides_device:
        lines.append('Device: no events (a CPU trace)')
    lines += _top_lines('Top kernels:', trace.top_kernels)
    lines += _top_lines('Of no known kind, and counted as compute:', trace.unknown_kernels)
    lines += _top_lines('Top operators, by CPU time of their own:', trace.top_operators)
    lines += _worker_lines(trace.workers) if trace.workers else []
    lines += [line for peak in trace.memory for line in peak_lines(peak)]
    title = trace.file if trace.rank is None else f'{trace.file} (rank {trace.rank})'
    return [title, *(f'  {line}' for line in lines)]


def _steps_line(steps: list[Step]) -> str:
    if not steps:
        return 'Steps: none are marked'
    times_us = [step.duration_us for step in steps]
    figures = (f'{pick.__name__} {format_time(pick(times_us))}' for pick in (mean, median))
    spread = f'from {format_time(min(times_us))} to {format_time(max(times_us))}'
    return f'Steps: {len(steps)}, {", ".join(figures)}, {spread}'


def _device_lines(device: DeviceTime) -> list[str]:
    parts = {
        'compute': device.compute_us,
        'communication and copies': device.non_compute_us,
        'idle': device.idle_us,
    }
    shares = (f'{time_us / (device.span_us or 1):.1%} {name}' for name, time_us in parts.items())
    lines = [f'Device: {format_time(device.span_us)}, {", ".join(shares)}']
    if device.comm_overlap_pct is not None:
        lines.append(
            f'Communication: {format_time(device.communication_us)}, '
            f'{device.comm_overlap_pct:.1f}% of it overlapped by compute'
        )
    return lines


def _top_lines(title: str, totals: list[Total]) -> list[str]:
    rows = [
        (format_time(total.total_us), f'{total.calls}x', shorten(total.name, _NAME_WIDTH))
        for total in totals[:_TOP_SHOWN]
    ]
    return [title, *align_columns(rows, '>><', indent='  ')] if rows else []


def _worker_lines(workers: Workers) -> list[str]:
    rows = [
        (f'{f.share:.0%}', shorten(f.name, _NAME_WIDTH)) for f in workers.functions[:_TOP_SHOWN]
    ]
    return [f'Loader workers: {describe_workers(workers)}', *align_columns(rows, '><', indent='  ')]


def describe_workers(workers: Workers) -> str:
    return (
        f'{workers.batches} batches took {format_time(workers.batch_us)} each, and kept '
        f'{workers.busy_workers:.1f} workers busy on average.'
    )


def describe_pair(pair: Pair) -> list[str]:
    of_rank = '' if pair.rank is None else f' on rank {pair.rank}'
    times = f'{format_time(pair.old_step_us)} -> {format_time(pair.new_step_us)}'
    lines = [f'Old: {pair.old_file}', f'New: {pair.new_file}', f'Median step{of_rank}: {times}']
    return lines + pair.notes


def render_changes(comparison: Comparison) -> list[str]:
    lines = [line for pair in comparison.compared[:_TOP_SHOWN] for line in describe_pair(pair)]
    if not comparison.changes:
        return [*lines, 'No phase, layer, operator or kernel has changed beyond the noise.']
    for kind in dict.fromkeys(change.kind for change in comparison.changes):
        own = [change for change in comparison.changes if change.kind == kind]
        whole = 'Forward, with children' if kind == 'layer' else 'On the host, in all'
        rows = [
            ('Change', 'Own time', whole, 'Calls', 'Name'),
            *map(_change_cells, own[:_CHANGES_SHOWN]),
        ]
        lines += ['', f'{kind.capitalize()}s, in a step:', *align_columns(rows, '>>>><', '  ')]
        if len(own) > _CHANGES_SHOWN:
            lines.append(f'  and {len(own) - _CHANGES_SHOWN} more, which --json and --html have')
    return lines


def _change_cells(change: Change) -> tuple[str, ...]:
    old, new = change.old, change.new
    return (
        f'{change.change_us / 1e3:+.2f}ms',
        f'{old.own_us / 1e3:.2f} -> {new.own_us / 1e3:.2f}',
        f'{old.total_us / 1e3:.2f} -> {new.total_us / 1e3:.2f}',
        f'{old.calls:g} -> {new.calls:g}',
        shorten(change.name, _NAME_WIDTH),
    )
