"""The main settings of the objects in a config, whose text has only their classes' names."""

import zlib
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any

from mmengine.optim import OptimWrapper
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

_OF_A_LOADER = ('batch_size', 'num_workers', 'drop_last')
_MOST_GROUPS = 4


def settings_of_objects(settings: Mapping[str, Any]) -> dict[str, str]:
    """Dotted paths and source text, as `flatten` gives for the rest of a config."""
    return {
        f'{path}.{name}': repr(value)
        for key, setting in settings.items()
        for path, part in _parts(key, setting)
        for name, value in _settings_of(part)
    }


def arguments_of_objects(settings: Mapping[str, Any]) -> dict[str, str]:
    """The numbers that the model, the loss, the loader and the hooks were made with, where those
    are objects that keep them under their arguments' names."""
    hooks = enumerate(settings.get('custom_hooks') or ())
    given = {f'custom_hooks.{number}': hook for number, hook in hooks}
    given.update({key: settings.get(key) for key in ('loss', 'train_dataloader')})
    found = {f'{p}.{k}': repr(v) for p, part in given.items() for k, v in _arguments(part).items()}
    found.update(_more_of_the_loss(settings.get('loss')))
    if isinstance(loader := settings.get('train_dataloader'), DataLoader):
        found['train_dataloader.sampler'] = type(loader.sampler).__name__
        found['train_dataloader.dataset'] = type(loader.dataset).__name__
        if not isinstance(loader.dataset, IterableDataset) and isinstance(loader.dataset, Sized):
            found['train_dataloader.samples'] = repr(len(loader.dataset))
    if isinstance(model := settings.get('model'), nn.Module):
        layers = [(type(layer).__name__, _arguments(layer)) for layer in model.modules()]
        found['model.layers'] = f'<checksum {zlib.crc32(repr(layers).encode()):08x}>'
    return found


def _more_of_the_loss(loss: object) -> Iterator[tuple[str, str]]:
    """The settings of torch's losses that are no numbers."""
    if isinstance(reduction := getattr(loss, 'reduction', None), str):
        yield 'loss.reduction', repr(reduction)
    for name in ('weight', 'pos_weight') if type(loss).__module__.startswith('torch.') else ():
        if isinstance(weights := getattr(loss, name, None), Tensor):
            yield f'loss.{name}', f'<checksum {zlib.crc32(repr(weights.tolist()).encode()):08x}>'


def _arguments(part: object) -> dict[str, object]:
    code = getattr(type(part).__init__, '__code__', None)
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if code else ()
    own = getattr(part, '__dict__', {})
    helpers = () if isinstance(part, nn.Module | DataLoader) else own.values()
    tables = [own, *(getattr(helper, '__dict__', {}) for helper in helpers)]
    values = {name: next((t[name] for t in tables if name in t), None) for name in names}
    return {name: value for name, value in values.items() if type(value) in (bool, int, float)}


def _parts(path: str, value: object) -> Iterator[tuple[str, object]]:
    yield path, value
    for key, item in value.items() if isinstance(value, Mapping) else ():
        yield from _parts(f'{path}.{key}', item)
    if path.endswith('.optimizer') and isinstance(value, list | tuple):
        yield from ((f'{path}.{number}', item) for number, item in enumerate(value))


def _settings_of(part: object) -> Iterator[tuple[str, object]]:
    optimizer = vars(part).get('optimizer') if isinstance(part, OptimWrapper) else part
    if isinstance(part, DataLoader):
        yield from ((name, getattr(part, name)) for name in _OF_A_LOADER)
    elif isinstance(part, nn.Module):
        with suppress(ValueError, RuntimeError):  # a lazy layer has no size yet
            yield 'parameters', sum(each.numel() for each in part.parameters())
    elif isinstance(optimizer, Optimizer):
        for number, group in enumerate(optimizer.param_groups[:_MOST_GROUPS]):
            prefix = f'group{number}.' if number else ''
            values = {**group, 'lr': group.get('initial_lr', group.get('lr'))}
            for name in optimizer.defaults:
                if isinstance(value := values.get(name), int | float | tuple):
                    yield prefix + name, float(value) if isinstance(value, float) else value
