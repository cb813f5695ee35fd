"""The processes that `multiprocessing` starts once, for workers that it does not fork."""

import multiprocessing
import signal
from importlib import import_module
from typing import Any


def start_helpers(context: Any) -> None:
    """Before signals are blocked for new workers. A fork server would pass that mask on to every
    later process, and starting the resource tracker would lift it."""
    default = multiprocessing.get_all_start_methods()[0]
    method = (context or multiprocessing).get_start_method(allow_none=True) or default
    if method == 'fork':
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGUSR1, signal.SIGHUP))
    try:
        import_module('multiprocessing.resource_tracker').ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    if method == 'forkserver':
        server = import_module('multiprocessing.forkserver')
        preloaded = server._forkserver._preload_modules
        server.set_forkserver_preload([*preloaded, 'runner_pkg.fork_server'])
        try:
            server.ensure_running()
        finally:
            server.set_forkserver_preload(preloaded)
