"""`explain`: the end of a run that failed, with `failure.json` and the lines after the error."""

import math
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from runner_pkg import files
from runner_pkg.analysis.loss_spike import loss_spike_in
from runner_pkg.config.text import loads_back
from runner_pkg.config.values import seconds
from runner_pkg.data.loader import ResumableLoader
from runner_pkg.errors import InputError, NonFiniteError, RunError
from runner_pkg.logs.failure import NAME, Failure, in_one_line
from runner_pkg.loops.stopping import Halt
from runner_pkg.loops.train import TrainLoop
from runner_pkg.recovery.base import RecoveryHook, losses_so_far
from runner_pkg.recovery.check_finite import weight_guard_of
from runner_pkg.recovery.explainer import Explainer
from runner_pkg.recovery.load_faults import examine, find_fault
from runner_pkg.recovery.replay import Replay
from runner_pkg.runner import Runner
from runner_pkg.state.catalog import Catalog

AT_ONCE_S = 60.0
_STAYS_UP_STEPS = 10


class ExplainHook(RecoveryHook):
    """Says why training failed. It replays the failure if that should take at most `budget_s`."""

    def __init__(self, budget_s: float = AT_ONCE_S) -> None:
        self.budget_s = budget_s
        self._is_training = self._can_replay = False
        self._steps_before, self._began_at = 0, 0.0  # the timeline's, at the first step

    @classmethod
    def from_setting(cls, explain: bool | str | float | None) -> 'ExplainHook':
        if explain is None or isinstance(explain, bool):
            return cls(0.0 if explain is False else AT_ONCE_S)
        return cls(seconds('explain', explain))

    def before_run(self, runner: Runner) -> None:
        self._is_training, self._can_replay = runner.phase == 'train', False
        for loader in runner.loops.loaders().values():
            loader.fault_finder = find_fault

    def before_train(self, runner: Runner) -> None:
        if runner.rank == 0:  # an earlier run's would be taken for this run's
            with suppress(OSError):
                files.make_way(Path(runner.work_dir, NAME), files.OUR_JSON)
                Path(runner.work_dir, NAME).unlink()

    def before_steps(self, runner: Runner) -> None:
        if self._can_replay or not isinstance(runner.train_loop, TrainLoop):
            return
        self._can_replay, timeline = True, runner.timeline
        if self.budget_s and weight_guard_of(runner) and not runner.iter:
            with timeline.during(timeline.startup):  # no checkpoint holds the first state
                runner.restore_points.snapshot_in_memory()
        self._steps_before, self._began_at = timeline.steps, timeline.since

    def on_tick(self, runner: Runner) -> None:
        if runner.timeline.since - self._began_at > self.budget_s:
            runner.restore_points.free_memory()  # a replay from there would take too long by now

    def on_load_error(self, runner: Runner, loader: ResumableLoader, error: Exception) -> None:
        if self._is_training:
            examine(loader, error)

    def after_run(self, runner: Runner) -> None:
        if self._can_replay:
            self._warn_if_diverged(runner)
        self._is_training = self._can_replay = False

    def after_failure(self, runner: Runner, exception: BaseException) -> None:
        if not self._is_training or isinstance(exception, InputError):
            return
        if isinstance(exception, Exception):
            self._report(runner, exception)
        elif self._can_replay and runner.stopper.halted:
            self._warn_if_diverged(runner)
        self._is_training = self._can_replay = False

    def _how_to_replay(self, runner: Runner) -> str:
        if not self._can_replay:
            return ''
        if not loads_back(runner.cfg.pretty_text):
            return "To have it replayed when it fails, allow more time, as in explain='30m'."
        return f'To replay it: runner-pkg explain {shlex.quote(runner.work_dir)}'

    def _report(self, runner: Runner, error: Exception) -> None:
        """Ranks may exchange values only after a NaN, which all of them have raised."""
        loader = runner.loops.loaders().get('train')
        skip = loader.skips.as_config() if loader and loader.skips else None
        failure = replace(self._explain(runner, error), run=runner.timestamp, skip=skip).masked()
        work_dir = Path(runner.work_dir)
        # The first rank to fail has the cause. The others fail because it is gone.
        is_first = runner.world_size == 1 or not (work_dir / NAME).exists()
        if is_first and not (runner.rank and isinstance(error, NonFiniteError)):
            with suppress(OSError):
                failure.write(work_dir)
        is_said = isinstance(error, RunError) and failure.summary in str(error)
        if text := '\n'.join(failure.lines()[1 if is_said else 0 :]):
            runner.logger.error(text, extra={'file_only': True})
            runner.logger.add_to(error, text)

    def _explain(self, runner: Runner, error: Exception) -> Failure:
        """Whatever goes wrong in here, the user's own error must come through."""
        timeline = runner.timeline
        explainer = Explainer(
            runner,
            Replay(runner) if self._can_replay else None,
            budget_s=self.budget_s,
            step_s=(timeline.since - self._began_at) / max(1, timeline.steps - self._steps_before),
            how_to_replay=self._how_to_replay(runner),
        )
        known = Failure(rank=runner.rank, summary=in_one_line(error))
        try:
            if not isinstance(error, NonFiniteError):
                return explainer.of_error(error, timeline.failed_in)
            step, rank = error.step, error.rank
            known = Failure(cause='nan', step=step, failed_at=step, rank=rank, summary=str(error))
            return explainer.of_non_finite(known, losses_so_far(runner))
        except (Exception, Halt) as also:
            runner.logger.error('Looking into it failed.', exc_info=also, extra={'file_only': True})
            return known.adding(f'Looking into it failed: {in_one_line(also)}')

    def _warn_if_diverged(self, runner: Runner) -> None:
        """At the end of a run that has stayed finite."""
        losses = losses_so_far(runner)
        loss_spike = loss_spike_in(losses)
        if loss_spike and max(losses) - loss_spike >= _STAYS_UP_STEPS:
            advice = self._how_to_replay(runner)
            runner.logger.warning(
                f'The loss took off at step {loss_spike}, and has not come back. {advice}'
            )


class ExplainPastHook(RecoveryHook):
    """For a runner that was built from a failed run's config. In place of training, it replays that
    run's failure from the checkpoints in `catalog`, and leaves what it found in `failure`."""

    def __init__(self, past: Failure, losses: Mapping[int, float], catalog: Catalog) -> None:
        self.failure, self._losses, self._catalog = past, losses, catalog

    def before_run(self, runner: Runner) -> None:
        if not isinstance(loop := runner.train_loop, TrainLoop):
            raise InputError(
                f'{type(loop).__name__} takes its own steps, so they cannot be replayed.'
            )

    def before_steps(self, runner: Runner) -> None:
        runner.restore_points.catalog = self._catalog
        runner.restore_points.snapshot()
        explainer = Explainer(runner, Replay(runner), budget_s=math.inf)
        if self.failure.cause.startswith(('nan', 'diverged')):
            self.failure = explainer.of_non_finite(self.failure, self._losses)
        else:
            self.failure = explainer.of_past_error(self.failure, self._losses)
        for hook in list(runner.hooks):  # they must not take this for the end of a training
            runner.unregister_hook(hook)
        raise Halt('the replay is over', save=False)
