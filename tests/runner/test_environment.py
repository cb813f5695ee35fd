import multiprocessing
import os
import platform
import subprocess
import sys

import pytest
import torch

from runner_pkg import Runner
from runner_pkg.distributed.transfer import host_buffer
from tests import kit

SCRIPT = """
import resource, sys
from runner_pkg.builders.environment import while_training
from runner_pkg.config.sections import EnvConfig

with while_training(EnvConfig(keep_freed_memory=sys.argv[1] == 'on')):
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


def test_settings_of_workers_hold_if_the_config_names_them(tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr('cv2.setNumThreads', given.append)
    monkeypatch.setattr(multiprocessing, 'set_start_method', lambda name, force: given.append(name))
    named = dict(mp_start_method='fork', opencv_num_threads=0)
    Runner.from_cfg(kit.config(tmp_path, env_cfg=dict(mp_cfg=named)))
    assert given == ['fork', 0]
