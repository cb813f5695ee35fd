"""Events, memory, generators and syncs of a device. Other files ask here, and name no CUDA."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from runner_pkg import unix
from runner_pkg.errors import ConfigError

# The backend of torch.distributed for each kind of accelerator. The rest use gloo.
BACKENDS = {'cuda': 'nccl', 'npu': 'hccl', 'mlu': 'cncl', 'musa': 'mccl', 'xpu': 'xccl'}


class Event(Protocol):
    """A mark in a device's queue of work."""

    def record(self, stream: Any = None) -> None: ...

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, later: Any) -> float:
        """In milliseconds."""


class _TimingEvent:
    """An event that never raises. After a fault every call to the device fails, and the error must
    come from the user's next line, not from our clock."""

    def __init__(self, make: Callable[[], Event], record: Callable[[Event], None]) -> None:
        self._event, self._record = make(), record

    def record(self, stream: object = None) -> None:
        with suppress(RuntimeError):
            self._record(self._event)

    def query(self) -> bool:
        with suppress(RuntimeError):
            return self._event.query()
        return False

    def synchronize(self) -> None:
        with suppress(RuntimeError):
            self._event.synchronize()

    def elapsed_time(self, later: '_TimingEvent') -> float:
        with suppress(RuntimeError, ValueError):
            return self._event.elapsed_time(later._event)
        return 0.0


@dataclass(frozen=True)
class Device:
    """It asks the kind's own module, such as `torch.cuda`, and does without what that lacks."""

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
        """Whether torch's profiler sees its kernels, as CUDA activity."""
        return self.kind == 'cuda'

    @property
    def backend(self) -> str:
        return BACKENDS.get(self.kind, 'gloo')

    def _offered(self, name: str) -> Any:
        return None if self.is_host else getattr(getattr(torch, self.kind, None), name, None)

    # The queue

    @property
    def has_events(self) -> bool:
        """Those of MPS cannot be timed without waiting for them."""
        return self.kind != 'mps' and self._offered('Event') is not None

    @property
    def copies_in_background(self) -> bool:
        """From and to pinned memory."""
        return self.has_events and self._offered('current_stream') is not None

    @property
    def is_capturing(self) -> bool:
        """While a graph is captured, an event of ours or a pinned allocation would break it."""
        ask = self._offered('is_current_stream_capturing')
        try:
            return ask is not None and bool(ask())
        except RuntimeError:  # it has failed
            return False

    def _record(self, event: Event) -> None:
        """On this device, which need not be the current one."""
        stream = self._offered('current_stream')
        event.record(stream(self.place) if stream else None)

    def mark(self) -> Event:
        """An event behind all the work that is queued now."""
        event: Event = self._offered('Event')()
        self._record(event)
        return event

    def event_maker(self) -> Callable[[], Event] | None:
        """What makes events that can be timed, if the device has them."""
        if not self.has_events:
            return None
        make = partial(self._offered('Event'), enable_timing=True)
        return partial(_TimingEvent, make, self._record)

    def synchronize(self) -> None:
        if synchronize := self._offered('synchronize'):
            with self.as_current():
                synchronize()

    def is_alive(self) -> bool:
        """After a fault in a kernel, every call to the device fails for the rest of the process."""
        try:
            self.synchronize()
        except RuntimeError:
            return False
        return True

    # Memory

    def allocated_mb(self) -> float | None:
        """None on the host, and on a device that does not say."""
        if read := self._offered('memory_allocated'):
            return float(read(self.place) / 2**20)
        read = self._offered('current_allocated_memory')
        return read() / 2**20 if read else None

    def peak_mb(self) -> float:
        """The most memory used so far: the device's own if it says, and else the process's."""
        if read := self._offered('max_memory_allocated'):
            return float(read(self.place) / 2**20)
        return unix.peak_memory_mb()

    def free_mb(self) -> float | None:
        """What is left beside the most that this process has used."""
        names = ('mem_get_info', 'memory_reserved', 'max_memory_allocated')
        info, reserved, peak = map(self._offered, names)
        if not (info and reserved and peak):
            return None
        return float(info(self.place)[0] + reserved(self.place) - peak(self.place)) / 2**20

    # Numbers

    @property
    def has_tf32(self) -> bool:
        capability = self._offered('get_device_capability')
        return bool(capability and not torch.version.hip and capability(self.place) >= (8, 0))

    @property
    def has_bfloat16(self) -> bool:
        """In hardware: an older GPU imitates it, more slowly than float32."""
        if self.is_gpu:
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
        supported = self._offered('is_bf16_supported')
        return self.is_host or bool(supported and supported())

    def rng_state(self) -> torch.Tensor | None:
        read = self._offered('get_rng_state')
        return read(self.place) if read else None

    def set_rng_state(self, state: torch.Tensor) -> None:
        self._offered('set_rng_state')(state, self.place)

    def as_current(self) -> AbstractContextManager[object]:
        choose = None if self.place.index is None else self._offered('device')
        return choose(self.place) if choose else nullcontext()

    def model_name(self) -> str:
        """For the host, the instructions that torch's kernels use."""
        if self.is_host:
            return f'cpu ({torch.backends.cpu.get_cpu_capability()})'
        name = self._offered('get_device_name')
        return str(name(self.place)) if name else self.kind

    def serial_number(self) -> str | None:
        """The same in every process that uses this device, whatever its index is there."""
        properties = self._offered('get_device_properties')
        uuid = getattr(properties(self.place), 'uuid', None) if properties else None
        return None if uuid is None else str(uuid)


def _default_kind() -> str:
    from mmengine.device import get_device  # which asks CUDA: too early, in a script that we watch

    return str(get_device())


def has_accelerator() -> bool:
    return torch.accelerator.is_available()


def has_gpu() -> bool:
    return torch.cuda.is_available()


def survives_fork() -> bool:
    """Whether a process that is forked from one that has imported mmengine can use its device.

    That import asks CUDA for its devices, and CUDA then refuses to start in a forked process.
    """
    return not (
        torch.version.cuda or torch.version.hip or has_accelerator() or _default_kind() != 'cpu'
    )


def default_device() -> Device:
    return Device(torch.device(_default_kind()))


def choose_device(
    wanted: str | torch.device | None, local: int | None, *, bound: bool = False
) -> torch.device:
    """`local` is this process's rank on its machine, or None if it runs alone. `bound` says that
    the launcher may have shown each rank only its own devices."""
    try:
        device = torch.device(wanted or _default_kind())
    except (RuntimeError, TypeError):
        raise ConfigError(f"device: {wanted!r} is no device. Try 'cpu' or 'cuda'.") from None
    if device.type == 'cpu':
        return device
    module: Any = getattr(torch, device.type, None)
    count = (
        module.device_count() if hasattr(module, 'device_count') and module.is_available() else 0
    )
    index = local if local is not None else device.index
    if bound and index and count:
        index %= count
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
