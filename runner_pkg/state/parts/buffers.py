"""Buffers, such as BatchNorm's statistics. Ranks differ in them, and validation may move them."""

from collections.abc import Mapping

import torch
from torch import nn

from runner_pkg.distributed import comm
from runner_pkg.errors import ResumeWarning
from runner_pkg.loops.loss import loss_state
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.state.frozen import fingerprint
from runner_pkg.state.layout import RankState, State, Tensors
from runner_pkg.state.parts.base import Part, Saved

_LARGE_BYTES = 1 << 16
_OF_LOSS = '/'  # marks the names of the loss's buffers, since no attribute can begin with it


class RankBuffers(Part):
    """They are restored in layers: the file's state dict, then rank 0's entry, then the rank's own.
    A large one is stored only where it differs from the layer below."""

    def __init__(self, train_module: TrainModule) -> None:
        self._train_module = train_module
        self._in_file: dict[str, str] = {}  # fingerprints, as of the latest checkpoint

    def _all(self) -> tuple[Tensors, Tensors]:
        model, loss = self._train_module.module, self._train_module.loss
        of_loss = (
            _buffers(loss, loss_state(self._train_module)) if isinstance(loss, nn.Module) else {}
        )
        return _buffers(model, model.state_dict()), of_loss

    def _named(self) -> Tensors:
        of_model, of_loss = self._all()
        return {**of_model, **{_OF_LOSS + name: each for name, each in of_loss.items()}}

    def for_file(self, *, latest: bool, together: bool) -> RankState:
        """The checkpoint's state dict holds rank 0's."""
        named = self._named()
        mine = _fingerprints(named)
        first = comm.broadcast(mine) if together else mine
        if latest:
            self._in_file = first
        return _entries(named, mine, first) if comm.rank() else _entries({}, {}, {})

    def for_sidecar(self) -> RankState:
        """Beside the latest checkpoint."""
        named = self._named()
        mine = _fingerprints(named)
        first = comm.broadcast(mine)
        return _entries(named, mine, first if comm.rank() else self._in_file)

    def forget_file(self) -> None:
        self._in_file = {}

    @torch.no_grad()
    def restore(self, saved: Saved) -> list[ResumeWarning]:
        self.forget_file()
        for state in (*saved.ranks[:1], saved.mine):
            stored = state.get('buffers', {}), state.get('loss_buffers', {})
            for own, values in zip(self._all(), stored, strict=True):
                for name in own.keys() & values.keys():
                    if values[name].shape == own[name].shape:
                        own[name].copy_(values[name])
        return []


def _fingerprints(buffers: Tensors) -> dict[str, str]:
    """Of the large ones."""
    return {
        name: fingerprint(each)
        for name, each in buffers.items()
        if type(each) is torch.Tensor
        and each.layout == torch.strided
        and each.nbytes >= _LARGE_BYTES
    }


def _entries(buffers: Tensors, own: dict[str, str], below: dict[str, str]) -> RankState:
    """Less the buffers whose fingerprint is that of the layer below."""
    new = {n: each for n, each in buffers.items() if n not in own or own[n] != below.get(n)}
    return {
        'buffers': {n: each for n, each in new.items() if not n.startswith(_OF_LOSS)},
        'loss_buffers': {n[1:]: each for n, each in new.items() if n.startswith(_OF_LOSS)},
    }


def _buffers(module: nn.Module, state: Mapping[str, State]) -> Tensors:
    return {name: buffer for name, buffer in module.named_buffers() if name in state}
