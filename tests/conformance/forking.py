"""Runs functions in processes that are forked from one import of torch.

They are forked from a server, and not from pytest's process. That one has whatever earlier tests
left in it, and could neither take the simulated device after a backward pass nor be rid of it.
"""

import gc
import importlib
import io
import multiprocessing
import os
import signal
import socket
import sys
import time
from contextlib import suppress

import torch

TIMEOUT_S = 40
# The libraries of requirements.txt. Only the forked runs see them.
LIBRARIES = [folder for folder in [os.environ.get('RUNNER_PKG_LOADERS')] if folder]
# What a run imports on first use. The last two are for mmengine's visualizer.
PRELOADED = (
    'torch._dynamo',
    'torch.distributed.fsdp',
    'matplotlib.figure',
    'matplotlib.backends.backend_agg',
)


class ForkServer:
    """`imports` are modules that all its processes have."""

    def __init__(self, imports=()):
        context = multiprocessing.get_context('spawn')
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, imports))
        self._process.start()
        theirs.close()

    def run(self, calls, output, imports=()):
        """Make each call in a process of its own, all at once, and return the exit statuses.

        What they print goes to the file `output`. The server keeps `imports` for later calls.
        """
        self._connection.send((calls, output, imports))
        statuses = self._connection.recv()
        if None in statuses:
            raise TimeoutError(f'A run took over {TIMEOUT_S} s.\n{output.read_text()}')
        return statuses

    def close(self):
        self._connection.close()
        self._process.kill()
        self._process.join()


def _serve(connection, first_imports):
    multiprocessing.set_start_method('fork', force=True)  # for loader workers too
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith('lo'))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, HF_HUB_OFFLINE='1')
    os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'  # or no forked process could use CUDA
    sys.path += LIBRARIES
    if LIBRARIES:
        _let_torchvision_be_imported()
    gc.disable()  # imports leave little garbage, and looking for it costs seconds
    for name in (*PRELOADED, *first_imports):
        importlib.import_module(name)
    _warm_up_torch()
    while True:
        try:
            calls, output, imports = connection.recv()
        except EOFError:
            return
        for name in imports:
            importlib.import_module(name)
        gc.freeze()  # or each child's collector would copy every page
        connection.send(_fork_and_wait(calls, output))


def _let_torchvision_be_imported():
    """Its operators do not load beside the CPU build of torch. No row calls them."""
    for name in ('nms', 'qnms') if '+cpu' in torch.__version__ else ():
        schema = '(Tensor boxes, Tensor scores, float threshold) -> Tensor'
        torch.library.define(f'torchvision::{name}', schema)


def _warm_up_torch():
    """The first update and the first save set things up. There must be no backward pass here."""
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.zeros(1)
    torch.optim.SGD([weight], lr=0.1).step()
    torch.save(weight, io.BytesIO())


def _fork_and_wait(calls, output):
    processes = [multiprocessing.Process(target=_child, args=(call, output)) for call in calls]
    for process in processes:
        process.start()
    deadline = time.monotonic() + TIMEOUT_S
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    statuses = [process.exitcode for process in processes]
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a hung run, or workers that it left
        process.join()
    return statuses


def _child(call, output):
    os.setsid()
    gc.enable()
    file = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(file, stream.fileno())
        stream.reconfigure(line_buffering=True)
    call()
