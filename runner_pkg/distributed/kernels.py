"""Which kernels the device picks. These settings hold for the whole process."""

import os

import torch


def pick_fastest() -> None:
    """Have cuDNN time its convolutions for each new shape of input."""
    torch.backends.cudnn.benchmark = True


def allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def uses_tf32() -> bool:
    """In products. Newer versions of torch have a second switch, and refuse to read the other."""
    matmul = torch.backends.cuda.matmul
    newer = getattr(matmul, 'fp32_precision', None)
    return bool(matmul.allow_tf32 if newer is None else newer == 'tf32')


def prepare_for_determinism() -> None:
    """cuBLAS reads this at its first call. mmengine's `set_random_seed` sets all the rest."""
    if os.environ.get('CUBLAS_WORKSPACE_CONFIG') != ':16:8':  # the other deterministic value
        os.environ['CUBLAS_WORKSPACE_CONFIG'] = ':4096:8'


def report_faults_at_once() -> None:
    """Before the device is first used: have each kernel end before the next line runs."""
    os.environ.update(CUDA_LAUNCH_BLOCKING='1', ASCEND_LAUNCH_BLOCKING='1')
