"""Keeps the k best models."""

import os
from collections.abc import Mapping
from typing import Any

from runner_pkg.compat.hooks import restart_averages
from runner_pkg.config.values import whole_number
from runner_pkg.distributed.wrappers import unwrap
from runner_pkg.errors import CheckpointError, ConfigError, a_few
from runner_pkg.hooks.base import Hook, RunnerLike, ask_for_save, train_module_of
from runner_pkg.hooks.best_models import BestModels, Ranking, bring_along, metric_to_rank_by
from runner_pkg.logs.direction import rule_for
from runner_pkg.logs.history import scalars_of
from runner_pkg.loops.loss import load_loss_state, loss_state
from runner_pkg.registry import HOOKS
from runner_pkg.state import frozen, key_names, reshaping, weights
from runner_pkg.state.policy import CheckpointPolicy


@HOOKS.register_module()
class TopKCheckpointHook(Hook):
    """Keeps the best models, as `top_<metric>_iter_N.pth` in `work_dir`.

    Args:
        monitor: A validation metric.
        k: How many to keep.
        rule: 'greater' or 'less', where the metric's name does not say which is better.
        load_best: Whether the run ends with the best one loaded, before `ExportHook` runs.
    """

    # After EMAHook has put the training weights back, and before an export at the end.
    priority = 'BELOW_NORMAL'
    replayed = False

    def __init__(
        self, monitor: str, k: int = 3, rule: str | None = None, load_best: bool = False
    ) -> None:
        self.monitor, self.k, self.load_best = monitor, whole_number('k', k), load_best
        self.rule = rule_for(monitor, rule)
        self.best: Ranking = []
        self._folder = ''  # that has their files
        self._training = self._has_trained = False

    def before_train(self, runner: RunnerLike) -> None:
        if runner.val_loop is None:
            raise ConfigError('TopKCheckpointHook needs a val_dataloader to rank models by.')
        sources = [os.path.join(self._folder, name) for _, name in self.best]
        bring_along(runner, sources, CheckpointPolicy(runner.work_dir))
        self._training, self._folder = True, runner.work_dir

    def after_val_epoch(self, runner: RunnerLike, metrics: Mapping[str, Any] | None = None) -> None:
        if not self._training:
            return
        scalars = scalars_of(metrics)
        argument, has_ranked = 'TopKCheckpointHook: monitor', bool(self.best)
        metric = metric_to_rank_by(runner, self.monitor, scalars, argument, has_ranked=has_ranked)
        if metric is None:
            return
        best = BestModels(metric, self.rule, self.k, CheckpointPolicy(runner.work_dir))
        name = f'top_{metric}_iter_{runner.iter}.pth'
        if found := best.consider(runner, scalars, name, self.best):
            self.best, request = found
            ask_for_save(runner, request, by_epoch=False)

    def after_train(self, runner: RunnerLike) -> None:
        self._training, self._has_trained = False, True
        self._load_the_best(runner)

    def after_run(self, runner: RunnerLike) -> None:
        """The resume of a finished run has no `after_train`, and must end as that run did."""
        if getattr(runner, 'phase', None) == 'train' and not self._has_trained:
            self._load_the_best(runner)

    def _load_the_best(self, runner: RunnerLike) -> None:
        if self.load_best and self.best:
            paths = [
                os.path.join(home, self.best[0][1]) for home in (runner.work_dir, self._folder)
            ]
            path = next(filter(os.path.exists, paths), paths[0])
            with self.never_fatal(runner, 'load the best model'):
                content = weights.read_on_all_ranks(path, unwrap(runner.model), trust=False)
                if left_out := content.get('runner_pkg', {}).get('left_out'):
                    changed = frozen.put_back(content, left_out, unwrap(runner.model))
                    if changed:
                        raise CheckpointError(f'it lacks {a_few(changed)}, frozen at the time.')
                model, train_module = unwrap(runner.model), train_module_of(runner)
                best = key_names.renamed(content['state_dict'], model)
                if best.keys() != model.state_dict().keys():
                    reshaping.go_back_to(model, best, train_module.device)
                weights.load_matching(model, content['state_dict'], path, runner.logger)
                restart_averages(getattr(runner, 'hooks', ()))
                load_loss_state(
                    train_module, content.get('loss_state_dict', {}), loss_state(train_module)
                )

    def state_dict(self) -> dict[str, Any]:
        return {'best': self.best, 'folder': self._folder}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self._folder = list(state['best']), state.get('folder', '')
