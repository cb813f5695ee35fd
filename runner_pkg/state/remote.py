"""A file or a folder in a bucket. Each call is tried again while the failure may pass."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar
from urllib.error import HTTPError

from runner_pkg import files
from runner_pkg.errors import CheckpointError
from runner_pkg.logs.redact import redact_text
from runner_pkg.state.clients import Arguments, Client, client_for

T = TypeVar('T')
READ_PATIENCE_S, WRITE_PATIENCE_S, BACKEND_PATIENCE_S = 30.0, 1800.0, 3.0
_FIRST_PAUSE_S = 0.25
# Errors that another try would only repeat. Those of botocore go by name, to spare its import.
_LASTING = (
    PermissionError,
    FileNotFoundError,
    ImportError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    NotImplementedError,
)
_LASTING_NAMES = ('NoCredentialsError', 'PartialCredentialsError', 'ParamValidationError')


class Unreachable(CheckpointError):
    """The bucket failed. The file may be whole, so a resume must not pass over it as damaged."""


def is_remote(path: object) -> bool:
    return '://' in str(path) or isinstance(path, Remote)


def _may_pass(error: Exception) -> bool:
    if isinstance(error, HTTPError):
        return error.code >= 500
    # gcsfs has no class of its own for a 403 or a 401.
    if str(error).startswith('Forbidden') or getattr(error, 'code', None) in (401, 403):
        return False
    return not (isinstance(error, _LASTING) or type(error).__name__ in _LASTING_NAMES)


@dataclass(frozen=True)
class Remote:
    """`on_trouble` hears of the first failure of a call that is then tried again."""

    url: str
    arguments: Arguments = field(default=None, compare=False, repr=False)
    on_trouble: Callable[[str], None] | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return redact_text(self.url)

    def __truediv__(self, name: str) -> 'Remote':
        return replace(self, url=f'{self.url.rstrip("/")}/{name}')

    @property
    def name(self) -> str:
        return self.url.partition('?')[0].rstrip('/').rpartition('/')[2]

    @property
    def parent(self) -> 'Remote':
        return replace(self, url=self.url.partition('?')[0].rstrip('/').rpartition('/')[0])

    @property
    def key(self) -> str:
        """Stands for it in the name of a local folder."""
        return hashlib.sha256(self.url.rstrip('/').encode()).hexdigest()[:16]

    @property
    def client(self) -> Client:
        return client_for(self.url, self.arguments)

    def _try(self, verb: str, call: Callable[[Client], T], patience_s: float) -> T:
        client, pause_s = self.client, _FIRST_PAUSE_S
        deadline = time.monotonic() + (patience_s if client.is_ours else BACKEND_PATIENCE_S)
        while True:
            try:
                return call(client)
            except Exception as error:
                reason = redact_text(f'{type(error).__name__}: {error}'.split('\n')[0].rstrip('.'))
                problem = f'Could not {verb} {self}: {reason}.'
                if not _may_pass(error) or time.monotonic() >= deadline:
                    raise Unreachable(problem) from None
            if self.on_trouble and pause_s == _FIRST_PAUSE_S:
                self.on_trouble(f'{problem} Trying again, while training goes on.')
            time.sleep(pause_s)
            pause_s = min(10.0, 2 * pause_s)

    def check(self) -> None:
        self._try('write to', lambda client: client.check(self.url), READ_PATIENCE_S)

    def exists(self) -> bool:
        return self._try('look for', lambda client: client.exists(self.url), READ_PATIENCE_S)

    def names(self) -> list[str]:
        return self._try('list', lambda client: client.names_in(self.url), READ_PATIENCE_S)

    def upload(self, source: Path) -> None:
        self._try('write', lambda client: client.upload(source, self.url), WRITE_PATIENCE_S)

    def remove(self) -> None:
        self._try('remove', lambda client: client.remove(self.url), WRITE_PATIENCE_S)

    def move(self, to: 'Remote') -> None:
        self._try('move', lambda client: client.move(self.url, to.url), READ_PATIENCE_S)

    def fetch(self, cache: Path) -> Path:
        """A local copy under `cache`. One of this version that is there already is used."""

        def download(client: Client) -> Path:
            version = hashlib.sha256(client.version(self.url).encode()).hexdigest()[:16]
            path = cache / self.key / version / self.name
            if not path.exists():
                for old in (cache / self.key).glob('*'):
                    if old != path.parent:
                        shutil.rmtree(old, ignore_errors=True)
                path.parent.mkdir(parents=True, exist_ok=True)
                client.download(self.url, temp := files.temp_name(path))
                if not path.exists():  # another machine may share this disk
                    os.replace(temp, path)
            return path

        return self._try('read', download, READ_PATIENCE_S)
