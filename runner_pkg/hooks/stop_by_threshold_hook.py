"""Ends training once a metric is good enough."""

import math
from collections.abc import Mapping
from typing import Any

from runner_pkg.config.values import whole_number
from runner_pkg.distributed import comm
from runner_pkg.errors import ConfigError, suggest
from runner_pkg.hooks.base import Hook, RunnerLike
from runner_pkg.hooks.log_window import LogWindow
from runner_pkg.logs.direction import metric_named, rule_for
from runner_pkg.logs.history import scalars_of
from runner_pkg.loops.triggers import Trigger
from runner_pkg.registry import HOOKS


@HOOKS.register_module()
class StopByThresholdHook(Hook):
    """Stops training when a value reaches a threshold.

    Args:
        monitor: A validation metric, or a training value such as 'train/loss'.
        threshold: Reaching it exactly counts.
        rule: 'greater' or 'less', where the name does not say which is better.
        interval: For a training value, the steps whose mean is checked.
    """

    replayed = False

    def __init__(
        self, *, monitor: str, threshold: float, rule: str | None = None, interval: int = 50
    ) -> None:
        if not isinstance(monitor, str) or not monitor:
            raise ConfigError(f"monitor must be a name such as 'accuracy/top1', not {monitor!r}.")
        if not isinstance(threshold, int | float) or not math.isfinite(threshold):
            raise ConfigError(f'threshold must be a finite number, not {threshold!r}.')
        self.monitor = monitor
        self.threshold = threshold
        self.rule = rule_for(monitor, rule)
        self.interval = whole_number('interval', interval)
        self._on_train = monitor.startswith('train/')
        self._training = self._stopped = False
        self._latest: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {'monitor': self.monitor, 'latest': self._latest, 'stopped': self._stopped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._latest = state['latest'] if state['monitor'] == self.monitor else None
        self._stopped = state['stopped']

    def before_train(self, runner: RunnerLike) -> None:
        if not self._on_train and runner.val_loop is None:
            raise ConfigError(
                f'StopByThresholdHook: monitor={self.monitor!r} needs validation, and the run has '
                "none. Add val_cfg, or monitor a training value such as 'train/loss'."
            )
        self._training, self._window = True, LogWindow(runner, runner.iter, self)
        if self._stopped:  # judged anew, so that a run resumed with a harder threshold goes on
            runner.train_loop.stop_training = self._stopped = False
        self._stop_if_reached(runner)

    def after_train_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        is_due = self._on_train and Trigger(self.interval).due(runner.iter + 1, runner.max_iters)
        if is_due and self._window.steps_taken(self.interval):
            self._observe(runner, 'train/', self._window.means(self.interval))

    def after_val_epoch(self, runner: RunnerLike, metrics: Mapping[str, Any] | None = None) -> None:
        if self._training and not self._on_train:
            # A validation loss can differ between ranks, and they must stop together.
            self._observe(runner, 'val/', comm.broadcast(scalars_of(metrics)))

    def after_train(self, runner: RunnerLike) -> None:
        self._training = False

    def _observe(self, runner: RunnerLike, prefix: str, values: dict[str, float]) -> None:
        key = self.monitor.removeprefix(prefix)
        if self.monitor in values:
            key = self.monitor
        elif values and not self._on_train:  # a step's may come only later
            key = metric_named(key, values, 'StopByThresholdHook: monitor')
        self._latest = values.get(key)
        if self._latest is None:
            with self.never_fatal(runner, f'check {self.monitor!r}'):
                raise ConfigError(f'the run reports no such value.{suggest(key, values)}')
        self._stop_if_reached(runner)

    def _stop_if_reached(self, runner: RunnerLike) -> None:
        value = self._latest
        if value is None or runner.train_loop.stop_training:
            return
        if value >= self.threshold if self.rule == 'greater' else value <= self.threshold:
            runner.logger.info(
                f'Stopping: {self.monitor} is {value:.4g}, and the threshold is {self.threshold:g}.'
            )
            runner.train_loop.stop_training = self._stopped = True
