"""Several Runners in one process, which share the global random generators."""

from typing import ClassVar

import torch

from runner_pkg.devices import rng


class Turn:
    """One Runner's use of the generators. Make it once that Runner has built its parts.

    A Runner gets them back as it left them, but only if another has had them since. So a seed that
    the user sets between building a Runner and training it still counts.
    """

    _latest: ClassVar[object] = None

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.leave()

    def take(self) -> None:
        if Turn._latest is not self:
            rng.restore(self._left_as, self._device)

    def leave(self) -> None:
        try:
            self._left_as = rng.capture(self._device)
        except RuntimeError:  # the device has failed, and that error is on its way to the user
            self._left_as = rng.capture()
        Turn._latest = self
