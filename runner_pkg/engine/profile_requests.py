"""Answering `runner-pkg profile`, which leaves a request in the work_dir of a running job."""

import time
from typing import Any

from mmengine.hooks import Hook

from runner_pkg.devices.device import Device
from runner_pkg.distributed import comm
from runner_pkg.engine.context import RunContext
from runner_pkg.engine.dispatch import Dispatcher
from runner_pkg.errors import InputError, RunError
from runner_pkg.filesystem import files
from runner_pkg.profiling.requests import reply_path, request_path
from runner_pkg.registry import HOOKS


class ProfileRequests:
    """Each rank reads the file for itself, and none removes it. Older requests are ignored."""

    def __init__(self, context: RunContext, dispatcher: Dispatcher, device: Device) -> None:
        self._context, self._dispatcher, self._device = context, dispatcher, device
        self._path = request_path(context.folder.work_dir)
        self._handled = time.time_ns()  # a request's id is the time at which it was made
        self._modified_ns = 0
        self._hook: Hook | None = None

    def poll(self, steps_left: int) -> None:
        """Call it between steps."""
        if self._hook and self._hook.done:
            self._reply(files=[str(path) for path in self._hook.saved])
        try:
            modified_ns = self._path.stat().st_mtime_ns
        except OSError:
            return
        if modified_ns == self._modified_ns or self._hook or self._context.timeline.profilers:
            return
        self._modified_ns = modified_ns
        request = files.read_json(self._path) or {}
        if request.get('id', 0) > self._handled and steps_left > 0:
            self._handled = request['id']
            self._start(min(request['steps'], steps_left), request['options'])

    def _start(self, steps: int, options: dict[str, bool]) -> None:
        logger = self._context.logger
        logger.info(f'Profiling the next {steps} steps, as asked.')
        try:
            self._hook = HOOKS.get('ProfilerHook')(
                by_epoch=False,
                profile_times=steps,
                activity_with_cuda=self._device.is_gpu,
                **options,
            )
            self._dispatcher.register(self._hook)
            self._dispatcher.call_one(self._hook, 'before_run')
            self._dispatcher.call_one(self._hook, 'before_train')
        except (InputError, RunError) as error:
            logger.error(f'The profile that was asked for cannot start: {error}')
            self._reply(error=str(error))

    def _reply(self, **result: Any) -> None:
        if comm.rank() == 0:
            reply = {'id': self._handled, **result}
            files.write_json(reply_path(self._context.folder.work_dir), reply)
        if self._hook:
            self._dispatcher.unregister(self._hook)
        self._hook = None
