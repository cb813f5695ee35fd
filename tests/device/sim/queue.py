"""The device's queue of work. Results are computed at once, but the clock runs behind the host."""

import threading
import time
import traceback
from pathlib import Path

ASSERT = 'sim error: device-side assert triggered'


class Queue:
    def __init__(self):
        self._lock = threading.RLock()
        self.reset()

    def reset(self):
        self.op_s = 0.0  # what each operator takes
        self.free_at = 0.0
        self.syncs = []  # for each time that the host has waited: why, and where
        self.fails_at = None
        self._deliveries = []

    def add(self, seconds):
        """Returns the time at which the device will have done this, and all before it."""
        self.check()
        self.free_at = max(self.free_at, time.perf_counter()) + seconds
        return self.free_at

    def check(self):
        """Once the device has met an error, every call to it fails."""
        if self.fails_at is not None and time.perf_counter() >= self.fails_at:
            raise RuntimeError(ASSERT)

    def deliver_later(self, deliver):
        """It is called only once the host has seen the queue pass this point."""
        self._deliveries.append((self.add(self.op_s), deliver))

    def has_passed(self, moment):
        self.check()
        if time.perf_counter() < moment:
            return False
        with self._lock:
            while self._deliveries and self._deliveries[0][0] <= moment:
                self._deliveries.pop(0)[1]()
        return True

    def wait(self, reason, until=None):
        frames = [each for each in traceback.extract_stack() if '/runner_pkg/' in each.filename]
        where = f'{Path(frames[-1].filename).name}:{frames[-1].name}' if frames else ''
        if threading.current_thread().name != 'checkpoint writer':  # which holds up no step
            self.syncs.append(f'{reason} in {where}')
        moment = self.free_at if until is None else until
        while not self.has_passed(moment):
            time.sleep(max(0.0, moment - time.perf_counter()))


queue = Queue()


class Event:
    def __init__(self, enable_timing=False):
        self._moment = 0.0

    def record(self, stream=None):
        self._moment = queue.add(0.0)

    def query(self):
        return queue.has_passed(self._moment)

    def synchronize(self):
        queue.wait('Event.synchronize', self._moment)

    def elapsed_time(self, later):
        if not (self.query() and later.query()):
            raise RuntimeError('sim error: device not ready')
        return (later._moment - self._moment) * 1000
