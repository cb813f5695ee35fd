"""Running out of memory, on a device or on the host."""

import gc
import itertools
import re
import traceback

import torch
from mmengine.logging import MMLogger

from runner_pkg.compat import heap

_SIGNS = re.compile(
    r"out of memory|can't allocate memory|not enough memory|cannot allocate memory|std::bad_alloc"
    r'|_STATUS_ALLOC_FAILED|could not create a (primitive|memory)$',
    re.IGNORECASE,
)
_NEW_LENGTHS = itertools.count(2)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_SIGNS.search(str(error).split('\n')[0]))


def free_what_it_holds(error: BaseException) -> None:
    """The frames of its traceback keep every activation alive."""
    for each in filter(None, (error, error.__context__)):
        traceback.clear_frames(each.__traceback__)
        for frame, _ in traceback.walk_tb(each.__traceback__):
            len(frame.f_locals)  # before Python 3.13 a copy, which only a new read updates
    # A backward pass that fails leaves its other tasks, with their tensors, in the engine's queue
    # until the next one runs.
    with torch.enable_grad():
        torch.autograd.grad((leaf := torch.zeros((), requires_grad=True)) + 0, leaf)
    gc.collect()
    if not isinstance(error, torch.OutOfMemoryError):  # it was the host's
        heap.keep_tensors_off_the_heap()
        _turn_off_onednn_if_it_is_broken()


def _turn_off_onednn_if_it_is_broken() -> None:
    """It compiles a kernel for each new shape. Once that has lacked memory, it always fails."""
    try:
        torch.nn.functional.gelu(torch.zeros(1, 1, 1, 1, next(_NEW_LENGTHS), device='cpu'))
    except (RuntimeError, MemoryError):
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        MMLogger.get_current_instance().warning(
            'oneDNN ran out of memory, and does not recover, so it is now off. Convolutions on '
            'the CPU will be slower.',
            extra={'any_rank': True},
        )
