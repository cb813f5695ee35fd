"""The random generators of torch, numpy and Python."""

import hashlib
import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch

from runner_pkg.distributed.device import Device


def derive(*parts: object) -> tuple[int, int, int]:
    """Three unrelated 32-bit seeds. With one seed, torch and numpy would draw the same bits."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=12).digest()
    first, second, third = struct.unpack('<3I', digest)
    return first, second, third


def seed_host(*parts: object) -> None:
    for_torch, for_numpy, for_python = derive(*parts)
    torch.default_generator.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)


def capture(device: torch.device | None = None) -> dict[str, Any]:
    state = {
        'torch': torch.get_rng_state(),
        'numpy': np.random.get_state(legacy=False),
        'python': random.getstate(),
    }
    if device is not None and (own := Device(device).rng_state()) is not None:
        state[device.type] = own
    return state


def restore(state: dict[str, Any], device: torch.device | None = None) -> None:
    """A device's generator is set only if it has moved: that also reseeds cuDNN's dropout."""
    torch.set_rng_state(state['torch'])
    np.random.set_state(state['numpy'])
    random.setstate(state['python'])
    if device is not None and device.type in state:
        now = Device(device).rng_state()
        if now is None or not torch.equal(now, state[device.type]):
            Device(device).set_rng_state(state[device.type])


@contextmanager
def preserved(device: torch.device | None = None) -> Iterator[None]:
    state = capture(device)
    try:
        yield
    finally:
        restore(state, device)


class PerRunnerRng:
    """One Runner's use of the generators, which all Runners of a process share.

    Make it once that Runner has built its parts. It gets them back as it left them, but only if
    another has had them since. So a seed that the user sets before `train()` still counts.
    """

    _latest: ClassVar[object] = None

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.leave()

    def take(self) -> None:
        if PerRunnerRng._latest is not self:
            restore(self._left_as, self._device)

    def leave(self) -> None:
        try:
            self._left_as = capture(self._device)
        except RuntimeError:  # the device has failed, and that error is on its way to the user
            self._left_as = capture()
        PerRunnerRng._latest = self
