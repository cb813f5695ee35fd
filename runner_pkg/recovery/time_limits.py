"""`max_time` and `requeue`: stopping before a job's time is up, and going back in Slurm's queue."""

import os
import shutil
import subprocess
from typing import Any

from runner_pkg.config.values import seconds
from runner_pkg.errors import ConfigError
from runner_pkg.loops.stopping import Halt
from runner_pkg.recovery.base import RecoveryHook
from runner_pkg.runner import Runner

PATIENCE_S = 60


class MaxTimeHook(RecoveryHook):
    """Saves and ends training, `max_time` after the Runner was made."""

    def __init__(self, max_time: str | float) -> None:
        self.max_time, self._limit_s = max_time, seconds('max_time', max_time)

    @classmethod
    def from_setting(cls, max_time: str | float | None) -> 'MaxTimeHook | None':
        return None if max_time is None else cls(max_time)

    def on_tick(self, runner: Runner) -> None:
        timeline = runner.timeline
        if runner.phase == 'train' and timeline.since - timeline.began >= self._limit_s:
            reason = f'max_time={self.max_time} is reached'
            runner.stopper.request(Halt(reason, save=True, requeue=True))

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self.on_tick(runner)

    after_test_iter = after_val_iter


class RequeueHook(RecoveryHook):
    """Puts a Slurm job that has saved for lack of time back in the queue."""

    priority = 'LOWEST'  # Slurm then ends the job

    def __init__(self) -> None:
        self._job: str | None = None

    @classmethod
    def from_setting(cls, requeue: bool | None) -> 'RequeueHook | None':
        return cls() if requeue else None

    def before_run(self, runner: Runner) -> None:
        if runner.phase != 'train':
            return
        self._job = os.environ.get('SLURM_JOB_ID')
        if task := os.environ.get('SLURM_ARRAY_TASK_ID'):  # one has the number of the whole array
            self._job = f'{os.environ.get("SLURM_ARRAY_JOB_ID", self._job)}_{task}'
        if not self._job:
            raise ConfigError(
                'requeue=True does nothing here, since this is no Slurm job. Set requeue=False.'
            )
        if not shutil.which('scontrol'):
            raise ConfigError("requeue=True needs Slurm's scontrol on the PATH of the job.")

    def after_run(self, runner: Runner) -> None:
        runner.checkpointer.finish_saves()
        self._requeue_if_saved(runner)

    def after_failure(self, runner: Runner, exception: BaseException) -> None:
        if isinstance(exception, SystemExit):  # after a signal
            self._requeue_if_saved(runner)

    def _requeue_if_saved(self, runner: Runner) -> None:
        halt = runner.stopper.halted
        if halt and halt.requeue and halt.checkpoint and runner.rank == 0:
            self.requeue(runner)

    def requeue(self, runner: Runner) -> None:
        if not (job := self._job):
            return
        runner.logger.info(f'Putting job {job} back in the queue.')
        try:
            done = subprocess.run(
                ['scontrol', 'requeue', job], capture_output=True, text=True, timeout=PATIENCE_S
            )
            problem = ''
            if done.returncode > 0:  # not after a signal: a requeue ends scontrol with the job
                problem = ' '.join(done.stderr.split()) or f'status {done.returncode}'
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = str(error)
        if problem:
            runner.logger.error(
                f'Job {job} was not requeued: {problem}. Submit it again with --resume.'
            )
