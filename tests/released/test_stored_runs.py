"""What a release stored opens whole, and a run that it stopped goes on as if it never had."""

import json
import shutil

import pytest
import torch

from runner_pkg.analysis.diagnosis import diagnose
from runner_pkg.analysis.run import Run
from tests import kit
from tests.released import stream_jobs
from tests.released.jobs import JOBS

FIXTURES = kit.ROOT / 'tests/fixtures'


def test_each_stored_run_has_its_job():
    assert {path.name for path in FIXTURES.glob('format_*')} == JOBS.keys()


@pytest.mark.parametrize('name', JOBS)
def test_it_opens(name):
    run = Run.at(FIXTURES / name)
    assert diagnose(run).steps == 7
    assert [record['iter'] for record in run.records() if record['kind'] == 'val'] == [5]


@pytest.mark.parametrize('name', JOBS)
def test_it_resumes_to_the_weights_records_and_files_of_a_straight_run(tmp_path, name):
    old, new = shutil.copytree(FIXTURES / name, tmp_path / 'old'), tmp_path / 'new'
    straight = JOBS[name](new)
    for hook in straight.get('custom_hooks', ()):
        if hook['type'] == 'EMAHook':  # a stopped run's average goes on moving in every step
            hook['type'] = 'mmengine.EMAHook'
    resumed, whole = kit.train(JOBS[name](old), resume=True), kit.train(straight)
    log = kit.log_of(resumed)
    assert 'after step 7' in log and 'not bit-exact' not in log and 'has changed' not in log
    # To rounding only, since the fixture's first steps ran on another machine.
    torch.testing.assert_close(resumed.model[4].weight, whole.model[4].weight, rtol=0, atol=1e-4)
    # Adam turns that rounding into steps of the bias before BatchNorm, which validation sees.
    for kind, tolerance in (('train', 1e-3), ('epoch', 1e-3), ('val', 1e-2)):
        then, now = ({r['iter']: r['loss'] for r in kit.records(d, kind)} for d in (old, new))
        # That release logged the plain mean of an accumulation's batches.
        assert then.keys() == now.keys()
        steps = [step for step in now if step > 10 or kind == 'val']
        assert [then[s] for s in steps] == pytest.approx([now[s] for s in steps], abs=tolerance)
    assert set(kit.checkpoints(old)) - {'iter_7.pth'} == set(kit.checkpoints(new))


@pytest.mark.parametrize('name', stream_jobs.LOADERS)
def test_a_run_that_stopped_inside_a_stream_ends_as_that_release_would_have(tmp_path, name):
    fixture = FIXTURES / 'streams_98e871a'
    weights = stream_jobs.train(name, tmp_path, resume=str(fixture / f'{name}.pth'))
    assert weights == pytest.approx(
        json.loads((fixture / 'weights.json').read_text())[name], abs=1e-6
    )
