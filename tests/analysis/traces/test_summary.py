import json

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function, schedule

from runner_pkg.analysis.traces.reader import read_trace
from runner_pkg.analysis.traces.summary import SORT_KEYS, operator_rows, summarize
from runner_pkg.errors import InputError


def record(path, **options):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Flatten(), torch.nn.ReLU()
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    plan = schedule(wait=0, warmup=1, active=2, repeat=1) if options.pop('steps', True) else None
    with profile(activities=[ProfilerActivity.CPU], schedule=plan, **options) as profiler:
        for batch in torch.utils.data.DataLoader(torch.ones(6, 3, 8, 8), batch_size=2):
            with record_function('forward'), record_function('forward'):
                loss = model(batch).sum()
            loss.backward()
            optimizer.step()
            profiler.step()
    profiler.export_chrome_trace(str(path))
    return profiler


@pytest.fixture(scope='module')
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp('summary') / 'trace.json'
    return path, record(path, profile_memory=True, record_shapes=True)


def names_in(table):
    lines = table.splitlines()
    rules = [n for n, line in enumerate(lines) if line.startswith('---')]
    return [line.strip().split('  ')[0] for line in lines[rules[1] + 1 : rules[2]]]


@pytest.mark.parametrize(
    'options',
    [{}, {'profile_memory': True}, {'profile_memory': True, 'steps': False}, {'with_stack': True}],
)
def test_totals_and_counts_equal_key_averages(tmp_path, options):
    profiler = record(tmp_path / 'trace.json', **options)
    ours = {
        row.name: (row.calls, row.cpu_us, row.self_cpu_us)
        + (row.cpu_memory_bytes, row.self_cpu_memory_bytes)
        for row in operator_rows(read_trace(tmp_path / 'trace.json', details=True))
    }
    theirs = {
        row.key: (row.count, row.cpu_time_total, row.self_cpu_time_total)
        + (row.cpu_memory_usage, row.self_cpu_memory_usage)
        for row in profiler.key_averages()
    }
    # From torch 2.15 on, its own table leaves Python's functions out.
    assert ours.keys() == theirs.keys() or ('with_stack' in options and theirs.keys() < ours.keys())
    for name, figures in theirs.items():
        assert ours[name] == pytest.approx(figures, abs=0.01), name


def test_rows_by_input_shape_equal_key_averages(recorded):
    path, profiler = recorded
    rows = operator_rows(read_trace(path, details=True, shapes=True))
    theirs = profiler.key_averages(group_by_input_shape=True)
    assert {(row.name, row.input_shapes): row.calls for row in rows} == {
        (row.key, str(row.input_shapes)): row.count for row in theirs
    }
    assert '[[2, 3, 8, 8], [4, 3, 3, 3]' in summarize(path, group_by_input_shape=True)


@pytest.mark.parametrize(
    'options', [{'sort_by': 'count', 'row_limit': 7}, {'top_level_events_only': True}]
)
def test_the_same_rows_are_shown_as_in_torch(recorded, options):
    path, profiler = recorded
    table = profiler.key_averages().table(**options)
    assert names_in(summarize(path, **options)) == names_in(table)


def test_torch_accepts_every_sort_key(recorded):
    path, profiler = recorded
    averages = profiler.key_averages()
    for key in SORT_KEYS - {'self_time_total'}:  # which is our own
        theirs = names_in(averages.table(sort_by=key, row_limit=1, max_name_column_width=200))
        ours = names_in(summarize(path, sort_by=key, row_limit=1, max_name_column_width=200))
        assert ours == theirs, key


def test_a_wrong_sort_key_gets_the_nearest_one(recorded):
    with pytest.raises(InputError, match="Did you mean 'cpu_time_total'"):
        summarize(recorded[0], sort_by='cpu_time_totl')


def test_memory_is_shown_only_when_it_was_recorded(recorded, tmp_path):
    table = summarize(recorded[0], header='Window 1', row_limit=-1)
    assert table.startswith('Window 1\n')
    assert 'Self CPU Mem' in table and 'Peak memory (CPU): ' in table and 'Device' not in table
    record(tmp_path / 'plain.json')
    table = summarize(tmp_path / 'plain.json')
    assert 'Mem' not in table
    assert table.splitlines()[-1].startswith('Self CPU time total: ')


def test_kernels_count_for_the_operator_that_launched_them(tmp_path):
    spans = [
        ('aten::linear', 'cpu_op', 0, 50, 1),
        ('aten::addmm', 'cpu_op', 10, 30, 2),
        ('cudaLaunchKernel', 'cuda_runtime', 20, 5, 2),
        ('gemm', 'kernel', 100, 70, 2),
    ]
    events = [
        dict(ph='X', name=name, cat=cat, pid=1, tid=1, ts=ts, dur=dur, args={'External id': link})
        for name, cat, ts, dur, link in spans
    ]
    path = tmp_path / 'trace.json'
    path.write_text(json.dumps({'traceEvents': events}))
    rows = operator_rows(read_trace(path, details=True))
    assert [(row.self_cpu_us, row.self_device_us, row.device_us) for row in rows] == [
        (20, 0, 70),
        (25, 70, 70),
        (5, 0, 0),
        (0, 70, 70),
    ]
    assert summarize(path).endswith('Self device time total: 70.000us\n')
