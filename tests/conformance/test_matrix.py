"""Every column on every row. See README.md."""

import itertools
from contextlib import ExitStack, closing
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec

import pytest

from tests.conformance import columns
from tests.conformance.expectations import CANNOT_BE_DONE, FAILS_TODAY, REFUSED, RESUMES
from tests.conformance.forking import LIBRARIES, ForkServer
from tests.conformance.rows import ROWS
from tests.conformance.rows.loaders import LIBRARY_ROWS
from tests.conformance.runs import Broken, Refused, Runs
from tests.device.tools import DEVICE
from tests.manual import DOCS

COLUMNS = {column.__name__: column for column in (*columns.QUICK, *columns.SLOW)}


def cell(row, column):
    marks = []
    if ROWS[row].slow or COLUMNS[column] in columns.SLOW:
        marks.append(pytest.mark.slow)
    for library in {name.partition('.')[0] for name in ROWS[row].imports}:
        if not (find_spec(library) or PathFinder.find_spec(library, LIBRARIES)):
            marks.append(pytest.mark.skip(reason=f'needs {library}'))
    if DEVICE == 'cuda' and ('two_ranks' in column or column in ('device', 'probes')):
        marks.append(pytest.mark.skip(reason='it runs on the CPU or on the simulated device'))
    if reason := CANNOT_BE_DONE.get((row, column)):
        marks.append(pytest.mark.skip(reason=f'cannot be done: {reason}'))
    if reason := FAILS_TODAY.get((row, column)):
        marks.append(pytest.mark.xfail(reason=reason, raises=Broken, strict=True))
    return pytest.param(row, column, marks=marks)


@pytest.fixture(scope='session')
def runs_of(tmp_path_factory):
    """Gives a row's `Runs`: the same for all its columns, which share the straight run."""
    with ExitStack() as servers:

        @cache
        def server_for(device):
            imports = ['tests.device.sim'] if device == 'sim' else []
            return servers.enter_context(closing(ForkServer(imports)))

        yield cache(lambda row: Runs(ROWS[row], server_for, tmp_path_factory.mktemp(row)))


@pytest.mark.parametrize(('row', 'column'), [cell(row, name) for row in ROWS for name in COLUMNS])
def test_cell(runs_of, row, column):
    if (row, column) not in REFUSED:
        COLUMNS[column](runs_of(row))
        return
    try:
        COLUMNS[column](runs_of(row))
    except Refused:
        return
    raise Broken(f'It should be refused: {REFUSED[row, column]}')


def test_the_expectations_name_cells_that_exist():
    cells = {(row, column) for row in ROWS for column in COLUMNS}
    assert {*CANNOT_BE_DONE, *REFUSED, *FAILS_TODAY} <= cells
    assert not CANNOT_BE_DONE.keys() & {*REFUSED, *FAILS_TODAY}


def table_of_loaders():
    groups = (
        ['train', 'accumulate', 'device'],
        [column for column in RESUMES if 'two_ranks' not in column],
        ['two_ranks', 'sigkill_on_two_ranks', 'evaluate_on_two_ranks'],
        ['going_back'],
    )
    exceptions = {*CANNOT_BE_DONE, *REFUSED, *FAILS_TODAY}
    for kind, title in LIBRARY_ROWS.items():
        names = [name for name, row in ROWS.items() if issubclass(row, kind)]
        missed = (exceptions & set(itertools.product(names, group)) for group in groups)
        yield f'| {title} | {" | ".join("No" if cells else "Yes" for cells in missed)} |'


def test_the_manuals_table_of_loaders_is_the_matrix():
    assert '\n'.join(table_of_loaders()) + '\n\n' in (DOCS / 'reference/data.md').read_text()
