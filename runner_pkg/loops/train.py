"""The training loops: one counts epochs and one iterations, and both take the same step."""

import inspect
import math
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import mmengine.runner as stock
import torch
from mmengine.dataset import InfiniteSampler
from torch import nn

from runner_pkg.compat.loaders import fit_to_its_dataset
from runner_pkg.compat.loops import StockLoopNames, has_opened_its_loader, loader_in
from runner_pkg.compat.optim import accumulation, end_at
from runner_pkg.config.values import whole_number
from runner_pkg.data.batches import length_of
from runner_pkg.data.fingerprints import content_of, is_varied
from runner_pkg.data.identity import judge_the_data
from runner_pkg.data.loader import ResumableLoader
from runner_pkg.data.ranks import SHARE_A_STREAM, refuse_other_splits, refuse_the_same_batch
from runner_pkg.data.seeking import sampler_of, set_epoch
from runner_pkg.data.sharding import has_an_exact_length, is_divided
from runner_pkg.distributed import comm
from runner_pkg.errors import ConfigError
from runner_pkg.loops.steps import Step, Values
from runner_pkg.loops.stopping import Halt
from runner_pkg.loops.triggers import ValidationPlan
from runner_pkg.registry import LOOPS

if TYPE_CHECKING:
    from runner_pkg.runner import Runner

# `max_iters` of a run that counts epochs of a loader with no length.
UNKNOWN = sys.maxsize


@dataclass(frozen=True)
class Position:
    """A step boundary. `batch` counts the batches consumed in the unfinished epoch."""

    epoch: int = 0
    iter: int = 0
    batch: int = 0
    val_due: bool = False
    stopped: bool = False


def between_steps(runner: 'Runner', done: int) -> None:
    """The counters have moved on, and the state is whole. A stop raises `Halt` from here."""
    if runner.timeline.take_tick():
        runner.checkpointer.on_tick()
        runner.call_hook('on_tick')
    runner.call_hook('between_steps')
    if done >= runner.stopper.check_at:
        runner.stopper.check(done)
        runner.checkpointer.save_if_overdue()


class TrainLoop(StockLoopNames):
    """Counters move on after the `after_*` hooks, as in mmengine."""

    by_epoch: bool
    max_epochs: int
    max_iters: int
    epoch_length: int | None = None  # the steps that this epoch should have, on all ranks

    def __init__(
        self,
        runner: 'Runner',
        dataloader: Any,
        val_begin: int,
        val_interval: float,
        dynamic_intervals: Sequence[Sequence[int]] | None,
    ) -> None:
        self.runner = runner
        self.step: Step = runner.step
        self.loader = ResumableLoader(
            dataloader, 'train', runner.seed, runner.timeline, runner.call_hook
        )
        self.loader.while_reading_again = self._sync_while_reading
        self._checks_the_batch = False
        self.batch: Any = None  # the one in the step; after an error, the one that it came with
        self._next_dataloader: Any = None
        self.epoch = self.iter = 0
        self.stop_training = self.val_due = False
        if not all(
            isinstance(each, Sequence) and len(each) == 2 for each in dynamic_intervals or ()
        ):
            raise ConfigError('dynamic_intervals must be a list of (from, interval) pairs.')
        interval, share = self._interval_and_share(val_interval, bool(dynamic_intervals))
        self.plan = ValidationPlan(
            whole_number('val_begin', val_begin, 0),
            interval,
            [
                (at, whole_number('dynamic_intervals', every))
                for at, every in dynamic_intervals or ()
            ],
            share,
        )

    def _interval_and_share(self, given: Any, dynamic: bool) -> tuple[int, Fraction | None]:
        """A `val_interval` between 0 and 1 is a share of an epoch."""
        if not (isinstance(given, float) and 0 < given < 1):
            return whole_number('val_interval', given), None
        length = length_of(self.dataloader)
        if length is None or dynamic:
            raise ConfigError(
                f'val_interval={given} is a share of an epoch, so it needs a loader with a length, '
                'and no dynamic_intervals.'
            )
        share = Fraction(given).limit_denominator(10**6) or Fraction(given)
        return (1, share) if self.by_epoch else (math.ceil(share * length) or 1, None)

    @property
    def dataloader(self) -> Any:
        return self.loader.dataloader if self._next_dataloader is None else self._next_dataloader

    @dataloader.setter
    def dataloader(self, dataloader: Any) -> None:
        """In the middle of a pass it waits: for the epoch's end, or for the step's."""
        self._next_dataloader = dataloader
        if not self.loader.is_reading:
            self._swap_loader()

    def _swap_loader(self) -> None:
        dataloader, self._next_dataloader = self._next_dataloader, None
        if dataloader is not None:
            self.loader.replace_loader(dataloader)

    @property
    def val_begin(self) -> int:
        return self.plan.begin

    @val_begin.setter
    def val_begin(self, begin: int) -> None:
        self.plan = replace(self.plan, begin=begin)

    @property
    def val_interval(self) -> float:
        return float(self.plan.share or 0) or self.plan.interval_at(self.progress[0])

    @val_interval.setter
    def val_interval(self, interval: int) -> None:
        self.plan = ValidationPlan(self.plan.begin, interval)

    @property
    def progress(self) -> tuple[int, int]:
        """Done and total, in the unit that this loop validates by."""
        return (self.epoch, self.max_epochs) if self.by_epoch else (self.iter, self.max_iters)

    def run(self) -> nn.Module:
        """Take the steps that are left. See `EpochBasedTrainLoop` and `IterBasedTrainLoop`."""
        raise NotImplementedError

    def run_iter(self, batch_idx: int, batch: Any) -> None:
        """One step, with its hooks."""
        runner, first_step = self.runner, self.runner.checkpointer.first_step
        self.batch = batch
        if self._checks_the_batch:
            self._check_first_batch(batch)
        if is_first := first_step.is_due:  # a resume restores the last of its state here
            first_step.before_hooks()
        runner.call_hook('before_train_iter', batch_idx=batch_idx, data_batch=batch)
        if is_first:
            first_step.before_model()
        outputs = self._take_step(batch)
        if is_first:
            first_step.after_model()
        runner.call_hook('after_train_iter', batch_idx=batch_idx, data_batch=batch, outputs=outputs)
        if is_first:
            first_step.after_hooks()
        self.batch = None
        self.iter += 1

    def _take_step(self, batch: Any) -> Values:
        """`step` is a `PlainStep`, or for a model with its own `train_step` a `ModelStep`."""
        step, timeline, skips = self.step, self.runner.timeline, self.loader.skips
        if (skips.samples or skips.steps) and self.skips_this_step:
            return step.skip(is_last=self.iter + 1 == self.max_iters)
        outer = timeline.switch(timeline.forward)
        if step.is_sharded:
            step.set_gradient_sync()
        outputs = step.stand_in(batch) if self.loader.stand_ins else step.train(batch)
        timeline.steps += 1
        timeline.switch(outer)
        return outputs

    @property
    def skips_this_step(self) -> bool:
        """Among many ranks, one that has no sample left trains on the next sample."""
        is_empty = self.loader.has_skipped_the_whole_batch and comm.world_size() == 1
        return is_empty or self.iter + 1 in self.loader.skips.steps

    def _go_to_the_saved_place(self) -> None:
        """First thing in `run`, so that other data are refused before a step or a validation."""
        self.loader.catch_up()
        self._judge_the_data()
        for loader in self._held_out() if self.iter == 0 else ():
            refuse_other_splits(self.dataloader, loader.dataloader)
        self._checks_the_batch = True

    def _held_out(self) -> list[ResumableLoader]:
        return [
            loader for loader in self.runner.loops.loaders().values() if loader is not self.loader
        ]

    def _judge_the_data(self) -> None:
        self.runner.checkpointer.resume_warnings += judge_the_data(self.loader, self._held_out())

    def _check_first_batch(self, batch: Any) -> None:
        """Reading a pass again has ended by now."""
        self._checks_the_batch = self.loader.check.is_due = False
        self._judge_the_data()
        if self.iter == 0 and not comm.any_rank([self.loader.stand_ins > 0])[0]:
            refuse_the_same_batch(batch, is_divided=is_divided(self.dataloader))

    def _sync_while_reading(self, batches: int | None) -> int | None:
        self.runner.stopper.sync_and_raise()
        return min(filter(None, comm.all_gather(batches)), default=None)

    def _agree_on_stopping(self) -> None:
        """A hook may have set `stop_training` on one rank alone."""
        self.stop_training = comm.any_rank([bool(self.stop_training)])[0]

    def _batches(self, *, with_all_ranks: bool = False) -> Generator[Any, None, None]:
        timeline = self.runner.timeline
        self.step.loader, self.batch = self.loader, None
        self.loader.steps_before_pass = self.iter - self.loader.batch
        return self.loader.batches(
            timeline.loader_start, timeline.data_wait, with_all_ranks=with_all_ranks
        )

    def _begin_epoch(self, *, again: bool) -> None:
        """After a resume inside an epoch, hooks still need the call to set that epoch up."""
        with self.runner.checkpointer.interruptions.beginning_an_epoch(again=again):
            self.loader.before_epoch_hooks(self.runner.device, again=again)
            self.runner.call_hook('before_train_epoch')
            self.runner.train_module.set_training()

    def _validates_at(self, done: int) -> bool:
        return self.runner.val_loop is not None and self.plan.due(done, self.progress[1])

    def _validates_after(self, steps: int, batch: int) -> bool:
        """Right after a step, which was the `batch`th of its epoch."""
        if not self.by_epoch:
            return self._validates_at(steps)
        if self.plan.share is None or self.runner.val_loop is None:
            return False
        return self.plan.due_inside(self.epoch, batch, self.epoch_length or 0)

    @property
    def validates_inside_an_epoch(self) -> bool:
        return self.by_epoch and self.val_due and self.loader.batch > 0

    def _validate(self) -> None:
        runner = self.runner
        with (
            runner.checkpointer.interruptions.undoing_if_cut_short()
        ):  # the validation is then still due
            runner.val_loop.run()
        runner.timeline.validations += 1
        self.val_due = False
        runner.train_module.set_training()
        runner.checkpointer.update_sidecar(validated=True)

    def position(self, stage: str | None) -> Position:
        """Where a checkpoint made during `stage` would go on from."""
        here = Position(self.epoch, self.iter, self.loader.batch, self.val_due, self.stop_training)
        if stage == 'after_train_iter':
            due = self._validates_after(self.iter + 1, self.loader.batch)
            return replace(here, iter=self.iter + 1, val_due=due)
        if stage == 'after_train_epoch' and self.by_epoch:
            return replace(here, epoch=self.epoch + 1, val_due=self._validates_at(self.epoch + 1))
        return replace(here, val_due=False) if stage in ('after_val_epoch', 'after_val') else here

    def move_to(self, position: Position) -> None:
        """A `batch` of -1 is unknown, as in a checkpoint of mmengine's, and is worked out."""
        self.epoch, self.iter = position.epoch, position.iter
        self.stop_training = position.stopped
        if self.by_epoch and position.batch > 0:
            due = self._validates_after(self.iter, position.batch)
        else:
            due = self._validates_at(self.progress[0])
        self.val_due = position.val_due and due
        if position.batch < 0:
            length = length_of(self.dataloader)
            if self.by_epoch:
                passes, batch = self.epoch, max(0, self.iter - self.epoch * (length or 0))
            elif length is None or isinstance(sampler_of(self.dataloader), InfiniteSampler):
                passes, batch = 0, self.iter
            else:
                passes, batch = divmod(self.iter, length)
            self.loader.go_to(passes, batch)


_EMPTY = (
    'train_dataloader gives no batch: the dataset is empty, or smaller than batch_size with '
    'drop_last=True.'
)
_ONLY_ONCE = (
    'train_dataloader gives its batches only once, as a generator does. Give an object whose '
    '__iter__ starts again, such as an IterableDataset in a DataLoader.'
)


@LOOPS.register_module()
class EpochBasedTrainLoop(TrainLoop):
    by_epoch = True

    def __init__(
        self,
        runner: 'Runner',
        dataloader: Any,
        max_epochs: int,
        val_begin: int = 1,
        val_interval: float = 1,
        dynamic_intervals: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.max_epochs = whole_number('max_epochs', max_epochs, 0)
        super().__init__(runner, dataloader, val_begin, val_interval, dynamic_intervals)
        if isinstance(sampler_of(self.dataloader), InfiniteSampler):
            raise ConfigError(
                'an epoch needs a loader that ends. With InfiniteSampler, use '
                'train_cfg=dict(by_epoch=False, max_iters=...).'
            )
        if inspect.isgenerator(self.dataloader) and self.max_epochs > 1:
            raise ConfigError(_ONLY_ONCE)
        self._measure_epoch()
        if self.epoch_length == 0:
            raise ConfigError(_EMPTY)

    def _measure_epoch(self) -> None:
        """A length serves progress and schedules. It never ends an epoch."""
        loader = self.loader
        fit_to_its_dataset(sampler_of(loader.dataloader))
        length = length_of(loader.dataloader)
        is_exact = has_an_exact_length(loader.dataloader) and (
            loader.is_indexed or type(loader.dataloader) in (list, tuple)
        )
        mine = (length, 0 if length is None else loader.batches_left(), is_exact)
        lengths, left, are_exact = zip(*comm.all_gather(mine), strict=True)
        self._ranks_may_differ = len(lengths) > 1 and not (all(are_exact) and len(set(left)) == 1)
        self.epoch_length = None if None in lengths else max(lengths)
        self.max_iters = UNKNOWN
        if self.epoch_length is not None:
            later = (self.max_epochs - self.epoch - 1) * self.epoch_length
            self.max_iters = self.iter + max(0, max(left) + later)

    def _plan_last_update(self) -> None:
        """Where the length is in doubt, the last update waits until the loader has ended."""
        loader, train_module = self.loader, self.runner.train_module
        is_known = self.max_iters != UNKNOWN and (
            loader.is_indexed or has_an_exact_length(loader.dataloader)
        )
        for wrapper in train_module.wrappers:
            if accumulation(wrapper) == 1:
                continue
            end_at(wrapper, self.max_iters if is_known else None)
            if not is_known and self.step.is_sharded and not train_module.shards_gradients:
                raise ConfigError(
                    'fsdp: the last accumulation over this train_dataloader may be cut short. Set '
                    'fsdp=dict(shard_gradients=True), or count steps with max_iters.'
                )

    def run(self) -> nn.Module:
        self._go_to_the_saved_place()
        if self.val_due:  # a stop came before it, or cut it short
            self._validate()
        self._agree_on_stopping()
        while self.epoch < self.max_epochs and (self.loader.batch or not self.stop_training):
            self.run_epoch()
            if self.val_due:
                self._validate()
            between_steps(self.runner, self.iter)
            self._agree_on_stopping()
        return self.runner.model

    def run_epoch(self) -> None:
        """The rest of an epoch. The loader goes on from its saved place."""
        runner, loader = self.runner, self.loader
        loader.epoch, is_new = self.epoch, loader.batch == 0
        self._begin_epoch(again=not is_new)
        self._measure_epoch()
        self._plan_last_update()
        first_step, content = self.iter, 0
        compares = comm.world_size() > 1 and not self.iter and not is_divided(loader.dataloader)
        for batch in self._batches(with_all_ranks=self._ranks_may_differ):
            if self.iter == first_step:
                runner.checkpointer.interruptions.note_first_batch()
            if self.iter == self.max_iters:  # the loader's length was too low
                self.max_iters = UNKNOWN
                self._plan_last_update()
            content += content_of(batch) if compares and is_varied(batch) else 0
            self.run_iter(loader.batch - 1, batch)
            if self.plan.share:
                self.val_due = self._validates_after(self.iter, loader.batch)
            between_steps(runner, self.iter)
            if self.val_due:
                self._validate()
        if is_new and self.iter == first_step:
            raise ConfigError(_ONLY_ONCE if self.iter else _EMPTY)
        self._swap_loader()
        if self.epoch + 1 >= self.max_epochs:
            self._finish_the_last_epoch()
        runner.call_hook('after_train_epoch')
        self.epoch += 1
        self.val_due = self._validates_at(self.epoch)
        if compares and comm.all_equal(content) and content:
            runner.checkpointer.save_here()
            raise ConfigError(
                'train_dataloader: in the first epoch every rank has read the same samples, in '
                f'another order. That epoch is saved. {SHARE_A_STREAM}'
            )

    def _finish_the_last_epoch(self) -> None:
        self.max_iters = self.iter
        with self.runner.timeline.during(self.runner.timeline.optimizer):
            if self.step.apply_what_is_pending():
                self.runner.checkpointer.forget_saves_of(self.iter)

    def move_to(self, position: Position) -> None:
        super().move_to(position)
        self._measure_epoch()  # with another batch size, the epochs have another number of steps


@LOOPS.register_module()
class IterBasedTrainLoop(TrainLoop):
    by_epoch = False
    max_epochs = 1

    def __init__(
        self,
        runner: 'Runner',
        dataloader: Any,
        max_iters: int,
        val_begin: int = 1,
        val_interval: float = 1000,
        dynamic_intervals: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.max_iters = whole_number('max_iters', max_iters, 0)
        super().__init__(runner, dataloader, val_begin, val_interval, dynamic_intervals)
        if length_of(self.dataloader) == 0:
            raise ConfigError(_EMPTY)
        if isinstance(self.dataloader, torch.utils.data.DataLoader):
            # mmengine starts the loader here, which draws one number. We start it later, where it
            # can seek, and draw now so that both runners reach the same weights.
            torch.empty((), dtype=torch.int64).random_(generator=self.dataloader.generator)
            self.loader.seed_drawn = True
        self._endless = self._endless_batches()

    @property
    def dataloader_iterator(self) -> Iterator[Any]:
        return self._endless

    @dataloader_iterator.setter
    def dataloader_iterator(self, iterator: object) -> None:
        if (dataloader := loader_in(iterator)) is None:
            raise ConfigError(
                f'train_loop.dataloader_iterator cannot be a {type(iterator).__name__}, whose '
                'place no checkpoint could hold. Set train_loop.dataloader.'
            )
        self.dataloader = dataloader
        self.loader.seed_drawn = has_opened_its_loader(iterator)

    def _endless_batches(self) -> Generator[Any, None, None]:
        loader = self.loader
        while True:
            set_epoch(loader.dataloader, loader.epoch)
            empty = not loader.batch
            with closing(self._batches()) as batches:
                for batch in batches:
                    empty = False
                    yield batch
                    if self._next_dataloader is not None:
                        break
            if empty:
                raise ConfigError(_ONLY_ONCE if loader.epoch else _EMPTY)
            loader.epoch += 1
            if self._next_dataloader is not None:
                loader.epoch = loader.batch = 0
                self._swap_loader()

    def run(self) -> nn.Module:
        runner, train_module = self.runner, self.runner.train_module
        self._endless = self._endless_batches()
        self._go_to_the_saved_place()
        self._begin_epoch(again=self.iter > 0)
        if self.val_due:  # a stop came before it, or cut it short
            self._validate()
        self._agree_on_stopping()
        with closing(self._endless):
            while self.iter < self.max_iters and not self._is_stopping():
                batch = next(self._endless)
                if not train_module.model.training:
                    train_module.set_training()
                self.run_iter(self.iter, batch)
                self.val_due = self._validates_at(self.iter)
                between_steps(runner, self.iter)
                if self.val_due:
                    self._validate()
                    self._agree_on_stopping()
        runner.call_hook('after_train_epoch')
        return runner.model

    def _is_stopping(self) -> bool:
        """If a hook has set `stop_training` on some ranks only, all stop a few steps later."""
        stopper = self.runner.stopper
        if not self.stop_training or stopper.wanted:
            return bool(self.stop_training) and comm.world_size() == 1
        if comm.all_come_here(f'stop_training/{self.runner.timestamp}/{self.iter}'):
            return True
        stopper.request(Halt('a hook has set stop_training', save=True))
        return False


# OpenMMLab's hooks test the loop with isinstance, and do nothing if it is neither kind.
stock.EpochBasedTrainLoop.register(EpochBasedTrainLoop)
stock.IterBasedTrainLoop.register(IterBasedTrainLoop)
