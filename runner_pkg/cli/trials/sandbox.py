"""Making a config safe to try out, and a run short."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mmengine.evaluator import BaseMetric
from mmengine.registry import DefaultScope

from runner_pkg import hooks
from runner_pkg.builders.check import check_config, scope_of
from runner_pkg.builders.hooks import DEFAULTS, class_of, configured
from runner_pkg.builders.loops import counts_epochs
from runner_pkg.builders.services import runner_class
from runner_pkg.config.overrides import walk
from runner_pkg.config.text import RunConfig, copy_tree, usage_of
from runner_pkg.errors import ConfigError
from runner_pkg.hooks.base import Hook
from runner_pkg.loops.train import TrainLoop
from runner_pkg.loops.triggers import ValidationPlan
from runner_pkg.runner import Runner
from runner_pkg.state.policy import writes_checkpoints

PROFILERS = ('ProfilerHook', 'NPUProfilerHook', 'CProfileHook')
_OUR_HOOKS = {*hooks.__all__} - {'Hook'}
_PATH_ARGUMENTS = ('log_dir', 'path', 'json_trace_path', 'result_path')
_OUTPUT_KEY = re.compile(
    r'(\w+_)?(out|output|outfile|save|dump|submission|results?|pklfile|jsonfile)'
    r'_?(file_)?(path|dir|folder|prefix|file|filename|to|root)|out(put|file)?'
)


def _kinds(hook: Any) -> set[str]:
    """The names of a hook's class and of its bases, so that a subclass counts as its base."""
    return {kind.__name__ for kind in getattr(class_of(hook), '__mro__', ())}


def _redirected(options: Mapping[str, Any], work_dir: Path) -> dict[str, str]:
    """New values for those that name where a metric or a hook of any package writes."""
    return {
        key: str(work_dir / Path(value).name)
        for key, value in options.items()
        if value and isinstance(value, str | os.PathLike) and _OUTPUT_KEY.fullmatch(str(key))
    }


def sandboxed(cfg: RunConfig, work_dir: Path, without: Collection[str] = ()) -> RunConfig:
    """A copy that writes only under `work_dir`, and has no sink and no hook of those kinds."""
    settings = copy_tree(cfg)
    check_config(settings, cfg.filename or '')
    settings.update(default_hooks=dict.fromkeys(DEFAULTS), custom_hooks=[])
    with DefaultScope.overwrite_default_scope(scope_of(settings)):
        for path, hook in configured(copy_tree(cfg), counts_epochs(cfg.get('train_cfg'))).items():
            if _kinds(hook) & {*without, 'SinkHook'}:
                if path.startswith('custom_hooks'):  # findings name the others by their places
                    settings['custom_hooks'].append({'type': Hook})
                continue
            if isinstance(hook, dict) and _kinds(hook) & _OUR_HOOKS:
                hook.pop('out_dir', None)
                hook.update(
                    {k: str(work_dir / Path(hook[k]).name) for k in _PATH_ARGUMENTS if hook.get(k)}
                )
            if path.startswith('default_hooks.'):
                settings['default_hooks'][path.removeprefix('default_hooks.')] = hook
            else:
                settings['custom_hooks'].append(hook)
    writers = ('val_evaluator', 'test_evaluator', 'default_hooks', 'custom_hooks')
    for _, part in walk([settings.get(key) for key in writers]):
        if isinstance(part, dict):
            part.update(_redirected(part, work_dir))
    if isinstance(settings.get('visualizer'), dict):
        settings['visualizer'].update(
            vis_backends=[{'type': 'LocalVisBackend'}], save_dir=str(work_dir)
        )
    settings.update(work_dir=str(work_dir), resume=False, max_time=None, requeue=False)
    return RunConfig(settings, filename=cfg.filename, cfg_text=' ').with_usage(usage_of(cfg))


def trial_runner(trial: RunConfig) -> Runner:
    """The runner of a sandboxed config, of the class that its `runner_type` names."""
    kind = runner_class(trial)
    if not (isinstance(kind, type) and issubclass(kind, Runner)):
        raise ConfigError(
            f"{trial.filename}: runner_type: a trial needs runner_pkg's Runner or a subclass of "
            f'it, not {kind.__module__}.{kind.__name__}.'
        )
    runner = kind.from_cfg(trial)
    for hook in runner.hooks:  # a subclass may have set its out_dir itself
        if writes_checkpoints(type(hook)):
            hook.out_dir = None
    for key in ('val_evaluator', 'test_evaluator'):  # a config may hold a built metric
        for _, part in walk(trial.get(key)):
            for metric in getattr(part, 'metrics', [part]) if not isinstance(part, dict) else ():
                if isinstance(metric, BaseMetric):
                    vars(metric).update(_redirected(vars(metric), Path(runner.work_dir)))
    return runner


def shorten(runner: Runner, epoch_steps: int, val_batches: int) -> None:
    """Cut epochs and validations short. Limits stay as they are, so schedules do too."""
    # In this order the Runner builds them, and it decides who draws which random numbers.
    loop, _, _ = runner.train_loop, runner.optim_wrapper, runner.param_schedulers
    if isinstance(loop, TrainLoop):
        loop.loader.limit = epoch_steps if runner.by_epoch else None
        loop.plan = ValidationPlan(1, 1 if runner.by_epoch else epoch_steps)
    for each in getattr(runner.val_loop, 'sets', ()):
        each.loader.limit = val_batches


class StopAt(Hook):
    """Ends the run, with `save` a checkpoint too, once `step` steps are done."""

    host_only = True

    def __init__(self, step: int, reason: str, save: bool = False) -> None:
        self.step, self.reason, self.save = step, reason, save

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if runner.iter + 1 >= self.step:
            runner.halt(self.reason, save=self.save)
