"""`env_cfg`: settings of the whole process."""

import gc
import multiprocessing
import os
import resource
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from runner_pkg.compat import heap
from runner_pkg.config.values import whole_number
from runner_pkg.devices import kernels
from runner_pkg.errors import ConfigError


def apply(env_cfg: Mapping[str, Any]) -> None:
    if env_cfg.get('cudnn_benchmark'):
        kernels.pick_fastest()
    if (tf32 := env_cfg.get('tf32')) is not None:
        if not isinstance(tf32, bool):
            raise ConfigError(f'tf32 must be True or False, not {tf32!r}.')
        kernels.allow_tf32(tf32)
    mp_cfg = env_cfg.get('mp_cfg') or {}
    multiprocessing.set_start_method(mp_cfg.get('mp_start_method', 'fork'), force=True)
    import cv2  # mmengine has loaded it already

    cv2.setNumThreads(mp_cfg.get('opencv_num_threads', 0))
    for key in ('num_threads', 'gc_threshold', 'resource_limit'):
        if env_cfg.get(key) is not None:
            whole_number(key, env_cfg[key])
    if env_cfg.get('num_threads'):
        torch.set_num_threads(int(env_cfg['num_threads']))
    # Each tensor that a worker shares holds a file descriptor.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, int(env_cfg.get('resource_limit') or 4096))
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))


@contextmanager
def garbage_settings(env_cfg: Mapping[str, Any]) -> Iterator[None]:
    """`gc_freeze` takes all that exists when training starts out of later collections."""
    before = gc.get_threshold()
    if env_cfg.get('gc_threshold'):
        gc.set_threshold(int(env_cfg['gc_threshold']), *before[1:])
    if env_cfg.get('gc_freeze'):
        gc.freeze()
    try:
        yield
    finally:
        gc.set_threshold(*before)
        if env_cfg.get('gc_freeze'):
            gc.unfreeze()


def keeping_freed_memory(
    env_cfg: Mapping[str, Any], device: torch.device
) -> AbstractContextManager[None]:
    """On the CPU. glibc hands what a step frees back to the system, and the next step then takes a
    fault for each page of it. It leaves alone a user who has tuned glibc."""
    tuned = any(name.startswith(('MALLOC_', 'GLIBC_TUNABLES')) for name in os.environ)
    wanted = env_cfg.get('keep_freed_memory', device.type == 'cpu' and not tuned)
    return heap.keeping_what_is_freed() if wanted else nullcontext()
