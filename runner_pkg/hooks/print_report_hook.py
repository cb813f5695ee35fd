"""Logs a table of chosen values, a row at a time."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmengine.runner import IterBasedTrainLoop

from runner_pkg.config.values import whole_number
from runner_pkg.errors import ConfigError
from runner_pkg.hooks.base import Hook, RunnerLike
from runner_pkg.hooks.log_window import LogWindow
from runner_pkg.logs.history import scalars_of
from runner_pkg.logs.sinks.base import Record
from runner_pkg.logs.sinks.console import TableSink
from runner_pkg.loops.triggers import Trigger
from runner_pkg.registry import HOOKS

_DEFAULT_STEPS = 50


@HOOKS.register_module()
class PrintReportHook(Hook):
    """Prints a table of chosen values.

    Args:
        entries: The columns: 'epoch', 'iter', 'elapsed_time', any training value or any validation
            metric. Write `train/` or `val/` before a name that is both.
        interval: The distance between rows, by default 1 epoch or 50 steps. The last step has a row
            too.
        by_epoch: The unit of `interval`. By default it is that of the run.
    """

    priority = 'BELOW_NORMAL'
    replayed = False

    def __init__(
        self,
        entries: Sequence[str] = ('epoch', 'iter', 'loss', 'lr', 'elapsed_time'),
        *,
        interval: int | None = None,
        by_epoch: bool | None = None,
    ) -> None:
        names = isinstance(entries, list | tuple) and all(isinstance(e, str) for e in entries)
        if not names or not entries:
            raise ConfigError(f"entries must be a list such as ['iter', 'loss'], not {entries!r}.")
        self.entries = tuple(entries)
        self.interval = None if interval is None else whole_number('interval', interval)
        self.by_epoch = by_epoch
        self._trigger = Trigger(0)
        self._table = TableSink(self.entries)
        self._row_iter = 0
        self._earlier_s = 0.0
        self._began: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {
            'row': dict(self._table.row),
            'metrics': dict(self._table.metrics),
            'row_iter': self._row_iter,
            'elapsed_s': self._elapsed_s(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._table.row, self._table.metrics = dict(state['row']), dict(state['metrics'])
        self._row_iter, self._earlier_s = state['row_iter'], state['elapsed_s']

    def before_train(self, runner: RunnerLike) -> None:
        if self.by_epoch is None:
            self.by_epoch = not isinstance(runner.train_loop, IterBasedTrainLoop)
        interval = self.interval or (1 if self.by_epoch else _DEFAULT_STEPS)
        self._trigger = Trigger(interval, at_end=True)
        self._row_iter = self._row_iter or runner.iter
        self._window, self._began = LogWindow(runner, self._row_iter, self), time.monotonic()
        self._table.attach(runner.logger, validates=runner.val_loop is not None)

    def before_train_iter(self, runner: RunnerLike, batch_idx: int, data_batch: Any = None) -> None:
        self._table.flush()

    def after_train_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not self.by_epoch and self._trigger.due(runner.iter + 1, runner.max_iters):
            self._take_row(runner.epoch + 1, runner.iter + 1)

    def after_train_epoch(self, runner: RunnerLike) -> None:
        if self.by_epoch and self._trigger.due(runner.epoch + 1, runner.max_epochs):
            self._take_row(runner.epoch + 1, runner.iter)

    def after_val_epoch(self, runner: RunnerLike, metrics: Mapping[str, Any] | None = None) -> None:
        if self._began is not None:
            self._table.write(Record('val', runner.iter, runner.epoch, scalars_of(metrics)))

    def after_train(self, runner: RunnerLike) -> None:
        if runner.iter > self._row_iter:  # stopped early, between two rows
            self._take_row(max(runner.epoch, 1), runner.iter)
        self._close()

    def on_exception(self, runner: RunnerLike, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self._began is not None:
            self._table.close()
            self._earlier_s, self._began = self._elapsed_s(), None

    def _elapsed_s(self) -> float:
        return self._earlier_s + (0 if self._began is None else time.monotonic() - self._began)

    def _take_row(self, epoch: int, done: int) -> None:
        self._window.start, self._row_iter = self._row_iter, done
        self._table.write(replace(self._window.take(done), epoch=epoch))
        self._table.row['elapsed_time'] = self._elapsed_s()
