"""A fake clock, which moves only when a test's own code says that time has passed.

A test asks for the `fake_clock` fixture, and a process of its own calls `install()` or is started
as `python -m tests.clock COMMAND`. Planted code then calls `clock.sleep` or `clock.compute`, and
under `costed_operators()` torch's operators take time too. The sampler's timer rings by this clock,
so the same lines are sampled in every run.
"""

import random
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import dataloader
from torch.utils.flop_counter import flop_registry

# About one core of a CPU. The rate of arithmetic is for float32.
OPERATOR_S, BYTES_PER_S, FLOPS_PER_S = 5e-6, 1e10, 5e10
_SLICES = 32
# Frames that a real signal would not find on top of the stack.
_OUR_FRAMES = (__name__, 'torch._compile', 'torch._dynamo.eval_frame', 'tests.device.sim.queue')

_clock = None
_installed = ExitStack()


class Clock:
    def __init__(self):
        self.now_s = self.cpu_s = 0.0
        self.slowness = 1  # of operators
        self._due_s = {}  # by the timer that is to ring

    def advance_to(self, moment_s, *, busy):
        if busy:
            self.cpu_s += moment_s - self.now_s
        self.now_s = moment_s
        self._ring_timers()

    def ring_in(self, timer, seconds):
        self._due_s[timer] = self.now_s + seconds

    def _ring_timers(self):
        if threading.current_thread() is not threading.main_thread():
            return
        for timer, due_s in list(self._due_s.items()):
            if due_s <= self.now_s:
                del self._due_s[timer]
                if timer.is_open:
                    timer._listener(_interrupted_frame())


def _interrupted_frame():
    frame = sys._getframe()
    while frame.f_globals['__name__'] in _OUR_FRAMES:
        frame = frame.f_back
    return frame


def now():
    if _clock is None:
        return time.perf_counter()
    return _clock.now_s


def sleep(seconds):
    """Wait, as for a disk. With no fake clock, as on a GPU or under Slurm, it really sleeps."""
    if _clock is None:
        time.sleep(seconds)
    else:
        _pass(seconds, busy=False)


def compute(seconds):
    """Keep a core busy."""
    _pass(seconds, busy=True)


def slow_compiler(graph, example_inputs):
    """A `backend` for torch.compile. It is here so that its time is seen as the compiler's."""
    compute(0.5)
    return graph


def _pass(seconds, *, busy):
    """In slices, since signals interrupt a sleep or a Python loop many times."""
    end_s = _clock.now_s + seconds
    for left in reversed(range(_SLICES)):
        _clock.advance_to(end_s - seconds * left / _SLICES, busy=busy)


@contextmanager
def faked():
    """Put a fake clock in every place where the package measures a run."""
    global _clock
    from runner_pkg.cli.harness import observer, runs
    from runner_pkg.cli.trials import timing, tuning
    from runner_pkg.profiling import data_probe, monitor, sampler, tracing, watched_step
    from runner_pkg.profiling.interrupts import Timer
    from runner_pkg.timer import Timeline

    fake, chance = Clock(), random.Random(0)

    def wall_s():
        return fake.now_s

    def cpu_s():
        return fake.cpu_s

    clocks = dict(perf_counter=wall_s, process_time=cpu_s, thread_time=cpu_s, time=time.time)
    replacements = [
        (Timeline.__init__, '__defaults__', (wall_s,)),
        (Timer, 'ring_in', lambda timer, seconds: fake.ring_in(timer, seconds)),
        (Timer, '_look_for_sleep', lambda *_: None),
        (sampler, 'perf_counter', wall_s),
        (sampler, 'awake_s', wall_s),
        (data_probe._worker_sampler, '_random', chance),
        (tracing, 'perf_counter', wall_s),
        (sampler, 'random', SimpleNamespace(Random=lambda: chance)),
        (watched_step, 'perf_counter', wall_s),
        (data_probe, 'perf_counter', wall_s),
        (data_probe, 'thread_time', cpu_s),
        (data_probe, 'queued_s', lambda: 0.0),
        (data_probe, 'faults_and_system_s', lambda: (0, 0.0)),
        (monitor, 'queued_s', lambda: 0.0),
        (monitor, 'faults_and_system_s', lambda: (0, 0.0)),
        (monitor, 'time', SimpleNamespace(**clocks)),
        (timing, 'perf_counter', wall_s),
        (tuning, 'monotonic', wall_s),
        (runs, 'monotonic', wall_s),
        (observer, 'perf_counter', wall_s),
    ]
    with ExitStack() as stack:
        for holder, name, value in replacements:
            stack.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)
        _clock = fake
        try:
            yield
        finally:
            _clock = None


def install(*, operators=False):
    """For the rest of this process. Call it before the Runner is made."""
    _installed.enter_context(faked())
    if operators:
        _installed.enter_context(costed_operators())


class costed_operators(TorchDispatchMode):
    """Each of torch's operators takes a time that follows from its sizes, in backward too."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        # In one piece, since Python handles a signal only once a call into C has returned.
        cost_s = _clock.slowness * _cost_s(operator, args, kwargs, result)
        _clock.advance_to(_clock.now_s + cost_s, busy=True)
        return result


def slowed(factor):
    return patch.object(_clock, 'slowness', factor)


def _cost_s(operator, args, kwargs, result):
    # An operator that works in place may give nothing back.
    leaves = tree_leaves(args if result is None else result)
    written = [leaf for leaf in leaves if torch.is_tensor(leaf)]
    is_sparse = any(torch.is_tensor(leaf) and leaf.is_sparse for leaf in (*args, *written))
    if operator.is_view or is_sparse or not written:
        return OPERATOR_S
    seconds = OPERATOR_S + sum(tensor.nbytes for tensor in written) / BYTES_PER_S
    if count_flops := flop_registry.get(operator.overloadpacket):
        flops = count_flops(*args, **kwargs, out_val=result)
        seconds += flops / FLOPS_PER_S * written[0].element_size() / 4
    return seconds


def batches_from_workers_take(seconds):
    """A worker's clock is its own, so this has the loop wait for its share of each batch."""
    iterator_class = dataloader._MultiProcessingDataLoaderIter
    deliver = iterator_class._process_data

    def deliver_late(iterator, *args):
        sleep(seconds / iterator._num_workers)
        return deliver(iterator, *args)

    return patch.object(iterator_class, '_process_data', deliver_late)


def trials_in_this_process():
    """So that the trials of `tune` are on the fake clock, and use up its budget."""
    from runner_pkg.cli.trials import tuning
    from runner_pkg.cli.trials.processes import Outcome

    def trial(output, function, *arguments):
        return SimpleNamespace(result=lambda timeout_s: Outcome(function(*arguments)))

    return patch.object(tuning, 'Trial', trial)


def join_ranks(model, link_s=0.0):
    """Where DDP waits for gradients, a rank's clock catches up with the slowest, plus `link_s`."""

    def reduce(state, bucket):
        gradients = bucket.buffer().div_(dist.get_world_size())
        dist.all_reduce(gradients)
        slowest = torch.tensor(now(), dtype=torch.float64)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        arrival_s = slowest.item() + link_s
        # DDP queues its own wait just after this, at the end of backward.
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: sleep(max(0.0, arrival_s - now())))
        reduced = torch.futures.Future()
        reduced.set_result(gradients)
        return reduced

    model.register_comm_hook(None, reduce)


if __name__ == '__main__':  # `runner-pkg` on the fake clock
    from runner_pkg.cli import main
    from tests import clock  # the copy of this module that planted code imports

    clock.install(operators=True)
    sys.exit(main(sys.argv[1:]))
