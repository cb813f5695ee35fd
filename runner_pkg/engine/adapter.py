"""A timeline for a loop that is not ours."""

from collections.abc import Callable
from typing import Any

from runner_pkg.timeline.monitor import Monitor


class StageClock:
    """Drives a monitor from the hook stages alone."""

    def __init__(self, monitor: Monitor, dispatch: Callable[..., None]) -> None:
        self._monitor, self._dispatch = monitor, dispatch
        timeline = monitor.timeline
        self._next = {
            'before_train_epoch': timeline.data_wait,
            'before_train_iter': timeline.forward,
            'after_train_iter': timeline.data_wait,
            'after_train_epoch': timeline.other,
            'before_val': timeline.validation,
            'after_val': timeline.data_wait,
            'after_train': timeline.other,
        }
        monitor.unseen += [
            'which transform takes the time',
            'loader start apart from data wait',
            'time by layer',
        ]

    def call(self, stage: str, **kwargs: Any) -> None:
        monitor, timeline = self._monitor, self._monitor.timeline
        if stage == 'before_train':
            monitor.begin()
        timeline.steps += stage == 'after_train_iter'
        monitor.validations += stage == 'after_val'
        if stage in self._next:
            timeline.switch(timeline.other)
        self._dispatch(stage, **kwargs)
        if stage == 'after_train_iter' and timeline.since >= monitor.due_at:
            monitor.tick()
        if stage in self._next:
            timeline.switch(self._next[stage])
