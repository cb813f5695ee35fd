"""Configs in Hydra's terms. Hydra is not imported.

Where the runner builds a part and adds arguments of its own, `_target_` becomes `type`. Anywhere
else it stays, and `registry.instantiate` makes the object when its owner is built.
"""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from runner_pkg.errors import ConfigError
from runner_pkg.registry import TARGET, instantiate

_FLAGS = ('_partial_', '_convert_', '_recursive_')
# The runner completes these, so `_partial_` changes nothing.
_COMPLETED = ('optimizer', 'param_scheduler', 'schedulers', 'sampler', 'batch_sampler')
_PARTS = (
    *('model', 'loss', 'dataset', 'custom_hooks', 'custom_step', 'eval_step', 'optim_wrapper'),
    *('val_evaluator', 'test_evaluator', 'collate_fn', 'train_cfg', 'val_cfg', 'test_cfg'),
)
_HOLDERS = ('optim_wrapper', 'param_scheduler', 'default_hooks', 'val_evaluator', 'test_evaluator')


def is_omegaconf(value: object) -> bool:
    return type(value).__name__ in ('DictConfig', 'ListConfig') and 'omegaconf' in sys.modules


def as_containers(config: object) -> Any:
    """Plain dicts and lists, with each interpolation resolved."""
    omegaconf = sys.modules['omegaconf']
    try:
        return omegaconf.OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except omegaconf.errors.OmegaConfBaseException as error:
        raise ConfigError(f'{error.full_key}: {str(error).splitlines()[0]}.') from None


def in_our_terms(value: Any, key: str) -> Any:
    """Of the top-level key `key`, or of one inside it that holds a part."""
    if type(value) in (list, tuple) and key in (*_COMPLETED, *_PARTS) and key != 'dataset':
        return type(value)(in_our_terms(item, key) for item in value)
    if isinstance(value, partial) and key in _COMPLETED and not value.args:
        return {'type': value.func, **value.keywords}
    if not isinstance(value, Mapping):
        return value
    if TARGET in value and key.endswith('_dataloader'):  # the builder of loaders makes it
        return value
    if key in _HOLDERS or key.endswith('_dataloader'):
        value = {name: _inside(item, str(name), key, value) for name, item in value.items()}
    if key == 'param_scheduler' and _wraps_a_scheduler(value):
        return {**value['scheduler'], **{k: v for k, v in value.items() if k != 'scheduler'}}
    if TARGET not in value or key not in (*_COMPLETED, *_PARTS):
        return value
    if value.get('_partial_') and key not in _COMPLETED:
        return instantiate(value)
    if value.keys() & {'type', '_args_'} or value.get('_recursive_') is False:
        return {'type': made, 'part': value}
    arguments = {name: item for name, item in value.items() if name not in (TARGET, *_FLAGS)}
    return {'type': value[TARGET], **arguments}


def _wraps_a_scheduler(cfg: Mapping[str, Any]) -> bool:
    """As in `dict(scheduler=..., by_epoch=True)`, where it is no object yet."""
    return isinstance(cfg.get('scheduler'), Mapping) and not cfg.keys() & {TARGET, 'type'}


def _inside(item: Any, name: str, key: str, holder: Mapping[str, Any]) -> Any:
    """A dict with no class of its own may have one part under each of its names."""
    if name == 'scheduler' and key == 'param_scheduler':
        return in_our_terms(item, key)
    if name in (*_COMPLETED, 'dataset', 'collate_fn'):
        return in_our_terms(item, name)
    if holder.keys() & {TARGET, 'type', 'optimizer', 'dataset'}:
        return item
    return in_our_terms(item, 'custom_hooks' if key == 'default_hooks' else key)


def made(part: object) -> object:
    """The type of a part whose `_target_` only `instantiate` can call."""
    return part
