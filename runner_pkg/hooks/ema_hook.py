"""An exponential moving average of the weights."""

from typing import Any

import torch

from runner_pkg.compat.hooks import AveragingHook
from runner_pkg.registry import HOOKS

_COUNTS_UPDATES = 'ema_counts_updates'  # in a checkpoint's meta


@HOOKS.register_module()
class EMAHook(AveragingHook):
    """Keeps a moving average of the weights, for validation, tests, predictions and exports.

    A plain model's average moves once for each real update, and is kept in float32. For a model
    with `train_step` it is mmengine's hook, which moves it in every step.

    Layers that training adds after all the others are used as they are, with no average. Any other
    change to the model's layers is refused when it shows.

    Args:
        momentum: The share by which the average moves towards the weights. Its default is 0.0002.
        ema_type: mmengine's class for the average.
        strict_load: Whether a checkpoint's average must have exactly the model's keys.
        begin_iter, begin_epoch: Until then, the average is a copy of the weights.
        options: Further arguments of that class, such as `update_buffers`.
    """

    replayed = True

    def __init__(
        self,
        momentum: float | None = None,
        *,
        ema_type: str = 'ExponentialMovingAverage',
        strict_load: bool = False,
        begin_iter: int = 0,
        begin_epoch: int = 0,
        **options: Any,
    ) -> None:
        options.update({} if momentum is None else {'momentum': momentum})
        super().__init__(ema_type, strict_load, begin_iter, begin_epoch, **options)
        self._counts_updates = self._is_due = False

    def before_run(self, runner: Any) -> None:
        is_first = not hasattr(self, 'ema_model')
        super().before_run(runner)
        if is_first:
            is_ours = hasattr(runner, 'train_module')
            self._counts_updates = is_ours and not hasattr(self.src_model, 'train_step')
        if self._counts_updates:
            self.keep_average_in(torch.float32)

    def after_update(self, runner: Any) -> None:
        self._is_due = True

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if self._is_due or not self._counts_updates:
            self._is_due = False
            super().after_train_iter(runner, batch_idx)

    def after_train_epoch(self, runner: Any) -> None:
        """The last update comes after the last step, if the data have ended inside a window."""
        if self._is_due and self._counts_updates:
            self.after_train_iter(runner, 0)

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        super().before_save_checkpoint(runner, checkpoint)
        checkpoint['meta'][_COUNTS_UPDATES] = self._counts_updates

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        """A run goes on as it began."""
        self._is_due = False
        if runner._resume and 'ema_state_dict' in checkpoint:
            self._counts_updates = checkpoint.get('meta', {}).get(_COUNTS_UPDATES, False)
            self.keep_average_in(torch.float32 if self._counts_updates else None)
        super().after_load_checkpoint(runner, checkpoint)
