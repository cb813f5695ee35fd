"""Saying why a run failed: what the error shows, and what a replay or a second try adds."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from runner_pkg.analysis.loss_spike import loss_spike_in
from runner_pkg.compat.loaders import BROKEN_LINK
from runner_pkg.compat.optim import accumulation
from runner_pkg.data.samples import numbers_of
from runner_pkg.distributed import comm
from runner_pkg.distributed.device import Device
from runner_pkg.distributed.memory import free_what_it_holds, is_out_of_memory
from runner_pkg.errors import RunError
from runner_pkg.logs.failure import Failure, samples_text
from runner_pkg.loops.evaluation import EvalLoop
from runner_pkg.loops.plain_step import PlainStep
from runner_pkg.loops.train import TrainLoop
from runner_pkg.profiling.places import paths_of
from runner_pkg.recovery import divergence, loader_errors, model_errors, non_finite, out_of_memory
from runner_pkg.recovery.check_finite import weight_guard_of
from runner_pkg.recovery.divergence import STEPS_AFTER, STEPS_BEFORE, LossHistory
from runner_pkg.recovery.dry_run import DryRunStep
from runner_pkg.recovery.guilty_samples import BatchAtStep
from runner_pkg.recovery.load_faults import fault_of
from runner_pkg.recovery.model_errors import NOT_REPRODUCED
from runner_pkg.recovery.replay import Replay, ReplayResult
from runner_pkg.runner import Runner
from runner_pkg.timer import Phase

_PASSES = ('to_device', 'forward', 'backward')


class Explainer:
    """`budget_s` is for a replay, and again for the tries at a batch. `step_s` is a step's time.
    `how_to_replay` is the advice for a failure that is not replayed now."""

    def __init__(
        self,
        runner: Runner,
        replay: Replay | None,
        *,
        budget_s: float,
        step_s: float = 0.0,
        how_to_replay: str = '',
    ) -> None:
        self._step, self._train_module, self._loops = runner.step, runner.train_module, runner.loops
        self._points, self._guard = runner.restore_points, weight_guard_of(runner)
        self._replay = replay
        self._budget_s, self._step_s, self._how_to_replay = budget_s, step_s, how_to_replay

    def _dry_run(self) -> DryRunStep:
        return DryRunStep(self._step, self._guard, self._budget_s)

    # An error. It may be this rank's alone, so there is no exchange with the others.

    def of_error(self, error: Exception, phase: Phase) -> Failure:
        """`phase` is the one that it was raised in."""
        done = self._loops.iter
        when = phase.when(done)
        step = done + 1 if when.startswith('at step') else done or None
        known = Failure(step=step, failed_at=step, rank=comm.rank())
        when += f' on rank {comm.rank()}' if comm.world_size() > 1 else ''
        if isinstance(error, RunError):
            return replace(known, summary=str(error))
        if loader_errors.reports_a_death(error) or isinstance(error, BROKEN_LINK):
            for loader in self._loops.loaders().values():
                if dead := loader_errors.describe_death(
                    known, loader, try_again=self._budget_s > 0
                ):
                    return dead
        loop = self._loop_that_raised(error)
        batch = loop.batch if loop else None
        if loop and (fault := fault_of(error)) and not is_out_of_memory(error):
            return loader_errors.describe(known, fault, loop.loader, when)
        at_step, is_a_pass = None, phase.name in _PASSES
        if loop and batch is not None:
            indices = loop.loader.indices_of(loop.loader.batch - 1)
            at_step = BatchAtStep(done + 1, comm.rank(), batch, indices, loop.dataloader)
            known = replace(known, batch=numbers_of(indices))
        when = f'in {phase.label} {when}'
        # Only a training step is tried again, and only where no other rank is waiting.
        is_tried = is_a_pass and isinstance(loop, TrainLoop) and self._may_try_again()
        if is_out_of_memory(error):
            known = out_of_memory.describe(known, error, when, batch, self._train_module)
            return self._what_would_fit(known, error, phase, at_step if is_tried else None)
        paths = paths_of(self._train_module.module, self._train_module.loss)
        known = model_errors.from_the_traceback(known, error, when, paths)
        if known.layer is None and not is_a_pass:
            return known
        known = replace(known, cause='model')
        if is_tried and at_step:
            with self._trying():
                return model_errors.by_trying_again(known, error, self._dry_run(), at_step)
        if not Device(self._train_module.device).is_alive():
            known = known.adding('A device reports its fault late, so the cause may lie earlier.')
        in_batch = f'The batch has {samples_text(known.batch)}.' if known.batch else ''
        return known.adding(in_batch, self._how_to_replay if is_a_pass else '')

    def _loop_that_raised(self, error: Exception) -> TrainLoop | EvalLoop | None:
        for loop in (self._loops.test, self._loops.val):
            if isinstance(loop, EvalLoop) and loop.error is error:
                return loop
        return self._loops.train if isinstance(self._loops.train, TrainLoop) else None

    def _may_try_again(self) -> bool:
        is_alone = comm.world_size() == 1 and self._replay is not None
        return is_alone and self._budget_s > 0 and Device(self._train_module.device).is_alive()

    @contextmanager
    def _trying(self, *, other_hooks: bool = False) -> Iterator[None]:
        assert self._replay is not None
        with self._replay.in_silence(other_hooks=other_hooks), self._step.training():
            yield

    def _what_would_fit(
        self, known: Failure, error: Exception, phase: Phase, at_step: BatchAtStep | None
    ) -> Failure:
        can_split = isinstance(self._step, PlainStep) and self._step.can_be_split
        if at_step:
            free_what_it_holds(error)
            for module in self._train_module.modules:
                module.zero_grad()
            pieces = self._step.micro_batches if isinstance(self._step, PlainStep) else None
            try:
                with self._trying(), pieces.turned_off() if pieces else nullcontext():
                    dry_run = self._dry_run()
                    return out_of_memory.what_fits(known, dry_run, at_step, can_split=can_split)
            except (RuntimeError, MemoryError) as also:  # as in copying what the model holds
                if not is_out_of_memory(also):
                    raise
                free_what_it_holds(also)
                return known.adding('There is no room left to try smaller batches.')
        if phase.name == 'optimizer':
            return known.adding(out_of_memory.UPDATE_ADVICE)
        if phase.name in _PASSES and can_split:
            return known.adding('Try --cfg-options micro_batch_size=auto.')
        return known.adding("Lower that loader's batch_size." if known.batch else '')

    def of_past_error(self, past: Failure, losses: Mapping[int, float]) -> Failure:
        """In a new process: take the steps again until it comes. Every rank must call this."""
        replay, step, timeline = self._replay, past.failed_at or 1, self._step.timeline
        assert replay is not None
        point = self._points.newest(step - 1)
        assert point is not None
        is_shared = comm.world_size() > 1
        try:
            with self._trying(other_hooks=True):
                # An error after a step, as in a validation, has that step's number.
                at_step = replay.run_to(step if is_shared else step + 1, point, losses).at_step
                if is_shared and at_step:
                    at_step = at_step.of_rank(past.rank or 0)
                    if error := self._dry_run().attempt(at_step.batch).error:
                        paths = paths_of(self._train_module.module, self._train_module.loss)
                        known = model_errors.from_the_traceback(past, error, at_step.when, paths)
                        return model_errors.by_trying_again(known, error, self._dry_run(), at_step)
        except Exception as error:
            found = self.of_error(error, timeline.current)
            return replace(found, reproduced=True)
        return _not_reproduced(past, point, step, None)

    # A NaN, or a loss that took off. All ranks are here together.

    def of_non_finite(self, known: Failure, losses: Mapping[int, float]) -> Failure:
        """`known.failed_at` is the step of the NaN, or None if there was none."""
        last = known.failed_at or max(losses, default=0) + 1
        loss_spike = comm.broadcast(loss_spike_in({at: x for at, x in losses.items() if at < last}))
        if self._replay is None or not self._budget_s:
            return self._without_a_replay(known, loss_spike)
        target = known.failed_at or min((loss_spike or 0) + STEPS_AFTER, comm.broadcast(last) - 1)
        start = loss_spike or target
        points = (self._points.newest(start - back) for back in (STEPS_BEFORE, 2, 1))
        # A point so far back that it is out of reach gives way to a later one.
        point = next((p for p in points if p is not None and self._is_in_reach(p, target)), None)
        if point is None:
            return self._without_a_replay(known, loss_spike)
        failure = known
        for other_hooks in (False, True) if self._replay.other_hooks else (False,):
            with self._trying(other_hooks=other_hooks):
                failure, differs_at = self._look_into(known, point, target, loss_spike, losses)
            is_exact = differs_at is None or not Device(self._train_module.device).is_host
            if failure.reproduced and is_exact and not self._is_too_early(failure, target):
                break
        return replace(failure, failed_at=known.failed_at)

    def _is_too_early(self, found: Failure, failed_at: int) -> bool:
        """Whether the replay met another NaN than the run's. One reaches the loss right after the
        next update, so the run's own began at most one accumulation before it was seen."""
        window = max(map(accumulation, self._train_module.wrappers))
        return found.cause.startswith('nan') and (found.step or 0) < failed_at - window

    def _is_in_reach(self, point: int, target: int) -> bool:
        """The steps are slower under watch, and may have to run twice.

        A stream is first read again, at worst from the start of its pass and as slowly as it ran.
        """
        loader = self._loops.loaders()['train']
        is_read_again = not (loader.is_indexed or isinstance(loader.dataloader, list | tuple))
        start = min(point, loader.steps_before_pass) if is_read_again else point
        return comm.broadcast(2 * (target - start) * self._step_s <= self._budget_s)

    def _without_a_replay(self, known: Failure, loss_spike: int | None) -> Failure:
        if loss_spike:
            summary = f'The loss took off at step {loss_spike}.'
            known = replace(known, cause='diverged', step=loss_spike, summary=summary)
        return known.adding(self._how_to_replay)

    def _look_into(
        self,
        known: Failure,
        point: int,
        target: int,
        loss_spike: int | None,
        losses: Mapping[int, float],
    ) -> tuple[Failure, int | None]:
        """Replay once. Returns the finding, and the first step that differed from the run."""
        replayed, history = self._arrive(point, target, loss_spike, losses)
        differs_at, at_step, dry_run = replayed.differs_at, replayed.at_step, self._dry_run()
        if known.failed_at is None:
            is_again = comm.broadcast(loss_spike_in({**losses, **history.losses}) is not None)
            if is_again and history.batches:
                return divergence.describe(dry_run, history), differs_at
            return _not_reproduced(known, point, target, differs_at), differs_at
        has_blown_up = bool(loss_spike) or history.have_weights_blown_up(self._train_module)
        found = at_step and non_finite.find_origin(dry_run, at_step, update=False)
        is_given = found and found[1].stage in ('input', 'weights')
        if has_blown_up and at_step and not is_given and (found or differs_at is None):
            text = f'From step {at_step.step} on, the numbers were no longer finite.'
            return divergence.describe(dry_run, history).adding(text), differs_at
        found = found or (at_step and non_finite.find_origin(dry_run, at_step, update=True))
        if not found:
            return _not_reproduced(known, point, target, differs_at), differs_at
        return non_finite.describe(dry_run, *found), differs_at

    def _arrive(
        self, point: int, target: int, loss_spike: int | None, losses: Mapping[int, float]
    ) -> tuple[ReplayResult, LossHistory]:
        """Replay up to `target`, or to the first earlier step that leaves anything not finite."""
        assert self._replay is not None
        while True:
            history = LossHistory(min(loss_spike or target, target))
            replayed = self._replay.run_to(target, point, losses, history)
            if replayed.went_bad_at is None:
                return replayed, history
            target = replayed.went_bad_at


def _not_reproduced(known: Failure, point: int, step: int, differs_at: int | None) -> Failure:
    differs = f' Its loss first differed from the run at step {differs_at}.' if differs_at else ''
    text = f'A replay of steps {point + 1} to {step} did not fail.{differs} {NOT_REPRODUCED}'
    return replace(known, reproduced=False).adding(text)
