"""What needs a module that only Unix has. Without it, a run goes on with less."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import psutil


def _module(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        return None


_fcntl, _resource = _module('fcntl'), _module('resource')


def try_to_lock(descriptor: int, *, shared: bool = False) -> bool:
    """False if another process holds the file. Raises OSError where there are no locks."""
    if _fcntl is None:
        raise OSError('this system has no flock')
    try:
        _fcntl.flock(descriptor, (_fcntl.LOCK_SH if shared else _fcntl.LOCK_EX) | _fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def peak_memory_mb(*, of_children: bool = False) -> float:
    """Of this process, or of the largest of its children that have ended."""
    if _resource is None:
        return 0.0 if of_children else psutil.Process().memory_info().rss / 2**20
    usage = _resource.getrusage(_resource.RUSAGE_CHILDREN if of_children else _resource.RUSAGE_SELF)
    return float(usage.ru_maxrss * (1 if sys.platform == 'darwin' else 1024) / 2**20)


def faults_and_system_s() -> tuple[int, float]:
    """How often this process was given a page of memory, and its time in the kernel."""
    if _resource is None:
        return 0, 0.0
    usage = _resource.getrusage(_resource.RUSAGE_SELF)
    return usage.ru_minflt, usage.ru_stime


@contextmanager
def allowing_open_files(count: int) -> Iterator[None]:
    """At least so many for a while, or as many as the hard limit allows."""
    if _resource is None:
        yield
        return
    soft, hard = _resource.getrlimit(_resource.RLIMIT_NOFILE)
    raised = max(soft, min(count, hard) if hard > 0 else count) if soft > 0 else soft
    _resource.setrlimit(_resource.RLIMIT_NOFILE, (raised, hard))
    try:
        yield
    finally:
        if _resource.getrlimit(_resource.RLIMIT_NOFILE) == (raised, hard):
            _resource.setrlimit(_resource.RLIMIT_NOFILE, (soft, hard))
