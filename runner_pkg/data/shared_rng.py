"""The global generators, between a loader that runs in this process and the rest of the run.

A pass can be read again only if what the loader draws does not depend on what the model drew, as in
dropout. So the loader keeps a generator only until someone else draws from it. From then on that
generator is seeded for each batch, and put back afterwards.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from runner_pkg.distributed import rng


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]
    is_same: Callable[[Any, Any], bool]


def _is_same_in_numpy(first: Any, second: Any) -> bool:
    return bool(first[2:] == second[2:] and first[1][0] == second[1][0])


# In the order of `rng.derive`.
_GENERATORS = {
    'torch': _Generator(
        torch.get_rng_state, torch.set_rng_state, torch.default_generator.manual_seed, torch.equal
    ),
    'numpy': _Generator(
        np.random.get_state, np.random.set_state, np.random.seed, _is_same_in_numpy
    ),
    'python': _Generator(random.getstate, random.setstate, random.seed, tuple.__eq__),
}


class SharedRng:
    """For one pass. `seeded_from` gets the first batch for which each generator is seeded."""

    def __init__(self, seeded_from: dict[str, int], *seed: object) -> None:
        self._seeded_from, self._seed = seeded_from, seed
        self._left_as: dict[str, Any] = {}

    @contextmanager
    def loading(self, number: int) -> Iterator[None]:
        """Around the making of that batch of the pass."""
        outer, before = {}, {}
        for index, (name, generator) in enumerate(_GENERATORS.items()):
            state, left_as = generator.get(), self._left_as.pop(name, None)
            before[name] = state
            if left_as is not None and not generator.is_same(state, left_as):
                self._seeded_from.setdefault(name, number)
            if self._seeded_from.get(name, number + 1) <= number:
                outer[name] = state
                generator.seed(rng.derive(*self._seed, number)[index])
        try:
            yield
        except Exception:
            outer = before  # so that a checkpoint is as from before this batch
            raise
        finally:
            for name, generator in _GENERATORS.items():
                if name in outer:
                    generator.set(outer[name])
                else:
                    self._left_as[name] = generator.get()

    def seed_again(self, number: int) -> None:
        """In place of `loading`, while the pass is read again and nothing else draws."""
        for index, name in enumerate(_GENERATORS) if self._seeded_from else ():
            if self._seeded_from.get(name, number + 1) <= number:
                _GENERATORS[name].seed(rng.derive(*self._seed, number)[index])

    def note_left(self) -> None:
        """After that."""
        self._left_as = {name: generator.get() for name, generator in _GENERATORS.items()}
