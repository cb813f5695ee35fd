"""Events, memory, generators and syncs of a device. Other files ask here, and name no CUDA."""

import resource
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from mmengine.device import get_device
from torch import nn

from runner_pkg.errors import ConfigError

# The backend of torch.distributed for each kind of accelerator. The rest use gloo.
BACKENDS = {'cuda': 'nccl', 'npu': 'hccl', 'mlu': 'cncl', 'musa': 'mccl'}


class Event(Protocol):
    """A mark in a device's queue of work."""

    def record(self) -> None: ...

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, later: Any) -> float:
        """In milliseconds."""


@dataclass(frozen=True)
class Device:
    place: torch.device

    @classmethod
    def of(cls, model: nn.Module) -> 'Device':
        weight = next(model.parameters(), None)
        return cls(torch.device('cpu') if weight is None else weight.device)

    @property
    def kind(self) -> str:
        return self.place.type

    @property
    def is_host(self) -> bool:
        return self.kind == 'cpu'

    @property
    def is_gpu(self) -> bool:
        """Whether it copies from pinned memory without blocking, and torch's profiler sees it."""
        return self.kind == 'cuda'

    @property
    def backend(self) -> str:
        return BACKENDS.get(self.kind, 'gloo')

    @property
    def _api(self) -> Any:
        """Such as `torch.cuda`."""
        return getattr(torch, self.kind, None)

    def event_maker(self) -> Callable[[], Event] | None:
        """What makes events that can be timed, if the device has them."""
        event = None if self.kind in ('cpu', 'mps') else getattr(self._api, 'Event', None)
        return partial(event, enable_timing=True) if event else None

    def synchronize(self) -> None:
        self._api.synchronize()

    def allocated_mb(self) -> float:
        return torch.cuda.memory_allocated() / 2**20 if self.is_gpu else 0

    def peak_mb(self) -> float:
        """The most memory used so far: a GPU's own, and for other devices the process's."""
        if self.is_gpu:
            return torch.cuda.max_memory_allocated() / 2**20
        unit_bytes = 1 if sys.platform == 'darwin' else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 2**20

    def rng_state(self) -> torch.Tensor:
        state: torch.Tensor = self._api.get_rng_state(self.place)
        return state

    def set_rng_state(self, state: torch.Tensor) -> None:
        self._api.set_rng_state(state, self.place)


def has_accelerator() -> bool:
    return torch.accelerator.is_available()


def has_gpu() -> bool:
    return torch.cuda.is_available()


def default_device() -> Device:
    return Device(torch.device(get_device()))


def pick_fastest_kernels() -> None:
    """Have cuDNN time its convolutions for each new shape of input."""
    torch.backends.cudnn.benchmark = True


def choose_device(wanted: str | torch.device | None, local: int | None) -> torch.device:
    """`local` is this process's rank on its machine, or None if it runs alone."""
    try:
        device = torch.device(wanted or get_device())
    except (RuntimeError, TypeError):
        raise ConfigError(f"device: {wanted!r} is no device. Try 'cpu' or 'cuda'.") from None
    if device.type == 'cpu':
        return device
    module: Any = getattr(torch, device.type, None)
    count = (
        module.device_count() if hasattr(module, 'device_count') and module.is_available() else 0
    )
    index = local if local is not None else device.index
    if (index or 0) >= count:
        asked = f'local rank {local} needs its own' if local else f'{device} was asked for'
        raise ConfigError(
            f'device: {asked}, but this machine has {count} {device.type} devices. '
            + ('Lower --nproc-per-node, or set' if local else 'Set')
            + " device='cpu'."
        )
    if hasattr(module, 'set_device'):
        index = module.current_device() if index is None else index
        module.set_device(index)
        return torch.device(device.type, index)
    return device
