"""Copying and comparing what a `state_dict()` gives."""

import copy
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from runner_pkg.snapshot import arrays
from runner_pkg.snapshot.kinds import ATOMS, CONTAINERS, is_value


def mapped(state: Any, function: Callable[[Any], Any]) -> Any:
    """New containers, with `function` of each tensor, array and other object."""
    kind = type(state)
    if is_value(state):
        return state
    if isinstance(state, dict):
        result = copy.copy(state)
        for key, item in state.items():
            result[key] = mapped(item, function)
        return result
    if kind not in CONTAINERS:
        return function(state)
    is_flat = ATOMS.issuperset(map(type, state))
    items = state if is_flat else [mapped(item, function) for item in state]
    return deque(items, state.maxlen) if kind is deque else kind(items)


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def is_plain(state: Any) -> bool:
    found: list[bool] = []
    mapped(state, lambda leaf: found.append(_is_array(leaf)))
    return all(found)


def host_copy(state: Any) -> Any:
    """What is not plain stays as it is."""
    return mapped(state, lambda leaf: arrays.host_copy(leaf) if _is_array(leaf) else leaf)


def is_same(first: Any, second: Any) -> bool:
    if first is second or is_value(first) or type(first) is set:
        return first is second or (type(first) is type(second) and bool(first == second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(is_same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple | deque) and isinstance(second, list | tuple | deque):
        return len(first) == len(second) and all(map(is_same, first, second))
    if _is_array(first) and _is_array(second):
        on_host = [x.cpu() if isinstance(x, torch.Tensor) else x for x in (first, second)]
        return len(set(arrays.digests_of(on_host))) == 1
    return False


def load(owner: Any, state: Any) -> None:
    """An equal state is not loaded: that can make a sampler begin its next pass in the middle.

    Tensors go to the device of those that they replace, which few `load_state_dict`s see to.
    """
    now = owner.state_dict()
    if not is_same(now, state):
        owner.load_state_dict(_placed(host_copy(state), now))


def _placed(state: Any, like: Any) -> Any:
    if isinstance(state, torch.Tensor) and isinstance(like, torch.Tensor):
        return state.to(like.device)
    if isinstance(state, dict) and isinstance(like, dict):
        state.update({key: _placed(state[key], like[key]) for key in state if key in like})
    elif type(state) is list and type(like) is list:
        state[: len(like)] = map(_placed, state, like)
    return state
