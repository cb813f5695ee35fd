"""The sampler on the real timer. Other tests ring it by the fake clock."""

import ctypes
import os
import select
import signal
import socket
import threading
import time

import pytest

from runner_pkg.profiling import interrupts
from runner_pkg.profiling.sampler import Sampler


@pytest.fixture(params=[interrupts.ALL_CPU_TIME, interrupts.USER_TIME], autouse=True)
def each_clock(request, monkeypatch):
    if request.param not in (interrupts.USER_TIME, interrupts.CLOCK):
        pytest.skip('this kernel may signal inside a call')
    monkeypatch.setattr(interrupts, 'CLOCK', request.param)


def sleeps():
    time.sleep(0.01)


def sleeps_with_the_lock():
    ctypes.PyDLL(None).usleep(30_000)


def computes():
    return sum(number * number for number in range(20_000))


def waits_for_a_file():
    reader, writer = os.pipe()
    threading.Timer(0.01, os.close, [writer]).start()
    os.read(reader, 1)
    os.close(reader)


@pytest.mark.parametrize(
    'work, code',
    [
        (sleeps, 'time.sleep'),
        (computes, 'sum('),
        (waits_for_a_file, 'os.read'),
        (sleeps_with_the_lock, 'usleep'),
    ],
)
def test_a_line_is_sampled_and_the_signals_handler_is_put_back(work, code):
    def is_sampled():
        return any(code in s.site.frames[-1].code for s in sampler.stacks(100) if s.site.frames)

    sampler, deadline = Sampler(lambda seconds: 'forward'), time.monotonic() + 60
    with sampler:
        while not is_sampled():
            assert time.monotonic() < deadline, 'no sample came'
            work()
    assert signal.getsignal(signal.SIGURG) == signal.SIG_DFL


def test_it_interrupts_no_system_call():
    poll, results = ctypes.CDLL(None).poll, set()
    sampler = Sampler(lambda seconds: 'forward')
    sampler.gap_s = 0.001
    with sampler:
        for _ in range(100):
            computes()
            results.add(poll(None, 0, 2))
    assert results == {0} and sampler.counts


def test_it_stays_out_of_a_wakeup_fd():
    sampler, (reader, writer) = Sampler(lambda seconds: 'forward'), socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        try:
            with sampler:
                time.sleep(0.05)
        finally:
            assert signal.set_wakeup_fd(-1) == writer.fileno()
        assert not select.select([reader], [], [], 0)[0]


def test_an_error_of_a_signals_handler_passes_through(monkeypatch):
    def times_out(*args, **kwargs):
        raise TimeoutError

    monkeypatch.setattr(interrupts, 'open', times_out, raising=False)
    with pytest.raises(TimeoutError):
        interrupts.awake_s()
