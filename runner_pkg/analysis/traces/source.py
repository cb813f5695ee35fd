"""The bytes of a trace file as UTF-8 blocks, whatever its packing and encoding."""

import codecs
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from runner_pkg.analysis.traces.text import format_size, printable
from runner_pkg.errors import InputError

# Small enough that the objects parsed from one block stay in the processor's cache.
BLOCK_BYTES = 1 << 17
MAX_UNPACKED_BYTES = 4 << 30
# Real traces pack 10 to 30 times. The ratio exposes a gzip bomb long before the size does.
MAX_PACKING_RATIO = 200
RATIO_APPLIES_FROM_BYTES = 64 << 20

_GZIP_MAGIC = b'\x1f\x8b'
_GZIP_WINDOW = 16 + zlib.MAX_WBITS


class TraceError(InputError):
    """A file cannot be read as a trace."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f'{printable(path)}: {reason}')


class NotATraceError(TraceError):
    """A file holds something else, as the other files in a run's folder do."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, f'not a profiler trace: {reason}.')


def read_blocks(path: Path, notes: list[str]) -> Iterator[bytes]:
    """Yield the file's text. Damage to its packing ends the text and is added to `notes`."""
    try:
        with path.open('rb') as file:
            _check_size(path, os.fstat(file.fileno()).st_size)
            yield from _as_utf8(_unpacked(path, file, notes))
    except OSError as error:
        raise TraceError(path, f'cannot be read: {error.strerror}.') from None


def _check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_UNPACKED_BYTES:
        limit = format_size(MAX_UNPACKED_BYTES)
        raise TraceError(path, f'is over the size limit of {limit} unpacked. Profile fewer steps.')


def _unpacked(path: Path, file: BinaryIO, notes: list[str]) -> Iterator[bytes]:
    packed_bytes = unpacked_bytes = 0

    def read() -> Iterator[bytes]:
        nonlocal packed_bytes
        while block := file.read(BLOCK_BYTES):
            packed_bytes += len(block)
            yield block

    raw = read()
    first = next(raw, b'')
    blocks: Iterable[bytes] = chain([first], raw)
    for block in _gunzip(blocks, notes) if first.startswith(_GZIP_MAGIC) else blocks:
        unpacked_bytes += len(block)
        _check_size(path, unpacked_bytes)
        if unpacked_bytes > max(RATIO_APPLIES_FROM_BYTES, MAX_PACKING_RATIO * packed_bytes):
            raise TraceError(
                path,
                f'unpacks to over {MAX_PACKING_RATIO} times its size, which is the limit. '
                'If it is a trace, unpack it first.',
            )
        yield block


def _gunzip(blocks: Iterable[bytes], notes: list[str]) -> Iterator[bytes]:
    """Unlike the gzip module, this hands over all that precedes a cut."""
    stream = zlib.decompressobj(_GZIP_WINDOW)
    for packed in blocks:
        while True:
            if stream.eof:
                # Another member may follow, or the zeros that pad an archive.
                packed = packed.lstrip(b'\0')
                if not packed:
                    break
                stream = zlib.decompressobj(_GZIP_WINDOW)
            try:
                block = stream.decompress(packed, BLOCK_BYTES)
            except zlib.error:
                notes.append('The gzip data is damaged: whatever follows the damage was dropped.')
                return
            packed = stream.unused_data if stream.eof else stream.unconsumed_tail
            if block:
                yield block
            elif not packed:
                break


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks, b'')
    encoding = json.detect_encoding(first)
    if encoding.startswith('utf-8'):  # left as bytes, since the scanner counts what it repairs
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from blocks
        return
    for text in codecs.iterdecode(chain([first], blocks), encoding, 'replace'):
        yield text.encode()
