"""Imported by the fork server of `multiprocessing` alone, which must outlive a job's stop signal.

If it dies, torch takes each of its workers for dead. It still ends with its parent.
"""

import os
import signal

_STOPS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_before = {number: signal.signal(number, signal.SIG_IGN) for number in _STOPS}


def _put_back() -> None:
    while _before:
        signal.signal(*_before.popitem())


os.register_at_fork(after_in_child=_put_back)
