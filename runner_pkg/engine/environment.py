"""`env_cfg`: settings of the whole process."""

import ctypes
import gc
import multiprocessing
import os
import platform
import resource
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from runner_pkg.config.values import whole_number
from runner_pkg.devices.device import pick_fastest_kernels

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # as in malloc.h
_LARGEST_HEAP_BLOCK_BYTES = 32 << 20


def apply(env_cfg: Mapping[str, Any]) -> None:
    if env_cfg.get('cudnn_benchmark'):
        pick_fastest_kernels()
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


@contextmanager
def keeping_freed_memory(env_cfg: Mapping[str, Any], device: torch.device) -> Iterator[None]:
    """On the CPU. glibc hands what a step frees back to the system, and the next step then takes a
    fault for each page of it. It leaves alone a user who has tuned glibc."""
    tuned = any(name.startswith(('MALLOC_', 'GLIBC_TUNABLES')) for name in os.environ)
    wanted = env_cfg.get('keep_freed_memory', device.type == 'cpu' and not tuned)
    if not wanted or platform.libc_ver()[0] != 'glibc':
        yield
        return
    libc = ctypes.CDLL(None)
    # Setting either stops glibc from adapting both, so they end as the most that it would choose.
    libc.mallopt(_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK_BYTES)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_HEAP_BLOCK_BYTES)
