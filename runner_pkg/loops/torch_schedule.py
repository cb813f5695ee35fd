"""A scheduler of torch's, in the form that ParamSchedulerHook steps."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from runner_pkg.compat.optim import is_being_skipped


class TorchSchedule:
    """It steps after each update, or each epoch. ReduceLROnPlateau does after each validation."""

    def __init__(self, scheduler: LRScheduler, by_epoch: bool, monitor: str) -> None:
        self.scheduler, self.monitor = scheduler, monitor
        self.need_val_args = isinstance(scheduler, ReduceLROnPlateau)
        self.by_epoch = by_epoch or self.need_val_args
        # Not in a step that only accumulates, nor in one that the gradient scaler skips.
        self.has_updated = False
        self._watched = scheduler.optimizer
        self._handle = self._watched.register_step_post_hook(self._note_update)

    def follow_its_optimizer(self) -> None:
        """After the scheduler was given another one."""
        self._handle.remove()
        self._watched = self.scheduler.optimizer
        self._handle = self._watched.register_step_post_hook(self._note_update)

    def _note_update(self, optimizer: Optimizer, *_: object) -> None:
        self.has_updated = self.has_updated or not is_being_skipped(optimizer)

    def step(self, metrics: Mapping[str, Any] | None = None) -> None:
        if self._watched is not self.scheduler.optimizer:
            self.follow_its_optimizer()
            # This step has gone unseen. One that only accumulates leaves its gradients.
            groups = self._watched.param_groups
            self.has_updated = all(p.grad is None for group in groups for p in group['params'])
        if isinstance(self.scheduler, ReduceLROnPlateau):
            if metrics is not None:
                self.scheduler.step(metrics[self.monitor])
        elif self.by_epoch or self.has_updated:
            self.scheduler.step()
        self.has_updated = False

    def state_dict(self) -> dict[str, Any]:
        return self.scheduler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state)
