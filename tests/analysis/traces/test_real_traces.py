import json
from functools import cache
from pathlib import Path

import pytest

from runner_pkg.analysis.traces.analyze import analyze, traces_in
from runner_pkg.analysis.traces.merge import clocks_of, recorded

TRACES = Path(__file__).resolve().parents[4] / 'shared' / 'traces'
if not TRACES.is_dir():
    pytest.skip('the real GPU traces are not beside the repository', allow_module_level=True)
EXPECTED = json.loads((TRACES / 'expected.json').read_text())


@cache
def analysis_of(folder):
    return analyze(TRACES / folder)


@pytest.mark.parametrize('name', EXPECTED)
def test_figures_equal_those_of_holistic_trace_analysis(name):
    traces = analysis_of(Path(name).parent).to_json()['traces']
    (trace,) = [trace for trace in traces if trace['file'] == str(TRACES / name)]
    assert not trace['notes']
    for key, value in EXPECTED[name]['device'].items():
        assert trace['device'][key] == pytest.approx(value, abs=1 if key.endswith('us') else 0.01)
    for ours, theirs in zip(trace['top_kernels'][:5], EXPECTED[name]['top_kernels'], strict=True):
        assert ours['name'] == theirs['name']
        assert ours['total_us'] == pytest.approx(theirs['total_us'], abs=1)


@pytest.mark.parametrize(
    ('folder', 'causes'),
    [
        ('v100_resnet50_workers0', ['data_loading']),
        ('v100_resnet50_workers4', []),
        ('v100_nccl_large', ['communication']),
        ('nccl_2ranks_of_128', ['communication']),
    ],
)
def test_the_causes_are_found(folder, causes):
    assert [finding.cause for finding in analysis_of(Path(folder)).findings] == causes


def test_the_gain_from_loader_workers_is_near_the_real_one():
    before, after = (
        EXPECTED[f'v100_resnet50_workers{workers}/worker0.pt.trace.json.gz'][
            'mean_step_us_by_torch_tb_profiler'
        ]['Total']
        for workers in (0, 4)
    )
    (finding,) = analysis_of(Path('v100_resnet50_workers0')).findings
    assert finding.speedup == pytest.approx(before / after, rel=0.1)
    assert finding.speedup_range[0] < before / after < finding.speedup_range[1]


def test_two_ranks_of_one_machine_keep_its_clock_though_some_of_their_events_are_missing():
    traces = traces_in(TRACES / 'nccl_2ranks_of_128', [], origins=True)
    clocks = clocks_of(list(map(recorded, traces)))
    assert clocks[1].shift_us == 0 and clocks[1].collectives > 0


def test_a_copy_and_the_sync_after_it_are_one_wait():
    (wait,) = analysis_of(Path('v100_resnet50_workers4')).traces[0].use.waits
    assert (wait.kind, wait.calls) == ('copy', 2)
