"""Keeps the message hub up to date."""

from collections.abc import Mapping
from typing import Any

import mmengine.hooks as stock
import torch

from runner_pkg.compat.hooks import passing_for, stopping_early
from runner_pkg.hooks.base import Hook, RunnerLike, is_training
from runner_pkg.logs.direction import metric_named
from runner_pkg.logs.history import KEPT, History, is_scalar
from runner_pkg.logs.message_hub import SKIPPED, UPDATES, WEIGHTS
from runner_pkg.logs.names import is_rate, logged_name
from runner_pkg.loops.steps import SkippedStep, Step
from runner_pkg.registry import HOOKS, is_our_config


@HOOKS.register_module()
class RuntimeInfoHook(Hook, passing_for(stock.RuntimeInfoHook)):  # type: ignore[misc]
    """Keeps the message hub up to date. It is the default hook `runtime_info`.

    Unlike mmengine's, it does not read each loss from the device in each step.
    """

    priority = 'VERY_HIGH'
    replayed = True
    host_only = True

    def __init__(self) -> None:
        self._histories: dict[str, History] = {}
        self._step: Step | None = None
        self._outer_stages: list[str | None] = []

    @property
    def last_loop_stage(self) -> str | None:
        return self._outer_stages[-1] if self._outer_stages else None

    def before_run(self, runner: RunnerLike) -> None:
        info = {'cfg': runner.cfg.pretty_text, 'experiment_name': runner.experiment_name}
        runner.message_hub.update_info_dict({**info, 'seed': runner.seed})

    def before_train(self, runner: RunnerLike) -> None:
        hub = runner.message_hub
        hub.update_info('loop_stage', 'train')
        for key in ('epoch', 'iter', 'max_epochs', 'max_iters'):
            hub.update_info(key, getattr(runner, key))
        metainfo = getattr(getattr(runner.train_dataloader, 'dataset', None), 'metainfo', None)
        if metainfo is not None:
            hub.update_info('dataset_meta', metainfo)
        self._histories.clear()
        self._step = getattr(runner, 'step', None)

    after_going_back = before_train

    def before_train_epoch(self, runner: RunnerLike) -> None:
        runner.message_hub.update_info('epoch', runner.epoch)

    def before_train_iter(self, runner: RunnerLike, batch_idx: int, data_batch: Any = None) -> None:
        runner.message_hub.runtime_info['iter'] = runner.iter
        for name, rates in runner.optim_wrapper.get_lr().items():
            if name not in self._histories:
                self._begin_history(runner, name, rates[0])
            self._histories[name].update(rates[0])

    def after_train_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if type(outputs) is SkippedStep:
            outputs.update(_last_values(runner))
            skipped = [*runner.message_hub.get_info(SKIPPED, ())[-KEPT:], runner.iter + 1]
            runner.message_hub.update_info(SKIPPED, skipped)
            return
        step = runner.iter + 1
        if self._step and self._step.weighed:
            (weight, update), self._step.weighed = self._step.weighed, None
            runner.message_hub.update_scalar(WEIGHTS, weight)
            runner.message_hub.update_scalar(UPDATES, update)
        for name, value in outputs.items() if outputs else ():
            if name not in self._histories:
                self._begin_history(runner, name, value)
            if type(value) is torch.Tensor and value.is_cpu and not value.ndim:
                value = value.tolist()  # a profile would show `item` as a sync
            elif isinstance(value, torch.Tensor):
                value = value.detach().clone()  # a CUDA graph or the model may write over it
            self._histories[name].update(value, step=step)

    def _begin_history(self, runner: RunnerLike, name: str, value: object) -> None:
        if not is_scalar(value):
            raise TypeError(
                f"train_step gave '{name}', which is not a single number: {value!r:.80}"
            )
        self._histories[name] = runner.message_hub.history(f'train/{logged_name(name)}')

    def after_train(self, runner: RunnerLike) -> None:
        runner.message_hub.pop_info('loop_stage')

    def before_val(self, runner: RunnerLike) -> None:
        self._enter(runner, 'val')

    def before_test(self, runner: RunnerLike) -> None:
        self._enter(runner, 'test')

    def _enter(self, runner: RunnerLike, stage: str) -> None:
        self._outer_stages.append(runner.message_hub.get_info('loop_stage'))
        runner.message_hub.update_info('loop_stage', stage)

    def after_val_epoch(self, runner: RunnerLike, metrics: Mapping[str, Any] | None = None) -> None:
        _note_metrics(runner, 'val', metrics)
        if is_training(runner) and is_our_config(runner.cfg) and metrics:
            # mmengine's hook would go on with a warning, and never stop the run.
            for hook in stopping_early(getattr(runner, 'hooks', ())):
                hook.monitor = metric_named(hook.monitor, metrics, 'EarlyStoppingHook: monitor')

    def after_test_epoch(
        self, runner: RunnerLike, metrics: Mapping[str, Any] | None = None
    ) -> None:
        _note_metrics(runner, 'test', metrics)

    def after_val(self, runner: RunnerLike) -> None:
        runner.message_hub.pop_info('loop_stage')
        if self._outer_stages and (outer := self._outer_stages.pop()):
            runner.message_hub.update_info('loop_stage', outer)

    after_test = after_val


def _last_values(runner: RunnerLike) -> dict[str, torch.Tensor]:
    """They stand in for a skipped step's outputs, which later hooks may read."""
    every = runner.message_hub.log_scalars.items()
    last = {k.removeprefix('train/'): v.current() for k, v in every if k.startswith('train/') and v}
    ours = {name for name in last if is_rate(name) or name in ('time', 'data_time')}
    values = {'loss': 0.0, **{name: last[name] for name in last if name not in ours}}
    return {name: torch.tensor(value) for name, value in values.items()}


def _note_metrics(runner: RunnerLike, stage: str, metrics: Mapping[str, Any] | None) -> None:
    hub = runner.message_hub
    for key, value in (metrics or {}).items():
        (hub.update_scalar if is_scalar(value) else hub.update_info)(f'{stage}/{key}', value)
