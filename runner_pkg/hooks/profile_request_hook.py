"""Answering `runner-pkg profile`, which leaves a request in the work_dir of a running job."""

import time
from pathlib import Path
from typing import Any

from runner_pkg import files
from runner_pkg.distributed.device import Device
from runner_pkg.errors import InputError, RunError
from runner_pkg.hooks.base import Hook
from runner_pkg.hooks.profiler_hook import ProfilerHook
from runner_pkg.profiling.requests import reply_path, request_path
from runner_pkg.runner import Runner


class ProfileRequestHook(Hook):
    """Each rank reads the file for itself, and none removes it. Older requests are ignored."""

    replayed = False

    def before_train(self, runner: Runner) -> None:
        self._path = request_path(Path(runner.work_dir))
        self._handled = time.time_ns()  # a request's id is the time at which it was made
        self._modified_ns = 0
        self._profiler: Any = None

    def on_tick(self, runner: Runner) -> None:
        if self._profiler and self._profiler.done:
            self._reply(runner, files=[str(path) for path in self._profiler.saved])
        try:
            modified_ns = self._path.stat().st_mtime_ns
        except OSError:
            return
        if modified_ns == self._modified_ns or self._profiler or runner.timeline.profilers:
            return
        self._modified_ns = modified_ns
        request, steps_left = files.read_json(self._path) or {}, runner.max_iters - runner.iter
        if request.get('id', 0) > self._handled and steps_left > 0:
            self._handled = request['id']
            self._start(runner, min(request['steps'], steps_left), request['options'])

    def _start(self, runner: Runner, steps: int, options: dict[str, Any]) -> None:
        # Batches that workers were asked for before now have no range in the trace.
        loader = runner.train_dataloader
        ahead = getattr(loader, 'num_workers', 0) * (getattr(loader, 'prefetch_factor', 0) or 0)
        start = min(ahead, runner.max_iters - runner.iter - steps)
        runner.logger.info(f'Profiling {steps} steps from step {runner.iter + start}, as asked.')
        try:
            is_gpu = Device(runner.device).is_gpu
            self._profiler = runner.register_hook(
                ProfilerHook(
                    by_epoch=False,
                    start=start,
                    profile_times=steps,
                    activity_with_cuda=is_gpu,
                    **options,
                )
            )
            self._profiler.before_run(runner)  # it joins the run after these two stages
            self._profiler.before_train(runner)
        except (InputError, RunError) as error:
            runner.logger.error(f'The profile that was asked for cannot start: {error}')
            self._reply(runner, error=str(error))

    def _reply(self, runner: Runner, **result: Any) -> None:
        if runner.rank == 0:
            files.write_json(reply_path(Path(runner.work_dir)), {'id': self._handled, **result})
        if self._profiler:
            runner.unregister_hook(self._profiler)
        self._profiler = None
