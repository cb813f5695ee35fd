"""The model, and all else that takes part in changing its weights."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper
from torch import nn

from runner_pkg.compat.optim import (
    Scheduler,
    Schedulers,
    flat_schedulers,
    scales_gradients,
    wrappers_of,
)
from runner_pkg.distributed.wrappers import unwrap
from runner_pkg.loops.accumulation import Window
from runner_pkg.loops.modes import Modes, modes_of


@dataclass
class TrainModule:
    """Hooks may replace any of these on the runner, so hold this and not its fields.

    The optimizer and the schedulers are None until they are built, which testing never needs.
    """

    model: nn.Module
    device: torch.device
    loss: Callable[..., Any] | None = None
    optim_wrapper: OptimWrapper | None = None
    param_schedulers: Schedulers = None
    weights_loaded: bool = False
    shards_gradients: bool = False  # under FSDP, inside an accumulation too
    # By the name of their optimizer, which is '' if there is one.
    windows: defaultdict[str, Window] = field(default_factory=lambda: defaultdict(Window))
    modes: Modes = field(default_factory=Modes)
    frozen: set[str] = field(default_factory=set)  # the parameters that `freeze` names
    too_large: int | None = None  # the fewest numbers in a batch that have run out of memory

    def note_modes(self) -> None:
        """Call it before changing a mode. As in mmengine, a BaseModel's `train()` decides."""
        if not isinstance(self.module, BaseModel):
            self.modes = modes_of(self.module)

    def keep_teachers_in_eval_mode(self) -> None:
        """Once the optimizers are built: a part that none of them holds has nothing to train."""
        held, layers = self.optimized(), dict(self.module.named_modules())
        for path in list(self.modes.switched):
            if path in layers and held.isdisjoint(layers[path].parameters()):
                self.modes.switched.remove(path)
                self.modes.kept.append(path)

    def optimized(self) -> set[nn.Parameter]:
        groups = (group for wrapper in self.wrappers for group in wrapper.optimizer.param_groups)
        return {weight for group in groups for weight in group['params']}

    def set_training(self) -> None:
        self.model.train()
        # A hook may have taken a part out since.
        for path, module in self.module.named_modules() if self.modes.kept else ():
            if path in self.modes.kept:
                module.eval()

    @property
    def module(self) -> nn.Module:
        """The user's own model, without a DDP wrapper around it."""
        return unwrap(self.model)

    @property
    def has_own_step(self) -> bool:
        """Whether the model trains itself, as mmengine's BaseModel does."""
        return hasattr(self.module, 'train_step')

    def evaluates_itself(self, phase: str) -> bool:
        """A LightningModule always has a `test_step`, which is not meant for this runner."""
        kinds = {kind.__name__ for kind in type(self.module).__mro__}
        return hasattr(self.module, f'{phase}_step') and 'LightningModule' not in kinds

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

    @property
    def has_scaler(self) -> bool:
        """Whether a gradient scaler is on. It expects some overflows, and drops those updates."""
        return any(map(scales_gradients, self.wrappers))

    def parameters(self) -> list[nn.Parameter]:
        """Of the model and the loss."""
        return [each for module in self.modules for each in module.parameters()]

    def layers(self) -> list[nn.Module]:
        """Of the model and the loss, at any depth."""
        return [each for module in self.modules for each in module.modules()]
