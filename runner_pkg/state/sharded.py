"""Checkpoints of FSDP runs: a folder of torch.distributed.checkpoint shards, and an index.

The index is an ordinary checkpoint with a placeholder where each sharded tensor would be.
"""

import inspect
import os
import pickle
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint.api import CheckpointException

from runner_pkg import files
from runner_pkg.distributed import comm, fsdp
from runner_pkg.errors import CheckpointError
from runner_pkg.state.plain import KIND
from runner_pkg.state.reading import OURS, SHARDED_INDEX, UnsafeCheckpoint, checksum
from runner_pkg.state.remote import Remote
from runner_pkg.state.store import Place


class Shards:
    """A `copy` for `Flattener` that sets the sharded tensors aside."""

    def __init__(self, copy: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.tensors: dict[str, Any] = {}
        self._copy = copy

    def __call__(self, tensor: torch.Tensor) -> Any:
        if not isinstance(tensor, dtensor.DTensor):
            return self._copy(tensor)
        key = f'tensor_{len(self.tensors)}'
        self.tensors[key] = self._copy(tensor)
        return {KIND: 'shard', 'key': key, 'shape': tuple(tensor.shape), 'dtype': tensor.dtype}


def write(path: Place, index: dict[str, Any], shards: Shards, work_dir: Path) -> None:
    """Every rank calls this, and all fail if one does. The folder is named once it is whole."""
    local = path if isinstance(path, Path) else work_dir / files.PRIVATE_DIR / path.name
    temp = comm.broadcast(files.temp_name(local))
    problem = None
    try:
        # The shards are on the host, and copying ahead would wait for the device.
        disk = dcp.FileSystemWriter(temp, per_thread_copy_ahead=0)  # type: ignore[attr-defined]
        dcp.save(shards.tensors, storage_writer=disk, process_group=comm.side_group())  # type: ignore[attr-defined]
    except CheckpointException as error:  # torch raises it on every rank
        rank, (cause, _) = min(error.failures.items())
        problem = f'Rank {rank} could not write its part of {path}: {cause}'
    else:
        mine = list(temp.glob(f'__{comm.rank()}_*'))
        if comm.rank() == 0:
            mine.append(temp / '.metadata')
        parts = comm.gather({file.name: checksum(file) for file in mine})
        index[OURS]['shards'] = {name: value for part in parts for name, value in part.items()}
        if isinstance(path, Remote):
            problem = _upload(temp, mine, path, index)
        elif not all((temp / name).exists() for name in index[OURS]['shards']):
            problem = f'Sharded checkpoints need {path.parent} on a disk that all ranks share.'
        elif comm.rank() == 0:
            try:
                _publish(temp, path, index)
            except OSError as error:
                problem = f'{path} could not be written: {error}'
        problem = comm.broadcast(problem)
    shutil.rmtree(temp, ignore_errors=True)
    if problem:
        raise CheckpointError(problem)


def _upload(temp: Path, mine: list[Path], folder: Remote, index: dict[str, Any]) -> str | None:
    """Each rank sends its own shards, so they need no shared disk. The index, without which the
    folder is no checkpoint, goes last."""

    def send(paths: list[Path]) -> str | None:
        try:
            for path in paths:
                (folder / path.name).upload(path)
        except CheckpointError as error:
            return str(error)
        return None

    problem = next(filter(None, comm.all_gather(send(mine))), None)
    if problem or comm.rank():
        return problem
    torch.save(index, temp / SHARDED_INDEX)
    return send([temp / SHARDED_INDEX])


def _publish(temp: Path, path: Path, index: dict[str, Any]) -> None:
    with files.replacing(temp / SHARDED_INDEX, durable=True) as file:
        torch.save(index, file)
    replaced = files.temp_name(path.with_suffix('.old'))
    if path.exists():
        os.replace(path, replaced)
    os.replace(temp, path)
    files.sync(path.parent)
    shutil.rmtree(replaced, ignore_errors=True)


class _MetadataOnly(pickle.Unpickler):
    """torch reads `.metadata` with plain pickle. This reads it first and refuses anything else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = (
            (module == 'torch.distributed.checkpoint.metadata' and name.isidentifier())
            or (module.startswith('pathlib') and name == 'PosixPath')
            or (module == 'torch' and isinstance(getattr(torch, name, None), torch.dtype))
            or f'{module}.{name}' in _METADATA_PARTS
        )
        found = super().find_class(module, name) if allowed else None
        if found is None or (module.endswith('.metadata') and found.__module__ != module):
            raise UnsafeCheckpoint(
                f'The shard metadata holds {module}.{name}, and opening it could run code.'
            )
        return found


_METADATA_PARTS = (
    'torch.Size',
    'torch.serialization._get_layout',
    'torch.distributed.checkpoint.filesystem._StorageInfo',
)


def fill(folder: Path, index: Any, model: nn.Module | None = None) -> Any:
    """Put the tensors back: as shards if `model` is sharded, and else whole. The model's own shards
    are read straight into it."""
    tensors: dict[str, Any] = {}
    mesh, slots = fsdp.mesh_of(model) if model is not None else None, index['state_dict']
    for key, own in model.state_dict().items() if model is not None and mesh is not None else ():
        slot = slots.get(key)
        if (
            fsdp.is_dtensor(own)
            and isinstance(slot, dict)
            and (slot.get('shape'), slot.get('dtype')) == (own.shape, own.dtype)
        ):
            tensors[slot['key']] = slots[key] = own

    def allocate(slot: dict[str, Any]) -> Any:
        shape, dtype = slot['shape'], slot['dtype']
        tensors[slot['key']] = (
            torch.empty(shape, dtype=dtype)
            if mesh is None
            else dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=[dtensor.Shard(0)])
        )
        return tensors[slot['key']]

    _replace_slots(index, allocate)
    with open(folder / '.metadata', 'rb') as file:
        _MetadataOnly(file).load()
    reader = dcp.FileSystemReader(folder)  # type: ignore[attr-defined]
    if mesh is None:
        _load_alone(tensors, reader)
    else:
        dcp.load(tensors, storage_reader=reader, process_group=comm.side_group())  # type: ignore[attr-defined]
    del index[OURS]['shards']
    return index


def _load_alone(tensors: dict[str, Any], reader: Any) -> None:
    """Without the other ranks. In torch 2.6 only the deprecated function can be told so."""
    loaders: Any = dcp
    is_new = 'no_dist' in inspect.signature(loaders.load).parameters
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', message='torch.distributed is|.*load_state_dict. is dep')
        load = loaders.load if is_new else loaders.load_state_dict
        load(tensors, storage_reader=reader, no_dist=True)


def _replace_slots(value: Any, allocate: Callable[[dict[str, Any]], Any]) -> None:
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in list(items):
        if isinstance(item, dict) and item.get(KIND) == 'shard':
            value[key] = allocate(item)
        elif isinstance(item, dict | list):
            _replace_slots(item, allocate)
