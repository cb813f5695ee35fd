"""When to save, under which name, and which files to keep."""

import hashlib
import io
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import mmengine.hooks as stock
import torch

from runner_pkg.compat.hooks import passing_for
from runner_pkg.config.values import seconds, whole_number
from runner_pkg.distributed import comm
from runner_pkg.errors import ConfigError, nearest, suggest
from runner_pkg.hooks.base import Hook, RunnerLike, ask_for_save
from runner_pkg.hooks.best_models import BestModels, Ranking, bring_along, metric_to_rank_by
from runner_pkg.logs.direction import rule_for
from runner_pkg.logs.history import scalars_of
from runner_pkg.loops.triggers import ClockTrigger, Trigger
from runner_pkg.registry import HOOKS, is_our_config
from runner_pkg.state import weights
from runner_pkg.state.plain import Flattener
from runner_pkg.state.policy import CheckpointPolicy, checkpoint_folder, policy_among
from runner_pkg.state.store import check_folder, put

_CONTENT = ('meta', 'state_dict', 'ema_state_dict', 'optimizer', 'param_schedulers', 'message_hub')
PHASES = ('train', 'val')


def _listed(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, str) else list(value)


@HOOKS.register_module()
class CheckpointHook(Hook, passing_for(stock.CheckpointHook)):  # type: ignore[misc]
    """Saves checkpoints and the best model. It is the default hook `checkpoint`.

    Args:
        interval: Epochs or steps between saves, or a time such as '15m'. With -1 it saves only at
            the end.
        by_epoch: Whether `interval` counts epochs.
        save_optimizer, save_param_scheduler: Whether the files hold those states. An exact resume
            needs both.
        out_dir: A folder or a bucket for the files, in place of `work_dir`.
        max_keep_ckpts: How many of the newest files to keep. With -1 it keeps all.
        save_last: Whether to save when training ends.
        save_best: A metric, a list of them, or 'auto' for the first. The best model by each is
            kept.
        rule, greater_keys, less_keys: 'greater' or 'less', or the names for which each holds, where
            a metric's name does not say which is better.
        filename_tmpl: The name of a file, such as 'epoch_{}.pth'.
        backend_args, file_client_args: Options of the file system of `out_dir`.
        published_keys: Keys to write to a second, smaller file at the end, as in mmengine.
        save_begin: The first epoch or step at which to save.
        phases: With 'val' among them, it saves after each validation that falls on `interval`.
        background: False makes training wait for each write.
    """

    priority = 'VERY_LOW'
    replayed = False
    host_only = True

    def __init__(
        self,
        interval: int | str = -1,
        by_epoch: bool = True,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        out_dir: str | Path | None = None,
        max_keep_ckpts: int = -1,
        save_last: bool = True,
        save_best: str | Sequence[str] | None = None,
        rule: str | Sequence[str] | None = None,
        greater_keys: Sequence[str] | None = None,
        less_keys: Sequence[str] | None = None,
        file_client_args: dict[str, Any] | None = None,
        filename_tmpl: str | None = None,
        backend_args: dict[str, Any] | None = None,
        published_keys: str | Sequence[str] | None = None,
        save_begin: int = 0,
        phases: str | Sequence[str] = ('train',),
        background: bool = True,
    ) -> None:
        self._clock: ClockTrigger | None = None
        if isinstance(interval, str) and not re.fullmatch(r'[-\d.]*', interval.strip()):
            self._clock, interval, by_epoch = ClockTrigger(seconds('interval', interval)), -1, False
        self.interval, self.by_epoch = whole_number('interval', interval, -1), by_epoch
        self.save_optimizer, self.save_param_scheduler = save_optimizer, save_param_scheduler
        self.out_dir, self.backend_args = out_dir, backend_args or file_client_args
        self.max_keep_ckpts = whole_number('max_keep_ckpts', max_keep_ckpts, -1)
        self.save_last, self.background = save_last, background
        self.save_begin = whole_number('save_begin', save_begin, 0)
        self.filename_tmpl = filename_tmpl or ('epoch_{}.pth' if by_epoch else 'iter_{}.pth')
        if not re.fullmatch(r'[^{}]*\{0?(:\d*d?)?\}[^{}]*', self.filename_tmpl):
            raise ConfigError("filename_tmpl needs one '{}' for the number, as in 'epoch_{}.pth'.")
        self.published_keys = _listed(published_keys)
        for key in set(self.published_keys) - set(_CONTENT):  # a hook may add keys of its own
            if nearest(key, _CONTENT, cutoff=0.85):
                raise ConfigError(f"published_keys: there is no '{key}'.{suggest(key, _CONTENT)}")
        self.phases = _listed(phases)
        for phase in self.phases:
            if phase not in PHASES:
                raise ConfigError(f"phases: there is no '{phase}'.{suggest(phase, PHASES)}")
        self._greater_and_less_keys = _listed(greater_keys), _listed(less_keys)
        self.save_best, rules = _listed(save_best), _listed(rule) or [None]
        if len(rules) not in (1, len(self.save_best)):
            raise ConfigError('give one rule, or one for each metric in save_best.')
        self._rules = dict(zip(self.save_best, rules * len(self.save_best), strict=False))
        for key, given in self._rules.items():
            if key != 'auto' or given:
                rule_for(key, given, *self._greater_and_less_keys)
        self._training = False

    @property
    def _trigger(self) -> Trigger:
        """Made anew each time, because another hook may change `interval` during the run."""
        return Trigger(self.interval, self.save_begin, self.save_last)

    @property
    def key_indicators(self) -> list[str]:
        """mmengine's name for `save_best`."""
        return self.save_best

    def checkpoint_policy(self, work_dir: str) -> CheckpointPolicy:
        """By this the core finds our files, sets older ones aside, and saves when it must stop."""
        return CheckpointPolicy(
            folder=checkpoint_folder(self.out_dir, work_dir),
            template=self.filename_tmpl,
            keep=self.max_keep_ckpts,
            save_last=self.save_last,
            background=self.background,
            backend_args=self.backend_args,
        )

    def _policy(self, runner: RunnerLike) -> CheckpointPolicy:
        return policy_among(getattr(runner, 'hooks', [self]), self, runner.work_dir)

    def before_run(self, runner: RunnerLike) -> None:
        if getattr(runner, 'phase', 'train') != 'train':
            return
        folder = self._policy(runner).folder
        check_folder(folder, self.backend_args, 'CheckpointHook')
        wants_val = self.save_best or 'val' in self.phases
        if wants_val and runner.val_loop is None:
            problem = "save_best and phases='val' do nothing without a val_dataloader."
            if is_our_config(runner.cfg):
                raise ConfigError(f'CheckpointHook: {problem} Add one, or remove them.')
            runner.logger.warning(problem)

    def before_train(self, runner: RunnerLike) -> None:
        self._training, policy, hub = True, self._policy(runner), runner.message_hub
        for key in self.save_best:
            name = f'best_ckpt{self._suffix_of(key, policy)}'
            if path := hub.get_info(name):
                bring_along(runner, [path], policy)
                hub.update_info(name, policy.path(os.path.basename(path)))
        if self._clock:
            self._clock.begin(runner.iter)

    def after_going_back(self, runner: RunnerLike) -> None:
        if self._clock:
            self._clock.begin(runner.iter)

    def after_train_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not self.by_epoch and 'train' in self.phases:
            done = runner.iter + 1
            is_time = self._clock is not None and done >= self.save_begin and self._clock.due(done)
            if is_time or self._trigger.due(done, runner.train_loop.max_iters):
                self._save(runner, done, {'epoch': runner.epoch, 'iter': done})

    def after_train_epoch(self, runner: RunnerLike) -> None:
        done = runner.epoch + 1
        if self.by_epoch and 'train' in self.phases and self._trigger.due(done, runner.max_epochs):
            self._save(runner, done, {'epoch': done, 'iter': runner.iter})

    def after_val_epoch(self, runner: RunnerLike, metrics: Mapping[str, Any] | None = None) -> None:
        if not self._training:
            return
        done, total = (
            (runner.epoch, runner.max_epochs) if self.by_epoch else (runner.iter, runner.max_iters)
        )
        meta = {'epoch': runner.epoch, 'iter': runner.iter}
        scalars = scalars_of(metrics)
        inside = self.by_epoch and getattr(runner.train_loop, 'validates_inside_an_epoch', False)
        name = f'iter_{runner.iter}.pth' if inside else self.filename_tmpl.format(done)
        for key in self.save_best:
            self._save_if_best(runner, key, scalars, name)
        if 'val' in self.phases and not inside and self._trigger.due(done, total):
            self._save(runner, done, meta)

    def _save(self, runner: RunnerLike, number: int, meta: dict[str, int]) -> None:
        request = replace(
            self._policy(runner).request(number, runner.message_hub),
            optimizer=self.save_optimizer,
            schedulers=self.save_param_scheduler,
            meta=meta,
        )
        runner.logger.info(f'Saving {os.path.basename(request.path)}')
        ask_for_save(runner, request, by_epoch=self.by_epoch)

    def _suffix_of(self, key: str, policy: CheckpointPolicy) -> str:
        return policy.key(f'_{key}' if len(self.save_best) > 1 else '')

    def _save_if_best(
        self, runner: RunnerLike, key: str, scalars: dict[str, float], name: str
    ) -> None:
        """The ranking is in the hub, under mmengine's keys."""
        hub, policy = runner.message_hub, self._policy(runner)
        suffix = self._suffix_of(key, policy)
        wanted = next(iter(scalars), key) if key == 'auto' else key
        has_ranked = hub.get_info(f'best_score{suffix}') is not None
        metric = metric_to_rank_by(runner, wanted, scalars, 'save_best', has_ranked=has_ranked)
        if metric is None:
            return
        score = scalars[metric]
        try:
            rule = rule_for(metric, self._rules[key], *self._greater_and_less_keys)
        except ConfigError as error:
            raise ConfigError(f'save_best: {error}') from None
        ranking: Ranking = []
        if (best_score := hub.get_info(f'best_score{suffix}')) is not None:
            # By name in our own folder: the path may be that of a work_dir that was copied.
            ranking = [(best_score, os.path.basename(hub.get_info(f'best_ckpt{suffix}') or ''))]
        best = BestModels(metric, rule, 1, policy)
        if not (found := best.consider(runner, scalars, f'best_{metric}_{name}', ranking)):
            return
        ((_, name),), request = found
        hub.update_info(f'best_score{suffix}', score)
        hub.update_info(f'best_ckpt{suffix}', request.path)
        runner.logger.info(f'Best {metric} so far: {score:.4f}. Saving {name}')
        ask_for_save(runner, request, by_epoch=False)

    def after_train(self, runner: RunnerLike) -> None:
        self._training = False
        if not self.published_keys or comm.rank() != 0:
            return
        info, policy = runner.message_hub.runtime_info, self._policy(runner)
        sources = [path for key, path in info.items() if key.startswith(('best_ckpt', 'last_ckpt'))]
        for source in sources:
            with self.never_fatal(runner, f'publish {os.path.basename(source)}'):
                self._publish(runner, policy.path(os.path.basename(source)))

    def _publish(self, runner: RunnerLike, source: str) -> None:
        content = weights.read_weights(source, trust=False, backend_args=self.backend_args)
        plain = Flattener()({key: content[key] for key in self.published_keys if key in content})
        if not plain:
            raise ConfigError(f'it has none of published_keys, only: {", ".join(content)}.')
        data = io.BytesIO()
        torch.save(plain, data)
        path = (
            f'{source.removesuffix(".pth")}-{hashlib.sha256(data.getbuffer()).hexdigest()[:8]}.pth'
        )
        put(data.getbuffer(), path, self.backend_args)
        runner.logger.info(f'Published {os.path.basename(path)}')
