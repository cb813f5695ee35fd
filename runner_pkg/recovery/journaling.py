"""Getting each step's loss and batch into the journal, with no wait for the device."""

import ctypes
import math
import time
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from runner_pkg.distributed.transfer import Download

READ_EVERY_S = 0.2
_PATIENCE_S = 5.0
_SAMPLE_BYTES = 256
_Sample = ctypes.c_char * _SAMPLE_BYTES


def digest_of_start(batch: Any) -> int:
    """A checksum of the start of the batch's first tensor, or 0 if that is not on the host."""
    for _ in range(4):  # levels of nesting
        if type(batch) is torch.Tensor:
            is_dense = batch.layout is torch.strided and not batch.is_nested
            if not (batch.is_cpu and is_dense and batch.is_contiguous()):
                return 0
            if (size := batch.nbytes) >= _SAMPLE_BYTES:
                return zlib.crc32(_Sample.from_address(batch.data_ptr()))
            return zlib.crc32(ctypes.string_at(batch.data_ptr(), size)) if size else 0
        if isinstance(batch, (list, tuple)):
            batch = batch[0] if batch else None
        elif isinstance(batch, Mapping):
            batch = next(iter(batch.values()), None)
    return 0


class DeviceReader:
    """Hands each loss to `deliver`, with its step and batch, once it has come to the host.

    It works between steps, in the training thread. Another thread would use another stream, and
    would break a graph that a step captures.
    """

    def __init__(self, deliver: Callable[[int, float, int], None]) -> None:
        self._deliver = deliver
        self._waiting: list[tuple[int, Any, int]] = []
        self._on_the_way: deque[tuple[Download, list[tuple[int, Any, int]]]] = deque()
        self._send_at = 0.0

    def add(self, step: int, loss: Any, batch: int, now: float) -> None:
        # A CUDA graph writes the next loss over this one.
        self._waiting.append(
            (step, loss.detach().clone() if torch.is_tensor(loss) else loss, batch)
        )
        if now >= self._send_at:
            self._send_at = now + READ_EVERY_S
            self._send()
        self._take_arrivals()

    def close(self) -> None:
        """A device that has failed or hangs must not hold up the report of that."""
        deadline = time.monotonic() + _PATIENCE_S
        with suppress(RuntimeError):
            self._send()
            while not self._on_the_way[-1][0].is_done and time.monotonic() < deadline:
                time.sleep(0.005)
            self._take_arrivals()

    def _send(self) -> None:
        rows, self._waiting, download = self._waiting, [], Download()
        losses = download.copy_all([loss for _, loss, _ in rows])
        download.close()
        sent = [(step, loss, batch) for (step, _, batch), loss in zip(rows, losses, strict=True)]
        self._on_the_way.append((download, sent))

    def _take_arrivals(self) -> None:
        while self._on_the_way and self._on_the_way[0][0].is_done:
            for step, loss, batch in self._on_the_way.popleft()[1]:
                self._deliver(step, as_number(loss), batch)


def as_number(loss: Any) -> float:
    """NaN if it is no single number."""
    try:
        if isinstance(loss, torch.Tensor):  # a profile would show `item` as a sync
            loss = loss.item() if loss.ndim else loss.tolist()
        return float(loss)
    except (TypeError, ValueError, RuntimeError):
        return math.nan
