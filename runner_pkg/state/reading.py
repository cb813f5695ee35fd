"""Opening a checkpoint without running code from it, and telling a damaged one from a whole one."""

import gzip
import io
import pickle
import re
import zipfile
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import ConfigDict

from runner_pkg.errors import CheckpointError
from runner_pkg.state.layout import FORMAT

OURS = 'runner_pkg'
SHARDED_INDEX = 'state.pth'


class UnsafeCheckpoint(CheckpointError):
    """The file is whole, but must not be used: it would run code, say, or is of a later release."""


class Inert:
    """Stands for an object of mmengine's that a resume does not need, and does nothing."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _stand_ins(source: Any) -> list[Any]:
    """What the files of stock mmengine refer to. `getattr` would let a file run anything."""
    scalar, reconstruct = np.float64(0).__reduce__()[0], np.zeros(1).__reduce__()[0]
    allowed: list[Any] = [np.ndarray, np.dtype, ConfigDict, defaultdict, dict, list]
    allowed += {type(np.dtype(code)) for code in '?bhilqBHILQefdFDSU'}
    for package in ('numpy.core', 'numpy._core'):
        allowed.append((scalar, f'{package}.multiarray.scalar'))
        allowed.append((reconstruct, f'{package}.multiarray._reconstruct'))
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(source)
    except ValueError:  # the format from before torch 1.6 cannot be listed
        names = []
    inert = re.compile(r'builtins\.getattr$|mmengine\.(logging|optim\.scheduler)\.')
    # A class for each name, because torch allows each object under one name only.
    return allowed + [(type('Inert', (Inert,), {}), name) for name in names if inert.match(name)]


def _check_archive(source: Any) -> None:
    """torch.load does not compare checksums, so a flipped bit would load in silence."""
    with zipfile.ZipFile(source) as archive:
        if any(entry.CRC for entry in archive.infolist()) and (bad := archive.testzip()):
            raise ValueError(f'the checksum of {bad} is wrong')


def read_file(path: Path, *, trust: bool = False, peek: bool = False, mapped: bool = False) -> Any:
    """A `torch.save` file on the CPU. `peek` skips the checksums, and maps the tensors too."""
    try:
        with open(path, 'rb') as file:
            magic = file.read(2)
        packed = gzip.decompress(path.read_bytes()) if magic == b'\x1f\x8b' else None
        magic = magic if packed is None else packed[:2]

        def source() -> Any:
            return path if packed is None else io.BytesIO(packed)

        if magic == b'PK' and not peek:
            _check_archive(source())
        elif magic[:1] not in (b'P', b'\x80'):
            raise ValueError('it is not a file that torch.save wrote' if magic else 'it is empty')
        mapped = (peek or mapped) and magic == b'PK' and packed is None
        with torch.serialization.safe_globals(_stand_ins(source())):
            content = torch.load(source(), 'cpu', weights_only=not trust, mmap=mapped)
    except pickle.UnpicklingError as error:
        needed = re.search(r'GLOBAL (\S+)', str(error))
        raise UnsafeCheckpoint(
            f'{path} holds {needed[1] if needed else "pickled objects"}, and opening it could run '
            'code. If you trust the file, set trust_checkpoint=True or pass --trust-checkpoint.'
        ) from None
    except OSError as error:
        raise CheckpointError(f'{path} cannot be read: {error.strerror or error}.') from None
    except Exception as error:
        cut = isinstance(error, zipfile.BadZipFile | EOFError)
        reason = 'it is cut short or overwritten' if cut else str(error).split('\n')[0]
        raise CheckpointError(f'{path} is damaged: {reason}.') from None
    version = content.get(OURS, {}).get('format', 0) if isinstance(content, dict) else 0
    if version > FORMAT:
        raise UnsafeCheckpoint(
            f'{path} has format {version}, and this release reads '
            f'up to {FORMAT}. Upgrade runner_pkg.'
        )
    return content


def read(path: Path, *, trust: bool = False, peek: bool = False, mapped: bool = False) -> Any:
    """A checkpoint file, or the index of a sharded one, whose tensors `sharded.fill` reads."""
    if not path.is_dir():
        return read_file(path, trust=trust, peek=peek, mapped=mapped)
    content = read_file(path / SHARDED_INDEX, trust=trust, peek=peek)
    if not peek:
        for name, expected in content[OURS]['shards'].items():
            if not (path / name).is_file() or checksum(path / name) != expected:
                raise CheckpointError(f'{path} is damaged: {name} is missing or has changed.')
    return content


def checksum(path: Path) -> int:
    value = 0
    with open(path, 'rb') as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value


def is_resumable(content: object) -> bool:
    return (
        isinstance(content, dict) and 'state_dict' in content and 'iter' in content.get('meta', ())
    )
