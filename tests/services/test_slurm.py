"""The shipped sbatch script, on a real Slurm with one node."""

import os
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from tests import kit
from tests.services import servers

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() or not shutil.which('slurmctld'), reason='needs root and Slurm'
    ),
]
CONFIG = """
custom_imports = dict(imports=['tests.kit'])
model = dict(type='tests.kit.net')
loss = dict(type='CrossEntropyLoss')
train_dataloader = dict(
    dataset=dict(type='tests.kit.Points', size=400, noisy=True, sleep_s=0.01),
    batch_size=4,
    num_workers=1,
)
optim_wrapper = dict(optimizer=dict(type='Adam'))
train_cfg = dict(max_epochs=4)
default_hooks = dict(checkpoint=dict(interval='1s', max_keep_ckpts=1))
randomness = dict(seed=0)
"""


FAULTS = """
import time
from runner_pkg.hooks import Hook
from runner_pkg.recovery import watchdog

watchdog.LEAST_S, watchdog.TIMES_USUAL = 1.0, 0  # in place of a minute


class Fault(Hook):
    def __init__(self, kind):
        self.kind = kind

    def after_train_iter(self, runner, **_):
        if runner.iter == 3 and self.kind == 'error' and runner.rank:
            raise ZeroDivisionError('certain')
        if runner.iter == 3 and not runner.rank:  # as it would wait under NCCL, or for a save
            time.sleep(600 if self.kind == 'error' else 4)
"""
SHORT = ('--cfg-options', 'train_cfg.max_epochs=1')


class Cluster:
    def __init__(self, folder, run):
        self.folder, self.run = folder, run

    def submit(self, name, *words, options=()):
        path = f'{Path(sys.executable).parent}:{os.environ["PATH"]}'
        script = ('--parsable', f'--output={name}.txt', *options, kit.ROOT / 'tools/train.sbatch')
        words = ('config.py', '--work-dir', name, *words)
        variables = dict(PATH=path, PYTHONPATH=f'{kit.ROOT}:{self.folder}')
        return self.run('sbatch', *script, *words, **variables).strip()

    def output(self, name):
        path = self.folder / f'{name}.txt'
        return path.read_text() if path.exists() else ''

    def is_training(self, name, start):
        return 'loss: ' in ''.join(self.output(name).split('Training ')[start:])

    def final_state(self, job):
        servers.wait_for(lambda: not self.run('squeue', '-h'), 300)
        return self.run('scontrol', 'show', 'job', job)


@pytest.fixture(scope='module')
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp('slurm')
    (folder / 'config.py').write_text(CONFIG)
    (folder / 'faults.py').write_text(FAULTS)
    with servers.slurm(folder) as run:
        yield Cluster(folder, run)


def test_a_job_that_is_submitted_once_finishes_across_two_requeues(cluster):
    job = cluster.submit('parts')
    for start, name in enumerate(['USR1', 'HUP'], 1):
        servers.wait_for(partial(cluster.is_training, 'parts', start), 180)
        cluster.run('scancel', f'--signal={name}', job)
    cluster.submit('whole')
    state, output = cluster.final_state(job), cluster.output('parts')
    assert 'Restarts=2' in state and 'JobState=COMPLETED' in state, output
    assert output.count('Resuming from') == 2 and 'bit-exact' not in output
    paths = (cluster.folder / name / 'iter_200.pth' for name in ('parts', 'whole'))
    torch.testing.assert_close(*(torch.load(path)['state_dict'] for path in paths), rtol=0, atol=0)


@pytest.mark.parametrize('kind, ending', [('slow', 'COMPLETED'), ('error', 'FAILED')])
def test_a_long_phase_ends_no_job_and_an_error_is_not_requeued(cluster, kind, ending):
    hooks = f"custom_hooks=[dict(type='faults.Fault',kind='{kind}')]"
    state = cluster.final_state(cluster.submit(kind, *SHORT, hooks))
    assert 'Restarts=0' in state and f'JobState={ending}' in state, cluster.output(kind)
    assert ('Watchdog: no progress' if kind == 'slow' else 'certain') in cluster.output(kind)


def test_each_task_of_an_array_has_its_own_folder_and_requeues_alone(cluster):
    options = ('--array=0-1', '--ntasks=1', '--output=task%a.txt')
    job = cluster.submit('array', *SHORT, 'randomness.seed=%a', options=options)
    servers.wait_for(partial(cluster.is_training, 'task1', 1), 180)
    cluster.run('scancel', '--signal=USR1', f'{job}_1')  # the last has the array's own number
    for task in (0, 1):
        state = cluster.final_state(f'{job}_{task}')
        assert f'Restarts={task}' in state and 'JobState=COMPLETED' in state
        assert f'with seed {task}' in cluster.output(f'task{task}')
        assert (cluster.folder / f'array/{task}/iter_100.pth').exists()
