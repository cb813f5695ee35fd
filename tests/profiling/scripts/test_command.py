"""`runner-pkg diagnose`, in processes of its own."""

import json
import os
import socket
import subprocess
import sys

import pytest

from runner_pkg.cli import main
from tests import kit
from tests.distributed.conftest import free_port

pytestmark = pytest.mark.slow
SCRIPT = """
import sys
assert 'torch' not in sys.modules and 'mmengine' not in sys.modules
import torch, beside
torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for points in torch.utils.data.DataLoader(torch.randn(80, 4), 4):
    model(points).square().sum().backward()
    optimizer.step()
assert 'mmengine' not in sys.modules
print(__name__, sys.argv, next(model.parameters()).tolist())
exec(sys.argv[-1])
"""
SLOW_ON_RANK_1 = """
import torch
from tests import clock
torch.distributed.init_process_group('gloo')
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
clock.join_ranks(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for points in torch.utils.data.DataLoader(torch.randn(80, 4), 4):
    clock.sleep(0.05 * torch.distributed.get_rank())
    model(points).square().sum().backward()
    optimizer.step()
torch.distributed.destroy_process_group()
"""


def run(folder, *words):
    (folder / 'code').mkdir(exist_ok=True)
    (folder / 'code/train.py').write_bytes(b'\xef\xbb\xbf' + SCRIPT.replace('\n', '\r\n').encode())
    (folder / 'code/beside.py').touch()
    environment = {**os.environ, 'PYTHONPATH': str(kit.ROOT), 'GLOO_SOCKET_IFNAME': 'lo'}
    command = [sys.executable, *words]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize('ending, status', [('pass', 0), ('sys.exit(7)', 7), ('1/0', 1)])
def test_output_status_and_traceback_are_the_scripts_own(tmp_path, ending, status):
    words = ['code/train.py', '--steps', '-h', ending]
    plain, watched = run(tmp_path, *words), run(tmp_path, '-m', 'runner_pkg', 'diagnose', *words)
    assert (plain.returncode, watched.returncode) == (status, status)
    assert watched.stdout.startswith(plain.stdout) and watched.stderr == plain.stderr
    assert json.loads((tmp_path / 'work_dirs/train/diagnosis.json').read_text())['steps'] == 20
    assert main(['report', str(tmp_path / 'work_dirs/train')]) == 0


def test_under_torchrun_the_slow_rank_is_named_once(tmp_path):
    torchrun = ['-m', 'torch.distributed.run', '--nproc-per-node=2', '--master-addr=127.0.0.1']
    words = ['-m', 'tests.clock', 'diagnose', '--work-dir', 'out', 'ranks.py']
    (tmp_path / 'ranks.py').write_text(SLOW_ON_RANK_1)
    done = run(tmp_path, *torchrun, f'--master-port={free_port()}', *words)
    assert not done.returncode and done.stdout.count('Report: ') == 1, done.stderr
    found = json.loads((tmp_path / 'out/diagnosis.json').read_text())
    assert len(found['ranks']) == 2 and found['findings'][0]['where'].startswith('rank 1')


def test_a_missing_script_is_refused(tmp_path, capsys):
    assert main(['diagnose', str(tmp_path / 'none.py')]) == 2
    assert 'none.py: no such file' in capsys.readouterr().err


def test_a_rank_that_comes_first_waits_in_silence(tmp_path):
    (tmp_path / 'meet.py').write_text(
        'import sys, time, torch.distributed as dist\n'
        'time.sleep(2 * (sys.argv[1] == "0"))\n'
        'dist.init_process_group("gloo", sys.argv[2], rank=int(sys.argv[1]), world_size=2)\n'
        'dist.barrier()\n'
    )
    with socket.socket() as free:
        free.bind(('127.0.0.1', 0))
        address = f'tcp://127.0.0.1:{free.getsockname()[1]}'
    command = [sys.executable, '-m', 'runner_pkg', 'diagnose', 'meet.py']
    ranks = [
        subprocess.Popen(
            [*command, rank, address],
            cwd=tmp_path,
            env={**os.environ, 'GLOO_SOCKET_IFNAME': 'lo'},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in '01'
    ]
    assert [each.communicate(timeout=120)[1] for each in ranks] == ['', '']
