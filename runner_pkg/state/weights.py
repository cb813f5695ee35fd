"""Putting weights into a model, from a checkpoint, a state dict, safetensors or an adapter."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner_pkg.compat.modules import state_with_variables, with_layer_versions
from runner_pkg.compat.pretrained import as_the_model_holds_them
from runner_pkg.config.sections import LoadKeys
from runner_pkg.data.batches import digest_of
from runner_pkg.distributed import bulk, comm, fsdp
from runner_pkg.errors import CheckpointError, InputError, a_few, suggest
from runner_pkg.logs.redact import redact_text
from runner_pkg.state import key_names, reading
from runner_pkg.state.clients import Arguments
from runner_pkg.state.fitting import (
    Fit,
    refuse_random_weights,
    refuse_untied,
    renaming_advice,
    skipping_advice,
)
from runner_pkg.state.plain import revive
from runner_pkg.state.reshaping import pruned_alike
from runner_pkg.state.sources import ADAPTER_CONFIG, ADAPTER_FILES, HUB_FILES, fetch

# With another value of one of these, the same adapter weights compute something else.
_ADAPTER_SCALES = ('r', 'lora_alpha', 'use_rslora', 'use_dora', 'rank_pattern', 'alpha_pattern')


def read_weights(
    source: str, *, trust: bool, lazily: bool = False, backend_args: Arguments = None
) -> dict[str, Any]:
    """A checkpoint dict, with the weights under `state_dict` whatever the file had.

    `lazily` maps a file. Of a sharded checkpoint it reads the index, and adds `shards_in`.
    """
    try:
        path = _file_in(fetch(source, backend_args))
        content = _read(path, trust, lazily)
        if path.name in ADAPTER_FILES and path.with_name(ADAPTER_CONFIG).exists():
            adapter = json.loads(path.with_name(ADAPTER_CONFIG).read_bytes())
            return {'state_dict': content, 'adapter_config': adapter}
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


def read_on_all_ranks(
    source: str, model: nn.Module, *, trust: bool, backend_args: Arguments = None
) -> dict[str, Any]:
    """Rank 0 reads it and hands it on, since the others may not see the file. For a sharded model
    each maps it instead, if all do see it."""
    lazily = fsdp.is_sharded(model)
    read = partial(read_weights, source, trust=trust, backend_args=backend_args)
    first = _try_to_read(read, lazily) if comm.rank() == 0 else {}
    if error := comm.broadcast(first if isinstance(first, InputError) else None):
        raise error
    if lazily:
        mine = first if comm.rank() == 0 else _try_to_read(read, lazily)
        if comm.all_equal(isinstance(mine, dict) and _sample_of(mine['state_dict'])):
            assert isinstance(mine, dict)
            return _with_shards(mine, model)
        if comm.rank() == 0:
            first = read()
    assert isinstance(first, dict)
    return bulk.broadcast(first)


def _try_to_read(read: Callable[..., dict[str, Any]], lazily: bool) -> dict[str, Any] | InputError:
    try:
        return read(lazily=lazily)
    except InputError as error:
        return error


def _sample_of(weights: Mapping[str, Any]) -> str:
    """Enough to tell that another machine has another file under the same name."""
    dense = [
        each
        for each in weights.values()
        if isinstance(each, torch.Tensor) and each.layout == torch.strided
    ]
    return digest_of([list(weights), [each[(0,) * each.ndim] for each in dense if each.numel()]])


def _with_shards(content: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    if folder := content.pop('shards_in', None):
        from runner_pkg.state import sharded  # torch.distributed.checkpoint is slow to import

        for key in ('optimizer', 'sharded_gradients'):
            content.pop(key, None)
        sharded.fill(folder, content, model)
    return content


def _file_in(path: Path) -> Path:
    """The file of weights, if `path` is a folder that transformers or peft saved."""
    if not path.is_dir() or (path / reading.SHARDED_INDEX).exists():
        return path
    for name in HUB_FILES:
        if (path / name).exists():
            return path / name
    raise InputError(f'{path} is a folder with none of: {", ".join(HUB_FILES)}.')


def _read(path: Path, trust: bool, lazily: bool) -> Any:
    if path.name.lower().endswith('.index.json'):
        parts = sorted(set(json.loads(path.read_bytes())['weight_map'].values()))
        return {k: v for part in parts for k, v in _read(path.parent / part, trust, lazily).items()}
    if path.is_file() and _is_safetensors(path):
        from safetensors.torch import load_file

        return load_file(path)
    content = reading.read(path, trust=trust, mapped=lazily)
    if path.is_dir() and lazily:
        return {**content, 'shards_in': path}
    if path.is_dir():
        from runner_pkg.state import sharded  # torch.distributed.checkpoint is slow to import

        sharded.fill(path, content)
    return content


def _is_safetensors(path: Path) -> bool:
    with open(path, 'rb') as file:
        head = file.read(9)
    return head[8:] == b'{' and head[5:8] == bytes(3)  # the header's length, then its JSON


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
    state = with_layer_versions(fsdp.put_into_shards(model, weights), original)
    missing, unexpected = model.load_state_dict(state, strict=False)
    # A tied weight is saved once and listed under each of its names.
    own = state_with_variables(model)
    loaded = {id(own[key]) for key in weights if key in own}
    # What the model's own `state_dict` leaves out, such as a frozen base, is not missing.
    return [key for key in missing if key in own and id(own[key]) not in loaded], unexpected


def load_matching(
    model: nn.Module,
    weights: Mapping[str, Any],
    source: str,
    log: logging.Logger,
    *,
    strict: bool = False,
    whole: bool = False,
    adapter: Mapping[str, Any] | None = None,
    keys: LoadKeys = LoadKeys(),  # noqa: B008
    frozen: Collection[str] = (),
) -> None:
    """Load what fits. A layer of another shape, such as a new head, keeps its fresh weights.

    `whole` refuses to leave any parameter fresh, and `strict` refuses any difference. `adapter`
    is the config of a file that has only an adapter, and so lacks none of the frozen base. `frozen`
    names the parameters that will not train.
    """
    source = redact_text(source)
    if adapter is not None:
        _check_adapter(model, adapter, source)
    renamed = _in_the_models_terms(_renamed_as_asked(weights, keys, whole=whole), model, log)
    renamed = _less_skipped(renamed, keys, model, whole=whole)
    mismatched = _misfits(model, renamed)
    fitting = {key: value for key, value in renamed.items() if key not in mismatched}
    refuse_untied(model, fitting, source)
    missing, unexpected = _load(model, fitting, weights)
    missing = [key for key in missing if key not in mismatched and not keys.skips(key)]
    mismatched = [key for key in mismatched if not keys.skips(key)]
    if adapter is not None:
        missing = [key for key in missing if getattr(model, 'active_adapter', '') in key.split('.')]
    fit = Fit([key for key in fitting if key not in unexpected], missing, unexpected, mismatched)
    if len(fitting) <= len(unexpected):
        if parts := [name for name, part in weights.items() if isinstance(part, Mapping)]:
            raise InputError(
                f'load_from: {source} holds several things: {a_few(parts)}. Choose one with '
                f"load_keys=dict(rename={{'{parts[0]}.': ''}})."
            )
        raise InputError(
            f'load_from: no weight in {source} fits the model. The file has '
            f'{a_few(list(map(str, weights)))}; the model has {a_few(list(model.state_dict()))}.'
            f'{renaming_advice(fit, model, renamed)}'
        )
    learned = {*dict(model.named_parameters()), *(k for k in missing if '.running_' in f'.{k}')}
    fresh, differences = learned & {*missing, *mismatched}, fit.differences()
    if (strict and differences) or (whole and (fresh or (adapter is not None and unexpected))):
        advice = renaming_advice(fit, model, renamed)
        if fresh and not (strict or advice):
            advice = f' {skipping_advice(sorted(fresh))}'
        raise InputError(f'{source} does not fit the model: {"; ".join(differences)}.{advice}')
    if fresh:
        refuse_random_weights(fit, model, renamed, source, frozen)
    say: Callable[[str], None] = log.warning if differences else log.info
    say('\n  '.join([f'Loaded {len(fit.loaded)} tensors from {source}.', *differences]))


def part_named_by(keys: LoadKeys, content: Mapping[str, Any]) -> Mapping[str, Any]:
    """The weights of a file. It may hold several models, and `rename` may begin with one's name."""
    weights: Mapping[str, Any] = content['state_dict']
    for name in (old.partition('.')[0] for old in keys.rename):
        if isinstance(part := weights.get(name, content.get(name)), Mapping):
            return {f'{name}.{key}': value for key, value in part.items()}
    return weights


def _renamed_as_asked(
    weights: Mapping[str, Any], keys: LoadKeys, *, whole: bool
) -> Mapping[str, Any]:
    """A key that is renamed takes the place of one that had that name."""
    for old in () if whole else keys.rename:
        if not any(key.startswith(old) for key in weights):
            raise InputError(
                f"load_keys.rename: no key of the file begins with '{old}'. "
                f'It has {a_few(list(weights))}.'
            )
    kept, moved = {}, {}
    for key, value in weights.items():
        if keys.rename and (new := keys.renamed(key)) != key:
            moved[new] = value
        else:
            kept[key] = value
    return with_layer_versions({**kept, **moved}, weights)


def _less_skipped(
    weights: dict[str, Any], keys: LoadKeys, model: nn.Module, *, whole: bool
) -> dict[str, Any]:
    """What is scored takes every weight that the file has, apart from the second of a tied pair."""
    own = list(model.state_dict())
    for pattern in [keys.skip] if isinstance(keys.skip, str) else keys.skip:
        if not any(map(LoadKeys(skip=pattern).skips, own)):
            raise InputError(
                f"load_keys.skip: the model has no '{pattern}'.{suggest(pattern, own)}"
            )
    names = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    tied = {key for key, w in model.named_parameters(remove_duplicate=False) if names[id(w)] > 1}
    skipped = {key for key in weights if keys.skips(str(key)) and (key in tied or not whole)}
    return {key: value for key, value in weights.items() if key not in skipped}


def _in_the_models_terms(
    weights: Mapping[str, Any], model: nn.Module, log: logging.Logger
) -> dict[str, Any]:
    own = model.state_dict().keys()
    renamed = key_names.renamed(pruned_alike(weights, own), model)
    if renamed.keys() <= own or own <= renamed.keys():
        return renamed
    try:
        converted = as_the_model_holds_them(weights, model) or {}
    except Exception as error:  # the model's class may want more than its config
        log.warning(f'transformers could not convert the weights: {type(error).__name__}: {error}')
        return renamed
    return max(renamed, converted, key=lambda option: len(option.keys() & own))


def _check_adapter(model: nn.Module, saved: Mapping[str, Any], source: str) -> None:
    own = getattr(model, 'active_peft_config', None)
    if own is None:
        raise InputError(
            f'load_from: {source} holds an adapter, and the model has none. Build the model with '
            "type='peft.get_peft_model'."
        )
    for key in _ADAPTER_SCALES:
        if key in saved and (saved[key] or None) != (getattr(own, key, None) or None):
            raise InputError(
                f'load_from: the adapter in {source} has {key}={saved[key]}, and the model '
                f'{key}={getattr(own, key, None)}. Set it as in the file.'
            )


def load_what_fits(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Load those of a run's own weights that match in name, shape and dtype. Returns the rest."""
    own = model.state_dict()
    unfit = {*_misfits(model, weights)}
    for key, value in weights.items():
        if (
            isinstance(value, torch.Tensor)
            and getattr(own.get(key), 'dtype', value.dtype) != value.dtype
        ):
            unfit.add(key)
    unfit.update(_load(model, {k: v for k, v in weights.items() if k not in unfit}, weights)[1])
    return {key: value for key, value in weights.items() if key in unfit}


def load_exactly(model: nn.Module, weights: Mapping[str, Any], path: Path) -> None:
    renamed = key_names.renamed(weights, model)
    wrong = _misfits(model, renamed) or sum(_load(model, renamed, weights), [])
    if wrong:
        raise CheckpointError(
            f'{path} is of another model: {a_few(wrong)} differ. To take the weights that fit, '
            'use load_from; to start afresh, leave out --resume.'
        )
