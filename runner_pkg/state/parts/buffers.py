"""Buffers, such as BatchNorm's statistics. Ranks differ in them, and validation may move them."""

from collections.abc import Mapping

import torch
from torch import nn

from runner_pkg.distributed import comm
from runner_pkg.models.learner import Learner
from runner_pkg.models.loss import loss_state
from runner_pkg.state.frozen import fingerprint
from runner_pkg.state.layout import RankState, State, Tensors
from runner_pkg.state.parts.base import Part, Saved

_LARGE_BYTES = 1 << 16


class RankBuffers(Part):
    """They are restored in layers: the file's state dict, then rank 0's entry, then the rank's own.
    A large one is stored only where it differs from the layer below."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._in_file: dict[str, str] = {}  # fingerprints, as of the latest checkpoint

    def _all(self) -> tuple[Tensors, Tensors]:
        model, loss = self._learner.module, self._learner.loss
        of_loss = _buffers(loss, loss_state(self._learner)) if isinstance(loss, nn.Module) else {}
        return _buffers(model, model.state_dict()), of_loss

    def entries(self, *, for_notes: bool, together: bool, latest: bool) -> RankState:
        """For a checkpoint, which holds rank 0's anyway; or for notes on the latest one."""
        of_model, of_loss = self._all()
        named = {**of_model, **{f'/{name}': each for name, each in of_loss.items()}}
        mine = {name: fingerprint(each) for name, each in named.items() if _is_large(each)}
        first = comm.broadcast(mine) if together else mine
        if latest and not for_notes:
            self._in_file = first
        below = self._in_file if for_notes and comm.rank() == 0 else first
        known = {name for name in mine if mine[name] == below.get(name)}
        if comm.rank() == 0 and not for_notes:
            known = set(named)
        return {
            'buffers': {name: each for name, each in of_model.items() if name not in known},
            'loss_buffers': {
                name: each for name, each in of_loss.items() if f'/{name}' not in known
            },
        }

    def forget_file(self) -> None:
        self._in_file = {}

    @torch.no_grad()
    def restore(self, saved: Saved) -> list[str]:
        self.forget_file()
        for state in (*saved.ranks[:1], saved.mine):
            stored = state.get('buffers', {}), state.get('loss_buffers', {})
            for own, values in zip(self._all(), stored, strict=True):
                for name in own.keys() & values.keys():
                    if values[name].shape == own[name].shape:
                        own[name].copy_(values[name])
        return []


def _is_large(buffer: torch.Tensor) -> bool:
    return (
        type(buffer) is torch.Tensor
        and buffer.layout == torch.strided
        and buffer.nbytes >= _LARGE_BYTES
    )


def _buffers(module: nn.Module, state: Mapping[str, State]) -> Tensors:
    return {name: buffer for name, buffer in module.named_buffers() if name in state}
