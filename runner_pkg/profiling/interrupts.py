"""A timer that has the main thread run a listener, and interrupts none of its system calls.

A signal on the wall clock would make a `poll`, or a `stat` on a network disk, fail. So the signal
is on the thread's CPU clock, which stands still while the thread waits. A second thread notices
those waits, and has Python call the handler once they end, with no signal at all.

`setitimer` and SIGALRM may be the user's, so this is one of Linux's own timers. Its signal is
ignored by default, and a forked process does not inherit it.
"""

import _thread
import ctypes
import os
import platform
import random
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter, thread_time
from types import FrameType

from runner_pkg.profiling.stacks import Path, path_of

_TO_ONE_THREAD = 4
ALL_CPU_TIME, USER_TIME = -2, -3  # the clocks of the calling thread
_Listener = Callable[[FrameType], None]
_listeners: list[_Listener] = []


class _Event(ctypes.Structure):
    _fields_ = (
        ('value', ctypes.c_void_p),
        ('signal', ctypes.c_int),
        ('notify', ctypes.c_int),
        ('thread', ctypes.c_int),
        ('padding', ctypes.c_int * 12),
    )


def _library() -> ctypes.PyDLL | None:
    if sys.platform != 'linux':
        return None
    os.register_at_fork(after_in_child=_listeners.clear)
    own = ctypes.PyDLL(None)
    return own if hasattr(own, 'timer_create') else ctypes.PyDLL('librt.so.1')


def _safe_clock() -> int:
    """Newer kernels signal only on the way back to user code. On the others, time in the kernel
    must not count, or the signal could come just as a call begins to wait."""
    version = tuple(map(int, re.findall(r'\d+', platform.release())[:2]))
    defers = version >= (5, 19) and platform.machine() in ('x86_64', 'aarch64')
    return ALL_CPU_TIME if defers else USER_TIME


_libc, CLOCK = _library(), _safe_clock()


def queued_s() -> float:
    """How long this thread has been ready to run but kept off a core. Linux alone says."""
    try:
        with open('/proc/thread-self/schedstat', 'rb', buffering=0) as file:
            return int((file.read() or b'0 0').split()[1]) / 1e9
    except OSError as error:
        if error.errno is None:  # a TimeoutError from a signal's handler, for one
            raise
        return 0.0


def awake_s() -> float:
    """A clock that stands still while this thread sleeps."""
    return thread_time() + queued_s()


def has_wakeup_fd() -> bool:
    """Python then writes each signal to it, as for asyncio, and ours would crowd out the user's."""
    if (descriptor := signal.set_wakeup_fd(-1)) != -1:
        signal.set_wakeup_fd(descriptor)
    return descriptor != -1


def _is_asleep(stat: bytes) -> bool:
    return stat.rpartition(b') ')[2][:1] in (b'S', b'D')


def _on_signal(number: int, frame: FrameType | None) -> None:
    for listener in tuple(_listeners):
        if frame is not None:
            listener(frame)


class Timer:
    """`listener` gets the interrupted frame. It is also called when another `Timer` is due.

    `sleeps` has the moments, about `look_every_s` apart, at which the thread was found asleep,
    and `slept_at` is where it first was.
    """

    def __init__(self, listener: _Listener) -> None:
        self.sleeps: list[float] = []
        self.slept_at = path_of(None)
        self.look_every_s = 0.01
        self._listener = listener
        self._id = ctypes.c_void_p()
        self._times = (ctypes.c_long * 4)()  # the period, which stays 0, and the delay
        self._closed = threading.Lock()

    @property
    def is_open(self) -> bool:
        return self._listener in _listeners

    def open(self) -> bool:
        """False off Linux, off the main thread, and if the signal is someone else's."""
        if _libc is None or threading.current_thread() is not threading.main_thread():
            return False
        if signal.getsignal(signal.SIGURG) not in (signal.SIG_DFL, _on_signal) or has_wakeup_fd():
            return False
        event = _Event(None, signal.SIGURG, _TO_ONE_THREAD, threading.get_native_id())
        if _libc.timer_create(CLOCK, ctypes.byref(event), ctypes.byref(self._id)):
            return False
        signal.signal(signal.SIGURG, _on_signal)
        _listeners.append(self._listener)
        self._closed = threading.Lock()
        self._closed.acquire()
        with suppress(RuntimeError):  # no more threads are allowed
            # `Thread.start` would wait for it, and a Runner opens several timers.
            _thread.start_new_thread(
                self._look_for_sleep,
                (event.thread, time.pthread_getcpuclockid(threading.get_ident()), self._closed),
            )
        return True

    def _look_for_sleep(self, thread: int, cpu_clock: int, closed: _thread.LockType) -> None:
        chance, main = random.Random(), threading.main_thread().ident or 0
        with suppress(OSError), open(f'/proc/self/task/{thread}/stat', 'rb', buffering=0) as file:
            while True:
                began, cpu_s, first = perf_counter(), time.clock_gettime(cpu_clock), self.sleeps[:1]
                # A long sleep is looked at ever more rarely.
                mean_s = max(self.look_every_s, min(1.0, (began - first[0]) / 8) if first else 0)
                pause_s = chance.expovariate(1 / mean_s)
                if closed.acquire(timeout=pause_s):
                    return
                late_s = perf_counter() - began - pause_s
                idle_s = pause_s + late_s - (time.clock_gettime(cpu_clock) - cpu_s)
                # It has slept with the interpreter lock, and has given that up just after.
                has_just_slept = idle_s > late_s > sys.getswitchinterval()
                place = self.slept_at if self.sleeps else path_of(sys._current_frames().get(main))
                # The read lets go of that lock, which wakes a thread that only waits for it.
                if has_just_slept or _is_asleep(os.pread(file.fileno(), 64, 0)):
                    self._note_sleep(began + pause_s, place, closed)

    def _note_sleep(self, moment: float, place: Path, closed: _thread.LockType) -> None:
        is_ours = signal.getsignal(signal.SIGURG) is _on_signal
        is_debugged = 'bdb' in place.modules  # it would step into the handler
        if is_ours and self._closed is closed and self.is_open and not is_debugged:
            self.slept_at = place
            self.sleeps.append(moment)
            if len(self.sleeps) == 1:
                _thread.interrupt_main(signal.SIGURG)

    def ring_in(self, seconds: float) -> None:
        """Of CPU time. Call it right after `open`, or from the listener: the signal is then known
        to be ours."""
        if _libc and self.is_open:
            self._times[2:] = [*divmod(max(1, int(seconds * 1e9)), 10**9)]
            _libc.timer_settime(self._id, 0, self._times, None)

    def close(self) -> None:
        if _libc and self.is_open:
            _listeners.remove(self._listener)
            _libc.timer_delete(self._id)
            self._closed.release()
            self.sleeps.clear()
            if not _listeners and signal.getsignal(signal.SIGURG) is _on_signal:
                signal.signal(signal.SIGURG, signal.SIG_DFL)
