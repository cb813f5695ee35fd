"""What the JSON files of a run folder share. It needs no torch."""

from pathlib import Path
from typing import TypeVar

import msgspec

from runner_pkg.errors import InputError

T = TypeVar('T')


def parse_stored(kind: type[T], content: object, path: Path, newest_format: int) -> T:
    """The `content` of the file at `path` as a `kind`, or an error that names the file."""
    version = content.get('format') if isinstance(content, dict) else None
    if isinstance(version, int) and version > newest_format:
        raise InputError(f'{path} has format {version}. Upgrade runner_pkg to read it.')
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise InputError(f'{path} is damaged: {error}.') from None


def encodable(text: str) -> str:
    """A file name that is not UTF-8 gives lone surrogates, which orjson refuses to write."""
    return text.encode(errors='backslashreplace').decode()
