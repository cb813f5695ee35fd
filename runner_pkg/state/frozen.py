"""`save_frozen=False`: checkpoints without the weights that training leaves as they were.

The file has a fingerprint in place of each. Whoever opens it builds the model again, and gets the
weights from there only if they have that fingerprint.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from runner_pkg.distributed.fsdp import whole
from runner_pkg.snapshot import arrays
from runner_pkg.state import key_names
from runner_pkg.state.layout import Checkpoint, LeftOut

# Where a checkpoint holds the model's weights, and what their keys begin with there.
_SECTIONS = {'state_dict': '', 'ema_state_dict': 'module.'}


def fingerprint(tensor: torch.Tensor) -> str:
    """Every rank must call it for a sharded tensor."""
    return arrays.fingerprint(whole(tensor.detach()))


def _frozen_in(model: nn.Module) -> dict[str, str]:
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


class FrozenWeights:
    """The weights that checkpoints leave out while they stay the same. With `saved`, none are."""

    def __init__(self, *, saved: bool) -> None:
        self.saved = saved
        self.fingerprints: dict[str, str] = {}
        self._load_from: str | None = None

    def find_in(self, model: nn.Module, load_from: str | None) -> None:
        """As a run starts. `load_from` is the file that they came from, if any."""
        self.fingerprints, self._load_from = _frozen_in(model), load_from

    def go_on_from(self, content: Checkpoint) -> None:
        """On a resume, leave out only what the file did: the rest may have changed in training."""
        if not self.saved and (left_out := content.get('runner_pkg', {}).get('left_out')):
            self.fingerprints, self._load_from = left_out['fingerprints'], left_out['load_from']

    def leave_out_of(self, content: Checkpoint) -> None:
        """Values are compared, since a frozen weight can still change, as a moving average does."""
        gone = {}
        for weights, prefix in _sections(content):
            for key, expected in self.fingerprints.items():
                value = weights.get(prefix + key)
                if isinstance(value, torch.Tensor) and fingerprint(value) == expected:
                    del weights[prefix + key]
                    gone[key] = expected
        if self.fingerprints:
            content['runner_pkg']['left_out'] = {'fingerprints': gone, 'load_from': self._load_from}


def put_back(content: Mapping[str, Any], left_out: LeftOut, model: nn.Module) -> list[str]:
    """Complete `content` from the model; or return the keys whose weights differ there."""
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
