"""Turning state into what `torch.load(weights_only=True)` opens, and back.

The result shares no container with its source, so training may go on while it is written.
"""

import enum
import os
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

KIND = '__kind__'
_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, torch.Size))
_TORCH_ATOMS = (torch.dtype, torch.device)
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set, str)}
_MOST_BITS = 2000  # of an int that torch.load opens
_DROP = object()
# The classes of extra state that were met, by name. A file can ask for no others, but dataclasses.
_classes: dict[str, type] = {}


class Flattener:
    """`copy` is applied to each tensor. `dropped` names what has no plain form."""

    def __init__(self, copy: Callable[[torch.Tensor], Any] = lambda t: t.detach().cpu().clone()):
        self.dropped: list[str] = []
        self._copy = copy

    def __call__(self, value: Any, where: str = '') -> Any:
        kind = type(value)
        if kind is int and value.bit_length() > _MOST_BITS:
            return {KIND: 'int', 'digits': hex(value)}
        if kind in _ATOMS or isinstance(value, _TORCH_ATOMS):
            return value
        if isinstance(value, torch.Tensor):
            return self._copy(value)
        if isinstance(value, defaultdict) and value.default_factory is not None:
            factory = getattr(value.default_factory, '__name__', '')
            if _FACTORIES.get(factory) is value.default_factory:
                return {KIND: 'defaultdict', 'factory': factory, 'items': self(dict(value), where)}
            self.dropped.append(f'the default_factory of {where.lstrip(".")}')
        if isinstance(value, Mapping):
            return self._mapping(value, where)
        if isinstance(value, list | tuple | set | frozenset | deque):
            return self._collection(value, where)
        if isinstance(value, np.generic):
            return self(value.item(), where)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject and not value.dtype.names:
            data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            return {KIND: 'ndarray', 'dtype': value.dtype.str, 'shape': value.shape, 'data': data}
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, enum.Enum):
            return self(value.value, where)
        if '_extra_state' in where and _is_a_record(value) and where.count('.') < 40:
            name = f'{kind.__module__}:{kind.__qualname__}'
            _classes[name] = kind
            return {KIND: 'object', 'class': name, 'fields': self(_fields_of(value), where)}
        self.dropped.append(f'{where.lstrip(".")} ({kind.__name__})')
        return _DROP

    def _mapping(self, value: Mapping[Any, Any], where: str) -> Any:
        result: Any = type(value)() if type(value) in (OrderedDict, Counter) else {}
        for key, item in value.items():
            key, item = self(key, where), self(item, f'{where}.{key}')
            if key is not _DROP and item is not _DROP:
                result[key] = item
        if isinstance(value, OrderedDict) and isinstance(result, OrderedDict):
            vars(result).update(self(vars(value), where))  # a state dict's layer versions
        return result

    def _collection(self, value: Any, where: str) -> Any:
        kinds = set(map(type, value))
        is_huge = int in kinds and any(
            type(x) is int and x.bit_length() > _MOST_BITS for x in value
        )
        if kinds <= _ATOMS and not is_huge:
            items = list(value)
        else:
            items = [self(item, f'{where}[{index}]') for index, item in enumerate(value)]
            items = [None if item is _DROP else item for item in items]
        if isinstance(value, deque):
            return {KIND: 'deque', 'items': items, 'maxlen': value.maxlen}
        if isinstance(value, set | frozenset):
            return set(items)
        return tuple(items) if isinstance(value, tuple) else items


def without_arrays(value: Any) -> Any:
    """For what other programs read, and so nobody revives: tensors or lists in place of arrays."""
    if isinstance(value, np.ndarray):
        is_numbers = value.dtype.kind in 'biuf' and value.dtype.isnative
        return torch.from_numpy(value.copy()) if is_numbers else value.tolist()
    if isinstance(value, Mapping):
        return {key: without_arrays(item) for key, item in value.items()}
    return type(value)(map(without_arrays, value)) if type(value) in (list, tuple) else value


def _is_a_record(value: object) -> bool:
    """An object that is no more than its attributes."""
    is_plain = type(value).__new__ is object.__new__ and hasattr(value, '__dict__')
    return not isinstance(value, type) and (
        is_plain or is_dataclass(value) or type(value) is SimpleNamespace
    )


def _fields_of(value: Any) -> dict[str, Any]:
    declared = (
        {each.name: getattr(value, each.name) for each in fields(value)}
        if is_dataclass(value)
        else {}
    )
    return {**declared, **getattr(value, '__dict__', {})}


def _object(name: str, attributes: dict[str, Any]) -> Any:
    """It imports nothing, and calls no constructor."""
    module, _, path = name.partition(':')
    kind: Any = _classes.get(name) or getattr(sys.modules.get(module), '__dict__', {}).get(path)
    if not (name in _classes or (isinstance(kind, type) and is_dataclass(kind))):
        return SimpleNamespace(**attributes)
    made = kind.__new__(kind)
    for key, value in attributes.items():
        (setattr if kind is SimpleNamespace else object.__setattr__)(made, key, value)
    return made


def revive(value: Any) -> Any:
    """Undo `Flattener` for arrays, deques, defaultdicts and objects in extra state."""
    if type(value) in (list, tuple):
        return type(value)(map(revive, value))
    if not isinstance(value, dict):
        return value
    if value.get(KIND) == 'ndarray':
        flat = np.frombuffer(value['data'].numpy().tobytes(), np.dtype(value['dtype']))
        return flat.reshape(value['shape']).copy()
    if value.get(KIND) == 'defaultdict':
        return defaultdict(_FACTORIES[value['factory']], revive(value['items']))
    if value.get(KIND) == 'object':
        return _object(value['class'], revive(value['fields']))
    if value.get(KIND) == 'int':
        return int(value['digits'], 16)
    if value.get(KIND) == 'deque':
        return deque(map(revive, value['items']), value['maxlen'])
    result = value.copy()
    for key, item in value.items():
        result[key] = revive(item)
    if isinstance(value, OrderedDict):
        vars(result).update(vars(value))
    return result
