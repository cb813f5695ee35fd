"""The diagnosis, for a run of mmengine's own Runner."""

from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from runner_pkg.engine.adapter import StageClock
from runner_pkg.engine.dispatch import Dispatcher
from runner_pkg.hooks.base import Hook
from runner_pkg.registry import HOOKS
from runner_pkg.timeline.monitor import Monitor
from runner_pkg.timeline.recorder import Timeline
from runner_pkg.timeline.shadows import shadowed


@HOOKS.register_module()
class DiagnosisHook(Hook):
    """Times the runner's stages, hooks and saves while it trains. Our Runner does so unasked."""

    priority = 'HIGHEST'

    def __init__(self) -> None:
        self._monitor: Monitor | None = None
        self._stack = ExitStack()

    def before_run(self, runner: Any) -> None:
        # mmengine's train() has built its optimizer by now, and val() and test() have not.
        if hasattr(runner, 'timeline') or not hasattr(runner.optim_wrapper, 'optim_context'):
            return
        timeline = Timeline()
        dispatcher = Dispatcher(runner, timeline)
        dispatcher.hooks = runner.hooks
        dispatcher.rebuild()
        compiled = bool(runner.cfg.get('compile'))
        monitor = self._monitor = Monitor(runner, timeline, probes=False, compiled=compiled)
        clock, save = StageClock(monitor, dispatcher.call), runner.save_checkpoint

        def timed_save(*args: Any, **kwargs: Any) -> None:
            monitor.count_save()
            with timeline.billing(timeline.checkpoint):
                save(*args, **kwargs)

        def call_hook(stage: str, **kwargs: Any) -> None:
            if stage == 'before_train':  # a hook may have registered another since
                dispatcher.rebuild()
            clock.call(stage, **kwargs)

        enter = self._stack.enter_context
        ddp = runner.world_size > 1
        enter(shadowed(runner.optim_wrapper, timeline, ddp=ddp, compiled=compiled))
        enter(timeline.watching_garbage())
        enter(patch.object(runner, 'timeline', timeline, create=True))
        enter(patch.object(runner, 'save_checkpoint', timed_save))
        enter(patch.object(runner, 'call_hook', call_hook))

    def after_run(self, runner: Any) -> None:
        monitor, self._monitor = self._monitor, None
        self._stack.close()
        if monitor:
            with self.never_fatal(runner, 'write the diagnosis'):
                monitor.finish('finished')
