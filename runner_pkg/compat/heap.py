"""When memory that is no longer needed goes back to the system. Without glibc it does nothing."""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_size_t, c_void_p

import psutil
import torch

_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == 'glibc' else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX, _MADV_PAGEOUT = -1, -3, -8, 21
_LARGEST_HEAP_BLOCK_BYTES = 32 << 20


def can_be_tuned() -> bool:
    """Whether this is glibc, and the user has not tuned or replaced its allocator."""
    names = ('MALLOC_', 'GLIBC_TUNABLES', 'LD_PRELOAD')
    return _libc is not None and not any(name.startswith(names) for name in os.environ)


@contextmanager
def keeping_what_is_freed() -> Iterator[None]:
    """glibc hands what a step frees back to the system, and the next step then takes a fault for
    each page of it."""
    if _libc is None:
        yield
        return
    # Setting either stops glibc from adapting both, so they end as the most that it would choose.
    _libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK_BYTES)
    _libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_HEAP_BLOCK_BYTES)


def give_back_what_is_freed() -> None:
    """Small objects that are made between large tensors keep glibc from reusing their room."""
    if _libc is not None:
        _libc.malloc_trim(0)


def keep_tensors_off_the_heap() -> None:
    """Each then has pages of its own. That is slower, but leaves no gaps that nothing fits into."""
    if _libc is not None:
        _libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        _libc.mallopt(_M_ARENA_MAX, 1)  # each further one would reserve 64 MB of addresses for good
        _libc.malloc_trim(0)


def let_go_of(tensor: torch.Tensor) -> None:
    """Pages of a mapped file count as this process's memory until the system is told otherwise."""
    if _libc is not None and tensor.is_cpu and tensor.is_contiguous():
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _libc.madvise(c_void_p(start), c_size_t(tensor.nbytes), _MADV_PAGEOUT)


class _HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in [
            'arena',
            'ordblks',
            'smblks',
            'hblks',
            'hblkhd',
            'usmblks',
            'fsmblks',
            'uordblks',
            'fordblks',
            'top',
        ]
    )


def bytes_in_use() -> int:
    """Without what was freed and only waits in the heap, which can be many of a step's tensors."""
    if mallinfo := getattr(_libc, 'mallinfo2', None):
        mallinfo.restype = _HeapInfo
        info = mallinfo()
        # Importing torch takes far more, unless another allocator stands in for glibc's.
        if (used := int(info.uordblks + info.hblkhd)) > 16 << 20:
            return used
    return int(psutil.Process().memory_info().rss)
