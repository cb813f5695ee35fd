"""Calling hooks: priorities, and a table that holds only the hooks that use each stage."""

from collections.abc import Callable
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import get_priority

from runner_pkg.timeline.recorder import HOOK, Line, Timeline

STAGES = (*Hook.stages, 'on_exception')
# Between the hooks of these stages and the next step, the state is whole and can be saved.
BOUNDARIES = frozenset(
    ('before_train', 'after_train_iter', 'after_train_epoch', 'after_val_epoch', 'after_val')
)


def _uses(hook: Any, stage: str) -> bool:
    when, _, unit = stage.partition('_')
    shared = f'_{when}_{unit.rpartition("_")[2]}'  # such as `_after_iter`, for all three loops
    for name in (stage, shared):
        method = getattr(hook, name, None)
        function = getattr(method, '__func__', method)
        if callable(method) and function is not getattr(Hook, name, None):
            return True
    return False


class Dispatcher:
    def __init__(self, runner: Any, timeline: Timeline) -> None:
        self.hooks: list[Any] = []
        self.stage: str | None = None
        self.deferred: list[Callable[[], None]] = []
        self._runner = runner
        self._timeline = timeline
        self._table: dict[str, list[tuple[Line, Callable[..., None]]]] = {}

    def register(self, hook: Any) -> None:
        """Add a hook after those of its priority."""
        self.hooks.append(hook)
        self.hooks.sort(key=lambda each: get_priority(each.priority))
        self.rebuild()

    def rebuild(self) -> None:
        self._table = {stage: self._entries(stage) for stage in STAGES}

    def _entries(self, stage: str) -> list[tuple[Line, Callable[..., None]]]:
        entries = []
        for hook in self.hooks:
            if _uses(hook, stage):
                name = type(hook).__name__
                line = self._timeline.line(
                    getattr(hook, 'timeline_line', HOOK + name),
                    f'hook: {name}.{stage}',
                    light=vars(type(hook)).get('light', False),
                )
                entries.append((line, getattr(hook, stage)))
        return entries

    def call(self, stage: str, **kwargs: Any) -> None:
        """Run a stage. If a hook fails, its line stays current and names it."""
        entries = self._table.get(stage)
        if entries is None:  # a stage of the user's own
            entries = self._table[stage] = self._entries(stage)
        timeline, runner = self._timeline, self._runner
        outer_stage, outer_line = self.stage, timeline.current
        self.stage = stage
        for line, method in entries:
            if timeline.taps:
                timeline.switch(line)
            else:  # `switch`, written out: this runs for each hook in each step
                now = timeline.clock()
                timeline.current.seconds += now - timeline.since
                timeline.since, timeline.current = now, line
            method(runner, **kwargs)
        if entries:
            timeline.switch(outer_line)
        if self.deferred and stage in BOUNDARIES:
            self.run_deferred()
        self.stage = outer_stage

    def run_deferred(self) -> None:
        while self.deferred:
            self.deferred.pop(0)()

    def fail(self, error: BaseException) -> None:
        """Give every hook its `on_exception`, even if one of them fails in turn."""
        self.stage = None
        self.deferred.clear()
        for line, method in self._table.get('on_exception', ()):
            self._timeline.switch(line)
            try:
                method(self._runner, error)
            except Exception:
                self._runner.logger.exception(f'{line.label} failed too.')
