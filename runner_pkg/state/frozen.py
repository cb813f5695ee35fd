"""`save_frozen=False`: checkpoints without the weights that training leaves as they were.

The file has a fingerprint in place of each. Whoever opens it builds the model again, and gets the
weights from there only if they have that fingerprint.
"""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import nn

from runner_pkg.distributed.fsdp import whole
from runner_pkg.state import key_names
from runner_pkg.state.layout import LeftOut

# Where a checkpoint holds the model's weights, and what their keys begin with there.
_SECTIONS = {'state_dict': '', 'ema_state_dict': 'module.'}
_ROW, _ROWS_AT_ONCE = 4096, 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@cache
def _multipliers(device: torch.device) -> torch.Tensor:
    """Fixed for good, since stored fingerprints depend on them."""
    noise = bytearray(hashlib.shake_128(b'runner_pkg').digest(8 * _ROW))
    return torch.frombuffer(noise, dtype=torch.int64).to(device)


def fingerprint(tensor: torch.Tensor) -> str:
    """From sums of its bits times random numbers. They are exact on any device."""
    tensor = whole(tensor.detach())
    bits = tensor.reshape(-1).view(_INTEGERS.get(tensor.element_size(), torch.int32))
    multipliers, cut = _multipliers(tensor.device), len(bits) // _ROW * _ROW
    pieces = [*torch.split(bits[:cut].view(-1, _ROW), _ROWS_AT_ONCE), bits[None, cut:]]
    sums = torch.cat([(each * multipliers[: each.shape[1]]).sum(1) for each in pieces])
    digest = hashlib.blake2b(f'{tensor.dtype}{list(tensor.shape)}'.encode(), digest_size=8)
    digest.update(sums.cpu().numpy().tobytes())
    return digest.hexdigest()


def frozen_in(model: nn.Module) -> dict[str, str]:
    """The fingerprint of each parameter that needs no gradient, by its key."""
    return {
        key: fingerprint(each)
        for key, each in model.state_dict(keep_vars=True).items()
        if isinstance(each, nn.Parameter)
        and not (each.requires_grad or nn.parameter.is_lazy(each))
        and each.layout == torch.strided
        and each.numel()
    }


def _sections(content: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    return ((content[name], prefix) for name, prefix in _SECTIONS.items() if name in content)


def leave_out(content: Mapping[str, Any], at_start: LeftOut) -> LeftOut:
    """Values are compared, since a frozen weight can still be changed, as a moving average is."""
    gone = {}
    for weights, prefix in _sections(content):
        for key, expected in at_start['fingerprints'].items():
            value = weights.get(prefix + key)
            if isinstance(value, torch.Tensor) and fingerprint(value) == expected:
                del weights[prefix + key]
                gone[key] = expected
    return {'fingerprints': gone, 'load_from': at_start['load_from']}


def put_back(content: Mapping[str, Any], left_out: LeftOut, model: nn.Module) -> list[str]:
    """Complete `content` from the model; or else return the keys that the model has otherwise."""
    own, wanted = model.state_dict(), left_out['fingerprints']
    names = key_names.renamed({key: key for key in wanted}, model)
    found = {key: own[name] for name, key in names.items() if name in own}
    differing = [
        key for key in wanted if key not in found or fingerprint(found[key]) != wanted[key]
    ]
    for weights, prefix in () if differing else _sections(content):
        for key, tensor in found.items():
            weights.setdefault(prefix + key, tensor)
    return differing
