"""Small exchanges between ranks. With one process each is a plain function call.

They travel over a gloo group of their own, so they never queue behind gradients, touch no
accelerator and need no shared disk.
"""

import io
import pickle
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from runner_pkg.compat.collectives import collectives_begun, rendezvous_store

T = TypeVar('T')
_SMALL = 4096
_FRAME_BYTES = 512
_LENGTH = struct.Struct('<Q')
_groups: dict[tuple[int, str], tuple[Any, Any]] = {}
_group_options: dict[str, Any] = {}
_chosen_group: ContextVar[Any] = ContextVar('chosen_group', default=None)


def active() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if active() else 0


def world_size() -> int:
    return dist.get_world_size() if active() else 1


def side_group(name: str = 'objects') -> Any:
    """A CPU group over all ranks. Every rank must make its first call at the same point."""
    if (chosen := _chosen_group.get()) is not None:
        return chosen
    key = (id(dist.group.WORLD), name)
    if key not in _groups:
        # The world group is kept too, so that its id is not given to a later one.
        _groups[key] = (dist.group.WORLD, dist.new_group(backend='gloo', **_group_options))
    return _groups[key][1]


@contextmanager
def over(group: Any) -> Iterator[None]:
    """This thread's exchanges go over `group`, so that they cannot mix with another thread's."""
    token = _chosen_group.set(group)
    try:
        yield
    finally:
        _chosen_group.reset(token)


def set_timeout(timeout: timedelta) -> None:
    """For the side groups that are made from now on. They do not take the main group's."""
    _group_options['timeout'] = timeout


def forget_groups() -> None:
    _groups.clear()


def collectives_entered() -> int:
    """How many this rank has begun, in the groups whose backend counts them."""
    groups = [dist.group.WORLD, *(side for _, side in list(_groups.values()))]
    return sum(map(collectives_begun, groups))


class _Pickler(pickle.Pickler):
    """Sends plain tensors as arrays. Their own pickling runs `torch.save` once for each."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and not value.requires_grad:
            with suppress(TypeError, RuntimeError):  # a type, layout or device that numpy lacks
                return _from_array, (value.numpy(),)
        return NotImplemented


def _from_array(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)


def _packed(value: object) -> bytes:
    packed = io.BytesIO()
    _Pickler(packed, protocol=4).dump(value)
    return packed.getvalue()


def _padded(packed: bytes, size: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(packed.ljust(size, b'\0')), dtype=torch.uint8)


def _frame(packed: bytes) -> torch.Tensor:
    """Its length, and itself if it fits. A short value then takes one exchange, and not two."""
    content = packed if len(packed) <= _FRAME_BYTES else b''
    return _padded(_LENGTH.pack(len(packed)) + content, _LENGTH.size + _FRAME_BYTES)


def _length_in(frame: torch.Tensor) -> int:
    return int(_LENGTH.unpack_from(frame.numpy())[0])  # type: ignore[arg-type]


def _collect(packed: bytes, *, on_all_ranks: bool) -> list[Any]:
    """Every rank's pickle, with zeros after its end. Rank 0 always gets them."""
    frame, group = _frame(packed), side_group()
    frames = frame.new_empty(world_size(), len(frame))
    dist.all_gather(list(frames), frame, group=group)
    longest = max(map(_length_in, frames))
    if longest <= _FRAME_BYTES:
        return list(frames[:, _LENGTH.size :].numpy())
    rows = frame.new_empty(world_size() if on_all_ranks or rank() == 0 else 0, longest)
    if on_all_ranks:
        dist.all_gather(list(rows), _padded(packed, longest), group=group)
    else:
        dist.gather(_padded(packed, longest), list(rows) or None, dst=0, group=group)
    return list(rows.numpy())


def gather(value: T) -> list[T]:
    """Every rank's value, on rank 0. Other ranks get an empty list."""
    if world_size() == 1:
        return [value]
    parts = _collect(_packed(value) if rank() else b'', on_all_ranks=False)
    return [] if rank() else [value, *map(pickle.loads, parts[1:])]


def all_gather(value: T) -> list[T]:
    if world_size() == 1:
        return [value]
    return [pickle.loads(part) for part in _collect(_packed(value), on_all_ranks=True)]


def all_equal(value: object) -> bool:
    """Whether every rank gives the same value."""
    return all(each == value for each in all_gather(value))


def broadcast(value: T, source: int = 0) -> T:
    if world_size() == 1:
        return value
    packed = _packed(value) if rank() == source else b''
    frame = _frame(packed)
    dist.broadcast(frame, source, side_group())
    content: Any = frame[_LENGTH.size :]
    if (length := _length_in(frame)) > _FRAME_BYTES:
        content = _padded(packed, length)
        dist.broadcast(content, source, side_group())
    return value if rank() == source else cast(T, pickle.loads(content.numpy()))


def broadcast_in_place(tensors: list[torch.Tensor]) -> None:
    """Over the main group. Small ones of one type travel together: a broadcast has a fixed cost."""
    groups: dict[Any, list[torch.Tensor]] = {}
    for tensor in tensors:
        key = (tensor.dtype, tensor.device.type) if tensor.numel() <= _SMALL else id(tensor)
        groups.setdefault(key, []).append(tensor.data)
    for group in groups.values():
        if len(group) == 1 and group[0].is_contiguous():
            dist.broadcast(group[0], 0)
            continue
        flat = torch.cat([tensor.reshape(-1) for tensor in group])
        dist.broadcast(flat, 0)
        for tensor, part in zip(group, torch.split(flat, [t.numel() for t in group]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def any_rank(flags: list[bool]) -> list[bool]:
    """For each flag, whether any rank has it set."""
    merged = torch.tensor(flags, dtype=torch.uint8)
    if world_size() > 1:
        dist.all_reduce(merged, dist.ReduceOp.MAX, side_group())
    return [bool(flag) for flag in merged.tolist()]


def all_come_here(place: str, patience_s: float = 5.0) -> bool:
    """Whether every rank makes this call soon. All that make it get the same answer.

    It takes no collective, so the other ranks need not make it at all.
    """
    if world_size() == 1:
        return True
    store, deadline = rendezvous_store(), time.monotonic() + patience_s
    count = store.add(place, 1)
    while count < world_size() and time.monotonic() < deadline:
        time.sleep(0.005)
        count = store.add(place, 0)
    answer = 'all' if count >= world_size() else 'some'
    return bool(store.compare_set(f'{place}/answer', '', answer) == b'all')


def mean_over_ranks(values: dict[str, float]) -> dict[str, float]:
    """The mean of each value over the ranks that have it."""
    parts = all_gather(values)
    every_key = dict.fromkeys(key for part in (values, *parts) for key in part)
    found = {key: [part[key] for part in parts if key in part] for key in every_key}
    return {key: sum(each) / len(each) for key, each in found.items()}
