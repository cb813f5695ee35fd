"""torch's operator table, built from an exported trace: `key_averages()` is far slower."""

from collections.abc import Callable
from operator import attrgetter
from pathlib import Path

from runner_pkg.analysis.traces.kinds import HOST
from runner_pkg.analysis.traces.memory import Peak, memory_usage
from runner_pkg.analysis.traces.operators import Operator, host_operators, kernels, stray_memory
from runner_pkg.analysis.traces.reader import read_trace
from runner_pkg.analysis.traces.text import (
    align_columns,
    format_size,
    format_table,
    format_time,
    shorten,
)
from runner_pkg.analysis.traces.trace import Memory, Trace
from runner_pkg.errors import InputError, suggest

_Measure = Callable[[Operator], float]
_Column = tuple[str, Callable[[Operator], str]]

_MAX_SHAPES_WIDTH = 80
_TOP_ALLOCATORS = 5
_TOP_TENSORS = 8


def _measures(word: str, side: str) -> dict[str, _Measure]:
    total = attrgetter(f'{side}_us')
    return {
        f'{word}_time': lambda row: total(row) / row.calls,
        f'{word}_time_total': total,
        f'self_{word}_time_total': attrgetter(f'self_{side}_us'),
        f'{word}_memory_usage': attrgetter(f'{side}_memory_bytes'),
        f'self_{word}_memory_usage': attrgetter(f'self_{side}_memory_bytes'),
    }


_MEASURES: dict[str, _Measure] = {'count': attrgetter('calls'), **_measures('cpu', 'cpu')}
for _word in ('device', 'cuda', 'xpu', 'privateuse1'):
    _MEASURES.update(_measures(_word, 'device'))

# The device's own time where the trace has kernels, and else the host's.
BUSIEST = 'self_time_total'
SORT_KEYS: frozenset[str] = frozenset([*_MEASURES, BUSIEST])


def operator_rows(trace: Trace) -> list[Operator]:
    """The rows of `key_averages()`, for a trace that was read with its details."""
    on_host = trace.of_kind(*HOST)
    return host_operators(trace, on_host) + kernels(trace) + stray_memory(trace, on_host)


def summarize(
    path: str | Path,
    *,
    sort_by: str | None = None,
    row_limit: int = 100,
    max_name_column_width: int = 55,
    header: str | None = None,
    top_level_events_only: bool = False,
    group_by_input_shape: bool = False,
) -> str:
    """Build the table of torch's `key_averages().table()` from a trace file.

    Args:
        path: An exported trace.
        sort_by: One of torch's keys, or 'self_time_total': the device's time if there are kernels,
            and else the host's.
        row_limit: The most rows. With -1 it shows all.
        max_name_column_width, header, top_level_events_only, group_by_input_shape: As in torch.
    """
    if sort_by is not None and sort_by not in SORT_KEYS:
        raise InputError(f'Cannot sort by {sort_by!r}.{suggest(sort_by, SORT_KEYS)}')
    trace = read_trace(Path(path), details=True, shapes=group_by_input_shape)
    rows = operator_rows(trace)
    cpu_us = sum(row.self_cpu_us for row in rows)
    device_us = sum(row.device_us for row in rows if row.is_kernel)

    columns: list[_Column] = [('Name', lambda row: shorten(row.name, max_name_column_width))]
    columns += _time_columns(cpu_us, device_us) + _memory_columns(trace.memory)
    columns.append(('# of Calls', lambda row: str(row.calls)))
    if group_by_input_shape:
        columns.append(('Input Shapes', lambda row: shorten(row.input_shapes, _MAX_SHAPES_WIDTH)))

    shown = [row for row in rows if row.is_top_level or not top_level_events_only]
    if sort_by == BUSIEST:
        sort_by = 'self_device_time_total' if device_us else 'self_cpu_time_total'
    if sort_by is not None:
        shown.sort(key=_MEASURES[sort_by], reverse=True)
    if row_limit >= 0:
        shown = shown[:row_limit]
    lines = [header] if header else []
    lines += format_table(
        [title for title, _ in columns], [[cell(row) for _, cell in columns] for row in shown]
    )
    lines += trace.notes
    lines.append(f'Self CPU time total: {format_time(cpu_us)}')
    if device_us:
        lines.append(f'Self device time total: {format_time(device_us)}')
    if trace.tensors:
        usages = memory_usage(read_trace(Path(path), origins=True))
        lines += [line for usage in usages for line in peak_lines(usage.peak)]
    lines += _memory_lines(trace, rows, max_name_column_width)
    return '\n'.join(lines) + '\n'


def _percent(part: float, whole: float) -> str:
    return f'{part / whole if whole else 0:.2%}'


def _time_columns(cpu_us: float, device_us: float) -> list[_Column]:
    columns: list[_Column] = [
        ('Self CPU %', lambda row: _percent(row.self_cpu_us, cpu_us)),
        ('Self CPU', lambda row: format_time(row.self_cpu_us)),
        ('CPU total %', lambda row: _percent(row.cpu_us, cpu_us)),
        ('CPU total', lambda row: format_time(row.cpu_us)),
        ('CPU time avg', lambda row: format_time(row.cpu_us / row.calls)),
    ]
    if device_us:
        columns += [
            ('Self Device', lambda row: format_time(row.self_device_us)),
            ('Self Device %', lambda row: _percent(row.self_device_us, device_us)),
            ('Device total', lambda row: format_time(row.device_us)),
            ('Device time avg', lambda row: format_time(row.device_us / row.calls)),
        ]
    return columns


def _memory_columns(memory: Memory) -> list[_Column]:
    columns: list[_Column] = []
    if len(memory.time_ns):
        columns += [
            ('CPU Mem', lambda row: format_size(row.cpu_memory_bytes)),
            ('Self CPU Mem', lambda row: format_size(row.self_cpu_memory_bytes)),
        ]
    if memory.on_device.any():
        columns += [
            ('Device Mem', lambda row: format_size(row.device_memory_bytes)),
            ('Self Device Mem', lambda row: format_size(row.self_device_memory_bytes)),
        ]
    return columns


def peak_lines(peak: Peak) -> list[str]:
    roles = ', '.join(f'{role} {format_size(size)}' for role, size in peak.by_role.items() if size)
    rows = [
        (format_size(group.size_bytes), f'{group.count}x', group.role)
        + tuple(shorten(text, 50) for text in (group.layer, group.operator, group.line))
        for group in peak.tensors[:_TOP_TENSORS]
    ]
    return [
        f'Peak memory ({peak.device}): {format_size(peak.size_bytes)}, in {peak.step}: {roles}',
        'The largest tensors alive then:',
        *align_columns(rows, '>><<<<', indent='  '),
    ]


def _memory_lines(trace: Trace, rows: list[Operator], name_width: int) -> list[str]:
    lines, memory = [], trace.memory
    for place, counted in (('CPU', ~memory.on_device), ('device', memory.on_device)):
        if not counted.any():
            continue
        # Old traces lack the allocator's own total, so the running sum stands in for it.
        peak = max(memory.allocated_bytes[counted].max(), memory.size_bytes[counted].cumsum().max())
        if not trace.tensors:
            lines.append(f'Peak memory ({place}): {format_size(max(int(peak), 0))}')
        size = attrgetter(f'self_{place.lower()}_memory_bytes')
        largest = sorted((row for row in rows if size(row) > 0), key=size, reverse=True)
        if largest:
            lines.append('Operators that allocate most:')
        cells = [
            (format_size(size(row)), shorten(row.name, name_width))
            for row in largest[:_TOP_ALLOCATORS]
        ]
        lines += align_columns(cells, '><', indent='  ')
    return lines
