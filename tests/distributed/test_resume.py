import os
from functools import partial

import pytest
import torch

from runner_pkg.cli import main
from tests import kit

slow = pytest.mark.slow
assert_bit_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.mark.parametrize(
    ('ranks', 'fsdp', 'step'),
    [
        (2, None, 5),
        pytest.param(2, True, 5, marks=slow),
        pytest.param(2, None, 15, marks=slow),
        pytest.param(2, True, 15, marks=slow),
        pytest.param(3, None, 5, marks=slow),
        pytest.param(3, None, 10, marks=slow),
        pytest.param(3, True, 10, marks=slow),
    ],
)
def test_a_resume_is_bit_exact(job, ranks, fsdp, step):
    whole = job(delicate=True, fsdp=fsdp).run(ranks)
    resumed = job(delicate=True, fsdp=fsdp)
    resumed.run(ranks, '--resume', whole.work_dir / f'iter_{step}.pth')
    for rank in range(ranks):
        expected, found = whole.seen(rank), resumed.seen(rank)
        assert found['losses'] == expected['losses'][step:]
        assert found['metrics'][-1] == expected['metrics'][-1]
        assert_bit_equal(found['weights'], expected['weights'])
    assert 'not bit-exact' not in resumed.output()


@slow
def test_a_logged_mean_that_reaches_back_before_a_resume_is_over_all_ranks(job):
    hooks = dict(checkpoint=dict(interval=5, by_epoch=False), logger=dict(interval=4))
    whole = job(default_hooks=hooks).run(2)
    resumed = job(default_hooks=hooks).run(2, '--resume', whole.work_dir / 'iter_5.pth')
    expected, found = (
        {r['iter']: r['loss'] for r in kit.records(j.work_dir)} for j in (whole, resumed)
    )
    assert found[8] == expected[8]


@slow
@pytest.mark.parametrize('fsdp', [None, True])
def test_a_base_model_with_loader_workers_resumes_bit_exactly(job, fsdp):
    settings = dict(delicate=True, model=dict(type='EngineNet', noisy=True), loss=None, fsdp=fsdp)
    settings['train_dataloader'] = dict(dataset=dict(type='Points'), batch_size=4, num_workers=1)
    whole = job(**settings).run(3)
    resumed = job(**settings).run(3, '--resume', whole.work_dir / 'iter_10.pth')
    assert_bit_equal(resumed.seen(2)['weights'], whole.seen(2)['weights'])


@slow
def test_a_checkpoint_that_only_rank_0_sees_reaches_all(job):
    whole = job(delicate=True).run(2)
    (whole.work_dir / 'iter_5.pth').rename(whole.folder / 'seen_by_0.pth')
    path = whole.folder / 'seen_by_{rank}.pth'
    resumed = job(delicate=True).run(2, '--resume', path, apart=True)
    assert resumed.seen(1)['first_iter'] == 5
    assert_bit_equal(resumed.seen(1)['weights'], whole.seen(1)['weights'])


@slow
@pytest.mark.parametrize(
    ('before', 'after', 'fsdp'),
    [(2, 3, None), (2, 1, None), (1, 2, None), (2, 3, True), (2, 1, True), (1, 2, True)],
)
def test_another_world_size_goes_on_from_the_same_sample(job, before, after, fsdp):
    settings = dict(delicate=True, train_cfg=dict(by_epoch=True, max_epochs=1))
    settings['model'] = dict(type='Net')  # BatchNorm would refuse a last batch of one
    whole = job(**settings, fsdp=fsdp and before > 1).run(before)
    resumed = job(**settings, fsdp=fsdp and after > 1)
    resumed.run(after, '--resume', whole.work_dir / 'iter_5.pth')

    def order(run, ranks):
        each = [sum(run.seen(rank)['indices'], []) for rank in range(ranks)]
        return [index for dealt in zip(*each, strict=True) for index in dealt]

    rest, found = order(whole, before)[5 * 4 * before :], order(resumed, after)
    assert found[: len(rest)] == rest
    assert resumed.seen()['last_iter'] == resumed.seen()['max_iters']
    assert len(found) - len(rest) < after  # the sampler pads the last step
    assert f'not bit-exact: the world size was {before} and is {after}' in resumed.output()


def test_merge_makes_one_ordinary_file_of_the_shards(job, tmp_path, monkeypatch):
    done = job(fsdp=True).run(2)
    folder, merged = done.work_dir / 'epoch_2.pth', tmp_path / 'merged.pth'
    assert len(list(folder.glob('*.distcp'))) == 2
    assert main(['merge', str(folder), str(merged)]) == 0
    assert_bit_equal(dict(torch.load(merged)['state_dict']), done.seen()['weights'])
    assert main(['merge', str(folder), str(merged)]) == 2
    assert main(['merge', str(merged), str(tmp_path / 'again.pth')]) == 2

    def load_of_torch_2_6(state_dict, *, storage_reader=None, process_group=None):
        raise AssertionError('It would wait for the other ranks.')

    monkeypatch.setattr('torch.distributed.checkpoint.load', load_of_torch_2_6)
    assert main(['merge', str(folder), str(tmp_path / 'old.pth')]) == 0
    assert_bit_equal(dict(torch.load(tmp_path / 'old.pth')['state_dict']), done.seen()['weights'])


@slow
def test_a_merged_file_resumes_bit_exactly(job, tmp_path):
    whole = job(delicate=True, fsdp=True).run(2)
    assert main(['merge', str(whole.work_dir / 'iter_5.pth'), str(tmp_path / 'merged.pth')]) == 0
    resumed = job(delicate=True, fsdp=True).run(2, '--resume', tmp_path / 'merged.pth')
    assert_bit_equal(resumed.seen()['weights'], whole.seen()['weights'])


@slow
def test_a_damaged_shard_is_refused_and_an_older_checkpoint_serves(job, tmp_path, capsys):
    run = job(delicate=True, fsdp=True).run(2)
    expected = run.seen()['weights']
    shard = next((run.work_dir / 'iter_24.pth').glob('__1_*'))
    shard.write_bytes(shard.read_bytes()[:-9])
    assert main(['merge', str(shard.parent), str(tmp_path / 'merged.pth')]) != 0
    assert f'damaged: {shard.name}' in capsys.readouterr().err
    run.run(2, '--resume')
    assert run.seen()['first_iter'] == 20
    assert_bit_equal(run.seen()['weights'], expected)


@slow
@pytest.mark.skipif(not os.path.exists('/proc/self/cwd'), reason='needs /proc')
def test_shards_without_a_shared_disk_are_an_error_on_every_rank(job):
    # One path that leads each rank to a folder of its own, as on two machines.
    failed = job(fsdp=True).run(2, '--work-dir', '/proc/self/cwd/work', apart=True, check=False)
    assert failed.codes == [1, 1]
    assert all('a disk that all ranks share' in failed.output(rank) for rank in range(2))
    assert not (failed.work_dir / 'epoch_1.pth').exists()
