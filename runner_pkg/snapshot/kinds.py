"""What kind of thing an object is, as far as its state goes. None of its code is run."""

import array
import enum
import gc
import io
import logging
import random
import sys
import weakref
from collections import UserDict, UserList, deque
from collections.abc import Iterator
from datetime import date, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import cache, partial
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from runner_pkg.compat.machinery import is_machinery, per_class

ATOMS = frozenset(
    (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
)
CONTAINERS = (list, tuple, dict, set, frozenset, deque)
FUNCTIONS = (FunctionType, MethodType, partial)
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_VALUES = (np.generic, enum.Enum, PurePath, Decimal, Fraction, date, timedelta, range)
_ARRAYS = (torch.Tensor, np.ndarray, bytearray, array.array)
_RECORDS = (SimpleNamespace, UserDict, UserList, weakref.ref, Synchronized)
_OF_THE_SYSTEM = ('_thread', 'threading', 'queue', '_queue', 'multiprocessing', 'concurrent')
_HANDLE_DEPTH, _HANDLE_WIDTH = 6, 2000


class Kind(enum.Enum):
    VALUE = 'value'  # it cannot change: a number, text, a path
    HOLDER = 'holder'  # a container, an object with attributes, or a function
    ARRAY = 'array'
    GENERATOR = 'generator'  # of random numbers
    STATEFUL = 'stateful'  # its `state_dict` stands for it
    DATA = 'data'  # inside a dataset, where it may be samples
    TABLE = 'table'  # many small objects, all as they were built
    ITERATOR = 'iterator'
    HANDLE = 'handle'  # a file, a thread or a connection, or a library's client that has one
    SERVICE = 'service'  # a part of the runner, or a logger
    OPAQUE = 'opaque'


def package_of(kind: type) -> str:
    return str(kind.__module__).partition('.')[0]


@per_class
def kind_of_class(kind: type) -> Kind:
    if kind in ATOMS or issubclass(kind, _VALUES):
        return Kind.VALUE
    if issubclass(kind, GENERATORS):
        return Kind.GENERATOR
    if issubclass(kind, _ARRAYS):
        return Kind.ARRAY
    if issubclass(kind, type | ModuleType):
        return Kind.OPAQUE
    if issubclass(kind, nn.Module):
        return Kind.HOLDER
    if is_machinery(kind) or issubclass(kind, logging.Filterer):
        return Kind.ITERATOR if issubclass(kind, Iterator) else Kind.SERVICE
    if issubclass(kind, CONTAINERS + FUNCTIONS + _RECORDS) or kind.__module__ == 'argparse':
        return Kind.HOLDER
    has_attributes = kind.__dictoffset__ or hasattr(kind, '__slots__')
    if has_attributes and package_of(kind) not in sys.stdlib_module_names:
        return Kind.HOLDER
    if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
        return Kind.ITERATOR
    is_handle = hasattr(kind, 'close') or package_of(kind) in _OF_THE_SYSTEM
    return Kind.HANDLE if is_handle else Kind.OPAQUE


def is_value(value: object) -> bool:
    kind = type(value)
    if kind is tuple:
        return ATOMS.issuperset(map(type, value))  # type: ignore[call-overload]
    return kind in ATOMS or kind_of_class(kind) is Kind.VALUE


@per_class
def _has_state_dict(kind: type) -> bool:
    has_both = hasattr(kind, 'state_dict') and hasattr(kind, 'load_state_dict')
    return has_both and not issubclass(kind, nn.Module)


def keeps_state(value: object) -> bool:
    """A module's `state_dict` lacks its plain attributes, so it does not count."""
    return _has_state_dict(type(value))


@cache
def is_installed(module: str) -> bool:
    """Whether it comes with Python or from an installed distribution, and so is not the user's."""
    package = module.partition('.')[0]
    file = getattr(sys.modules.get(package), '__file__', None)
    if package in sys.stdlib_module_names or file is None:
        return package != '__main__' and package in sys.modules
    folder = Path(file).parents[1 if Path(file).stem == '__init__' else 0]
    return any(folder.glob('*.dist-info'))


def is_own_function(function: object) -> bool:
    return isinstance(function, FunctionType) and not is_installed(
        function.__globals__.get('__name__') or '__main__'
    )


@per_class
def loads_data(kind: type) -> bool:
    return issubclass(kind, Dataset | DataLoader)


@per_class
def takes_part_in_loading(kind: type) -> bool:
    """A dataset, a sampler or a transform. A graph is callable too, but can be indexed."""
    is_callable = any('__call__' in vars(base) for base in kind.__mro__)
    is_transform = is_callable and not hasattr(kind, '__getitem__')
    is_part = loads_data(kind) or issubclass(kind, Sampler | nn.Module) or is_transform
    return (is_part or _has_state_dict(kind)) and kind_of_class(kind) is Kind.HOLDER


@per_class
def may_be_a_client(kind: type) -> bool:
    is_data = issubclass(kind, CONTAINERS + FUNCTIONS + _RECORDS) or takes_part_in_loading(kind)
    return not is_data and is_installed(kind.__module__)


def has_a_handle(value: object) -> bool:
    """Near enough to be its own, as a tracker's client has a thread or a connection."""
    level: list[Any] = [value]
    for _ in range(_HANDLE_DEPTH):
        level = gc.get_referents(*level)[:_HANDLE_WIDTH]
        if any(kind_of_class(type(inner)) is Kind.HANDLE for inner in level):
            return True
        level = [
            inner
            for inner in level
            if kind_of_class(type(inner)) is Kind.HOLDER and not takes_part_in_loading(type(inner))
        ]
    return False


def type_name(value: object) -> str:
    """`module:name` of its class; or of the thing itself, if it is a function or a class."""
    kind = type(value)
    named: Any = kind
    if issubclass(kind, FunctionType | BuiltinFunctionType | MethodType | type):
        named = value
    return f'{getattr(named, "__module__", "")}:{getattr(named, "__qualname__", "")}'
