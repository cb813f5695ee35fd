"""The part of a run's page that comes from its newest trace."""

from pathlib import Path

from runner_pkg.analysis.report.markup import Html, note, section
from runner_pkg.errors import InputError
from runner_pkg.files import PRIVATE_DIR

LAST_PROFILE = Path(PRIVATE_DIR, 'last_profile.gz')
MAX_ROWS = 50
_SUFFIXES = ('.pt.trace.json', '.pt.trace.json.gz')


def trace_sections(folder: Path, *, script: bool) -> list[Html]:
    """A profile whose trace was not kept in the run's folder has left a private copy."""
    found = (path for path in folder.rglob('*.pt.trace.json*') if path.name.endswith(_SUFFIXES))
    newest = max(filter(Path.is_file, found), key=lambda p: (p.stat().st_mtime, p), default=None)
    if newest is None and (folder / LAST_PROFILE).is_file():
        newest = folder / LAST_PROFILE
    if newest is None:
        advice = '' if script else ' Add ProfilerHook to record one.'
        return [section('Operators', note(f'Not measured: the run has no trace.{advice}'))]
    # These load numpy, which a run with no trace should not wait for.
    from runner_pkg.analysis.report.trace_sections import sections_of
    from runner_pkg.analysis.traces.reader import read_trace

    try:
        trace = read_trace(newest, origins=True)
    except InputError as error:
        reason = str(error).replace(str(newest), newest.name)
        return [section('Operators', note(f'Not measured: {reason}'))]
    return sections_of(trace, newest.name, MAX_ROWS)
