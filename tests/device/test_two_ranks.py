"""Two ranks, each on a device of its own."""

import subprocess
import sys

import pytest
import torch

from runner_pkg.config.text import to_python
from tests import kit
from tests.device.tools import DEVICE, SETTINGS
from tests.distributed.conftest import free_port

RANK = """
import torch
from runner_pkg import load_config
from tests import kit

cfg = load_config('run.py').to_dict()
torch.autograd.set_multithreading_enabled(cfg['device'] != 'sim')
whole = kit.train(cfg, work_dir='whole')
again = kit.train(cfg, work_dir='again', resume='whole/iter_4.pth')
assert whole.device.index == whole.rank
states = (runner.model.module.state_dict() for runner in (whole, again))
weights = [{key: value.cpu() for key, value in state.items()} for state in states]
torch.save(weights, f'weights{whole.rank}.pt')
"""


@pytest.mark.skipif(DEVICE == 'cuda' and torch.cuda.device_count() < 2, reason='it needs two GPUs')
def test_they_train_as_one_process_does_and_resume_inside_an_accumulation(here, monkeypatch):
    def config(batch_size):
        cfg = kit.config('alone', noisy=False, every=4, **SETTINGS)
        cfg['model'] = dict(type='Linear', in_features=4, out_features=2)
        cfg['optim_wrapper'] = dict(optimizer=dict(type='SGD', lr=0.1), accumulative_counts=3)
        cfg['train_dataloader']['batch_size'] = batch_size
        return cfg

    (here / 'run.py').write_text(to_python(config(2)))
    (here / 'rank.py').write_text(RANK)
    monkeypatch.setenv('PYTHONPATH', str(kit.ROOT), prepend=':')
    torchrun = ['-m', 'torch.distributed.run', '--nproc-per-node=2', '--master-addr=127.0.0.1']
    line = [sys.executable, *torchrun, f'--master-port={free_port()}', 'rank.py']
    done = subprocess.run(line, capture_output=True, text=True, timeout=180)
    assert not done.returncode, done.stderr
    alone = kit.train(config(4))
    expected = {key: value.cpu() for key, value in alone.model.state_dict().items()}
    for rank in range(2):
        whole, again = torch.load(here / f'weights{rank}.pt')
        torch.testing.assert_close(whole, expected)
        torch.testing.assert_close(again, whole, rtol=0, atol=0)
    losses = [[r['loss'] for r in kit.records(here / name, 'val')] for name in ('whole', 'alone')]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
