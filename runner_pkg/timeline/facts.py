"""What the rules of a diagnosis need to know about a run, besides its times."""

import math
import os
from pathlib import Path
from typing import Any

import mmengine.runner as stock
import torch

from runner_pkg import compat
from runner_pkg.distributed import launch
from runner_pkg.distributed.wrappers import is_sharded
from runner_pkg.timeline.data_probe import describe


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count()
    try:
        quota, period = Path('/sys/fs/cgroup/cpu.max').read_text().split()
        return min(cores or 1, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no such file, or a quota of 'max'
        return cores or 1


def _dataset_place(dataset: Any) -> str:
    for name in ('__getitem__', '__iter__'):
        code = getattr(getattr(type(dataset), name, None), '__code__', None)
        if code and not code.co_filename.endswith(os.path.join('data', 'dataset.py')):
            return describe(f'{type(dataset).__name__}.{name}', code)
    return type(dataset).__name__


def gather(runner: Any) -> dict[str, Any]:
    loop = runner.train_loop
    loader = loop.dataloader
    dataset = getattr(loader, 'dataset', loader)
    by_epoch = not isinstance(loop, stock.IterBasedTrainLoop)
    hooks = {}
    for hook in runner.hooks:
        interval = getattr(hook, 'interval', None)
        hooks[type(hook).__name__] = {
            'path': getattr(hook, 'config_path', None),
            'interval': interval if isinstance(interval, int) else None,
            'by_epoch': bool(getattr(hook, 'by_epoch', False)),
        }
    return {
        'cores': usable_cores(),
        'local_ranks': launch.local_world_size(),
        'threads': torch.get_num_threads(),
        'workers': getattr(loader, 'num_workers', 0),
        'persistent': bool(getattr(loader, 'persistent_workers', False)),
        'loader_in_config': isinstance(runner.cfg.get('train_dataloader'), dict),
        'iterable': isinstance(dataset, torch.utils.data.IterableDataset),
        'dataset': _dataset_place(dataset),
        'by_epoch': by_epoch,
        'max_iters': runner.max_iters,
        'max_epochs': runner.max_epochs,
        'val_interval': getattr(loop, 'val_interval', None),
        'accumulation': max(map(compat.accumulation, compat.wrappers_of(runner.optim_wrapper))),
        'sharded': is_sharded(runner.model),
        'gc_freeze': bool((runner.cfg.get('env_cfg') or {}).get('gc_freeze')),
        'hooks': hooks,
    }
