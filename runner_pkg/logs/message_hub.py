"""mmengine's MessageHub, with our histories."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from mmengine.logging import MessageHub

from runner_pkg.logs.history import KEPT, History, HistoryState, is_scalar

# The histories of each batch's weight, and of the number of its update.
WEIGHTS, UPDATES = 'batch/weight', 'batch/update'
SKIPPED = 'skipped_steps'  # in the hub's information
# The notes on saved files and skipped steps, which going back to an earlier step makes untrue.
_STALE_NOTES = ('best_', 'last_ckpt', 'keep_ckpt', 'pruned_ckpt', 'direct_ckpts', SKIPPED)


class RunHub(MessageHub):  # type: ignore[misc]
    def __init__(self, name: str, kept: int = KEPT) -> None:
        super().__init__(name)
        self.kept = kept
        # By owner. Each hears a key and the steps at which it was not finite, as those are read.
        # `CheckFiniteHook`, in recovery/check_finite.py, is the one that stops the run.
        self.non_finite_listeners: dict[object, Callable[[str, list[int]], None]] = {}

    def history(self, key: str, resumed: bool = True) -> History:
        if key not in self._log_scalars:
            self._log_scalars[key] = History(self.kept)
            self._log_scalars[key].on_non_finite = partial(self._report, key)
            self._log_scalars[key].peers = self._log_scalars.values()
            self._resumed_keys[key] = resumed
        history: History = self._log_scalars[key]
        return history

    def _report(self, key: str, steps: list[int]) -> None:
        for listener in self.non_finite_listeners.values():
            listener(key, steps)

    def read_all(self) -> None:
        """Read every value that is still a tensor on the device."""
        for history in self._log_scalars.values():
            if isinstance(history, History):
                history.read()

    def keep_at_least(self, count: int) -> None:
        self.kept = max(self.kept, count)
        for history in self._log_scalars.values():
            history.max_length = max(history.max_length, count)

    def update_scalar(self, key: str, value: Any, count: int = 1, resumed: bool = True) -> None:
        if not is_scalar(value):
            raise TypeError(f"'{key}' must be a single number to be logged, not {value!r:.80}.")
        if isinstance(value, torch.Tensor):
            # A copy, in case the caller goes on to change the tensor in place.
            value = value.detach().clone()
        elif not isinstance(value, int | float):
            value = value.item()
        self.history(key, resumed).update(value, count, self._runtime_info.get('iter', -1) + 1)

    def saved_scalars(self) -> dict[str, HistoryState]:
        return {
            key: history.__getstate__()
            for key, history in self._log_scalars.items()
            if self._resumed_keys[key] and isinstance(history, History)
        }

    def saved_info(self) -> dict[str, Any]:
        info = self._runtime_info
        return {key: info[key] for key in info if self._resumed_keys.get(key) and key != 'cfg'}

    def forget(self) -> None:
        """Drop the scalars and the stale notes. Hooks hold the histories, so those are reused."""
        empty = History().__getstate__()
        for history in self._log_scalars.values():
            if isinstance(history, History):
                history.__setstate__(empty)
        for key in self.saved_info():
            if key.startswith(_STALE_NOTES):
                del self._runtime_info[key]

    def restore(self, scalars: dict[str, HistoryState], info: dict[str, Any]) -> None:
        for key, state in scalars.items():
            self.history(key).__setstate__(state)
        for key, value in info.items():
            self._resumed_keys.setdefault(key, True)
            self._runtime_info[key] = value
