import math
import re

import pytest

from runner_pkg.errors import ConfigError
from runner_pkg.hooks import PrintReportHook

ENTRIES = ['epoch', 'iter', 'loss', 'train/lr', 'accuracy/top1']
HOOK = dict(type='PrintReportHook', entries=ENTRIES)
ROW = r' +\d[-\d.e ]+'


def table(run):
    rows = [line.split() for line in run.lines if re.fullmatch(ROW, line)]
    return [[math.nan if cell == '-' else float(cell) for cell in row] for row in rows]


def expected_row(run, epoch, first, last):
    accuracy = run.metrics.get(last, {}).get('accuracy/top1', math.nan)
    row = [epoch, last, run.mean_loss(first, last), 0.2, accuracy]
    return pytest.approx(row, rel=1e-4, nan_ok=True)


def test_each_epoch_has_a_row_with_its_own_validation(make_run):
    run = make_run(HOOK).train()
    assert table(run) == [expected_row(run, 1, 1, 6), expected_row(run, 2, 7, 12)]
    assert run.warnings == []


def test_the_header_comes_again_only_after_other_log_lines(make_run):
    hooks = dict(checkpoint=None, logger=dict(type='LoggerHook', interval=3))
    run = make_run(dict(HOOK, by_epoch=False, interval=1), default_hooks=hooks).train()
    kinds = ''.join(
        'H' if line.split() == ENTRIES else 'r' if re.fullmatch(ROW, line) else '.'
        for line in run.lines
    )
    assert re.fullmatch(r'\.*Hr+(\.+Hr+)+\.*', kinds) and 'rr' in kinds


def test_a_loop_over_steps_has_rows_by_step_and_one_at_the_end(make_run):
    loop = dict(by_epoch=False, max_iters=5, val_interval=4)
    run = make_run(dict(HOOK, interval=2), train_cfg=loop).train()
    windows = [(1, 2), (3, 4), (5, 5)]
    assert table(run) == [expected_row(run, 1, *window) for window in windows]


@pytest.mark.parametrize('runner_kind', ['ours'])
def test_rows_and_the_clock_go_on_after_a_resume(make_run):
    hook = dict(HOOK, entries=[*ENTRIES, 'elapsed_time'])
    first = make_run(hook, resume=False, crash_at=8).crash()
    run = make_run(hook, resume=True).train()
    assert table(run)[-1][:-1] == expected_row(run, 2, 7, 12)
    assert table(run)[-1][-1] > table(first)[0][-1]


@pytest.mark.parametrize('runner_kind', ['stock'])
def test_an_unknown_entry_gives_one_warning(make_run):
    [warning] = make_run(dict(HOOK, entries=['iter', 'train/los'])).train().warnings
    assert "Did you mean 'train/loss'" in warning


@pytest.mark.parametrize('arguments', [dict(entries='loss'), dict(entries=[]), dict(interval=0)])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ConfigError, match=f'{next(iter(arguments))} must be'):
        PrintReportHook(**arguments)
