"""The same controls for the simulated device and for a GPU."""

import os
import threading
import warnings
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import pytest
import torch

DEVICE = os.environ.get('RUNNER_PKG_TEST_DEVICE', 'cpu')
only_sim = pytest.mark.skipif(DEVICE != 'sim', reason='it needs the controls of the simulation')
only_cuda = pytest.mark.skipif(DEVICE != 'cuda', reason='only a GPU can settle it')
# What a config needs so that a process of its own has the device too.
SETTINGS = dict(
    device=DEVICE,
    custom_imports=dict(
        imports=['runner_pkg.examples', *(['tests.device.sim'] if DEVICE == 'sim' else [])]
    ),
)


@cache
def _cycles_per_s():
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):  # the first warms the clock up
        began.record()
        torch.cuda._sleep(10**8)
        ended.record()
        ended.synchronize()
    return 10**8 / (began.elapsed_time(ended) / 1000)


def work(seconds):
    """Queue a kernel that takes this long."""
    if hasattr(torch, 'sim'):
        torch.sim.work(seconds)
    else:
        torch.cuda._sleep(int(seconds * _cycles_per_s()))


@contextmanager
def counting_syncs():
    """Gives a list that grows with each wait of the host for the device."""
    if DEVICE == 'sim':
        with torch.sim.counting_syncs() as syncs:
            yield syncs
        return
    _cycles_per_s()
    syncs = []

    def counted(wait):
        def count_and_wait(*args):
            if threading.current_thread().name.startswith('checkpoint writer'):  # holds up no step
                wait(*args)
                return
            syncs.append(wait.__qualname__)
            torch.cuda.set_sync_debug_mode('default')
            wait(*args)
            torch.cuda.set_sync_debug_mode('warn')

        return count_and_wait

    def note(message, category, filename, lineno, *_):
        if 'called a synchronizing' in str(message):
            syncs.append(f'{filename}:{lineno}')

    with (
        warnings.catch_warnings(),
        patch.object(torch.cuda.Event, 'synchronize', counted(torch.cuda.Event.synchronize)),
        patch.object(torch.cuda, 'synchronize', counted(torch.cuda.synchronize)),
    ):
        warnings.simplefilter('always')
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode('warn')
        try:
            yield syncs
        finally:
            torch.cuda.set_sync_debug_mode('default')
