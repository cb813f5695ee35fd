"""Starts the runs of one row, and tells a broken promise from a fault of the tests."""

import pickle
import re
import signal
import tempfile
from functools import cached_property, partial
from pathlib import Path

from tests.conformance import child
from tests.conformance.child import Plan


class Broken(AssertionError):
    """The Runner did not keep a column's promise. Only this counts as an expected failure."""


class Refused(Broken):
    """The Runner raised an InputError or a RunError before its first update."""


class HarnessError(Exception):
    """The row or the harness is at fault, so the cell says nothing about the Runner."""


class Runs:
    """`server_for(device)` gives the fork server of a device."""

    def __init__(self, row, server_for, folder):
        self.row, self._server_for, self._folder = row, server_for, folder
        if row.prepare:
            (prepared := folder / 'prepared').mkdir()
            output = folder / 'prepared.txt'
            if any(server_for('cpu').run([partial(row.prepare, prepared)], output, row.imports)):
                raise HarnessError(output.read_text())

    def new_folder(self):
        return Path(tempfile.mkdtemp(dir=self._folder))

    @cached_property
    def straight(self):
        """The run that never stops, which several columns share."""
        return self.runner()

    def by_hand(self, action='train', **plan):
        return self._run(Plan(action, by_hand=True, **plan), None)

    def runner(self, action='train', work_dir=None, **plan):
        """Rank 0's result; or None for a run that its plan kills."""
        return self._run(Plan(action, **plan), work_dir or self.new_folder())

    def _run(self, plan, work_dir):
        scratch = self.new_folder()
        output = scratch / 'output.txt'
        ranks = range(plan.ranks)
        calls = [partial(child.main, self.row, plan, work_dir, scratch, rank) for rank in ranks]
        statuses = self._server_for(plan.device).run(calls, output, self.row.imports)
        printed = output.read_text()
        print(f'--- {plan}\n{printed}')  # which pytest shows if the cell fails
        if plan.signal and plan.signal.number == signal.SIGKILL and -signal.SIGKILL in statuses:
            return None
        if any(statuses):
            raise HarnessError(f'The exit statuses are {statuses}.\n{printed}')
        results = [pickle.loads((scratch / f'rank{rank}.pickle').read_bytes()) for rank in ranks]
        _check_ending(plan, results)
        results[0].warnings = re.findall(r'(?:WARNING\W+|\wWarning: )(.*)', printed)
        return results[0]


def _check_ending(plan, results):
    # A resume that is refused comes too late: the first start has made updates.
    if all(result.refused for result in results) and not plan.keys.get('resume'):
        raise Refused(f'The Runner refused the job.\n{results[0].error}')
    expected = 128 + plan.signal.number if plan.signal else 0
    for result in results:
        if result.error:
            raise Broken(f'The Runner raised.\n{result.error}')
        if result.exit_status != expected:
            raise Broken(f'The exit status is {result.exit_status}, and should be {expected}.')
