"""Writing checkpoints in the background, from a true copy of the state."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from time import thread_time
from typing import Any

import torch

from runner_pkg import files
from runner_pkg.distributed.transfer import Download, host_buffer, is_dense
from runner_pkg.errors import CheckpointError
from runner_pkg.timer import Timeline

THREAD_NAME = 'checkpoint writer'
_POOLED_BYTES = 1 << 16


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and is_dense(tensor) and tensor.numel() > 0


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


class Buffers:
    """A `copy` for `Flattener`. Large buffers serve every save: new memory is slow to fill."""

    def __init__(self) -> None:
        self._free: defaultdict[Any, list[torch.Tensor]] = defaultdict(list)
        self._used: list[tuple[Any, torch.Tensor]] = []
        self._copies: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}
        self._download = Download()

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach()
        if not _is_plain(tensor):
            return self._download.copy(tensor)
        identity = (tensor.device, tensor.data_ptr(), _layout(tensor))  # tied weights stay one
        if identity not in self._copies:
            into = self._buffer(tensor) if tensor.nbytes >= _POOLED_BYTES else None
            self._copies[identity] = (tensor, self._download.copy(tensor, into))
        return self._copies[identity][1]

    def _buffer(self, like: torch.Tensor) -> torch.Tensor:
        free = self._free[_layout(like)]
        buffer = free.pop() if free else host_buffer(like)
        self._used.append((_layout(like), buffer))
        return buffer

    def reserve(self, tensors: Iterable[torch.Tensor]) -> None:
        self.recycle()
        for like in {each.data_ptr(): each for each in tensors if _is_plain(each)}.values():
            if like.nbytes >= _POOLED_BYTES:
                self._buffer(like)
        self.recycle()

    def close(self) -> Download:
        """Once all is copied. The device may not have got there yet: wait on the result."""
        download, self._download = self._download, Download()
        download.close()
        self._copies.clear()
        return download

    def recycle(self) -> None:
        for layout, buffer in self._used:
            self._free[layout].append(buffer)
        self._used.clear()


def write_checkpoint(content: object, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path, durable=True) as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as a RuntimeError, with the system's reason behind it.
        cause = error if isinstance(error, OSError) else error.__context__
        reason = cause.strerror if isinstance(cause, OSError) and cause.strerror else error
        raise CheckpointError(
            f'Could not write {path}: {reason}. Earlier checkpoints are untouched.'
        ) from error


class Writer:
    """Runs jobs in order, off the training thread. After a failure it drops those still queued."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._pool = ThreadPoolExecutor(1, THREAD_NAME)
        self._last: Future[None] | None = None

    @property
    def is_idle(self) -> bool:
        return self._last is None or self._last.done()

    def submit(self, job: Callable[[], None]) -> None:
        self._last = self._pool.submit(self._run, job, self._last)

    def _run(self, job: Callable[[], None], earlier: Future[None] | None) -> None:
        if earlier:
            earlier.result()  # so that a failure is passed on to the last job
        began_s = thread_time()
        job()
        self._timeline.writer_cpu_s += thread_time() - began_s

    def wait(self) -> None:
        """Wait for every job, and raise the error of one that failed."""
        if self._last is None:
            return
        self._last.exception()  # Ctrl-C may end this wait, and must leave the writer usable
        # An idle thread would hold up the watchdog, which joins it, and be dead in a fork.
        self._pool.shutdown()
        self._pool = ThreadPoolExecutor(1, THREAD_NAME)
        last, self._last = self._last, None
        last.result()

    def check(self) -> None:
        """Raise the error of a job that has failed, without waiting for one that runs."""
        if self._last and self._last.done():
            self.wait()
