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
_IS_A_FOLDER = 0x10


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


def _check_archive(source: Any, *, tensors: bool) -> None:
    """torch.load does not compare checksums, so a flipped bit would load in silence."""
    with zipfile.ZipFile(source) as archive:
        entries = archive.infolist()
        for entry in entries if any(each.CRC for each in entries) else ():
            if entry.external_attr & _IS_A_FOLDER and not entry.is_dir():  # torch would skip it
                raise ValueError(f'the entry of {entry.filename} is wrong')
            if tensors or '/data/' not in entry.filename:
                _read_through(archive, entry)


def _read_through(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
    try:
        with archive.open(entry) as file:
            while file.read(1 << 20):
                pass
    except zipfile.BadZipFile:
        raise ValueError(f'the checksum of {entry.filename} is wrong') from None


def read_file(path: Path, *, trust: bool = False, peek: bool = False, mapped: bool = False) -> Any:
    """A `torch.save` file on the CPU. `peek` maps the tensors, and skips their checksums."""
    try:
        with open(path, 'rb') as file:
            magic = file.read(2)
        packed = gzip.decompress(path.read_bytes()) if magic == b'\x1f\x8b' else None
        magic = magic if packed is None else packed[:2]

        def source() -> Any:
            return path if packed is None else io.BytesIO(packed)

        if magic == b'PK':
            _check_archive(source(), tensors=not peek)
        elif magic[:1] != b'\x80':
            raise ValueError('it is not a file that torch.save wrote' if magic else 'it is empty')
        mapped = (peek or mapped) and magic == b'PK' and packed is None
        with torch.serialization.safe_globals(_stand_ins(source())):
            content = torch.load(source(), 'cpu', weights_only=not trust, mmap=mapped)
    except pickle.UnpicklingError as error:
        needed = re.search(r'GLOBAL (\S+)', str(error))
        if 'not in the zipfile format' in str(error):
            raise CheckpointError(
                f'{path} has the format of torch before 1.6, which this torch reads only by '
                'running its code. If you trust the file, set trust_checkpoint=True.'
            ) from None
        if not needed and magic != b'PK':  # with no checksums, damage shows only here
            raise CheckpointError(
                f'{path} is damaged: it is not a file that torch.save wrote.'
            ) from None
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
    ours = content.get(OURS) if isinstance(content, dict) else None
    version = ours.get('format', 0) if isinstance(ours, dict) else 0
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
    meta = content.get('meta') if isinstance(content, dict) and 'state_dict' in content else None
    return isinstance(meta, dict) and isinstance(meta.get('iter'), int)
