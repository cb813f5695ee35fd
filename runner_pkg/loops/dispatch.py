"""Calling hooks: priorities, and a table that holds only the hooks that use each stage."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import get_priority

from runner_pkg.timer import HOOK, Phase, Timeline

_Entry = tuple[Phase | None, Callable[..., None]]


def uses(hook: Hook, stage: str) -> bool:
    """Whether the hook does anything at `stage`, beyond the empty methods of its base class."""
    if not callable(getattr(hook, stage, None)):
        return False
    when, _, unit = stage.partition('_')
    shared = f'_{when}_{unit.rpartition("_")[2]}'  # such as `_after_iter`, for all three loops
    for name in (stage, shared):
        method = getattr(hook, name, None)
        function = getattr(method, '__func__', method)
        is_empty = function is getattr(Hook, name, None) or hasattr(function, 'is_empty_stage')
        if callable(method) and not is_empty:
            return True
    return False


class StageListener:
    """Hears of each stage that no hook has set off, around all of its hooks."""

    def before(self, stage: str) -> None:
        pass

    def after(self, stage: str) -> None:
        pass


class Dispatcher:
    """Calls `hooks` by priority, each in its own phase of the timeline.

    `builtin_hooks` run before them, or with the priority LOWEST after them, and in no phase of
    their own. `runner` is only handed on.
    """

    def __init__(
        self, runner: object, timeline: Timeline, hooks: list[Hook], builtin_hooks: list[Hook]
    ) -> None:
        self.hooks, self._builtin_hooks = hooks, builtin_hooks
        # The stage that is running. If one of its hooks has set off another, still the first.
        self.stage: str | None = None
        self.listener: StageListener | None = None
        # Gives a function to call after a hook at a stage, with the same arguments; or None.
        self.follow_up: Callable[[Hook, str], Callable[..., None] | None] = lambda *_: None
        self._runner, self._timeline = runner, timeline
        self.forget_table()

    def register(self, hook: Hook) -> None:
        """Add a hook after those of its priority."""
        self.hooks.append(hook)
        self.hooks.sort(key=lambda other: get_priority(other.priority))
        self.forget_table()

    def unregister(self, hook: Hook) -> None:
        (self._builtin_hooks if hook in self._builtin_hooks else self.hooks).remove(hook)
        self.forget_table()

    @contextmanager
    def using(self, hooks: Sequence[Hook]) -> Iterator[None]:
        """Call only these for a while, in this order, and as if no stage were running."""
        before = list(self.hooks), list(self._builtin_hooks), self.stage
        self.hooks[:], self._builtin_hooks[:], self.stage = list(hooks), [], None
        self.forget_table()
        try:
            yield
        finally:
            self.hooks[:], self._builtin_hooks[:], self.stage = before
            self.forget_table()

    def forget_table(self) -> None:
        """Each stage looks for its hooks again when it is next called."""
        self._table: dict[str, list[_Entry]] = {}
        self._count = len(self.hooks)

    def _entries(self, stage: str) -> list[_Entry]:
        first: list[_Entry] = []
        last: list[_Entry] = []
        for hook in self._builtin_hooks:
            if uses(hook, stage):
                (last if hook.priority == 'LOWEST' else first).append((None, getattr(hook, stage)))
        timed: list[_Entry] = []
        for hook in self.hooks:
            if uses(hook, stage):
                timed.append((self._phase_of(hook, stage), getattr(hook, stage)))
                if follow_up := self.follow_up(hook, stage):
                    timed.append((None, follow_up))
        self._table[stage] = entries = [*first, *timed, *last]
        return entries

    def _phase_of(self, hook: Hook, stage: str) -> Phase:
        name = type(hook).__name__
        return self._timeline.phase(
            getattr(hook, 'timeline_phase', None) or HOOK + name,
            f'hook: {name}.{stage}',
            # Not inherited, since a subclass may well use the device.
            host_only=vars(type(hook)).get('host_only', False),
        )

    def call(self, stage: str, arguments: Mapping[str, Any]) -> None:
        """Run a stage. If a hook fails, its phase stays current and names it."""
        if len(self.hooks) != self._count:  # someone has edited the list itself
            self.forget_table()
        entries = self._table[stage] if stage in self._table else self._entries(stage)
        if not (entries or self.listener):
            return
        timeline, runner, outer_stage = self._timeline, self._runner, self.stage
        listener = None if outer_stage else self.listener
        if listener:
            listener.before(stage)
        outer_phase, self.stage = timeline.current, outer_stage or stage
        try:
            for phase, method in entries:
                if phase:
                    timeline.switch(phase)
                method(runner, **arguments)
        finally:
            self.stage = outer_stage
        if timeline.current is not outer_phase:
            timeline.switch(outer_phase)
        if listener:
            listener.after(stage)

    def has(self, stage: str) -> bool:
        """Whether any hook would be called."""
        return bool(self._table[stage] if stage in self._table else self._entries(stage))

    def is_used(self, stage: str) -> bool:
        """By a hook that is not built in."""
        return any(uses(hook, stage) for hook in self.hooks)

    def call_until(self, stage: str, error: BaseException, is_done: Callable[[], bool]) -> bool:
        """Offer the error to each hook in turn. Returns whether one has dealt with it."""
        self.stage = stage
        try:
            for phase, method in self._entries(stage):
                with self._timeline.during(phase or self._timeline.other):
                    method(self._runner, error=error)
                if is_done():
                    return True
        finally:
            self.stage = None
        return False

    def call_despite_errors(self, stage: str, error: BaseException, logger: logging.Logger) -> None:
        """Tell every hook of the error, even if one of them fails or is interrupted in turn."""
        interruption: BaseException | None = None
        for phase, method in self._entries(stage):
            self._timeline.switch(phase or self._timeline.other)
            try:
                method(self._runner, error)
            except Exception:
                logger.exception(f'{phase.label if phase else method.__qualname__} failed too.')
            except BaseException as also:
                interruption = also
        if interruption:
            raise interruption
