"""The model, and all else that takes part in changing its weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import nn

from runner_pkg.compat.optim import Scheduler, wrappers_of
from runner_pkg.distributed.wrappers import unwrap


@dataclass
class Learner:
    """Hooks may replace any of these on the runner, so hold the Learner and not its fields.

    The optimizer and the schedulers are None until they are built, which testing never needs.
    """

    model: nn.Module
    device: torch.device
    loss: Callable[..., Any] | None = None
    optim_wrapper: OptimWrapper | None = None
    # With several optimizers, a list under the name of each.
    param_schedulers: list[Scheduler] | dict[str, list[Scheduler]] | None = None
    weights_loaded: bool = False

    @property
    def module(self) -> nn.Module:
        """The user's own model, without a DDP wrapper around it."""
        return unwrap(self.model)

    @property
    def has_own_step(self) -> bool:
        """Whether the model trains itself, as mmengine's BaseModel does."""
        return hasattr(self.module, 'train_step')

    @property
    def wrappers(self) -> list[OptimWrapper]:
        return [] if self.optim_wrapper is None else wrappers_of(self.optim_wrapper)

    @property
    def schedulers(self) -> list[Scheduler]:
        return flat_schedulers(self.param_schedulers)

    @property
    def modules(self) -> list[nn.Module]:
        """The model, and the loss if that is a module too."""
        return [self.module, self.loss] if isinstance(self.loss, nn.Module) else [self.module]


def flat_schedulers(
    found: list[Scheduler] | dict[str, list[Scheduler]] | None,
) -> list[Scheduler]:
    if isinstance(found, dict):
        return [scheduler for group in found.values() for scheduler in group]
    return found or []
