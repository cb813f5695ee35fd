import multiprocessing
import os
import platform
import subprocess
import sys

import pytest
import torch

from runner_pkg.devices.transfer import host_buffer
from tests import kit

SCRIPT = """
import resource, sys, torch
from runner_pkg.engine.environment import keeping_freed_memory

with keeping_freed_memory(dict(keep_freed_memory=sys.argv[1] == 'on'), torch.device('cpu')):
    for _ in range(5):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        step = [bytearray(1 << 20) for _ in range(200)]
        del step
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != 'glibc', reason='it is a setting of glibc')
def test_a_step_takes_no_page_faults_for_memory_that_the_last_one_freed():
    on, off = (
        int(subprocess.check_output([sys.executable, '-c', SCRIPT, word], cwd=kit.ROOT))
        for word in ('on', 'off')
    )
    assert on * 10 < off


@pytest.mark.parametrize('allowed', [True, False])
def test_tf32_is_set_for_products_and_convolutions(tmp_path, allowed):
    kit.train(kit.config(tmp_path, env_cfg=dict(tf32=allowed)))
    assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == allowed


def test_deterministic_sets_up_cublas_too(tmp_path, monkeypatch):
    monkeypatch.setenv('CUBLAS_WORKSPACE_CONFIG', ':0:0')
    try:
        kit.train(kit.config(tmp_path, randomness=dict(seed=0, deterministic=True)))
        assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
    finally:
        torch.use_deterministic_algorithms(False)
    assert os.environ['CUBLAS_WORKSPACE_CONFIG'] == ':4096:8'


def test_a_worker_that_forks_later_shares_a_checkpoints_buffers_and_does_not_copy_them():
    buffer = host_buffer(torch.empty(8, 3, 64, 64).to(memory_format=torch.channels_last))
    assert buffer.is_contiguous(memory_format=torch.channels_last)
    worker = multiprocessing.get_context('fork').Process(target=buffer.numpy().fill, args=(7,))
    worker.start()
    worker.join()
    assert buffer.min() == 7
