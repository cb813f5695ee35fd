"""Making a config safe to try out, and a run short."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from runner_pkg import hooks
from runner_pkg.builders.check import check_config
from runner_pkg.config.overrides import walk
from runner_pkg.config.text import RunConfig, copy_tree
from runner_pkg.hooks.base import Hook
from runner_pkg.loops.triggers import ValidationPlan

PROFILERS = ('ProfilerHook', 'NPUProfilerHook', 'CProfileHook')
_PLACES = ('log_dir', 'path', 'json_trace_path', 'result_path')


def type_name(cfg: Any) -> str:
    kind = cfg.get('type', '') if isinstance(cfg, Mapping) else type(cfg)
    return str(getattr(kind, '__name__', kind)).rpartition('.')[2]


def sandboxed(cfg: Any, work_dir: Path, without: Collection[str] = ()) -> RunConfig:
    """A copy that writes only under `work_dir`, and reports to no server."""
    settings = copy_tree(cfg)
    check_config(settings, cfg.filename or '')
    dropped = {*without, 'VisdomHook'}
    defaults = settings.get('default_hooks') or {}
    for name, hook in defaults.items():
        defaults[name] = None if type_name(hook) in dropped else hook
    settings['custom_hooks'] = [
        h for h in settings.get('custom_hooks') or () if type_name(h) not in dropped
    ]
    for hook in [*defaults.values(), *settings['custom_hooks']]:
        if isinstance(hook, dict) and type_name(hook) in ('', *hooks.__all__):
            hook.pop('out_dir', None)
            hook.update({k: str(work_dir / Path(hook[k]).name) for k in _PLACES if hook.get(k)})
    for _, part in walk([settings.get('val_evaluator'), settings.get('test_evaluator')]):
        if isinstance(part, dict) and part.get('save_to'):
            part['save_to'] = Path(part['save_to']).name
    if isinstance(settings.get('visualizer'), dict):
        settings['visualizer'].update(
            vis_backends=[{'type': 'LocalVisBackend'}], save_dir=str(work_dir)
        )
    settings.update(work_dir=str(work_dir), resume=False, max_time=None)
    return RunConfig(settings, filename=cfg.filename, cfg_text=' ')


def shorten(runner: Any, epoch_steps: int, val_batches: int) -> None:
    """Cut epochs and validations short. Limits stay as they are, so schedules do too."""
    loop = runner.train_loop
    if hasattr(loop, 'stream'):
        loop.stream.limit = epoch_steps if runner.by_epoch else None
        loop.plan = ValidationPlan(1, 1 if runner.by_epoch else epoch_steps)
    # mmengine's order of building decides who draws which random numbers.
    *_, val_loop = runner.optim_wrapper, runner.param_schedulers, runner.val_loop
    if hasattr(val_loop, 'stream'):
        val_loop.stream.limit = val_batches


class StopAt(Hook):
    """Ends the run, with `save` a checkpoint too, once `step` steps are done."""

    light = True

    def __init__(self, step: int, reason: str, save: bool = False) -> None:
        self.step, self.reason, self.save = step, reason, save

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if runner.iter + 1 >= self.step:
            runner.halt(self.reason, save=self.save)
