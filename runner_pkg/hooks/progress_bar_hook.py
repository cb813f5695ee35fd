"""Shows how far training and evaluation have come."""

import math
import os
import sys
import time
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from runner_pkg.config.values import whole_number
from runner_pkg.data.batches import length_of
from runner_pkg.distributed import comm
from runner_pkg.hooks.base import Hook, RunnerLike, loader_of
from runner_pkg.hooks.log_window import LogWindow
from runner_pkg.loops.train import UNKNOWN
from runner_pkg.registry import HOOKS

if TYPE_CHECKING:
    from runner_pkg.logs.progress_display import Bars

_REDRAW_S = 0.2
_PLAIN_LINE_S = 30.0


@dataclass
class _Stage:
    """Training, or one pass of evaluation."""

    name: str
    total: int | None
    first: int = 0
    done: int = 0
    epoch: int = 0
    began: float = field(default_factory=time.monotonic)
    shown_at: float = field(default_factory=time.monotonic)


@HOOKS.register_module()
class ProgressBarHook(Hook):
    """Shows a bar with loss, speed and ETA in a terminal, and elsewhere a line now and then.

    Args:
        interval: The steps in the mean loss, which is rank 0's and is read from the device no more
            often.
    """

    priority = 'BELOW_NORMAL'
    replayed = False

    def __init__(self, *, interval: int = 10) -> None:
        self.interval = whole_number('interval', interval)
        self._bars: Bars | None = None
        self._train: _Stage | None = None
        self._eval: _Stage | None = None
        self._loss: float | None = None

    def before_train(self, runner: RunnerLike) -> None:
        self._loss, self._window = None, LogWindow(runner, runner.iter, self)
        total = None if runner.max_iters == UNKNOWN else runner.max_iters
        self._train = self._begin(runner, 'train', total, runner.iter)

    def after_train_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._advance(runner, self._train, runner.iter + 1)

    def after_train(self, runner: RunnerLike) -> None:
        self._close(runner)

    def before_val_epoch(self, runner: RunnerLike) -> None:
        # The training bar now stands still for a while, so it should be exact.
        if self._bars is not None and self._train is not None:
            self._show(runner, self._train)
        self._eval = self._begin(runner, 'val', length_of(loader_of(runner.val_loop)))

    def before_test_epoch(self, runner: RunnerLike) -> None:
        self._eval = self._begin(runner, 'test', length_of(loader_of(runner.test_loop)))

    def after_val_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._advance(runner, self._eval, batch_idx + 1)

    def after_val(self, runner: RunnerLike) -> None:
        if self._train is None:
            self._close(runner)
        elif self._bars is not None and self._eval is not None:
            with self.never_fatal(runner, 'draw the bar'):
                self._bars.remove(self._eval.name)

    after_test_iter = after_val_iter
    after_test = after_val

    def on_exception(self, runner: RunnerLike, exception: BaseException) -> None:
        self._close(runner)

    def _begin(
        self, runner: RunnerLike, name: str, total: int | None, done: int = 0
    ) -> _Stage | None:
        if comm.rank() != 0:
            return None
        with self.never_fatal(runner, 'draw the bar'):
            if self._bars is None and sys.stdout.isatty() and os.environ.get('TERM') != 'dumb':
                from runner_pkg.logs.progress_display import Bars

                self._bars = Bars(runner.logger)
            if self._bars is not None:
                self._bars.draw(name, name, done, total, '')
        return _Stage(name, total, first=done, done=done)

    def _advance(self, runner: RunnerLike, stage: _Stage | None, done: int) -> None:
        if stage is None:
            return
        before, stage.done, stage.epoch = stage.done, done, runner.epoch + 1
        waited_s = time.monotonic() - stage.shown_at
        if self._bars is not None:
            due = waited_s >= _REDRAW_S or done == stage.total
        else:
            # A line for each tenth, except in the validations that recur within training.
            tenths = 10 if stage is (self._train or self._eval) else 0
            total = stage.total or math.inf
            due = waited_s >= _PLAIN_LINE_S or tenths * done // total > tenths * before // total
        if due:
            self._show(runner, stage)

    def _show(self, runner: RunnerLike, stage: _Stage) -> None:
        stage.shown_at = time.monotonic()
        with self.never_fatal(runner, 'draw the bar'):
            title, status = stage.name, self._status(runner, stage)
            if stage is self._train and stage.epoch and (runner.max_epochs or 0) > 1:
                title = f'epoch {stage.epoch}/{runner.max_epochs}'
            if self._bars is not None:
                self._bars.draw(stage.name, title, stage.done, stage.total, status)
            else:
                share = f'/{stage.total} ({stage.done / stage.total:.0%})' if stage.total else ''
                runner.logger.info(f'{title}  step {stage.done}{share}  {status}')

    def _status(self, runner: RunnerLike, stage: _Stage) -> str:
        step_s = max(stage.shown_at - stage.began, 1e-9) / max(stage.done - stage.first, 1)
        parts = [f'{1 / step_s:.1f} steps/s' if step_s <= 1 else f'{step_s:.1f} s/step']
        eta_s = None if stage.total is None else step_s * max(stage.total - stage.done, 0)
        if stage is self._train:
            if eta_s:  # the log's own, which counts the validations to come
                eta_s = runner.message_hub.get_info('eta', eta_s)
            unread = stage.done - self._window.start
            if unread >= (1 if stage.done == stage.total else self.interval):
                self._loss = self._window.means(self.interval, all_ranks=False).get('loss')
                self._window.start = stage.done
            if self._loss is not None:
                parts.insert(0, f'loss {self._loss:.4g}')
        if eta_s is not None:
            parts.append(f'ETA {timedelta(seconds=round(eta_s))}')
        return '  '.join(parts)

    def _close(self, runner: RunnerLike) -> None:
        stage = self._train or self._eval
        if self._bars is not None:
            if stage is not None and stage.first < stage.done != stage.total:  # it ended early
                self._show(runner, stage)
            with self.never_fatal(runner, 'draw the bar'):
                self._bars.close()
        self._bars = self._train = self._eval = None
