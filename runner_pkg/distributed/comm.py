"""Small exchanges between ranks. With one process each is a plain function call.

They travel over a gloo group of their own, so they never queue behind gradients, touch no
accelerator and need no shared disk.
"""

import hashlib
import io
import pickle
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
_MEAN_SLOTS = 63
_SMALL = 4096
_FRAME_BYTES = 512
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


def gather(value: T) -> list[T]:
    """Every rank's value, on rank 0. Other ranks get an empty list."""
    if world_size() == 1:
        return [value]
    parts: list[Any] | None = [None] * world_size() if rank() == 0 else None
    # Rank 0 keeps its own. All are padded to the longest, but it is spared the pickling.
    dist.gather_object(_packed(value) if rank() else b'', parts, dst=0, group=side_group())
    return [value, *map(pickle.loads, parts[1:])] if parts else []


def _frame(packed: bytes) -> torch.Tensor:
    """Of a fixed size, so that a short value takes one exchange, and not one more for its length.
    A long one leaves it empty."""
    content = packed if len(packed) <= _FRAME_BYTES else b''
    return torch.frombuffer(bytearray(content.ljust(_FRAME_BYTES, b'\0')), dtype=torch.uint8)


def all_gather(value: T) -> list[T]:
    if world_size() == 1:
        return [value]
    packed, frames = _packed(value), torch.empty(world_size(), _FRAME_BYTES, dtype=torch.uint8)
    dist.all_gather(list(frames), _frame(packed), group=side_group())
    parts = [frame.tobytes() for frame in frames.numpy()]
    if not all(part[0] for part in parts):
        dist.all_gather_object(parts, packed, group=side_group())
    return [pickle.loads(part) for part in parts]


def all_equal(value: object) -> bool:
    """Whether every rank gives the same value."""
    return all(each == value for each in all_gather(value))


def broadcast(value: T, source: int = 0) -> T:
    if world_size() == 1:
        return value
    box = [_packed(value) if rank() == source else b'']
    frame = _frame(box[0])
    dist.broadcast(frame, source, side_group())
    if frame[0]:
        box = [frame.numpy().tobytes()]
    else:
        dist.broadcast_object_list(box, src=source, group=side_group())
    return value if rank() == source else cast(T, pickle.loads(box[0]))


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
    """The mean of each value over the ranks that have it.

    Ranks nearly always have the same keys, and then one row of numbers from each is enough. Each
    row begins with a digest of its keys, by which all ranks see whether that is so.
    """
    keys = sorted(values)
    digest = hashlib.blake2b(repr(keys).encode(), digest_size=6).digest()  # a float64 holds 6 bytes
    row = [int.from_bytes(digest, 'big'), *(values[key] for key in keys[:_MEAN_SLOTS])]
    mine = torch.tensor(row + [0] * (1 + _MEAN_SLOTS - len(row)), dtype=torch.float64)
    table = mine.new_empty(world_size(), len(mine))
    dist.all_gather(list(table), mine, group=side_group())
    if len(set(table[:, 0].tolist())) == 1 and len(keys) <= _MEAN_SLOTS:
        means = dict(zip(keys, table[:, 1:].mean(0).tolist(), strict=False))
        return {key: means[key] for key in values}
    parts = all_gather(values)
    every_key = dict.fromkeys(key for part in (values, *parts) for key in part)
    found = {key: [part[key] for part in parts if key in part] for key in every_key}
    return {key: sum(each) / len(each) for key, each in found.items()}
