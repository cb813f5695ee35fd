"""Noticing that the work_dir was moved or deleted under a run."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from runner_pkg import files
from runner_pkg.errors import InputError
from runner_pkg.logs import lock
from runner_pkg.recovery.base import RecoveryHook
from runner_pkg.runner import Runner

CHECK_S = 1.0


class WorkDirHook(RecoveryHook):
    """The run goes on in a new folder of the old name: to stop would lose more."""

    def __init__(self) -> None:
        self._locks, self._due_at = ExitStack(), 0.0
        self._descriptions: dict[Path, tuple[bytes, int]] = {}  # each with its file's mode

    def before_train(self, runner: Runner) -> None:
        for name in () if runner.rank else ('config.py', 'run.json'):
            with suppress(OSError):
                path = Path(runner.log_dir, name)
                self._descriptions[path] = path.read_bytes(), path.stat().st_mode

    def on_tick(self, runner: Runner) -> None:
        if (now := runner.timeline.since) >= self._due_at:
            self._due_at = now + CHECK_S
            self._check(runner)

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self.on_tick(runner)

    def after_train(self, runner: Runner) -> None:
        self._check(runner)

    def after_run(self, runner: Runner) -> None:
        self._descriptions.clear()
        self._locks.close()

    def on_exception(self, runner: Runner, exception: BaseException) -> None:
        self._check(runner)
        self.after_run(runner)

    def _check(self, runner: Runner) -> None:
        """It looks for `run.json`, since a save may have made the folder itself again."""
        if not self._descriptions or os.path.exists(os.path.join(runner.log_dir, 'run.json')):
            return
        runner.logger.warning(
            f'{runner.log_dir} was moved or deleted. The checkpoints to come go to '
            f'{runner.work_dir}, which is made anew if need be; the log files stay where they are '
            'now.'
        )
        with suppress(OSError, InputError):
            os.makedirs(runner.log_dir, exist_ok=True)
            for path, (content, mode) in self._descriptions.items():
                with files.replacing(path) as file:
                    os.fchmod(file.fileno(), mode)
                    file.write(content)
            if not lock.is_running(Path(runner.work_dir)):
                self._locks.enter_context(lock.locked(Path(runner.work_dir)))
