"""Freeing pinned memory only while its device works.

Once a kernel has failed, freeing pinned memory that a copy has used aborts the process, before any
report. So all such memory of ours is held here, and let go just after the device has answered.
"""

import ctypes
import threading
from contextlib import suppress

import torch

from runner_pkg.compat.autograd import is_used_elsewhere
from runner_pkg.distributed.device import Device

_LEAST_COUNT, _LEAST_BYTES = 64, 16 << 20


class _Held:
    def __init__(self) -> None:
        self.tensors: dict[int, torch.Tensor] = {}  # by the address of their memory
        self.size_bytes = 0
        self.limits = _LEAST_COUNT, _LEAST_BYTES


_held = _Held()


def held(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """For the host's side of each copy that does not block. It keeps `tensor` to itself, and
    returns another over the same memory."""
    storage, other = tensor.untyped_storage(), tensor.detach()
    if storage.data_ptr() not in _held.tensors:
        _held.tensors[storage.data_ptr()] = tensor
        _held.size_bytes += storage.nbytes()
    is_due = len(_held.tensors) > _held.limits[0] or _held.size_bytes > _held.limits[1]
    if is_due and threading.current_thread() is threading.main_thread():
        release(device)
    return other


def release(device: torch.device) -> None:
    """Free what nothing else uses, unless the device has failed."""
    if not (_held.tensors and Device(device).copies_in_background) or Device(device).is_capturing:
        return
    used = {key: tensor for key, tensor in list(_held.tensors.items()) if is_used_elsewhere(tensor)}
    with suppress(RuntimeError):
        Device(device).mark()
        _held.tensors = used
        _held.size_bytes = sum(tensor.untyped_storage().nbytes() for tensor in used.values())
        _held.limits = 2 * len(used) + _LEAST_COUNT, _held.size_bytes + _LEAST_BYTES
        return
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_held.tensors))  # not even as Python exits
