"""`env_cfg`: settings of the whole process."""

import gc
import multiprocessing
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from runner_pkg import unix
from runner_pkg.compat import heap
from runner_pkg.config.sections import EnvConfig
from runner_pkg.distributed import kernels


def apply(env: EnvConfig) -> None:
    if env.cudnn_benchmark:
        kernels.pick_fastest()
    if env.tf32 is not None:
        kernels.allow_tf32(env.tf32)
    if env.mp_cfg.mp_start_method is not None:
        multiprocessing.set_start_method(env.mp_cfg.mp_start_method, force=True)
    if env.mp_cfg.opencv_num_threads is not None:
        import cv2  # mmengine has loaded it already

        cv2.setNumThreads(env.mp_cfg.opencv_num_threads)
    if env.num_threads:
        torch.set_num_threads(int(env.num_threads))


def while_running(env: EnvConfig) -> AbstractContextManager[None]:
    """Each tensor that a worker shares holds a file descriptor."""
    return unix.allowing_open_files(int(env.resource_limit))


@contextmanager
def while_training(env: EnvConfig) -> Iterator[None]:
    """`gc_freeze` takes all that exists when training starts out of later collections."""
    with ExitStack() as stack:
        if env.gc_threshold:
            stack.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(int(env.gc_threshold))
        if env.gc_freeze:
            gc.freeze()
            stack.callback(gc.unfreeze)
        if env.keep_freed_memory:
            stack.enter_context(heap.keeping_what_is_freed())
        yield
