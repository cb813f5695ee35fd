"""Taking some of a run's steps again, under close watch, with nothing saved or sent out."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import mmengine.hooks as stock
from mmengine.visualization import Visualizer

from runner_pkg.compat.hooks import muted_backends
from runner_pkg.data.loader import ResumableLoader
from runner_pkg.distributed import comm
from runner_pkg.hooks.base import Hook
from runner_pkg.loops.steps import SkippedStep
from runner_pkg.recovery.check_finite import WeightGuard, weight_guard_of
from runner_pkg.recovery.divergence import LossHistory
from runner_pkg.recovery.dry_run import copy_of, norm_of
from runner_pkg.recovery.guilty_samples import BatchAtStep
from runner_pkg.recovery.journaling import as_number
from runner_pkg.recovery.load_faults import examine
from runner_pkg.runner import Runner
from runner_pkg.snapshot.snapshot import restoring

# mmengine's hooks declare no `replayed`.
_STOCK_NEEDED = (stock.RuntimeInfoHook, stock.ParamSchedulerHook, stock.DistSamplerSeedHook)
_STOCK_REPORTING = (
    *(stock.CheckpointHook, stock.LoggerHook, stock.IterTimerHook),
    *(stock.ProfilerHook, stock.NPUProfilerHook, stock.NaiveVisualizationHook),
)


def _is_replayed(hook: stock.Hook) -> bool | None:
    if isinstance(hook, _STOCK_NEEDED + _STOCK_REPORTING):
        return getattr(hook, 'replayed', isinstance(hook, _STOCK_NEEDED))
    return getattr(hook, 'replayed', None)


@dataclass(frozen=True)
class ReplayResult:
    """With `at_step`, the model stands just before that step. `went_bad_at` is an earlier step that
    left something not finite, and `differs_at` the first whose loss was not the run's."""

    at_step: BatchAtStep | None = None
    went_bad_at: int | None = None
    differs_at: int | None = None


class _Arrived(BaseException):
    """Unwinds the loop."""


class Replay:
    """The usual loop with fewer hooks, between two of its own."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._first, self._last = _AfterStep(weight_guard_of(runner)), _BeforeStep()

    @property
    def other_hooks(self) -> list[stock.Hook]:
        """Those we do not know. A replay may need what they change, but they may also send data."""
        return [hook for hook in self._runner.hooks if _is_replayed(hook) is None]

    @contextmanager
    def in_silence(self, *, other_hooks: bool) -> Iterator[None]:
        """Nothing is logged or saved, and the hooks' attributes are put back afterwards."""
        wanted = (True, None) if other_hooks else (True,)
        chosen = [hook for hook in self._runner.hooks if _is_replayed(hook) in wanted]
        with (
            restoring(self._runner.checkpointer.state.snapshot_of_hooks(self.other_hooks)),
            self._runner.replaying([self._first, *chosen, self._last]),
            muted_backends(Visualizer),
        ):
            yield

    def run_to(
        self, step: int, start: int, losses: Mapping[int, float], history: LossHistory | None = None
    ) -> ReplayResult:
        """From the state after `start`, inside `in_silence`. `losses` are the run's own, on rank 0.
        With a `history`, it watches for NaN too."""
        runner, first, last = self._runner, self._first, self._last
        runner.restore_points.rewind(start)
        first.begin(losses, history)
        last.begin(step, history)

        def note_norm(optimizer: Any, args: object, kwargs: object) -> None:
            if history and history.wants(runner.iter + 1):
                every = (each.grad for group in optimizer.param_groups for each in group['params'])
                norm = norm_of([gradient for gradient in every if gradient is not None])
                history.gradient_norms[runner.iter + 1] = norm

        with ExitStack() as stack:
            for wrapper in runner.train_module.wrappers if history else ():
                stack.callback(wrapper.optimizer.register_step_pre_hook(note_norm).remove)
            with suppress(_Arrived):
                runner.train_loop.run()
        return ReplayResult(last.at_step, first.went_bad_at, comm.broadcast(first.differs_at))


class _BeforeStep(Hook):
    """The last hook before each step. It ends the replay at its target."""

    def begin(self, target: int, history: LossHistory | None) -> None:
        self._target, self._history = target, history
        self.at_step: BatchAtStep | None = None

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if runner.train_loop.skips_this_step:
            return
        loader, step = runner.train_loop.loader, runner.iter + 1
        indices = loader.indices_of(loader.batch - 1)
        at_step = BatchAtStep(step, runner.rank, data_batch, indices, loader.dataloader)
        if self._history and self._history.wants(step):
            self._history.note(replace(at_step, batch=copy_of(data_batch)), runner.train_module)
        if step >= self._target:
            self.at_step = at_step
            raise _Arrived


class _AfterStep(Hook):
    """The first hook after each step. It compares the loss, and ends the replay at a NaN."""

    def __init__(self, guard: WeightGuard | None) -> None:
        self._guard = guard

    def begin(self, losses: Mapping[int, float], history: LossHistory | None) -> None:
        self._losses, self._history = losses, history
        self.went_bad_at: int | None = None
        self.differs_at: int | None = None

    def on_load_error(self, runner: Runner, loader: ResumableLoader, error: Exception) -> None:
        examine(loader, error)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if type(outputs) is SkippedStep:
            return
        step, given = runner.iter + 1, runner.step.loss_in(outputs or {})
        loss = math.nan if given is None else as_number(given)
        then = self._losses.get(step, loss)
        if self.differs_at is None and then != loss and math.isfinite(then):
            self.differs_at = step
        if self._history is None:
            return
        self._history.losses[step] = loss
        is_bad = (
            given is not None and not math.isfinite(loss) and not runner.train_module.has_scaler
        )
        if self._guard:
            is_bad = is_bad or bool(self._guard.bad_keys_now()) or self._guard.has_bad_gradients()
        if comm.any_rank([is_bad])[0]:
            self.went_bad_at = step
            raise _Arrived
