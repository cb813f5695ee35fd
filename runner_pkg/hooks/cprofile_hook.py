"""Python's own profiler over a window of steps."""

import cProfile
import io
import pstats
import sys
from pathlib import Path
from typing import Any

from runner_pkg import files
from runner_pkg.config.values import whole_number
from runner_pkg.distributed import comm
from runner_pkg.errors import ConfigError, suggest
from runner_pkg.hooks.base import Hook, RunnerLike, mark_profiled
from runner_pkg.profiling.window import Window
from runner_pkg.registry import HOOKS

SORT_KEYS = ('tottime', 'cumtime', 'cumulative', 'time', 'ncalls', 'calls')


@HOOKS.register_module()
class CProfileHook(Hook):
    """Runs Python's profiler over a window of steps. It does not see loader workers.

    Args:
        start, profile_times: The steps to skip, and the steps to profile.
        sort_by, row_limit: The order and the length of the table in the log.
        out_dir: Where in the run folder `rankN.prof` goes.
    """

    priority = 'VERY_LOW'
    replayed = False
    timeline_phase = 'profiling'
    host_only = True

    def __init__(
        self,
        start: int = 0,
        profile_times: int = 10,
        sort_by: str = 'tottime',
        row_limit: int = 15,
        out_dir: str | Path = 'profiles',
    ) -> None:
        if sort_by not in SORT_KEYS:
            raise ConfigError(f"there is no sort_by '{sort_by}'.{suggest(sort_by, SORT_KEYS)}")
        self.window = Window(False, profile_times, start)
        self.start, self.profile_times = self.window.start, self.window.times
        self.sort_by, self.row_limit = sort_by, whole_number('row_limit', row_limit)
        self.out_dir = out_dir
        self.path: Path | None = None
        self._profile: cProfile.Profile | None = None
        self._steps = 0
        self._waiting = False

    def before_train(self, runner: RunnerLike) -> None:
        self.window.check_fits('CProfileHook', runner.max_iters)
        self.path = Path(runner.log_dir, self.out_dir, f'rank{comm.rank()}.prof')
        files.check_writable(self.path.parent, 'CProfileHook out_dir')
        self._steps, self._waiting = 0, True
        self._begin_if_due(runner)

    def _begin_if_due(self, runner: RunnerLike) -> None:
        if not self.window.opens_at(self._steps):
            return
        self._waiting = False
        with self.never_fatal(runner, 'start'):
            if sys.getprofile() is not None:
                raise RuntimeError('another Python profiler is running')
            profile = cProfile.Profile()
            profile.enable()
            self._profile = profile
            mark_profiled(runner, True)

    def after_train_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._steps += 1
        if self._steps == self.window.end:
            self.after_train(runner)
        self._begin_if_due(runner)

    def before_val(self, runner: RunnerLike) -> None:
        if self._profile:
            self._profile.disable()

    def after_val(self, runner: RunnerLike) -> None:
        if self._profile:
            self._profile.enable()

    before_test, after_test = before_val, after_val

    def after_train(self, runner: RunnerLike) -> None:
        if self._waiting:
            runner.logger.warning(
                f'CProfileHook recorded nothing: its window (start={self.start}) never ran.'
            )
        profile, self._profile, self._waiting = self._profile, None, False
        if profile is None or self.path is None:
            return
        profile.disable()
        mark_profiled(runner, False)
        with self.never_fatal(runner, 'export'):
            text = io.StringIO()
            stats = pstats.Stats(profile, stream=text)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            stats.dump_stats(self.path)
            stats.strip_dirs().sort_stats(self.sort_by).print_stats(self.row_limit)
            rows = '\n'.join(line for line in text.getvalue().splitlines() if line)
            runner.logger.info(
                f'Python profile of {self._steps - self.start} steps: {self.path}\n{rows}'
            )

    def on_exception(self, runner: RunnerLike, exception: BaseException) -> None:
        self.after_train(runner)
