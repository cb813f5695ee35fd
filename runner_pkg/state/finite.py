"""Noticing NaN and infinity in the loss and in the weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from runner_pkg.logs.history import History

SCALER_PATIENCE = 25
ADVICE = 'Try a lower learning rate or gradient clipping; check_finite=False turns this check off.'


class LossGuard:
    """Hears of bad losses whenever their history is read, so it adds no read of its own.

    A gradient scaler skips a step that overflows, so with one only a long streak counts.
    """

    def __init__(
        self,
        history: History,
        step_of: Callable[[], int],
        scaled: bool,
        fail: Callable[[str], None],
    ) -> None:
        self._history, self._step_of, self._fail = history, step_of, fail
        self._patience = SCALER_PATIENCE if scaled else 1
        self._streak = (0, -1)
        history.on_non_finite = self._found

    def _found(self, steps_back: list[int]) -> None:
        newest = self._step_of()
        for back in reversed(steps_back):
            first, last = self._streak
            step = newest - back
            self._streak = first, last = (first if step == last + 1 else step), step
            if last - first + 1 >= self._patience:
                self._history.on_non_finite = None
                self._fail(f'The loss became NaN or infinite at step {first}. {ADVICE}')
                return


class WeightGuard:
    """What was not finite from the start is meant so, and so is infinity in a buffer (a mask)."""

    def __init__(self, model: nn.Module) -> None:
        self._buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        self._meant: set[str] = set()
        self._meant = set(self.bad_keys(model.state_dict()))

    def bad_keys(self, weights: Mapping[str, Any]) -> list[str]:
        bad = []
        for key, tensor in weights.items():
            if key in self._meant or not isinstance(tensor, torch.Tensor):
                continue
            if nn.parameter.is_lazy(tensor) or not tensor.is_floating_point():
                continue
            local = tensor.to_local() if hasattr(tensor, 'to_local') else tensor
            local = local.float() if local.element_size() == 1 else local
            # The sum is a quick test that can only err by overflow, so a failure is confirmed.
            if not local.sum().isfinite() and (
                local.isnan().any() if key in self._buffers else not local.isfinite().all()
            ):
                bad.append(key)
        return bad
