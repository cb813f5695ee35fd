"""Steps the parameter schedulers."""

from collections.abc import Mapping
from typing import Any

import mmengine.hooks as stock

from runner_pkg.compat.hooks import passing_for
from runner_pkg.compat.optim import flat_schedulers
from runner_pkg.hooks.base import Hook, RunnerLike
from runner_pkg.logs.direction import metric_named
from runner_pkg.registry import HOOKS


@HOOKS.register_module()
class ParamSchedulerHook(Hook, passing_for(stock.ParamSchedulerHook)):  # type: ignore[misc]
    """Steps the schedulers. It is the default hook `param_scheduler`."""

    priority = 'LOW'
    replayed = True
    host_only = True

    def after_train_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if schedulers := runner.param_schedulers:
            for scheduler in flat_schedulers(schedulers):
                if not scheduler.by_epoch:
                    scheduler.step()

    def after_train_epoch(self, runner: RunnerLike) -> None:
        for scheduler in flat_schedulers(runner.param_schedulers):
            if scheduler.by_epoch:
                scheduler.step()

    def after_val_epoch(self, runner: RunnerLike, metrics: Mapping[str, Any] | None = None) -> None:
        if metrics is not None and getattr(runner, 'phase', 'train') == 'train':
            for scheduler in flat_schedulers(runner.param_schedulers):
                if getattr(scheduler, 'need_val_args', False) and scheduler.by_epoch:
                    if monitor := getattr(scheduler, 'monitor', None):
                        name = metric_named(monitor, metrics, 'param_scheduler: monitor')
                        metrics = {**metrics, monitor: metrics[name]}
                    scheduler.step(metrics)
