"""The same bytes as a tensor of the host and as one of a device; their allocator; and pinning."""

import ctypes
import threading
import weakref
from collections import Counter

import torch

from tests.device.sim.queue import DEVICES, context

CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_OTHER_DEVICE = 12
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ('PyCapsule_GetPointer', ctypes.pythonapi)
)
_pinned = weakref.WeakSet()


used_by_a_copy = weakref.WeakSet()
aborts = []


class Usage:
    """A caching allocator: a block that is freed stays reserved, for the next of its size."""

    def __init__(self):
        self.limit, self.cached = None, Counter()
        self.allocated = self.peak = 0

    @property
    def reserved(self):
        return self.allocated + sum(size * count for size, count in list(self.cached.items()))

    def take(self, size):
        if self.limit is not None and size and self.allocated + size > self.limit:
            raise torch.OutOfMemoryError(f'sim out of memory. Tried to allocate {size} bytes.')
        if self.cached[size]:
            self.cached[size] -= 1
        elif self.limit is not None and self.reserved + size > self.limit:
            self.cached.clear()
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def free(self, size):
        self.allocated -= size
        self.cached[size] += 1


usages = [Usage() for _ in range(DEVICES)]


def is_sim(value):
    return isinstance(value, torch.Tensor) and value.device.type == 'sim'


def point(tensor, storage, like):
    """Have a tensor of either side show `storage` as `like` shows its own."""
    view = (like.storage_offset(), like.shape, like.stride())
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    set_storage.redispatch(CPU_KERNEL, tensor, storage, *view)
    return tensor


def adopt(host, index):
    """A tensor of that device, which takes over the memory of `host`."""
    storage, usage = host.untyped_storage(), usages[index]
    usage.take(storage.nbytes())
    weakref.finalize(storage, usage.free, storage.nbytes())
    whole = _relabelled(torch.empty(0, dtype=torch.uint8).set_(storage), index)
    return point(
        _relabelled(torch.empty(0, dtype=host.dtype), index), whole.untyped_storage(), host
    )


def _relabelled(tensor, index):
    """DLPack lets a tensor's device be changed."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    label = _pointer_in(capsule, b'dltensor') + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int * 2).from_address(label)[:] = _DLPACK_OTHER_DEVICE, index
    return torch._C._from_dlpack(capsule)


def on_host(tensor):
    """A host tensor over the same memory. It is valid for as long as `tensor` lives."""
    storage = tensor.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device('cpu'), storage.nbytes()
    )
    return point(torch.empty(0, dtype=tensor.dtype), same, tensor)


def pin(tensor):
    context.not_in_a_capture('a pinned allocation')
    _pinned.add(tensor.untyped_storage())
    return tensor


def note_copy(pinned):
    """CUDA records an event when such memory is freed, and aborts if it cannot."""
    if (storage := pinned.untyped_storage()) not in used_by_a_copy:
        used_by_a_copy.add(storage)
        weakref.finalize(storage, _free_pinned).atexit = False


def _free_pinned():
    if context.has_failed:
        aborts.append(threading.current_thread().name)


def is_pinned(tensor, device=None):
    return tensor.untyped_storage() in _pinned


def _pinned_copy(tensor, device=None):
    if not tensor.is_cpu:
        raise RuntimeError(f"cannot pin '{tensor.type()}': only dense CPU tensors can be pinned")
    if is_pinned(tensor):
        return tensor
    return pin(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor))


def _new_empty(tensor, *args, pin_memory=False, new_empty=torch.Tensor.new_empty, **kwargs):
    made = new_empty(tensor, *args, **kwargs)
    return pin(made) if pin_memory else made


def _cloned(storage, clone=torch.UntypedStorage.clone):
    if storage.device.type != 'sim':
        return clone(storage)
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.clone().untyped_storage()


def _moved(storage, *, device, non_blocking=False, to=torch.UntypedStorage.to):
    if torch.device(device).type != 'sim':
        return to(storage, device=device, non_blocking=non_blocking)
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.to(device).untyped_storage()


def do_without_an_allocator():
    """A back end in Python can have no allocator, so what needs one is replaced."""
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = _pinned_copy, is_pinned
    torch.Tensor.new_empty = _new_empty
    torch.UntypedStorage.clone, torch.UntypedStorage.to = _cloned, _moved
