"""Putting weights into a model, from a checkpoint, a state dict, safetensors, a URL or a hub."""

import glob
import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from mmengine import fileio
from torch import nn

from runner_pkg.compat.modules import with_layer_versions
from runner_pkg.distributed import comm, wrappers
from runner_pkg.errors import CheckpointError, InputError, a_few
from runner_pkg.filesystem import files
from runner_pkg.logs.redact import redact_text
from runner_pkg.state import catalog, reading
from runner_pkg.state.plain import revive

_HUB_FILES = ('model.safetensors', 'model.safetensors.index.json', 'pytorch_model.bin')
_WRAPPER_PREFIXES = ('module.', '_orig_mod.')


def read_weights(source: str, *, trust: bool) -> dict[str, Any]:
    """A checkpoint dict, with the weights under `state_dict` whatever the file had."""
    try:
        path = _fetch(source)
        content = _read(path, trust)
    except Exception as error:
        reason = str(error).strip().split('\n')[0]
        known = isinstance(error, CheckpointError | InputError)
        message = reason if known else f'{source} cannot be read: {reason}'
        raise InputError(redact_text(f'load_from: {message}')) from None
    if isinstance(content, nn.Module):
        content = content.state_dict()
    if not isinstance(content, Mapping):
        raise InputError(f'load_from: {path} holds a {type(content).__name__}, not weights.')
    for key in ('state_dict', 'model', 'model_state_dict', 'model_state'):
        if isinstance(content.get(key), Mapping):
            return {**revive(dict(content)), 'state_dict': revive(content[key])}
    return {'state_dict': content}


def read_on_all_ranks(source: str, *, trust: bool) -> dict[str, Any]:
    """Rank 0 reads it and hands it on, since the others may not see the file."""
    result: dict[str, Any] | InputError = {}
    if comm.rank() == 0:
        try:
            result = read_weights(source, trust=trust)
        except InputError as error:
            result = error
    result = comm.broadcast(result)
    if isinstance(result, InputError):
        raise result
    return result


def _read(path: Path, trust: bool) -> Any:
    if path.is_dir() and not (path / reading.SHARDED_INDEX).exists():
        path = next((path / name for name in _HUB_FILES if (path / name).exists()), path)
        if path.is_dir():
            raise InputError(f'{path} is a folder with none of: {", ".join(_HUB_FILES)}.')
    if path.name.lower().endswith('.index.json'):
        parts = sorted(set(json.loads(path.read_bytes())['weight_map'].values()))
        return {k: v for part in parts for k, v in _read(path.parent / part, trust).items()}
    if path.is_file() and _is_safetensors(path):
        from safetensors.torch import load_file

        return load_file(path)
    content = reading.read(path, trust=trust)
    if path.is_dir():
        from runner_pkg.state import sharded  # torch.distributed.checkpoint is slow to import

        sharded.fill(path, content)
    return content


def _is_safetensors(path: Path) -> bool:
    with open(path, 'rb') as file:
        head = file.read(9)
    return head[8:] == b'{' and head[5:8] == bytes(3)  # the header's length, then its JSON


def _fetch(source: str) -> Path:
    if source.startswith('hf://'):
        return _from_hub(source.removeprefix('hf://'))
    if '://' not in source:
        path = Path(source).expanduser()
        if path.name == catalog.POINTER:
            return catalog.follow(path)
        # A run that starts from a checkpoint in its own work_dir sets that file aside.
        aside = [] if path.exists() else path.parent.glob(f'before_*/{glob.escape(path.name)}')
        return max(aside, default=path)
    name = f'{hashlib.sha256(source.encode()).hexdigest()[:12]}-{Path(urlsplit(source).path).name}'
    path = Path(torch.hub.get_dir(), 'checkpoints', name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        if source.startswith(('http://', 'https://', 'file://')):
            torch.hub.download_url_to_file(source, str(path), progress=False)
        else:
            with files.replacing(path) as file:
                file.write(fileio.get(source))
    return path


def _from_hub(name: str) -> Path:
    """`owner/model`, with an optional `@revision` and `/file`."""
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise InputError('hf:// names need the hub client: pip install huggingface_hub') from None
    parts = name.split('/')
    repo, _, revision = '/'.join(parts[:2]).partition('@')
    wanted = ['/'.join(parts[2:])] if parts[2:] else _HUB_FILES
    for filename in wanted:
        try:
            path = Path(hf_hub_download(repo, filename, revision=revision or None))
        except EntryNotFoundError:
            continue
        if filename.endswith('.index.json'):
            for part in set(json.loads(path.read_bytes())['weight_map'].values()):
                hf_hub_download(repo, part, revision=revision or None)
        return path
    raise InputError(f'hf://{repo} has none of: {", ".join(wanted)}.')


def _renamed(weights: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """The keys under whichever prefix rule matches the model best."""
    own = model.state_dict().keys()
    options: list[dict[str, Any]] = [dict(weights)]
    for prefix in _WRAPPER_PREFIXES * 2:
        options.append({key.removeprefix(prefix): value for key, value in options[-1].items()})
    base = getattr(model, 'base_model_prefix', None)  # transformers' name for the trunk
    if base:
        options.append({f'{base}.{key}': value for key, value in weights.items()})
        options.append({key.removeprefix(f'{base}.'): value for key, value in weights.items()})
    return max(options, key=lambda option: len(option.keys() & own))


def _misfits(model: nn.Module, weights: Mapping[str, Any]) -> list[str]:
    own = model.state_dict()
    return [
        key
        for key, value in weights.items()
        if isinstance(own.get(key), torch.Tensor)
        and not nn.parameter.is_lazy(own[key])
        and getattr(value, 'shape', None) != own[key].shape
    ]


def _load(model: nn.Module, weights: Mapping[str, Any], original: Any) -> tuple[Any, Any]:
    state = with_layer_versions(wrappers.shard_like(model, weights), original)
    missing, unexpected = model.load_state_dict(state, strict=False)
    # A tied weight is saved once and listed under each of its names.
    own = model.state_dict(keep_vars=True)
    loaded = {id(own[key]) for key in weights if key in own}
    return [key for key in missing if id(own.get(key)) not in loaded], unexpected


def load_matching(
    model: nn.Module,
    weights: Mapping[str, Any],
    source: str,
    log: logging.Logger,
    *,
    strict: bool = False,
    whole: bool = False,
) -> None:
    """Load what fits. A layer of another shape, such as a new head, keeps its fresh weights.

    `whole` refuses to leave any parameter fresh, and `strict` refuses any difference.
    """
    source = redact_text(source)
    renamed = _renamed(weights, model)
    mismatched = _misfits(model, renamed)
    fitting = {key: value for key, value in renamed.items() if key not in mismatched}
    missing, unexpected = _load(model, fitting, weights)
    missing = [key for key in missing if key not in mismatched]
    count = len(fitting) - len(unexpected)
    if count <= 0:
        raise InputError(
            f'load_from: no weight in {source} fits the model. The file has '
            f'{a_few(list(map(str, weights)))}; the model has {a_few(list(model.state_dict()))}.'
        )
    groups = {
        'missing from the file': missing,
        'unexpected in the file': unexpected,
        'mismatched in shape, and left fresh': mismatched,
    }
    notes = [f'{len(keys)} {what}: {a_few(keys)}' for what, keys in groups.items() if keys]
    fresh = {*missing, *mismatched} & dict(model.named_parameters()).keys()
    if (strict and notes) or (whole and fresh):
        raise InputError(f'{source} does not fit the model: {"; ".join(notes)}.')
    say: Callable[[str], None] = log.warning if notes else log.info
    say('\n  '.join([f'Loaded {count} tensors from {source}.', *notes]))


def load_exactly(model: nn.Module, weights: Mapping[str, Any], path: Path) -> None:
    renamed = _renamed(weights, model)
    wrong = _misfits(model, renamed) or sum(_load(model, renamed, weights), [])
    if wrong:
        raise CheckpointError(
            f'{path} is of another model: {a_few(wrong)} differ. To take the weights that fit, '
            'use load_from; to start afresh, leave out --resume.'
        )
