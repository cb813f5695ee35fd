"""Jobs of real processes over gloo.

Most are forked from a server that has imported torch once, which saves seconds for each rank.
`Job.torchrun` starts them as a user does.
"""

import json
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

PROJECT = Path(__file__).with_name('job')
TRAIN = Path(__file__).parents[2] / 'tools' / 'train.py'
TIMEOUT_S = 180
PRELOADED = [
    *('pytest', 'runner_pkg.runner', 'runner_pkg.hooks', 'runner_pkg.state.sharded'),
    *('torch._dynamo', 'torch.distributed.fsdp'),
    *('matplotlib.figure', 'matplotlib.backends.backend_agg'),  # for mmengine's visualizer
]
BASE = dict(
    custom_imports=dict(imports=['ranks_project']),
    device='cpu',
    model=dict(type='Net'),
    loss=dict(type='CrossEntropyLoss'),
    train_dataloader=dict(dataset=dict(type='Points'), batch_size=4),
    optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1, momentum=0.9)),
    train_cfg=dict(by_epoch=True, max_epochs=2),
    randomness=dict(seed=0),
    env_cfg=dict(num_threads=1),
)
# Everything that a resume could get wrong. Step 5 and step 10 are inside an accumulation.
DELICATE = dict(
    model=dict(type='Net', noisy=True),
    optim_wrapper=dict(optimizer=dict(type='AdamW', lr=0.01), accumulative_counts=3),
    param_scheduler=dict(type='CosineAnnealingLR', by_epoch=True, convert_to_iter_based=True),
    val_dataloader=dict(dataset=dict(type='Points', size=11), batch_size=5),
    val_evaluator=dict(type='Accuracy'),
    default_hooks=dict(checkpoint=dict(interval=5, by_epoch=False)),
)


def free_port():
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return probe.getsockname()[1]


def kill_tree(pid):
    """torchrun gives each worker a session of its own, so a process group would miss them."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        parent.suspend()
        for process in [*parent.children(recursive=True), parent]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Job:
    """One config and one work_dir. It can be started more than once."""

    def __init__(self, folder, hooks=(), **settings):
        folder.mkdir()
        self.folder, self.work_dir, self.config = folder, folder / 'work', folder / 'config.py'
        self.codes, self._agents = [], []
        witness = dict(type='Witness', folder=str(folder))
        settings = {**BASE, 'custom_hooks': [witness, *hooks], **settings}
        lines = [f'{key} = {value!r}\n' for key, value in settings.items() if value is not None]
        self.config.write_text(''.join(lines))
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith('lo'))
        launchers = ('SLURM_', 'TORCHELASTIC_', 'MASTER_', 'RANK', 'LOCAL_RANK', 'WORLD_SIZE')
        self._environment = {
            **{key: value for key, value in os.environ.items() if not key.startswith(launchers)},
            'PYTHONPATH': os.pathsep.join(filter(None, [str(PROJECT), os.getenv('PYTHONPATH')])),
            'PYTHONUNBUFFERED': '1',
            'OMP_NUM_THREADS': '1',
            'GLOO_SOCKET_IFNAME': loopback,
        }

    def run(self, ranks, *words, command='train', slurm=False, apart=False, check=True):
        """`apart` gives each rank the variables and the work_dir of a machine of its own."""
        context = multiprocessing.get_context('forkserver')
        context.set_forkserver_preload(PRELOADED)
        port, processes = free_port(), []
        try:
            for rank in range(ranks):
                home = self.folder / f'machine{rank}' if apart and rank else self.folder
                home.mkdir(exist_ok=True)
                given = [word.format(rank=rank) for word in map(str, words)]
                variables = _variables(rank, ranks, port, slurm, apart) if ranks > 1 else {}
                spec = (
                    [command, str(self.config), '--work-dir', 'work', *given],
                    {**self._environment, **variables},
                    str(self.folder / f'output{rank}.txt'),
                    str(home),
                )
                arguments = (str(PROJECT / 'rank.py'), {'SPEC': spec})
                process = context.Process(target=runpy.run_path, args=arguments)
                process.start()
                processes.append(process)
            deadline = time.monotonic() + TIMEOUT_S
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            self.codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                if process.is_alive():
                    kill_tree(process.pid)
                process.join(TIMEOUT_S)
        assert None not in self.codes, f'A rank hangs.\n{self.output()}'
        assert not (check and any(self.codes)), self.output()
        return self

    def start_agent(self, options, *words, prefix=(), **variables):
        command = [*prefix, sys.executable, '-m', 'torch.distributed.run', *options]
        command += [TRAIN, self.config, '--work-dir', self.work_dir, *words]
        with open(self.folder / 'output0.txt', 'ab') as output:
            agent = subprocess.Popen(
                command,
                env={**self._environment, 'TMPDIR': str(self.folder), **variables},
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self._agents.append(agent)
        return agent

    def torchrun(self, *words, restarts=0, check=True):
        options = ['--nproc-per-node=2', f'--max-restarts={restarts}']
        options += ['--master-addr=127.0.0.1', f'--master-port={free_port()}']
        self.codes = [self.start_agent(options, *words).wait(TIMEOUT_S)]
        assert not (check and any(self.codes)), self.output()
        return self

    def kill(self):
        for agent in self._agents:
            if agent.poll() is None:
                kill_tree(agent.pid)
                agent.wait(TIMEOUT_S)

    def output(self, rank='*'):
        return '\n'.join(path.read_text() for path in sorted(self.folder.glob(f'output{rank}.txt')))

    def seen(self, rank=0):
        return torch.load(self.folder / f'seen{rank}.pt')

    @property
    def run_dir(self):
        return max(self.work_dir.glob('2*'))

    def records(self, kind):
        lines = (self.run_dir / 'metrics.jsonl').read_text().splitlines()
        return [record for record in map(json.loads, lines) if record['kind'] == kind]

    def diagnosis(self):
        return json.loads((self.work_dir / 'diagnosis.json').read_text())


def _variables(rank, ranks, port, slurm, apart):
    local, per_machine = (0, 1) if apart else (rank, ranks)
    if slurm:
        found = dict(SLURM_PROCID=rank, SLURM_NTASKS=ranks, SLURM_LOCALID=local)
        found.update(SLURM_TASKS_PER_NODE=per_machine, SLURM_STEP_NODELIST='127.0.0.[1-2]')
    else:
        found = dict(RANK=rank, WORLD_SIZE=ranks, LOCAL_RANK=local, LOCAL_WORLD_SIZE=per_machine)
        found.update(MASTER_ADDR='127.0.0.1')
    return {key: str(value) for key, value in {**found, 'MASTER_PORT': port}.items()}


@pytest.fixture
def job(tmp_path):
    """Makes jobs from top-level config keys. `delicate=True` starts from `DELICATE`."""
    made = []

    def make(*, delicate=False, **settings):
        settings = {**(DELICATE if delicate else {}), **settings}
        made.append(Job(tmp_path / f'job{len(made)}', **settings))
        return made[-1]

    yield make
    for each in made:
        each.kill()


@pytest.fixture(params=['plain', 'BaseModel'])
def model_keys(request):
    """The config keys for each kind of model."""

    def keys(**options):
        if request.param == 'plain':
            return dict(model=dict(type='Net', **options))
        return dict(model=dict(type='EngineNet', **options), loss=None)

    return keys
