import pytest
import torch

from runner_pkg.distributed import launch
from runner_pkg.errors import ConfigError


@pytest.mark.slow
@pytest.mark.parametrize(
    'words',
    [(), pytest.param(('--launcher', 'pytorch'), marks=pytest.mark.slow)],
    ids=['detected', 'named'],
)
def test_torchrun_trains_one_model_on_two_ranks(job, words):
    done = job().torchrun(*words)
    first, second = done.seen(0), done.seen(1)
    assert (first['world_size'], first['last_iter']) == (2, 24)
    torch.testing.assert_close(first['weights'], second['weights'], rtol=0, atol=0)
    assert (done.work_dir / 'epoch_2.pth').is_file()
    assert 'Warning' not in done.output()


def test_slurm_variables_join_the_ranks(job):
    done = job().run(2, '--launcher', 'slurm', slurm=True)
    assert done.seen(1)['world_size'] == 2
    torch.testing.assert_close(done.seen(0)['weights'], done.seen(1)['weights'], rtol=0, atol=0)


@pytest.mark.parametrize(
    ('nodes', 'first'), [('gpu[03-05,9],cpu1', 'gpu03'), ('a,b', 'a'), ('r[1,2]n[7-8]', 'r1n7')]
)
def test_slurm_ranks_meet_on_the_first_node_at_the_jobs_own_port(nodes, first):
    given = dict(SLURM_PROCID='5', SLURM_NTASKS='8', SLURM_LOCALID='1', SLURM_JOB_NODELIST=nodes)
    one, other = (launch.slurm_environment({**given, 'SLURM_JOB_ID': n}, None) for n in '12')
    assert (one['RANK'], one['WORLD_SIZE'], one['LOCAL_RANK']) == ('5', '8', '1')
    assert one['MASTER_ADDR'] == first
    assert one['MASTER_PORT'] != other['MASTER_PORT']


@pytest.mark.parametrize(('launcher', 'advice'), [('slurm', 'srun'), ('pytorch', 'torchrun')])
def test_a_launcher_without_its_variables_says_how_to_start(job, launcher, advice):
    failed = job().run(1, '--launcher', launcher, check=False)
    assert failed.codes == [2]
    assert f'Start it with {advice}' in failed.output()


def test_nccl_on_the_cpu_becomes_gloo_and_says_so_once(job):
    done = job(env_cfg=dict(num_threads=1, dist_cfg=dict(backend='nccl'))).run(2)
    assert done.seen(0)['backend'] == done.seen(1)['backend'] == 'gloo'
    assert done.output().count('Using gloo, not nccl') == 1


def test_more_local_ranks_than_devices_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: True)
    monkeypatch.setattr(torch.cuda, 'device_count', lambda: 2)
    monkeypatch.setattr(torch.cuda, 'set_device', lambda index: None)
    assert launch.choose_device('cuda', 1) == torch.device('cuda', 1)
    with pytest.raises(ConfigError, match='local rank 2 .* has 2 cuda devices.*--nproc-per-node'):
        launch.choose_device('cuda', 2)


@pytest.mark.parametrize(('node', 'tasks'), [('1', '7'), ('2', '2')])
def test_slurm_may_place_ranks_unevenly(node, tasks):
    given = dict(SLURM_PROCID='9', SLURM_NTASKS='16', SLURM_TASKS_PER_NODE='7(x2),2')
    found = launch.slurm_environment({**given, 'SLURM_NODEID': node}, None)
    assert found['LOCAL_WORLD_SIZE'] == tasks
