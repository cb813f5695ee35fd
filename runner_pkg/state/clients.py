"""Who reaches a URL: fsspec, or one of mmengine's file back ends."""

import os
import posixpath
import uuid
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from mmengine import fileio

from runner_pkg import files
from runner_pkg.compat.registries import file_backend_for

Arguments = dict[str, Any] | None  # a hook's `backend_args`
_PART_BYTES = 16 << 20
# The same in each try, so that one removes what another has left.
_PROBE = f'.{uuid.uuid4().hex}{files.TEMP_SUFFIX}'
# These show an object only once it is whole. Elsewhere it is written aside and renamed.
_ATOMIC = ('s3', 's3a', 'gs', 'gcs', 'abfs', 'abfss', 'az')


class Client(Protocol):
    """`is_ours` says that sidecars are kept there, and that an outage is waited out."""

    is_ours: bool

    def upload(self, source: Path, url: str) -> None: ...

    def download(self, url: str, target: Path) -> None:
        """A file or a folder."""

    def version(self, url: str) -> str:
        """It changes whenever the file does."""

    def exists(self, url: str) -> bool: ...

    def names_in(self, url: str) -> list[str]: ...

    def remove(self, url: str) -> None: ...

    def move(self, url: str, target: str) -> None: ...

    def check(self, url: str) -> None:
        """Raise if files could not be kept in this folder."""


def client_for(url: str, arguments: Arguments) -> Client:
    """In mmengine `s3://` means Petrel, so that stays where its client is installed."""
    scheme, backend = url.partition('://')[0], file_backend_for(url)
    is_named = bool({'backend', 'prefix'} & set(arguments or ()))
    is_petrels = scheme == 's3' and backend == 'PetrelBackend' and not find_spec('petrel_client')
    return (
        Backend(arguments)
        if is_named or (backend and not is_petrels)
        else Bucket(scheme, arguments)
    )


class Bucket:
    is_ours = True

    def __init__(self, scheme: str, arguments: Arguments) -> None:
        self._scheme, self._options = scheme, dict(arguments or {})

    def _open(self, url: str) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        try:
            system, path = url_to_fs(url, **self._options)
        except ImportError as error:
            hint = "install runner_pkg's `s3` extra, or s3fs" if self._scheme == 's3' else error
            raise ImportError(f'{self._scheme}:// needs a package: {hint}') from None
        system.invalidate_cache()  # another machine may have written since
        return system, path

    def upload(self, source: Path, url: str) -> None:
        (system, path), size = self._open(url), source.stat().st_size
        if self._scheme in ('s3', 's3a'):  # s3fs would read 500 MB ahead; S3 allows 10,000 parts
            system.put_file(
                source, path, chunksize=max(_PART_BYTES, size // 9000), max_concurrency=2
            )
        elif self._scheme in _ATOMIC:
            system.put_file(str(source), path)
        else:
            folder, name = posixpath.split(path)
            aside = f'{folder}/.{name}{files.TEMP_SUFFIX}'
            system.makedirs(folder, exist_ok=True)
            system.put_file(str(source), aside)
            system.mv(aside, path)

    def download(self, url: str, target: Path) -> None:
        system, path = self._open(url)
        if not system.isdir(path):
            system.get_file(path, str(target))
            if target.stat().st_size != system.size(path):
                raise ConnectionError('the download was cut short')
            return
        target.mkdir(exist_ok=True)
        for name in self.names_in(url):
            self.download(f'{url}/{name}', target / name)

    def version(self, url: str) -> str:
        system, path = self._open(url)
        found = system.info(path)
        return repr(system.ls(path, detail=True) if found['type'] == 'directory' else found)

    def exists(self, url: str) -> bool:
        """fsspec's own `exists` takes any failure for a no."""
        system, path = self._open(url)
        with suppress(FileNotFoundError):
            return bool(system.info(path))
        return False

    def names_in(self, url: str) -> list[str]:
        system, path = self._open(url)
        with suppress(FileNotFoundError):
            return [posixpath.basename(each.rstrip('/')) for each in system.ls(path, detail=False)]
        return []

    def remove(self, url: str) -> None:
        system, path = self._open(url)
        with suppress(FileNotFoundError):
            for each in system.find(path):
                system.rm_file(each)
            if self._scheme not in _ATOMIC and system.isdir(path):
                system.rmdir(path)

    def move(self, url: str, target: str) -> None:
        (system, path), to = self._open(url), self._open(target)[1]
        for each in system.find(path):
            new = to + each.removeprefix(path)
            if self._scheme not in _ATOMIC:
                system.makedirs(posixpath.dirname(new), exist_ok=True)
            system.cp_file(each, new)
        self.remove(url)

    def check(self, url: str) -> None:
        system, path = self._open(url)
        if self._scheme in ('s3', 's3a'):  # some servers would make a misspelt bucket
            bucket, _, folder = path.partition('/')
            system.call_s3('list_objects_v2', Bucket=bucket, Prefix=folder, MaxKeys=1)
        elif self._scheme not in _ATOMIC:
            system.makedirs(path, exist_ok=True)
        probe = f'{path}/{_PROBE}'
        system.pipe_file(probe, b'.')
        system.rm_file(probe)


class Backend:
    """It takes and gives whole files in memory. One of the user's may lack all but put and get."""

    is_ours = False

    def __init__(self, arguments: Arguments) -> None:
        self._given = {'backend_args': arguments}

    def upload(self, source: Path, url: str) -> None:
        fileio.put(source.read_bytes(), url, **self._given)

    def download(self, url: str, target: Path) -> None:
        try:
            target.write_bytes(fileio.get(url, **self._given))
        except (OSError, KeyError):
            if not (names := self.names_in(url)):
                raise
            target.mkdir(exist_ok=True)
            for name in names:
                self.download(f'{url}/{name}', target / name)

    def version(self, url: str) -> str:
        return uuid.uuid4().hex

    def exists(self, url: str) -> bool:
        return bool(fileio.exists(url, **self._given))

    def names_in(self, url: str) -> list[str]:
        with suppress(AttributeError, NotImplementedError, FileNotFoundError, NotADirectoryError):
            found = fileio.list_dir_or_file(url, **self._given)
            return [os.path.basename(each.rstrip('/')) for each in found]
        return []

    def remove(self, url: str) -> None:
        if names := self.names_in(url):
            for name in names:
                self.remove(f'{url}/{name}')
        elif self.exists(url):
            fileio.remove(url, **self._given)

    def move(self, url: str, target: str) -> None:
        if names := self.names_in(url):
            for name in names:
                self.move(f'{url}/{name}', f'{target}/{name}')
        else:
            fileio.put(fileio.get(url, **self._given), target, **self._given)
            self.remove(url)

    def check(self, url: str) -> None:
        with suppress(AttributeError):
            self.exists(url)
