"""The busiest operators in a run's newest trace."""

from pathlib import Path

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
from runner_pkg.analysis.traces.text import shorten
from runner_pkg.errors import InputError
from runner_pkg.files import PRIVATE_DIR

MAX_ROWS = 12
LAST_PROFILE = Path(PRIVATE_DIR, 'last_profile.gz')
_SUFFIXES = ('.pt.trace.json', '.pt.trace.json.gz')


def operators(folder: Path, *, script: bool) -> Html:
    """A profile whose trace was not kept in the run's folder has left a private copy."""
    found = (path for path in folder.rglob('*.pt.trace.json*') if path.name.endswith(_SUFFIXES))
    newest = max(filter(Path.is_file, found), key=lambda p: (p.stat().st_mtime, p), default=None)
    if newest is None and (folder / LAST_PROFILE).is_file():
        newest = folder / LAST_PROFILE
    if newest is None:
        advice = '' if script else ' Add ProfilerHook to record one.'
        return section('Operators', note(f'Not measured: the run has no trace.{advice}'))
    try:
        return section('Operators', *_tables(newest))
    except InputError as error:
        reason = str(error).replace(str(newest), newest.name)
        return section('Operators', note(f'Not measured: {reason}'))


def _tables(path: Path) -> list[Html]:
    # These load numpy, which a run with no trace should not wait for.
    from runner_pkg.analysis.traces.kinds import Kind
    from runner_pkg.analysis.traces.operators import host_operators, kernels
    from runner_pkg.analysis.traces.reader import read_trace

    trace = read_trace(path, details=True)
    groups = {
        'Operator, on the host': host_operators(trace, trace.of_kind(Kind.OPERATOR)),
        'Kernel, on the device': kernels(trace),
    }
    parts = []
    for title, group in groups.items():
        own = [(row.device_us if row.is_kernel else row.self_cpu_us, row) for row in group]
        own.sort(key=lambda pair: -pair[0])
        total_us = sum(time_us for time_us, _ in own)
        if total_us <= 0:
            continue
        rows = (
            [
                tag('code', shorten(row.name, 70)),
                bar((time_us / own[0][0], 'c2', '')),
                percent(time_us / total_us),
                duration(time_us / 1e6),
                f'{row.calls:,}',
            ]
            for time_us, row in own[:MAX_ROWS]
        )
        parts.append(table((title, '', 'Share', 'Own time', 'Calls'), rows))
    return [*parts, note(' '.join([f'From {path.name}.', *trace.notes]))]
