"""From what `load_from` names to a local file or folder."""

import glob
import hashlib
import json
import shutil
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, url2pathname, urlopen

import torch
from mmengine.logging import MMLogger
from mmengine.runner import get_torchvision_models

from runner_pkg import files
from runner_pkg.errors import InputError, suggest
from runner_pkg.logs.redact import redact_text
from runner_pkg.state import catalog
from runner_pkg.state.clients import Arguments
from runner_pkg.state.remote import Remote

ADAPTER_FILES = ('adapter_model.safetensors', 'adapter_model.bin')
ADAPTER_CONFIG = 'adapter_config.json'
HUB_FILES = (
    *('model.safetensors', 'model.safetensors.index.json'),
    *('pytorch_model.bin', 'pytorch_model.bin.index.json'),
    *ADAPTER_FILES,
)
_PATIENCE_S = 60
_WITHDRAWN = (401, 403, 404, 410)  # a server that works says that the file is not to be had


def fetch(source: str, backend_args: Arguments = None) -> Path:
    scheme, is_url, name = source.partition('://')
    if not is_url:
        return _local(Path(source).expanduser())
    if scheme == 'file':
        return Path(url2pathname(urlsplit(source).path))
    if scheme == 'hf':
        return _from_hub(name)
    if scheme not in ('http', 'https', 'torchvision'):
        return Remote(source, backend_args).fetch(Path(torch.hub.get_dir(), 'checkpoints'))
    return _download(_torchvision_url(name) if scheme == 'torchvision' else source)


def _local(path: Path) -> Path:
    if path.name == catalog.POINTER:
        return catalog.follow(path)
    if (aside := set_aside(str(path))) != str(path):
        raise InputError(f'{path} does not exist. An earlier run had one, which is now {aside}.')
    return path


def set_aside(source: str) -> str:
    """Where it is now. A run that starts from a checkpoint in its own work_dir moves that file."""
    path = Path(source).expanduser()
    if '://' in source or path.exists():
        return source
    return str(max(path.parent.glob(f'before_*/{glob.escape(path.name)}'), default=source))


def _torchvision_url(name: str) -> str:
    urls: dict[str, str] = get_torchvision_models()
    if name.lower() not in urls:
        raise InputError(f"torchvision has no weights '{name}'.{suggest(name, urls)}")
    return urls[name.lower()]


def _download(url: str) -> Path:
    """Into torch's cache. The copy there serves if the server fails or cannot be reached.

    The caches of torch.hub and fsspec take a URL's file to be the same for ever.
    """
    name = f'{hashlib.sha256(url.encode()).hexdigest()[:12]}-{Path(urlsplit(url).path).name}'
    path = Path(torch.hub.get_dir(), 'checkpoints', name)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        _refresh(url, path)
    except OSError as error:
        is_withdrawn = isinstance(error, HTTPError) and error.code in _WITHDRAWN
        if is_withdrawn or not path.exists():
            raise
        MMLogger.get_current_instance().warning(
            redact_text(f'load_from: {url} gave "{error}", so an earlier download of it is used.')
        )
    return path


def _refresh(url: str, path: Path) -> None:
    """Download it, unless the server's headers say that it is the version in `path`."""
    note = path.with_name(f'{path.name}.version')
    with urlopen(Request(url, headers={'User-Agent': 'torch.hub'}), timeout=_PATIENCE_S) as reply:
        tag, time, size = map(reply.headers.get, ('ETag', 'Last-Modified', 'Content-Length'))
        version = json.dumps([tag, time, size])
        if (tag or time) and path.exists() and note.exists() and note.read_text() == version:
            return
        with files.replacing(path) as file:
            shutil.copyfileobj(reply, file)
            if size and file.tell() != int(size):
                raise OSError(f'the download ended after {file.tell()} of {size} bytes')
    note.write_text(version)


def _from_hub(name: str) -> Path:
    """`owner/model`, with an optional `@revision` and `/file`."""
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise InputError('hf:// names need the hub client: pip install huggingface_hub') from None
    parts = name.split('/')
    repo, _, revision = '/'.join(parts[:2]).partition('@')
    wanted = ['/'.join(parts[2:])] if parts[2:] else HUB_FILES
    for filename in wanted:
        try:
            path = Path(hf_hub_download(repo, filename, revision=revision or None))
        except EntryNotFoundError:
            continue
        if filename.endswith('.index.json'):
            for part in set(json.loads(path.read_bytes())['weight_map'].values()):
                hf_hub_download(repo, part, revision=revision or None)
        if filename in ADAPTER_FILES:
            hf_hub_download(repo, ADAPTER_CONFIG, revision=revision or None)
        return path
    raise InputError(f'hf://{repo} has none of: {", ".join(wanted)}.')
