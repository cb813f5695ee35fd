"""What takes a process of its own: the commands that start trials, and a stop under pinning."""

import signal
import subprocess
import sys

import pytest

from runner_pkg.cli import main
from runner_pkg.config.text import to_python
from tests import kit
from tests.device.tools import SETTINGS, only_sim

STOPPED_WHILE_PINNING = """
import multiprocessing.connection as pipes, os, signal, sys, time
from runner_pkg import Runner, load_config
from tests import kit

def in_halves(self, data, send=pipes.Connection._send):
    # A worker is then nearly always in the middle of a batch, which the pin thread is reading.
    if os.getpid() != PARENT and len(data) > 100:
        send(self, data[:50])
        time.sleep(0.3)
        data = data[50:]
    send(self, data)

PARENT, pipes.Connection._send = os.getpid(), in_halves
ending = kit.crash_at(3) if sys.argv[1] == 'error' else kit.signal_at('before_train_iter', 3, 15)
kit.train(load_config('run.py'), ending, kit.At('before_train_iter', 2, lambda _: time.sleep(0.1)))
"""


@pytest.fixture
def write(here, monkeypatch):
    monkeypatch.setenv('PYTHONPATH', str(kit.ROOT), prepend=':')

    def write(size=20, **loader):
        cfg = kit.config('run', **SETTINGS, randomness=dict(seed=0, deterministic=True))
        cfg['train_dataloader'].update(loader)
        cfg['train_dataloader']['dataset'].update(size=size)
        (here / 'run.py').write_text(to_python(cfg))

    return write


@pytest.mark.parametrize('ending, status', [('signal', 128 + signal.SIGTERM), ('error', 1)])
def test_a_run_with_pinned_memory_ends_while_a_batch_is_on_its_way(write, ending, status):
    write(size=400, num_workers=2, pin_memory=True)
    done = subprocess.run([sys.executable, '-c', STOPPED_WHILE_PINNING, ending], timeout=90)
    assert done.returncode == status


def test_drill(write, capsys):
    write()
    assert main(['drill', 'run.py', '--kills', '1', '--steps', '6']) == 0
    assert 'Bit-equal' in capsys.readouterr().out


def test_tune_runs_a_trial_and_offers_pinned_memory(write, capsys):
    write(size=400)
    assert main(['tune', 'run.py', '--budget', '1s']) == 0
    assert 'Trying train_dataloader.pin_memory=True' in capsys.readouterr().out


@only_sim
def test_the_script_of_figures_for_a_gpu_runs(write):
    command = [sys.executable, kit.ROOT / 'benchmarks/gpu.py', '--device=sim', '--scale=0.004']
    lines = subprocess.check_output(command, text=True).splitlines()
    assert [line[:17].strip() for line in lines[-3:]] == ['nothing', 'a slow loader', 'a slow hook']
