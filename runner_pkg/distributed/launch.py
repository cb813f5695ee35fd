"""Choosing the device, and joining the process group that torchrun or Slurm describes."""

import atexit
import datetime
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from runner_pkg import files
from runner_pkg.distributed import comm
from runner_pkg.distributed.device import BACKENDS, Device, choose_device
from runner_pkg.errors import ConfigError

LAUNCHERS = ('none', 'pytorch', 'slurm')
_SLURM = {'RANK': 'SLURM_PROCID', 'WORLD_SIZE': 'SLURM_NTASKS', 'LOCAL_RANK': 'SLURM_LOCALID'}
_failed = threading.Event()


def local_rank() -> int:
    return int(os.environ.get('LOCAL_RANK', comm.rank())) if comm.active() else 0


def detect(launcher: str) -> str:
    """torchrun is recognised without being named."""
    if launcher == 'none' and int(os.environ.get('WORLD_SIZE', 1)) > 1 and 'RANK' in os.environ:
        return 'pytorch'
    return 'pytorch' if launcher == 'none' and comm.world_size() > 1 else launcher


def first_host(nodes: str) -> str:
    """The first name in a Slurm list such as `gpu[03-05,9],cpu1`."""
    return re.sub(r'\[([^\],-]+)[^\]]*\]', r'\1', nodes).split(',')[0]


def slurm_environment(env: Mapping[str, str], port: int | None) -> dict[str, str]:
    _require(env, ['SLURM_PROCID', 'SLURM_NTASKS'], 'slurm', 'Start it with srun.')
    found = {ours: env.get(theirs, '0') for ours, theirs in _SLURM.items()}
    lists = ('SLURM_STEP_NODELIST', 'SLURM_JOB_NODELIST', 'SLURM_NODELIST')
    nodes = next((env[name] for name in lists if name in env), 'localhost')
    counts = env.get('SLURM_STEP_TASKS_PER_NODE') or env.get('SLURM_TASKS_PER_NODE', '')
    runs = re.findall(r'(\d+)(?:\(x(\d+)\))?', counts)  # as in 8(x2),1
    if per_node := [count for count, nodes in runs for _ in range(int(nodes or 1))]:
        found['LOCAL_WORLD_SIZE'] = per_node[int(env.get('SLURM_NODEID', 0)) % len(per_node)]
    # A port from the job's number keeps two jobs on one machine apart.
    default_port = 20000 + int(env.get('SLURM_JOB_ID', 9500)) % 10000
    found['MASTER_ADDR'] = env.get('MASTER_ADDR', first_host(nodes))
    found['MASTER_PORT'] = str(port or env.get('MASTER_PORT', default_port))
    return found


def _require(env: Mapping[str, str], names: list[str], launcher: str, advice: str) -> None:
    missing = [name for name in names if name not in env]
    if missing:
        raise ConfigError(f"launcher='{launcher}' needs {', '.join(missing)} to be set. {advice}")


def join(launcher: str, wanted: Any, dist_cfg: Mapping[str, Any]) -> tuple[torch.device, str]:
    """Returns the device, and a note if the backend is not the one that the config names."""
    if launcher == 'none':
        return choose_device(wanted, None), ''
    options = dict(dist_cfg)
    port, named = options.pop('port', None), options.pop('backend', None)
    if launcher == 'slurm':
        os.environ.update(slurm_environment(os.environ, port))
    local = int(os.environ.get('LOCAL_RANK', 0))
    device = choose_device(wanted, local, bound=launcher == 'slurm')
    timeout = datetime.timedelta(seconds=options.pop('timeout', 1800))
    comm.set_timeout(timeout)
    if comm.active():
        return device, ''
    needed = ['RANK', 'WORLD_SIZE']
    if 'init_method' not in options:
        needed += ['MASTER_ADDR', 'MASTER_PORT']
    _require(os.environ, needed, launcher, 'Start it with torchrun.')
    backend = Device(device).backend if named is None or named in BACKENDS.values() else named
    url = options.pop('init_method', 'env://')
    rank, size = int(os.environ['RANK']), int(os.environ['WORLD_SIZE'])
    store, _, _ = next(rendezvous(url, rank, size, timeout=timeout))
    fresh = dist.PrefixStore(f'attempt_{_attempt(store, rank, size)}', store)  # type: ignore[attr-defined]
    dist.init_process_group(
        backend, store=fresh, rank=rank, world_size=size, timeout=timeout, **options
    )
    atexit.register(_leave)
    if launcher == 'slurm':
        _refuse_a_shared_device(Device(device))
    if named in (None, backend):
        return device, ''
    return device, f'Using {backend}, not {named}: the device is {device.type}.'


def _refuse_a_shared_device(device: Device) -> None:
    """With `--gpus-per-task`, each rank calls its own device number 0, so numbers do not tell."""
    serials = comm.all_gather(device.serial_number())
    for rank, serial in enumerate(serials):
        if serial and (first := serials.index(serial)) != rank:
            raise ConfigError(
                f'device: ranks {first} and {rank} have the same {device.kind} device. Start as '
                'many tasks on each node as it has devices, with --ntasks-per-node.'
            )


def _attempt(store: Any, rank: int, size: int) -> str:
    """A name that all ranks agree on and that no earlier attempt has used.

    torchrun's store outlives a restart, with the dead ranks' addresses still in it, and its
    restart count differs between machines. So each rank posts a new number until rank 0 answers.
    """
    if rank != 0:
        mine = os.urandom(8).hex()
        store.set(f'runner_pkg/hello/{rank}', mine)
        name: str = store.get(f'runner_pkg/answer/{mine}').decode()
        store.set(f'runner_pkg/joined/{name}/{rank}', '1')
        return name
    name = os.urandom(8).hex()
    deadline = datetime.datetime.now() + store.timeout
    for other in range(1, size):
        while not store.check([f'runner_pkg/joined/{name}/{other}']):
            if datetime.datetime.now() > deadline:
                raise TimeoutError(f'Rank {other} did not join within {store.timeout}.')
            store.set(f'runner_pkg/answer/{store.get(f"runner_pkg/hello/{other}").decode()}', name)
            time.sleep(0.002)
    return name


def note_failure() -> None:
    """The other ranks may be waiting for this one, or be gone."""
    _failed.set()


def _leave() -> None:
    """Gloo's threads can abort a process that exits with its groups still open, and NCCL warns of
    a leak. But NCCL waits for the work under way, which after a failure may never end."""
    has_failed = _failed.is_set() or hasattr(sys, 'last_value')
    if comm.active() and (dist.get_backend() == 'gloo' or not has_failed):
        comm.forget_groups()
        dist.destroy_process_group()


def _agent_file(work_dir: Path) -> Path:
    return work_dir / files.PRIVATE_DIR / f'agent_{socket.gethostname()}.json'


def _agent() -> list[float]:
    return [os.getppid(), psutil.Process(os.getppid()).create_time()]


def note_agent(work_dir: Path) -> None:
    if 'TORCHELASTIC_RUN_ID' in os.environ and local_rank() == 0:
        files.write_json(_agent_file(work_dir), {'agent': _agent(), 'worker': os.getpid()})


def slurm_restarts() -> int:
    return int(os.environ.get('SLURM_RESTART_COUNT') or 0)


def was_restarted(work_dir: Path) -> bool:
    """Whether torchrun or Slurm has started this job before.

    torchrun's count misses a restart for a machine that left or joined, so the agent that
    started the earlier attempt is recognised too.
    """
    again = int(os.environ.get('TORCHELASTIC_RESTART_COUNT') or 0) > 0 or slurm_restarts() > 0
    if 'TORCHELASTIC_RUN_ID' in os.environ and local_rank() == 0:
        noted = files.read_json(_agent_file(work_dir)) or {}
        again |= noted.get('agent') == _agent() and noted.get('worker') != os.getpid()
    return any(comm.all_gather(again))
