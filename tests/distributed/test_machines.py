"""What a rank makes of its machine: cores, devices, and layers that depend on other ranks."""

import datetime
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from runner_pkg.builders.model import freeze
from runner_pkg.distributed import batch_norm, comm, fsdp_plan, launch
from runner_pkg.distributed.cores import Share, cores_of, quotas
from runner_pkg.distributed.device import choose_device
from runner_pkg.errors import ConfigError


def share(cores, **limits):
    return Share('a', frozenset(cores), limits)


@pytest.mark.parametrize(
    'shares, cores',
    [
        ([share(range(8)), share(range(8))], 8),
        ([share(range(4)), share(range(4, 8))], 8),
        ([share(range(64), job=6), share(range(64), job=6)], 6),
        ([share(range(64), a=2, job=6), share(range(64), b=2, job=6)], 4),
        ([share(range(64), a=4, job=6), share(range(64), b=4, job=6)], 6),
    ],
)
def test_ranks_that_are_bound_to_cores_add_up_and_those_that_share_do_not(shares, cores):
    assert cores_of(shares) == cores


@pytest.mark.parametrize(
    'groups, files, expected',
    [
        ('0::/job/task', {'job/task/cpu.max': 'max 100', 'job/cpu.max': '250 100'}, [2.5]),
        ('0::/elsewhere', {'cpu.max': '200 100'}, [2]),
        (
            '3:memory:/x\n2:cpu,cpuacct:/job',
            {'cpu,cpuacct/job/cpu.cfs_quota_us': '300', 'cpu,cpuacct/job/cpu.cfs_period_us': '100'},
            [3],
        ),
        ('2:cpu:/', {'cpu/cpu.cfs_quota_us': '-1', 'cpu/cpu.cfs_period_us': '100'}, []),
    ],
)
def test_quotas_of_both_versions_and_of_outer_groups(tmp_path, groups, files, expected):
    below = {f'sys/fs/cgroup/{name}': text for name, text in files.items()}
    for name, text in {'proc/self/cgroup': groups, **below}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(quotas(tmp_path).values()) == expected


@pytest.fixture
def one_gpu(monkeypatch):
    card = SimpleNamespace(uuid='GPU-1')
    offers = dict(is_available=True, device_count=1, set_device=None, get_device_properties=card)
    for name, value in offers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)


@pytest.fixture
def join_as_task_1(monkeypatch):
    """With all that would reach other ranks replaced."""
    variables = dict(SLURM_PROCID='1', SLURM_NTASKS='2', SLURM_LOCALID='1')
    monkeypatch.setattr(launch.os, 'environ', variables)
    monkeypatch.setattr(launch, 'rendezvous', lambda *a, **k: iter([(dist.HashStore(), 1, 2)]))
    monkeypatch.setattr(launch, '_attempt', lambda *_: 'a')
    monkeypatch.setattr(launch.atexit, 'register', lambda _: None)
    monkeypatch.setattr(dist, 'init_process_group', lambda *a, **k: None)
    monkeypatch.setattr(comm, '_group_options', {})
    monkeypatch.setattr(comm, '_groups', {})

    def join(other_card, device='cuda', **dist_cfg):
        monkeypatch.setattr(comm, 'all_gather', lambda mine: [other_card, mine])
        return launch.join('slurm', device, dist_cfg)[0]

    return join


def test_under_slurm_each_task_may_see_one_gpu_but_not_the_same(one_gpu, join_as_task_1):
    assert join_as_task_1('GPU-0') == torch.device('cuda:0')
    with pytest.raises(ConfigError, match='ranks 0 and 1 have the same cuda device'):
        join_as_task_1('GPU-1')
    with pytest.raises(ConfigError, match='local rank 1 needs its own'):
        choose_device('cuda', 1)


def test_the_timeout_reaches_the_side_groups(join_as_task_1, monkeypatch):
    join_as_task_1(None, 'cpu', timeout=7)
    monkeypatch.setattr(dist, 'new_group', lambda **options: options)
    assert comm.side_group()['timeout'] == datetime.timedelta(seconds=7)


@pytest.mark.parametrize('failed', [False, True])
def test_nccl_groups_are_destroyed_unless_that_could_hang(monkeypatch, failed):
    destroyed = []
    monkeypatch.delattr(sys, 'last_value', raising=False)
    monkeypatch.setattr(launch, '_failed', launch.threading.Event())
    monkeypatch.setattr(comm, 'active', lambda: True)
    monkeypatch.setattr(dist, 'get_backend', lambda: 'nccl')
    monkeypatch.setattr(dist, 'destroy_process_group', lambda: destroyed.append(True))
    if failed:
        launch.note_failure()
    launch._leave()
    assert bool(destroyed) != failed


class WithActivation(nn.BatchNorm1d):
    def forward(self, hidden):
        return super().forward(hidden).relu()


def test_sync_bn_keeps_frozen_statistics_frozen_and_a_layers_own_forward():
    model = nn.Sequential(
        nn.BatchNorm1d(2), nn.BatchNorm1d(2), nn.BatchNorm1d(2), WithActivation(2)
    )
    freeze(model, '0')
    model[1].eval()
    with pytest.raises(ConfigError, match='cannot convert WithActivation'):
        batch_norm.synchronised(WithActivation(2), 'torch')
    model[3].eval()
    for convert in (lambda m: batch_norm.synchronised(m, 'torch'), batch_norm.unsynchronised):
        before = type(model[0])
        model = convert(model)
        assert type(model[0]) is not before and type(model[3]) is WithActivation
        assert [layer.training for layer in model] == [False, False, True, False]
    model.train()(torch.randn(8, 2) + 5)
    assert [bool(layer.running_mean.any()) for layer in model] == [False, True, True, True]


def test_blocks_in_a_sequential_of_one_class_are_units_too():
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.ReLU()) for _ in range(2)))
    model = nn.Sequential(nn.Linear(2, 2), blocks)
    assert fsdp_plan.units_of(model, None, cast=False) == list(blocks)
