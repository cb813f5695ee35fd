"""Following a script's loop by what it does: fetch a batch, call backward, step an optimizer."""

import weakref
from dataclasses import dataclass, field
from typing import Any, Protocol

from runner_pkg.analysis.timeline import LOOP_CODE
from runner_pkg.profiling.data_probe import BatchCostProbe
from runner_pkg.timer import Phase, Timeline

# A loader that gives this many batches in a row with no backward is not for training.
MOST_BATCHES_AHEAD = 256


class Follower(Protocol):
    """What the loop asks of `profiling/scripts/watch.py`."""

    def is_evaluating(self) -> bool: ...

    def begin_training(self) -> None: ...

    def before_step(self) -> None: ...


@dataclass(eq=False)
class Feed:
    """One of the script's loaders. `trains` is None until that has shown."""

    facts: dict[str, Any]
    loader: 'weakref.ref[Any]'
    probe: BatchCostProbe = field(default_factory=BatchCostProbe)
    trains: bool | None = None
    validating: bool = False  # in this pass
    asked: int = 0  # of workers, in this pass
    fetched: int = 0  # in this pass
    ahead: int = 0  # batches that no step has used yet
    steps_at_start: int = 0


class ScriptLoop:
    """Switches the timeline. All before the first backward is start-up.

    What runs after a backward or an update shows only by the event that ends it: forward ends in a
    backward. So the phase is chosen by what followed at the same point the last time.
    """

    def __init__(self, timeline: Timeline, follower: Follower) -> None:
        self.feed: Feed | None = None  # the first one that was trained on
        self.is_training = False
        self.has_optimizer = False
        self._timeline, self._follower = timeline, follower
        self._own = timeline.phase(LOOP_CODE)
        self._feeding: dict[Feed, None] = {}  # those with batches ahead, newest last
        self._newest: Feed | None = None  # that gave a batch since the last backward
        self._backwards = 0  # since the last batch, or with no loader the last step
        self._has_backward = False  # since the last update
        self._updates = 0  # since that of the first optimizer
        self._point: tuple[str, int] | None = None
        self._phase_after: dict[tuple[str, int], Phase] = {}
        self._own_s_at_last_step = 0.0
        self._restarted_at_s: float | None = None

    def end(self) -> None:
        """What the script's own code did after its last step is no part of training."""
        self._timeline.switch(self._timeline.idle)
        self._own.seconds = min(self._own.seconds, self._own_s_at_last_step)

    def _arrive(self, phase_that_led_here: Phase) -> None:
        if self._point is not None:
            self._phase_after[self._point], self._point = phase_that_led_here, None

    def _go_on(self, event: str, usual: Phase) -> None:
        self._point = event, min(self._backwards, MOST_BATCHES_AHEAD)
        self._switch(self._phase_after.get(self._point, usual))

    def _switch(self, phase: Phase) -> None:
        if self.is_training:
            if phase is self._timeline.forward:
                self._follower.before_step()
            self._timeline.switch(phase)

    # Loaders

    def begin_pass(self, feed: Feed) -> None:
        timeline = self._timeline
        self._point = None  # the end of an epoch says nothing about its steps
        self._drop(feed)
        feed.asked, feed.fetched, feed.steps_at_start = 0, 0, timeline.steps
        feed.validating = False
        if feed.trains is False or self._follower.is_evaluating():
            self._validate_with(feed)
        feed.probe.begin_pass(feed.facts['workers'], persistent=feed.facts['persistent'])
        self._switch(timeline.validation if feed.validating else timeline.loader_start)

    def _drop(self, feed: Feed) -> None:
        feed.ahead = 0
        self._feeding.pop(feed, None)

    def _validate_with(self, feed: Feed) -> None:
        feed.validating = True
        self._timeline.validations += self.is_training
        self._drop(feed)

    def before_batch(self, feed: Feed) -> None:
        timeline = self._timeline
        self._arrive(self._own)
        is_undecided = feed.trains is None and not feed.validating
        if is_undecided and (feed.ahead >= MOST_BATCHES_AHEAD or self._follower.is_evaluating()):
            self._validate_with(feed)
        if self._restarted_at_s is not None and timeline.steps > feed.steps_at_start:
            feed.probe.first_steps_s += timeline.compute_s() - self._restarted_at_s
            self._restarted_at_s = None
        starting = feed.probe.workers and not feed.fetched
        waiting = timeline.loader_start if starting else timeline.data_wait
        self._switch(timeline.validation if feed.validating else waiting)

    def after_batch(self, feed: Feed) -> None:
        feed.fetched += 1
        self._newest = feed
        if not feed.validating:
            if feed.fetched == 1 and feed.probe.restarts_workers:
                self._restarted_at_s = self._timeline.compute_s()
            feed.ahead, self._backwards = feed.ahead + 1, 0
            self._feeding[feed] = None
            self._switch(self._timeline.forward)

    def end_pass(self, feed: Feed) -> None:
        timeline, self._newest = self._timeline, None
        # A trainer may fetch ahead, so before training a pass with no step says nothing.
        if feed.trains is None and self.is_training and timeline.steps == feed.steps_at_start:
            feed.trains = False
            self._drop(feed)
        if feed.probe.workers and timeline.current is timeline.data_wait:
            timeline.current = timeline.loader_start  # that last wait was for the workers to stop
        self._switch(timeline.forward if feed.ahead else self._own)

    # Backward and optimizers

    def before_backward(self) -> None:
        self._arrive(self._timeline.forward)
        self._switch(self._timeline.backward)

    def after_backward(self) -> None:
        self._has_backward = True
        self._backwards += 1
        self._use_a_batch()
        if self.feed is None and not self.has_optimizer:  # the script updates its weights by hand
            self._count_step()
        self._go_on('backward', self._own)

    def _use_a_batch(self) -> None:
        """Each batch is a step, however many backward passes it has."""
        newest, self._newest = self._newest, None
        if newest and newest.validating and not self._feeding and self.feed in (None, newest):
            newest.validating, newest.ahead = False, 1  # it was taken for a validation's
            self._feeding[newest] = None
        feeds = list(self._feeding)
        if feeds:
            feeds[-1].trains, self.feed = True, self.feed or feeds[-1]
        for feed in feeds:
            feed.ahead -= 1
            if not feed.ahead:
                self._drop(feed)
        if not self.is_training:
            self.is_training = True
            self._follower.begin_training()
        if feeds:
            self._count_step()

    def _count_step(self) -> None:
        self._timeline.steps += 1
        self._own_s_at_last_step = self._own.seconds
        if self.feed is None:
            self._backwards = 0

    def before_update(self) -> None:
        self._arrive(self._own)
        self._go_on('before update', self._timeline.optimizer)

    def after_update(self, *, is_first: bool) -> None:
        """With no loader, a step ends at each update of the script's first optimizer."""
        self._arrive(self._timeline.optimizer)
        if not self._has_backward and is_first:  # its gradients came from autograd.grad
            self._use_a_batch()
        self._has_backward = False
        if self.feed is None and is_first:
            self._count_step()
        self._updates = 1 if is_first else min(self._updates + 1, MOST_BATCHES_AHEAD)
        self._go_on(f'update {self._updates}', self._own if self.feed else self._timeline.forward)
