"""Making an object that training had made, from its record.

No constructor runs, nothing is imported, and a file cannot name a function of its own choice.
"""

import array
import sys
import threading
import weakref
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from runner_pkg.compat.machinery import add_bookkeeping
from runner_pkg.compat.modules import declare_parts
from runner_pkg.compat.optim import make_averaging
from runner_pkg.snapshot import kinds, records
from runner_pkg.snapshot.kinds import CONTAINERS, Kind
from runner_pkg.snapshot.records import Record

_OF_PYTHON = (*CONTAINERS, OrderedDict, defaultdict, Counter, SimpleNamespace, UserDict, UserList)
_FACTORIES = (*_OF_PYTHON, int, float, str, bool)
_LOCKS = {kinds.type_name(lock()): lock for lock in (threading.Lock, threading.RLock)}


def find_code(name: str) -> Any:
    """A function or a class of the user's own, an activation of torch's, or a scheduler's formula.

    Raises LookupError for any other.
    """
    found, short = records.find(name), name.rpartition('.')[2].rpartition(':')[2]
    if isinstance(found, staticmethod):
        found, owner = found.__func__, records.find(name.rpartition('.')[0])
        if isinstance(owner, type) and issubclass(owner, LRScheduler):
            return found
    of_torch = getattr(nn.functional, short, None), getattr(torch, short, None)
    is_own = isinstance(found, FunctionType | type) and not kinds.is_installed(found.__module__)
    if is_own or any(found is factory for factory in _FACTORIES):
        return found
    for function in of_torch:
        if of_torch[0] and kinds.type_name(function) == name:
            return function
    raise LookupError(name)


def make_opaque(record: Record) -> Any:
    if isinstance(record.get('detail'), list):
        return make_averaging(record['type'], record['detail'])
    return _LOCKS[record['type']]() if record['type'] in _LOCKS else find_code(record['type'])


def class_to_make(name: str) -> Any:
    """Raises LookupError unless its objects are no more than what they hold."""
    kind: Any = records.find_class(name)
    if kind in (*_OF_PYTHON, partial, weakref.ref, np.ndarray) or name == 'argparse:Namespace':
        return kind
    is_pythons = kinds.package_of(kind) in sys.stdlib_module_names
    is_plain = kinds.kind_of_class(kind) is Kind.HOLDER and not hasattr(kind, '__del__')
    is_called = any('__call__' in vars(base) for base in kind.__mro__)
    may_run_anything = is_called and kinds.is_installed(kind.__module__)
    if is_pythons or not is_plain or (may_run_anything and not issubclass(kind, nn.Module)):
        raise LookupError(name)
    return kind


def make_empty(kind: Any, record: Record) -> Any:
    """Raises TypeError for a class that is written in C."""
    if kind is np.ndarray:
        return np.empty(record['detail'][0], object)
    bases = (SimpleNamespace, OrderedDict, defaultdict, *CONTAINERS, object)
    made = next(base for base in bases if issubclass(kind, base)).__new__(kind)
    add_bookkeeping(made)
    if isinstance(made, nn.Module):
        declare_parts(made, record['detail'])
    elif isinstance(made, deque):
        deque.__init__(made, (), record['detail'])
    return made


def hides_its_content(value: object, record: Record) -> bool:
    """Whether it builds on a class in C, as what holds a DataFrame's columns does."""
    owner = next(base for base in type(value).__mro__ if '__new__' in vars(base))
    is_in_c = isinstance(vars(owner)['__new__'], BuiltinFunctionType)
    is_foreign = kinds.package_of(owner) not in sys.stdlib_module_names
    return record['kind'] == Kind.HOLDER.value and is_in_c and is_foreign


def make_fixed(kind: Any, attributes: dict[str, Any], items: list[Any]) -> Any:
    if kind is weakref.ref:
        return weakref.ref(attributes['target'])
    if issubclass(kind, partial):
        return partial(attributes['func'], *attributes['args'], **attributes['keywords'])
    return (tuple if issubclass(kind, tuple) else frozenset).__new__(kind, items)


def make_method(name: str, owner: object) -> MethodType:
    function = getattr(type(owner), name.rpartition('.')[2], None)
    if not kinds.is_own_function(function):
        raise LookupError(name)
    return MethodType(function, owner)  # type: ignore[arg-type]


def content_of(record: Record, stored: torch.Tensor) -> Any:
    """An array is stored as its bytes."""
    if 'on_device' in record:
        return stored
    if isinstance(record['detail'], tuple):
        shape, description = record['detail']
        return stored.numpy().view(np.lib.format.descr_to_dtype(description)).reshape(shape)
    return stored.numpy().view(record['detail'] or 'B')


def make_array(record: Record, content: Any, device: torch.device | None) -> Any:
    """`content` is None for a weight, which the model's state dict fills."""
    if content is None:
        dtype, _, shape = record['form'].removeprefix('torch.').rstrip(']').partition('[')
        sizes = [int(size) for size in shape.split(',') if size]
        content = torch.zeros(sizes, dtype=vars(torch)[dtype])
    if isinstance(content, np.ndarray):
        if isinstance(record['detail'], tuple):
            return content.copy()
        code = record['detail']
        return array.array(code, content.tobytes()) if code else bytearray(content.tobytes())
    made = content.to(device if record['on_device'] and device else 'cpu', copy=True)
    return as_its_class(made, record)


def as_its_class(tensor: torch.Tensor, record: Record) -> torch.Tensor:
    if record['type'] == kinds.type_name(nn.Parameter):
        return nn.Parameter(tensor, record['requires_grad'])
    if record['type'].startswith('torch.distributed.'):  # a shard, which only its like can take in
        raise LookupError(record['type'])
    return tensor.requires_grad_(record['requires_grad'])
