"""Streams of work. Results are computed at once, but the clock runs behind the host."""

import threading
import traceback
from pathlib import Path

from tests import clock

ASSERT = 'sim error: device-side assert triggered'
DEVICES = 2


class Context:
    """What all streams share, as they do in one process on CUDA."""

    def reset(self):
        self.op_s = 0.0  # what each operator takes
        self.syncs = []  # for each time that the host has waited: why, and where
        self.fails_at = None
        self.capturing = None  # while a graph is captured: what has broken it
        self.events = 0  # that were recorded

    @property
    def has_failed(self):
        return self.fails_at is not None and clock.now() >= self.fails_at

    def check(self):
        """Once a device has met an error, every call to it fails. Backward's go on, since torch
        can abort when a back end in Python raises in that thread."""
        if self.has_failed and not _is_in_backward():
            raise RuntimeError(ASSERT)

    def not_in_a_capture(self, what):
        """In whichever thread."""
        if self.capturing is not None:
            self.capturing.add(f'{what} in {threading.current_thread().name}')


context = Context()


class Stream:
    def __init__(self, device=None):
        self.device, self._lock = index_of(device), threading.RLock()
        self.reset()

    def reset(self):
        self.free_at, self._deliveries = 0.0, []

    def add(self, seconds):
        """Returns the time at which the stream will have done this, and all before it."""
        context.check()
        self.free_at = max(self.free_at, clock.now()) + seconds
        return self.free_at

    def wait_stream(self, other):
        self.free_at = max(self.free_at, other.free_at)

    def deliver_later(self, deliver):
        """It is called only once the host has seen the stream pass this point."""
        self._deliveries.append((self.add(context.op_s), deliver))

    def has_passed(self, moment):
        context.check()
        if clock.now() < moment:
            return False
        with self._lock:
            while self._deliveries and self._deliveries[0][0] <= moment:
                self._deliveries.pop(0)[1]()
        return True

    def wait(self, reason, until=None):
        context.not_in_a_capture(reason)
        frames = [each for each in traceback.extract_stack() if '/runner_pkg/' in each.filename]
        where = f'{Path(frames[-1].filename).name}:{frames[-1].name}' if frames else ''
        if not threading.current_thread().name.startswith('checkpoint writer'):  # holds up no step
            context.syncs.append(f'{reason} in {where}')
        moment = self.free_at if until is None else until
        while not self.has_passed(moment):
            clock.sleep(max(0.0, moment - clock.now()))


class _Current(threading.local):
    """A new thread begins on device 0, and on each device's default stream."""

    def __init__(self):
        self.device, self.streams = 0, {}


_of_threads = _Current()
_of_main = vars(_of_threads)


def current():
    """Autograd's own thread works where the forward pass did."""
    return _of_main if _is_in_backward() else vars(_of_threads)


def _is_in_backward():
    return isinstance(threading.current_thread(), threading._DummyThread)


def index_of(device):
    index = getattr(device, 'index', device)
    return current()['device'] if index is None else index


default_streams = [Stream(index) for index in range(DEVICES)]


def stream_of(device=None):
    index = index_of(device)
    return current()['streams'].get(index) or default_streams[index]


class Event:
    def __init__(self, enable_timing=False):
        self._stream, self._moment = default_streams[0], 0.0

    def record(self, stream=None):
        context.not_in_a_capture('Event.record')
        context.events += 1
        self._stream = stream if isinstance(stream, Stream) else stream_of()
        self._moment = self._stream.add(0.0)

    def query(self):
        context.not_in_a_capture('Event.query')
        return self._stream.has_passed(self._moment)

    def synchronize(self):
        self._stream.wait('Event.synchronize', self._moment)

    def elapsed_time(self, later):
        if not (self.query() and later.query()):
            raise RuntimeError('sim error: device not ready')
        return (later._moment - self._moment) * 1000
