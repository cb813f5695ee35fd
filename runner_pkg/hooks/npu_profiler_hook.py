"""Profiles a window of steps on an Ascend NPU."""

import os
from pathlib import Path
from typing import Any

from runner_pkg.config.values import whole_number
from runner_pkg.distributed import comm
from runner_pkg.errors import ConfigError
from runner_pkg.files import make_folder, path_argument
from runner_pkg.hooks.base import Hook, RunnerLike, is_training, mark_profiled
from runner_pkg.profiling import npu_output
from runner_pkg.profiling.npu_options import Options, profiler_api, torch_npu
from runner_pkg.profiling.owner import claim, release
from runner_pkg.profiling.window import Window
from runner_pkg.registry import HOOKS


@HOOKS.register_module()
class NPUProfilerHook(Hook):
    """Runs torch_npu's profiler on every rank, and logs a summary. It has not run on an NPU.

    Args:
        begin, end: It records steps `begin` to `end - 1` of this run. The step before is a warm-up.
        result_path: The output folder.
        exit_after_profiling: Ends the run after the window. On mmengine's Runner it raises
            `SystemExit(0)`.
        profiler_level: A name in `torch_npu.profiler.ProfilerLevel`.
        aic_metrics: A name in `AiCMetrics`, such as 'PipeUtilization'. It needs 'Level1' or
            'Level2'.
        record_shapes, profile_memory, with_stack: As in torch's profiler.
        ge_profiling_to_std_out: Sets `GE_PROFILING_TO_STD_OUT=1`.
        use_e2e_profiler: For torch_npu's old API only.
    """

    priority = 'VERY_LOW'
    replayed = False
    timeline_phase = 'profiling'

    def __init__(
        self,
        *,
        begin: int = 0,
        end: int = 1,
        result_path: str = 'cann_profiling',
        exit_after_profiling: bool = True,
        use_e2e_profiler: bool = False,
        ge_profiling_to_std_out: bool = False,
        profiler_level: str = 'Level0',
        aic_metrics: str | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
    ) -> None:
        self.begin = whole_number('begin', begin, least=0)
        self.end = whole_number('end', end, least=0)
        if self.begin >= self.end:
            raise ConfigError(f'end ({end}) must be above begin ({begin}). Raise end.')
        self.window = Window(False, self.end - self.begin, self.begin)
        self.result_path = result_path
        self.exit_after_profiling = exit_after_profiling
        self.use_e2e_profiler = use_e2e_profiler
        self.options = Options(
            profiler_level, aic_metrics, record_shapes, profile_memory, with_stack
        )
        self._api = profiler_api()
        if self._api is not None:
            self.options.check(self._api)
        self._folder = path_argument('result_path', result_path)
        if self._folder.is_absolute():
            make_folder('result_path', self._folder)
        if ge_profiling_to_std_out:
            os.environ['GE_PROFILING_TO_STD_OUT'] = '1'
        self.profiler: Any = None
        # The step before the window, where there is one, takes the profiler's start-up cost.
        self._warmup = min(self.begin, 1) if self._api is not None else 0
        self._first_iter = 0
        self._recorded = 0
        self._older_output: set[Path] = set()

    def before_run(self, runner: RunnerLike) -> None:
        if not is_training(runner):
            return
        if self.window.end > runner.max_iters:
            raise ConfigError(
                f'NPUProfilerHook: end is {self.end}, but the run has {runner.max_iters} steps. '
                'Lower end.'
            )
        self._folder = make_folder('result_path', Path(runner.work_dir, self._folder).absolute())
        if self._api is None and self.options != Options():
            runner.logger.warning(
                'This torch_npu has only torch_npu.npu.profile, which ignores profiler_level, '
                'aic_metrics, record_shapes, profile_memory and with_stack. Upgrade it to use them.'
            )
        if self._api is not None and self.use_e2e_profiler:
            runner.logger.warning(
                'use_e2e_profiler has no effect: torch_npu.profiler always records host and device.'
            )

    def before_train(self, runner: RunnerLike) -> None:
        self._first_iter, self._recorded = runner.iter, 0

    def before_train_iter(self, runner: RunnerLike, batch_idx: int, data_batch: Any = None) -> None:
        if self.window.opens_at(runner.iter - self._first_iter + self._warmup):
            self._start(runner)

    def after_train_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if self.profiler is None:
            return
        done = runner.iter + 1 - self._first_iter
        self._recorded = done - self.begin
        if done == self.window.end:
            runner.logger.info('NPUProfilerHook is parsing the profile, which can take minutes.')
        if self._api is not None:
            self.profiler.step()
        if done >= self.window.end:
            self._stop(runner)
            if self.exit_after_profiling:
                if not hasattr(runner, 'halt'):
                    raise SystemExit(0)
                runner.halt('NPUProfilerHook is done, and exit_after_profiling is set')

    def after_train(self, runner: RunnerLike) -> None:
        self._stop(runner)
        if self._recorded < self.window.times:
            runner.logger.warning(
                f'NPUProfilerHook recorded {self._recorded} of {self.window.times} steps: '
                f'this run ended after {runner.iter - self._first_iter}, and end is {self.end}.'
            )

    def on_exception(self, runner: RunnerLike, exception: BaseException) -> None:
        self._stop(runner)

    def _start(self, runner: RunnerLike) -> None:
        claim(self, lambda: self._stop(runner))
        self._folder = Path(runner.work_dir, self._folder).absolute()
        self._older_output = self._output()
        with self.never_fatal(runner, 'start the profiler'):
            if self._api is None:
                profiler = torch_npu().npu.profile(
                    str(self._folder), use_e2e_profiler=self.use_e2e_profiler
                )
            else:
                profiler = self.options.profiler(
                    self._api, self._folder, _worker(), self._warmup, self.window.times
                )
            profiler.__enter__()
            self.profiler = profiler
            mark_profiled(runner, True)
        if self.profiler is None:
            release(self)

    def _stop(self, runner: RunnerLike) -> None:
        profiler, self.profiler = self.profiler, None
        if profiler is None:
            return
        try:
            with self.never_fatal(runner, 'finish the profile'):
                profiler.__exit__(None, None, None)
                self._report(runner)
        finally:
            release(self)
            mark_profiled(runner, False)

    def _output(self) -> set[Path]:
        pattern = '*' if self._api is None else f'{_worker()}_*_ascend_pt'
        return set(self._folder.glob(pattern))

    def _report(self, runner: RunnerLike) -> None:
        """torch_npu prints its errors and returns None, so only the files show what happened."""
        written = sorted(self._output() - self._older_output)
        if not written:
            runner.logger.warning(
                f'NPUProfilerHook found no new profile in {self._folder}. If torch_npu printed no '
                'error above, check that the job does not itself run under msprof.'
            )
        elif self._api is None:
            runner.logger.info(f'The NPU profile is in {self._folder}. Parse it with msprof.')
        elif summary := npu_output.summarize(written[-1] / 'ASCEND_PROFILER_OUTPUT'):
            runner.logger.info(f'The NPU profile is in {written[-1]}\n{summary}')
        else:
            runner.logger.warning(
                f'{written[-1]} has no {npu_output.STEP_TABLE} or {npu_output.KERNEL_TABLE}. Check '
                'that the model is on the NPU and that msprof is on PATH, then parse the folder '
                'with torch_npu.profiler.profiler.analyse.'
            )


def _worker() -> str:
    return f'rank{comm.rank()}'
