"""Random generators that are objects of their own, beside the global ones."""

import random
from typing import Any

import numpy as np
import torch

_GLOBAL = (torch.default_generator, random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]


def is_own(generator: object) -> bool:
    """Whether it has state that is not saved with the global generators."""
    return not (isinstance(generator, random.SystemRandom) or any(generator is g for g in _GLOBAL))


def kind_of(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return type(generator.bit_generator).__name__
    if isinstance(generator, torch.Generator):
        return f'torch {generator.device.type}'
    return 'python' if isinstance(generator, random.Random) else 'RandomState'


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def make(kind: str) -> Any:
    """For one that its owner makes only when it first needs it."""
    if kind in ('PCG64', 'PCG64DXSM', 'MT19937', 'Philox', 'SFC64'):
        return np.random.Generator(getattr(np.random, kind)())
    if kind.startswith('torch '):
        return torch.Generator(kind.removeprefix('torch '))
    return random.Random() if kind == 'python' else np.random.RandomState()
