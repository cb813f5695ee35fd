"""Summarizes the tables that torch_npu writes for a profiled window."""

import csv
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from runner_pkg.analysis.traces.text import align_columns

STEP_TABLE = 'step_trace_time.csv'
KERNEL_TABLE = 'kernel_details.csv'
# These three do not overlap, and together they make up a step on the device.
_STEP_PARTS = ('Computing', 'Communication(Not Overlapped)', 'Free')
_KERNEL_ROWS = 10


def summarize(folder: Path) -> str:
    """The summary of whichever of the two tables `folder` holds."""
    lines = []
    if (folder / STEP_TABLE).is_file():
        lines += _steps(folder / STEP_TABLE)
    if (folder / KERNEL_TABLE).is_file():
        lines += _kernels(folder / KERNEL_TABLE)
    return '\n'.join(lines)


def _rows(path: Path) -> Iterator[dict[str, str]]:
    with path.open(newline='', encoding='utf-8-sig') as file:
        yield from csv.DictReader(file)


def _milliseconds(cell_us: str | None) -> float:
    """A cell can be empty or N/A, and can end in a tab that keeps spreadsheets from rounding."""
    try:
        value = float(cell_us or 0)
    except ValueError:
        return 0.0
    return value / 1000 if math.isfinite(value) else 0.0


def _steps(path: Path) -> list[str]:
    rows = list(_rows(path))
    totals_ms = {part: sum(_milliseconds(row[part]) for row in rows) for part in _STEP_PARTS}
    total_ms = sum(totals_ms.values())
    if not total_ms:
        return [f'{STEP_TABLE} holds no device time.']
    steps = len({row['Step'] for row in rows})
    cells = [
        (part, f'{part_ms / len(rows):.3f} ms', f'{part_ms / total_ms:.1%}')
        for part, part_ms in totals_ms.items()
    ]
    title = f'Device time for a step, the mean of {steps}:'
    return [title, *align_columns(cells, '<>>', indent='  ')]


def _kernels(path: Path) -> list[str]:
    totals_ms: defaultdict[str, float] = defaultdict(float)
    calls: Counter[str] = Counter()
    for row in _rows(path):
        # Level0 does not record a kernel's type.
        kind = row['Name'] if row.get('Type') in (None, '', 'N/A') else row['Type']
        totals_ms[kind] += _milliseconds(row['Duration(us)'])
        calls[kind] += 1
    total_ms = sum(totals_ms.values())
    if not total_ms:
        return [f'{KERNEL_TABLE} holds no kernel time.']
    slowest = sorted(totals_ms.items(), key=lambda item: -item[1])[:_KERNEL_ROWS]
    cells = [
        (kind[:31], f'{kind_ms:.3f} ms', f'{kind_ms / total_ms:.1%}', f'{calls[kind]} calls')
        for kind, kind_ms in slowest
    ]
    return ['Kernels by total time:', *align_columns(cells, '<>>>', indent='  ')]
