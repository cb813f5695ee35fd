"""The same bytes as a tensor of the host and as one of the device; a limit on them; and pinning."""

import ctypes
import weakref

import torch

CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_OTHER_DEVICE = 12
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ('PyCapsule_GetPointer', ctypes.pythonapi)
)
_pinned = weakref.WeakSet()


class Usage:
    limit = None
    allocated = peak = 0

    def add(self, size):
        if self.limit is not None and size > 0 and self.allocated + size > self.limit:
            raise torch.OutOfMemoryError(f'sim out of memory. Tried to allocate {size} bytes.')
        self.allocated += size
        self.peak = max(self.peak, self.allocated)


usage = Usage()


def is_sim(value):
    return isinstance(value, torch.Tensor) and value.device.type == 'sim'


def point(tensor, storage, like):
    """Have a tensor of either side show `storage` as `like` shows its own."""
    view = (like.storage_offset(), like.shape, like.stride())
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    set_storage.redispatch(CPU_KERNEL, tensor, storage, *view)
    return tensor


def adopt(host):
    """A device tensor that takes over the memory of `host`. DLPack lets its label be changed."""
    storage = host.untyped_storage()
    usage.add(storage.nbytes())
    weakref.finalize(storage, usage.add, -storage.nbytes())
    capsule = torch.utils.dlpack.to_dlpack(torch.empty(0, dtype=torch.uint8).set_(storage))
    label = _pointer_in(capsule, b'dltensor') + ctypes.sizeof(ctypes.c_void_p)
    ctypes.c_int.from_address(label).value = _DLPACK_OTHER_DEVICE
    relabelled = torch._C._from_dlpack(capsule).untyped_storage()
    return point(torch._C._acc.create_empty_tensor((0,), host.dtype), relabelled, host)


def on_host(tensor):
    """A host tensor over the same memory. It is valid for as long as `tensor` lives."""
    storage = tensor.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device('cpu'), storage.nbytes()
    )
    return point(torch.empty(0, dtype=tensor.dtype), same, tensor)


def pin(tensor):
    _pinned.add(tensor.untyped_storage())
    return tensor


def is_pinned(tensor, device=None):
    return tensor.untyped_storage() in _pinned


def _pinned_copy(tensor, device=None):
    if not tensor.is_cpu:
        raise RuntimeError(f"cannot pin '{tensor.type()}': only dense CPU tensors can be pinned")
    if is_pinned(tensor):
        return tensor
    return pin(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor))


def _cloned(storage, clone=torch.UntypedStorage.clone):
    if storage.device.type != 'sim':
        return clone(storage)
    as_bytes = torch.empty(0, dtype=torch.uint8, device='sim').set_(storage)
    return as_bytes.clone().untyped_storage()


def _moved(storage, *, device, non_blocking=False, to=torch.UntypedStorage.to):
    if torch.device(device).type != 'sim':
        return to(storage, device=device, non_blocking=non_blocking)
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.to('sim').untyped_storage()


def do_without_an_allocator():
    """A back end in Python can have no allocator, so what needs one is replaced."""
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = _pinned_copy, is_pinned
    torch.UntypedStorage.clone, torch.UntypedStorage.to = _cloned, _moved
