import json

import pytest

from runner_pkg.cli import main
from tests.traces import assert_nests


@pytest.mark.slow
def test_the_merged_trace_has_each_all_reduce_under_way_on_both_ranks(job):
    run = job(hooks=[dict(type='ProfilerHook', by_epoch=False, start=1, profile_times=3)]).run(2)
    assert main(['analyze', str(run.work_dir), '--merge', str(run.folder / 'all.json')]) == 0
    trace = json.loads((run.folder / 'all.json').read_text())
    assert [entry['shift_us'] for entry in trace['mergedRanks']['traces']] == [0, 0]
    by_rank = {}
    for event in sorted(trace['traceEvents'], key=lambda event: event.get('ts', 0)):
        if event['name'] == 'gloo:all_reduce':
            by_rank.setdefault(event['pid'], []).append((event['ts'], event['ts'] + event['dur']))
    first, second = by_rank.values()
    assert len(first) == len(second) >= 3
    assert all(max(a[0], b[0]) <= min(a[1], b[1]) for a, b in zip(first, second, strict=True))
    assert_nests(trace['traceEvents'])
