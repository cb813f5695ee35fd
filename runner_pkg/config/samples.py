"""Keeping samples out of a config's text. They are known by where they stand in the config."""

import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from runner_pkg.config.keys import KEYS

_MOST_SIZES = 8  # a longer list of numbers is no shape, mean or range
_MOST_NUMBERS = 256
_A_LIST = '<list object>'
_SCALARS = (str, bytes, int, float, type(None))


def is_loader(value: object) -> bool:
    return isinstance(value, DataLoader) or (
        isinstance(value, Mapping) and not {'dataset', '_target_'}.isdisjoint(value)
    )


def without_datasets(value: Any, key: object = '') -> Any:
    """A copy of a config in which a list that serves as a dataset or a loader is only named."""
    if isinstance(value, dict):
        is_of_sets = str(key).endswith('_dataloader') and not is_loader(value)
        return {
            name: without_datasets(item, key if is_of_sets else name)
            for name, item in value.items()
        }
    if type(value) not in (list, tuple):
        return value
    is_batches = str(key).endswith('_dataloader') and not all(map(is_loader, value))
    if key == 'dataset' or is_batches:
        return _A_LIST
    member_key = 'dataset' if key == 'datasets' else ''
    return type(value)(without_datasets(item, member_key) for item in value)


def without_records(value: Any, *, in_dataset: bool = False) -> Any:
    """The same for a list that a dataset is given, if it has records, sentences or many numbers.

    The lists that stay, such as of classes or files, are needed to load the config back.
    """
    if isinstance(value, dict):
        return {
            key: item
            if key in ('metainfo', 'classes')
            else without_records(item, in_dataset=in_dataset or key in ('dataset', 'datasets'))
            for key, item in value.items()
        }
    if type(value) not in (list, tuple):
        return value
    if _is_parts(value) or not in_dataset:
        return type(value)(without_records(item, in_dataset=in_dataset) for item in value)
    leaves = list(islice(_leaves_of(value), _MOST_NUMBERS + 1))
    is_samples = len(leaves) > _MOST_NUMBERS and not all(type(leaf) is str for leaf in leaves)
    return _A_LIST if is_samples or any(map(_is_a_record, leaves)) else value


def _leaves_of(value: Any) -> Iterator[Any]:
    for item in value:
        yield from _leaves_of(item) if type(item) in (list, tuple) else [item]


def _is_a_record(leaf: object) -> bool:
    if isinstance(leaf, dict):
        return not _is_parts([leaf])
    return type(leaf) is str and leaf.count(' ') > 1


def names_a_list(value: Any) -> bool:
    """Whether `without_datasets` has left one out of it."""
    if isinstance(value, dict | list | tuple):
        return any(map(names_a_list, value.values() if isinstance(value, dict) else value))
    return value is _A_LIST


def without_samples(settings: Mapping[str, Any]) -> dict[str, Any]:
    """For text that others may read. A list that a dataset is given, or that a helper variable
    holds, may be samples too, so it is reduced to its length and a checksum."""
    return {
        key: _summarised(value, may_be_samples=key not in KEYS)
        for key, value in without_datasets(dict(settings)).items()
    }


def _summarised(value: Any, *, may_be_samples: bool) -> Any:
    if isinstance(value, dict):
        summary = {}
        for key, item in value.items():
            if key == 'datasets' and type(item) is list:
                summary[key] = [_summarised(dataset, may_be_samples=True) for dataset in item]
            else:
                summary[key] = _summarised(item, may_be_samples=may_be_samples or key == 'dataset')
        return summary
    if type(value) not in (list, tuple):
        return value
    if may_be_samples and not (_is_sizes(value) or _is_parts(value)):
        return f'<list of {len(value)}, checksum {_checksum(value):08x}>'
    return type(value)(_summarised(item, may_be_samples=False) for item in value)


def _is_sizes(items: Any) -> bool:
    return len(items) <= _MOST_SIZES and all(isinstance(item, int | float) for item in items)


def _is_parts(items: Any) -> bool:
    """Such as a pipeline of transforms."""
    return all(isinstance(item, dict) and item.keys() & {'type', '_target_'} for item in items)


def _checksum(value: Any, running: int = 0) -> int:
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            running = _checksum(item, running)
        return running
    text = ascii(value) if isinstance(value, _SCALARS) else type(value).__name__
    return zlib.crc32(text.encode(), running)
