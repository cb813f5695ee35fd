import pytest

pytestmark = pytest.mark.slow
STEPS = dict(by_epoch=False, max_iters=30)


@pytest.fixture
def job(job):
    """On the fake clock."""

    def make(link_s=0.0, **settings):
        imports = dict(imports=['ranks_project', 'slow_ranks'])
        return job(hooks=[dict(type='Link', seconds=link_s)], custom_imports=imports, **settings)

    return make


def findings(done):
    return {finding['cause']: finding for finding in done.diagnosis()['findings']}


@pytest.mark.parametrize(
    ('settings', 'phase'),
    [
        (dict(model=dict(type='NetSlowOnRank1')), 'forward'),
        (
            dict(train_dataloader=dict(dataset=dict(type='PointsSlowOnRank1'), batch_size=4)),
            'data loading',
        ),
    ],
)
def test_a_slow_rank_is_a_straggler_and_the_wait_is_not_backward(job, settings, phase):
    done = job(train_cfg=STEPS, **settings).run(2, apart=True)
    diagnosis = done.diagnosis()
    assert diagnosis['findings'][0]['cause'] == 'straggler'
    assert diagnosis['findings'][0]['where'].startswith(f'rank 1: {phase}')
    assert [each['rank'] for each in diagnosis['ranks']] == [0, 1]
    phases = diagnosis['ranks'][0]['phases']
    assert phases['waiting_for_ranks'] > 100 * phases['backward']


def test_exposed_traffic_is_a_finding_whose_fix_cuts_the_wait(job):
    settings = dict(train_cfg=STEPS, link_s=0.06)
    before = job(**settings).run(2)
    finding = findings(before)['communication']
    assert finding['speedup'] > 1.5
    options = [f'{key}={value}' for key, value in finding['cfg_options'].items()]
    after = job(**settings).run(2, '--cfg-options', *options)
    waits = [each.diagnosis()['phases']['waiting_for_ranks'] for each in (before, after)]
    assert waits[1] == pytest.approx(waits[0] / 4, rel=0.1)


@pytest.mark.slow
def test_a_straggler_that_moves_with_the_length_of_the_batch_is_named(job):
    data = dict(
        dataset=dict(type='Ragged'),
        batch_size=1,
        sampler=dict(type='DefaultSampler', shuffle=False),
    )
    done = job(
        model=dict(type='SlowWithLength'), train_dataloader=data, train_cfg=dict(max_epochs=1)
    )
    found = {each['cause']: each['where'] for each in done.run(2).diagnosis()['findings']}
    assert found['straggler'] == 'the rank with the longest batch' and 'communication' not in found
