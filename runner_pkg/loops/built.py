"""The loops of one Runner, and where training stands, whether the loop is ours or not."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mmengine.runner import BaseLoop

from runner_pkg.compat.loops import set_progress
from runner_pkg.data.batches import length_of
from runner_pkg.data.loader import ResumableLoader
from runner_pkg.errors import ResumeWarning
from runner_pkg.loops.evaluation import EvalLoop
from runner_pkg.loops.train import Position, TrainLoop


@dataclass
class Loops:
    """Each is None until it is built. A `BaseLoop` is one from another package."""

    by_epoch: bool
    train: TrainLoop | BaseLoop | None = None
    val: EvalLoop | BaseLoop | None = None
    test: EvalLoop | BaseLoop | None = None
    # Whether another package's loop has come to a validation and not finished it.
    foreign_val_due: bool = False
    _held: Position | None = None

    @property
    def iter(self) -> int:
        return 0 if self.train is None else self.train.iter

    @property
    def epoch(self) -> int:
        return 0 if self.train is None else self.train.epoch

    @property
    def max_iters(self) -> int:
        return 0 if self.train is None else self.train.max_iters

    @property
    def limit(self) -> int:
        """The one of `max_epochs` and `max_iters` that the config sets."""
        return self.train.max_epochs if self.train and self.by_epoch else self.max_iters

    def loaders(self) -> dict[str, ResumableLoader]:
        loaders = [self.train.loader] if isinstance(self.train, TrainLoop) else []
        for loop in (self.val, self.test):
            loaders += [each.loader for each in loop.sets] if isinstance(loop, EvalLoop) else []
        return {loader.name: loader for loader in loaders}

    def position(self, stage: str | None) -> Position:
        """Where a checkpoint made during `stage` would go on from."""
        if self._held:
            return self._held
        if isinstance(self.train, TrainLoop):
            return self.train.position(stage)
        return Position(
            epoch=self.epoch + 1 if stage == 'after_train_epoch' and self.by_epoch else self.epoch,
            iter=self.iter + 1 if stage == 'after_train_iter' else self.iter,
            val_due=self.foreign_val_due and stage not in ('after_val_epoch', 'after_val'),
            stopped=getattr(self.train, 'stop_training', False),
        )

    @contextmanager
    def counting_as_done(self, stage: str | None) -> Iterator[None]:
        """For an evaluation inside a hook. In `after_train_iter` the counters have not moved on
        yet, and its results would be filed under the step before."""
        if self.train is None or self._held:
            yield
            return
        before, self._held = (self.epoch, self.iter), self.position(stage)
        self._set_counters(self._held.epoch, self._held.iter)
        try:
            yield
        finally:
            self._held = None
            self._set_counters(*before)

    def _set_counters(self, epoch: int, step: int) -> None:
        if isinstance(self.train, TrainLoop):
            self.train.epoch, self.train.iter = epoch, step
        else:
            set_progress(self.train, epoch, step)

    def move_to(self, position: Position) -> list[ResumeWarning]:
        """Returns the reasons, if any, why the run will differ from one that never stopped."""
        if isinstance(self.train, TrainLoop):
            self.train.move_to(position)
            return []
        set_progress(self.train, position.epoch, position.iter)
        self.foreign_val_due = position.val_due and self.val is not None
        name, length = type(self.train).__name__, length_of(getattr(self.train, 'dataloader', None))
        reason = f'{name} does not keep its place in the data, so an unfinished epoch starts over'
        return [ResumeWarning(reason, bool(self.by_epoch and length and position.iter % length))]
