"""Telling whether a tensor or an array has changed, by all of its bytes; and writing to one."""

import hashlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn

from runner_pkg.distributed.fsdp import local_part
from runner_pkg.distributed.transfer import fetched, is_dense

_ROW, _ROWS_AT_ONCE = 4096, 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def has_readable_bytes(value: Any) -> bool:
    """A file that is mapped for reading cannot change, and may be very large."""
    if isinstance(value, np.ndarray):
        return not (value.dtype.hasobject or getattr(value, 'mode', '') == 'r')
    if not isinstance(value, torch.Tensor):
        return True
    value = local_part(value)
    has_own_storage = type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    is_odd = value.is_meta or value.is_quantized or value.is_nested or nn.parameter.is_lazy(value)
    return has_own_storage and not is_odd


def plain_view(value: Any) -> Any:
    """A plain tensor or array over the same memory."""
    if isinstance(value, torch.Tensor):
        view = local_part(value.detach())
        return view if type(view) is torch.Tensor else view.as_subclass(torch.Tensor)
    return np.asarray(value if isinstance(value, np.ndarray) else memoryview(value))


def form_of(value: Any) -> str:
    view = plain_view(value)
    return f'{view.dtype}{list(view.shape)}'


@cache
def _multipliers(device: torch.device) -> torch.Tensor:
    """Fixed for good, since stored digests depend on them."""
    noise = bytearray(hashlib.shake_128(b'runner_pkg').digest(8 * _ROW))
    return torch.frombuffer(noise, dtype=torch.int64).to(device)


def _sums_of(tensor: torch.Tensor) -> torch.Tensor:
    """Of its bits times random numbers. They are exact on any device."""
    bits = tensor.reshape(-1).view(_INTEGERS.get(tensor.element_size(), torch.int32))
    multipliers, cut = _multipliers(tensor.device), len(bits) // _ROW * _ROW
    pieces = [*torch.split(bits[:cut].view(-1, _ROW), _ROWS_AT_ONCE), bits[None, cut:]]
    return torch.cat([(piece * multipliers[: piece.shape[1]]).sum(1) for piece in pieces])


def fingerprint(tensor: torch.Tensor) -> str:
    """The same on any device."""
    digest = hashlib.blake2b(f'{tensor.dtype}{list(tensor.shape)}'.encode(), digest_size=8)
    digest.update(_sums_of(tensor).cpu().numpy().tobytes())
    return digest.hexdigest()


def _summary_of(view: Any) -> Any:
    """Its bytes; or on a device, their sums, which are much less to bring over."""
    if not isinstance(view, torch.Tensor):
        return np.ascontiguousarray(view).reshape(-1).view(np.uint8)
    if not is_dense(view):
        view = view.to_sparse().coalesce()
        return torch.cat([_sums_of(view.indices()), _sums_of(view.values())])
    flat = view.resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8) if flat.is_cpu else _sums_of(flat)


def digests_of(values: Sequence[Any]) -> list[str]:
    """It waits for the device once."""
    views = [plain_view(value) for value in values]
    on_device = {
        index: _summary_of(view)
        for index, view in enumerate(views)
        if isinstance(view, torch.Tensor) and not view.is_cpu
    }
    sums = fetched(on_device) if on_device else {}
    digests = []
    for index, view in enumerate(views):
        digest = hashlib.sha1(form_of(view).encode(), usedforsecurity=False)
        digest.update(np.asarray(sums[index] if index in sums else _summary_of(view)).data)
        digests.append(digest.hexdigest()[:24])
    return digests


def host_copy(value: Any) -> Any:
    view = plain_view(value)
    return view.to('cpu', copy=True) if isinstance(view, torch.Tensor) else view.copy()


def overwrite(target: Any, content: Any) -> None:
    """In place, so that whoever else holds `target` sees it. `content` is on the host."""
    view = plain_view(target)
    if not isinstance(view, torch.Tensor):
        if form_of(view) == form_of(content) or isinstance(target, np.ndarray):
            view[...] = content
        else:
            del view, target[:]
            target.extend(content.tolist())
    elif form_of(view) != form_of(content) or not is_dense(view):
        target.data = content.to(view.device, copy=True)
    else:
        # An expanded tensor has each number once, and refuses to be written to more often.
        once = tuple(slice(1 if step == 0 else None) for step in view.stride())
        with torch.inference_mode(view.is_inference()):
            view[once].copy_(content[once])


def is_an_order(value: Any) -> bool:
    """Whether it has each of the numbers below its length once, and so tells nothing of samples."""
    if type(value) is list:
        is_whole = len(value) > 1 and type(value[0]) is int and set(map(type, value)) == {int}
        return is_whole and sum(value) * 2 == len(value) * (len(value) - 1) == 2 * sum(set(value))
    if not (type(value) is np.ndarray or (type(value) is torch.Tensor and value.is_cpu)):
        return False
    if value.ndim != 1 or len(value) < 2 or 'int' not in str(value.dtype):
        return False
    numbers = np.asarray(value)
    if numbers.min() != 0 or numbers.max() != len(numbers) - 1:
        return False
    seen = np.zeros(len(numbers), bool)
    seen[numbers] = True
    return bool(seen.all())


def is_a_count(value: Any) -> bool:
    """One number, as Hugging Face's datasets keep their epoch."""
    return type(value) is torch.Tensor and value.is_cpu and value.ndim == 0
