"""Step time, data time and the ETA, from the timeline."""

from typing import Any

import mmengine.hooks as stock

from runner_pkg.compat.hooks import passing_for
from runner_pkg.data.batches import length_of
from runner_pkg.hooks.base import Hook, loader_of
from runner_pkg.loops.train import UNKNOWN
from runner_pkg.registry import HOOKS
from runner_pkg.runner import Runner

_ETA_EVERY_S = 0.05


@HOOKS.register_module()
class IterTimerHook(Hook, passing_for(stock.IterTimerHook)):  # type: ignore[misc]
    """Measures the step time, the data time and the ETA. It is the default hook `timer`.

    `data_time` is the wait for the loader alone, where mmengine's also counts hooks and saves.
    """

    host_only = True
    replayed = False

    def __init__(self) -> None:
        self._validations, self._validations_s = 0, 0.0

    def before_train(self, runner: Runner) -> None:
        hub = runner.message_hub
        self._time, self._data_time = hub.history('train/time'), hub.history('train/data_time')
        self._steps = self._validations = 0
        self._steps_s = self._validations_s = self._eta_at = 0.0
        self._warm = False
        hub.update_info('eta', None if runner.max_iters == UNKNOWN else 0.0)
        self.before_train_epoch(runner)

    def before_train_epoch(self, runner: Runner) -> None:
        timeline = runner.timeline
        self._last = timeline.since
        self._waited_s = timeline.data_wait.seconds + timeline.loader_start.seconds

    def after_going_back(self, runner: Runner) -> None:
        self.before_train_epoch(runner)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        timeline = runner.timeline
        now, waited_s = timeline.since, timeline.data_wait.seconds + timeline.loader_start.seconds
        step_s = now - self._last
        self._time.update(step_s)
        self._data_time.update(max(0.0, waited_s - self._waited_s))
        self._last, self._waited_s = now, waited_s
        # The first step pays for warm-up, and the one after a profile for its export.
        if self._warm and not timeline.profilers:
            self._steps += 1
            self._steps_s += step_s
        self._warm = not timeline.profilers
        if now >= self._eta_at and runner.max_iters != UNKNOWN:
            self._eta_at = now + _ETA_EVERY_S
            mean_s = self._steps_s / self._steps if self._steps else step_s
            left_s = mean_s * (runner.max_iters - runner.iter - 1)
            runner.message_hub.update_info('eta', left_s + self._validations_left_s(runner, mean_s))

    def _validations_left_s(self, runner: Runner, step_s: float) -> float:
        loop = runner.train_loop
        if runner.val_loop is None or not hasattr(loop, 'plan'):
            return 0.0
        if self._validations:
            each_s = self._validations_s / self._validations
        else:  # until one has run, a batch is taken to cost a step less backward and optimizer
            timeline = runner.timeline
            unused_s = timeline.backward.seconds + timeline.optimizer.seconds
            part = 1 - unused_s / (unused_s + timeline.forward.seconds + self._waited_s or 1)
            each_s = (length_of(loader_of(runner.val_loop)) or 0) * step_s * part
        return float(each_s * loop.plan.remaining(*loop.progress))

    def before_val(self, runner: Runner) -> None:
        self._val_began = self._eval_last = runner.timeline.since

    def before_test(self, runner: Runner) -> None:
        self._eval_last = runner.timeline.since

    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._note(runner, 'data_time')

    before_test_iter = before_val_iter

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._note(runner, 'time')
        self._eval_last = runner.timeline.since

    after_test_iter = after_val_iter

    def _note(self, runner: Runner, name: str) -> None:
        hub = runner.message_hub
        stage = hub.get_info('loop_stage', 'val')
        hub.history(f'{stage}/{name}').update(runner.timeline.since - self._eval_last)

    def after_val(self, runner: Runner) -> None:
        if runner.phase == 'train':
            self._validations += 1
            self._validations_s += runner.timeline.since - self._val_began
            self._eta_at = 0.0
            self.before_train_epoch(runner)
