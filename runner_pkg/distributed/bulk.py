"""Handing a checkpoint to every rank, which then holds it once. A pickle would hold it thrice."""

import io
import pickle
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from runner_pkg.distributed import comm

T = TypeVar('T')
_LARGE_BYTES = 1 << 16
_PIECE_BYTES = 1 << 26


class _Packer(pickle.Pickler):
    """Large tensors stay out of the pickle, which says only where each lies in `blocks`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.blocks: list[torch.Tensor] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            return None
        if value.is_quantized or (storage := value.untyped_storage()).nbytes() < _LARGE_BYTES:
            return None
        if storage.data_ptr() not in self._numbers:  # tied weights share one
            self._numbers[storage.data_ptr()] = len(self.blocks)
            self.blocks.append(torch.empty(0, dtype=torch.uint8).set_(storage))
        view = value.storage_offset(), value.shape, value.stride()
        return self._numbers[storage.data_ptr()], value.dtype, view


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: bytes, blocks: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(packed))
        self._blocks = blocks

    def persistent_load(self, where: Any) -> torch.Tensor:
        number, dtype, view = where
        return torch.empty(0, dtype=dtype).set_(self._blocks[number].untyped_storage(), *view)


def broadcast(value: T, source: int = 0) -> T:
    if comm.world_size() == 1:
        return value
    file, is_source = io.BytesIO(), comm.rank() == source
    packer = _Packer(file)
    packer.dump(value if is_source else None)
    packed, sizes = comm.broadcast((file.getvalue(), list(map(len, packer.blocks))), source)
    blocks = packer.blocks or [torch.empty(size, dtype=torch.uint8) for size in sizes]
    for block in blocks:
        for piece in torch.split(block, _PIECE_BYTES):
            dist.broadcast(piece, source, comm.side_group())
    return value if is_source else _Unpacker(packed, blocks).load()
