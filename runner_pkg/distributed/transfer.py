"""Copies between the host and a device that do not make the host wait for the device's queue."""

import mmap
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from runner_pkg.distributed import pinned
from runner_pkg.distributed.device import Device, Event


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def upload(tensor: torch.Tensor, device: torch.device, *, is_new: bool = False) -> torch.Tensor:
    """A copy from ordinary memory would wait for the queue, so it goes through pinned memory.

    So does one from pinned memory, unless that `is_new`: its owner may fill it again too soon.
    """
    if not (tensor.is_cpu and is_dense(tensor) and Device(device).copies_in_background):
        return tensor.to(device)
    if type(tensor) is not torch.Tensor:  # a subclass may not know how to be pinned
        return tensor.to(device, non_blocking=is_new or not tensor.is_pinned())
    if not is_new and tensor.is_pinned():
        own = tensor.new_empty(tensor.shape, pin_memory=True) if tensor.is_contiguous() else None
        tensor = tensor.clone() if own is None else own.copy_(tensor)
    tensor = (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
    pinned.held(tensor.detach(), device)
    return tensor.to(device, non_blocking=True)


def host_buffer(like: torch.Tensor) -> torch.Tensor:
    """Memory to copy `like` into again and again. Workers that fork later do not double it, as
    they would ordinary memory once it is written to: pinned and shared memory are not copied."""
    plain = torch.empty_like(like, device='cpu')
    if Device(like.device).copies_in_background:
        # The machine may allow no more of it.
        with suppress(RuntimeError), Device(like.device).as_current():
            return plain.pin_memory()
    shared = torch.frombuffer(mmap.mmap(-1, plain.nbytes), dtype=torch.uint8)
    shared.numpy().fill(0)  # through numpy, because torch would start a second pool of threads
    return shared.view(plain.dtype).as_strided(plain.shape, plain.stride())


class Download:
    """Copies to the host. Make them all, call `close`, and read them only after `wait`."""

    def __init__(self) -> None:
        self._devices: set[Device] = set()
        self._ends: list[Event] = []

    def copy(self, tensor: torch.Tensor, into: torch.Tensor | None = None) -> torch.Tensor:
        tensor, device = tensor.detach(), Device(tensor.device)
        later = not tensor.is_cpu and is_dense(tensor) and device.copies_in_background
        if into is None:
            into = tensor.to('cpu', non_blocking=later, copy=True)
        else:
            into = into.copy_(tensor, non_blocking=later).detach()
        if later:
            self._devices.add(device)
            if type(into) is torch.Tensor:
                return pinned.held(into, tensor.device)
        return into

    def copy_all(self, data: Any) -> Any:
        """The device's tensors in dicts, lists and tuples. Rows that are alike travel as one."""
        if is_on_device(data):
            return self.copy(data)
        if isinstance(data, Mapping):
            return {key: self.copy_all(value) for key, value in data.items()}
        if type(data) not in (list, tuple):
            return data
        if all(map(is_on_device, data)) and len({(t.shape, t.dtype, t.device) for t in data}) == 1:
            return type(data)(self.copy(torch.stack(data)))
        return type(data)(map(self.copy_all, data))

    def close(self) -> None:
        self._ends = [device.mark() for device in self._devices]

    @property
    def is_done(self) -> bool:
        return all(end.query() for end in self._ends)

    def wait(self) -> None:
        for end in self._ends:
            if not end.query():
                end.synchronize()


def is_on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu


def fetched(data: Any) -> Any:
    """`data` on the host. It waits for the device once, however many tensors there are."""
    download = Download()
    result = download.copy_all(data)
    download.close()
    download.wait()
    return result
