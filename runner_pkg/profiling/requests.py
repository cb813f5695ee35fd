"""Asking a running job for a profile, through a file in its work_dir."""

import time
from pathlib import Path
from typing import Any

from runner_pkg.errors import InputError, RunError
from runner_pkg.filesystem import files


def request_path(work_dir: Path) -> Path:
    return work_dir / files.PRIVATE_DIR / 'profile_request.json'


def reply_path(work_dir: Path) -> Path:
    return work_dir / files.PRIVATE_DIR / 'profile_reply.json'


def ask(work_dir: Path, steps: int, options: dict[str, bool]) -> int:
    identity = time.time_ns()
    files.write_json(request_path(work_dir), {'id': identity, 'steps': steps, 'options': options})
    return identity


class Requests:
    """Each rank reads the file for itself, and none removes it."""

    def __init__(self, runner: Any, not_before_ns: int) -> None:
        self._runner = runner
        self._path = request_path(Path(runner.work_dir))
        self._handled = not_before_ns
        self._stamp = 0
        self._hook: Any = None

    def poll(self) -> None:
        if self._hook and self._hook.done:
            self._reply(files=[str(path) for path in self._hook.saved])
            self._runner.unregister_hook(self._hook)
            self._hook = None
        try:
            stamp = self._path.stat().st_mtime_ns
        except OSError:
            return
        runner = self._runner
        if stamp == self._stamp or self._hook or runner.timeline.profilers:
            return
        if runner.message_hub.get_info('loop_stage', 'train') != 'train':
            return
        self._stamp = stamp
        request = files.read_json(self._path) or {}
        if request.get('id', 0) > self._handled and runner.iter < runner.max_iters:
            self._handled = request['id']
            self._start(request)

    def _start(self, request: dict[str, Any]) -> None:
        runner = self._runner
        steps = min(request['steps'], runner.max_iters - runner.iter)
        cfg = {'type': 'runner_pkg.ProfilerHook', 'by_epoch': False, 'profile_times': steps}
        runner.logger.info(f'Profiling the next {steps} steps, as asked.')
        try:
            hook = runner.register_hook(
                {**cfg, 'activity_with_cuda': runner.device.type == 'cuda', **request['options']}
            )
            self._hook = hook
            hook.before_run(runner)
            hook.before_train(runner)
        except (InputError, RunError) as error:
            runner.logger.error(f'The profile that was asked for cannot start: {error}')
            self._reply(error=str(error))
            if self._hook:
                runner.unregister_hook(self._hook)
            self._hook = None

    def _reply(self, **result: Any) -> None:
        if self._runner.rank == 0:
            files.write_json(
                reply_path(Path(self._runner.work_dir)), {'id': self._handled, **result}
            )
