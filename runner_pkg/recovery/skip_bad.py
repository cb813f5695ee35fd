"""`skip_bad`: passing over samples that raise and batches that give a NaN."""

from runner_pkg.analysis.finding import counted
from runner_pkg.analysis.loss_spike import loss_spike_in
from runner_pkg.config.values import whole_number
from runner_pkg.data.loader import ResumableLoader
from runner_pkg.data.samples import sample_text
from runner_pkg.data.skips import Skips
from runner_pkg.distributed import comm
from runner_pkg.errors import ConfigError, NonFiniteError, RunError, StepError
from runner_pkg.loops.triggers import ClockTrigger
from runner_pkg.recovery.base import RecoveryHook, losses_so_far
from runner_pkg.recovery.check_finite import weight_guard_of
from runner_pkg.recovery.load_faults import examine, find_fault
from runner_pkg.runner import Runner

SNAPSHOT_EVERY_S = 300.0


class BadSampleError(StepError):
    """A sample failed after its dataset had changed its own state, so the run must go back."""


class SkipBadHook(RecoveryHook):
    """Skips up to `limit` samples and steps, counted over all ranks and resumes.

    A NaN is seen some steps late, so the run goes back, and skips the step when it comes again.
    """

    def __init__(self, limit: int) -> None:
        self.limit = whole_number('skip_bad', limit, 0)
        self._loader: ResumableLoader | None = None  # while it trains

    @classmethod
    def from_setting(cls, skip_bad: int | None) -> 'SkipBadHook | None':
        if skip_bad is None or skip_bad is False:
            return None
        hook = cls(skip_bad)
        return hook if hook.limit else None

    def before_train(self, runner: Runner) -> None:
        loader = self._loader = runner.loops.loaders().get('train')
        if loader is None:
            raise ConfigError(f'{type(runner.train_loop).__name__} would ignore skip_bad.')
        loader.fault_finder = find_fault
        if not loader.is_indexed:
            runner.logger.warning(
                'skip_bad can pass over NaN batches here, but not over samples that raise: '
                'train_dataloader does not read them by index.'
            )
        # The index, step and message of each bad sample that the other ranks have not heard of.
        self._unshared: list[tuple[int, int, str]] = []
        # The step with the NaN. It is to blame only if all is still finite before it.
        self._suspect: int | None = None
        self._snapshot_due_at: int | None = None
        self._clock = ClockTrigger(SNAPSHOT_EVERY_S, coarse=True)
        self._clock.begin(runner.iter)
        self._has_begun = False

    def before_steps(self, runner: Runner) -> None:
        if not self._has_begun:
            self._has_begun = True
            if not runner.restore_points.snapshot():  # a lazy model has weights after one step
                self._snapshot_due_at = runner.iter + 1
        self._examine_the_suspect(runner)

    def between_steps(self, runner: Runner) -> None:
        if self._suspect is not None:
            self._examine_the_suspect(runner)
        elif runner.iter == self._snapshot_due_at or self._clock.due(runner.iter):
            self._snapshot_due_at = None
            runner.restore_points.snapshot()

    @property
    def _found(self) -> Skips:
        return self._loader.found_skips if self._loader else Skips()

    @property
    def _tally(self) -> str:
        return f'{len(self._found)} of skip_bad={self.limit}'

    # Samples

    def on_load_error(self, runner: Runner, loader: ResumableLoader, error: Exception) -> None:
        if loader is not self._loader or not (fault := examine(loader, error)):
            return
        step = runner.iter + 1
        new = [index for index in fault.samples if not loader.skips.has_sample(index, step)]
        # Workers may have been given a sample before it came on the list.
        is_known = bool(fault.samples) and not new and loader.workers > 0
        if not (new or is_known) or len(self._found) + len(new) > self.limit:
            return
        for index in new:
            loader.skip(Skips({index: step}))
            name = sample_text(loader.dataloader.dataset, index)
            message = f'Skipping {name} from step {step} on: {fault.error}'
            self._unshared.append((index, step, message))
        if runner.world_size == 1:
            self.on_sync(runner)
        else:
            runner.stopper.request_sync()
        if fault.changed_state:
            runner.stopper.fail(step, f'A sample failed to load at step {step}.', BadSampleError)
        loader.retry_batch()

    def on_sync(self, runner: Runner) -> None:
        if self._loader is None:
            return
        mine, self._unshared = self._unshared, []
        for index, step, message in sum(comm.all_gather(mine), []):
            self._loader.skip(Skips({index: step}))
            runner.logger.warning(f'{message} ({self._tally})')
        if len(self._found) > self.limit:
            raise RunError(
                f'The ranks have met {len(self._found)} bad samples or batches, and '
                f'skip_bad={self.limit}: {self._found.as_options()}'
            )

    # Steps

    def on_bad_step(self, runner: Runner, error: StepError) -> None:
        is_nan, step = isinstance(error, NonFiniteError), error.step
        can_skip = len(self._found) < self.limit if is_nan else isinstance(error, BadSampleError)
        if self._loader is None or step is None or not can_skip:
            return
        if is_nan:  # after a spike, the batch that meets the NaN is innocent
            step = comm.broadcast(loss_spike_in(losses_so_far(runner, before=step))) or step
            if step in self._loader.skips.steps:  # it is skipped already, so no batch is to blame
                return
        if (kept := runner.restore_points.newest(step - 1)) is None:
            return
        self._suspect, self._snapshot_due_at = step if is_nan else None, step
        runner.logger.info(f'{error} Going back to the state after step {kept}.')
        runner.restore_points.rewind(step - 1)

    def _examine_the_suspect(self, runner: Runner) -> None:
        """A NaN loss may come from the gradients of an earlier step, whose own loss was finite."""
        if self._suspect is None or self._loader is None:
            return
        done, guard = runner.iter, weight_guard_of(runner)
        if guard and (guard.bad_keys_now() or guard.has_bad_gradients()):
            message = f'Step {done} made the gradients or the weights NaN.'
            runner.stopper.fail(done, message, NonFiniteError)
        runner.stopper.refuse_if_failed(together=True)
        if done + 1 == self._suspect:
            self._loader.skip(Skips(steps={self._suspect}))
            runner.logger.warning(
                f'Skipping the batch of step {self._suspect}, which leads to a NaN or an infinity '
                f'({self._tally}).'
            )
            self._suspect = None

    # The end

    def after_run(self, runner: Runner) -> None:
        found, loader, self._loader = self._found, self._loader, None
        if loader and found:
            counts = {'sample': len(found.samples), 'step': len(found.steps)}
            what = ' and '.join(counted(count, name) for name, count in counts.items() if count)
            runner.logger.warning(
                f'Skipped {what}. For the same run without going back: --cfg-options '
                f'{loader.skips.as_options()}'
            )

    def after_failure(self, runner: Runner, exception: BaseException) -> None:
        self.after_run(runner)
