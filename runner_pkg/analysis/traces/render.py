"""An analysis as text for a terminal."""

from statistics import mean, median

from runner_pkg.analysis.traces.analyze import Analysis
from runner_pkg.analysis.traces.breakdown import Breakdown, DeviceTime, Step, Total
from runner_pkg.analysis.traces.text import align_columns, format_time, printable, shorten

_TOP_SHOWN = 5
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
