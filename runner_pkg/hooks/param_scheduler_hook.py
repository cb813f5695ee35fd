"""Steps the parameter schedulers."""

from typing import Any

from runner_pkg.errors import ConfigError
from runner_pkg.hooks.base import Hook, RunnerLike
from runner_pkg.registry import HOOKS
from runner_pkg.state.snapshot import schedulers


@HOOKS.register_module()
class ParamSchedulerHook(Hook):
    priority = 'LOW'
    light = True

    def after_train_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if runner.param_schedulers:
            for scheduler in schedulers(runner):
                if not scheduler.by_epoch:
                    scheduler.step()

    def after_train_epoch(self, runner: RunnerLike) -> None:
        for scheduler in schedulers(runner):
            if scheduler.by_epoch:
                scheduler.step()

    def after_val_epoch(self, runner: RunnerLike, metrics: Any = None) -> None:
        if metrics is not None and getattr(runner, 'phase', 'train') == 'train':
            for scheduler in schedulers(runner):
                if getattr(scheduler, 'need_val_args', False) and scheduler.by_epoch:
                    monitor = getattr(scheduler, 'monitor', None)
                    if monitor and monitor not in metrics:
                        raise ConfigError(
                            f"param_scheduler: monitor='{monitor}' is not a metric. "
                            f'The metrics are: {", ".join(metrics)}.'
                        )
                    scheduler.step(metrics)
