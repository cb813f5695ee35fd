"""A watched step gives the bits of one that is not watched."""

import gc
import io
import os
import pdb
import re
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import runner_pkg
from runner_pkg.distributed.device import Device
from runner_pkg.profiling import step_facts
from runner_pkg.profiling.step_probe import StepProbe
from runner_pkg.timer import Timeline
from tests import clock, kit
from tests.profiling import functional_calls


def watched(function):
    """Its result, and the facts of the step that it was."""
    timeline = Timeline()
    probe = StepProbe(timeline, Device(torch.device('cpu')))
    probe.watch_next_step({}, {})
    try:
        timeline.switch(timeline.forward)
        result = function()
        timeline.steps += 1
        timeline.switch(timeline.data_wait)
    finally:
        probe.stop()
    (step,) = probe.watched
    step.settle()
    return result, step_facts.summarise([step], {}, {})[0]


@pytest.mark.skipif(not torch.__version__.startswith('2.13'), reason='each version adds some')
def test_the_sweep_has_every_function_and_every_optional_argument():
    assert functional_calls.NAMES == functional_calls.EVERY_NAME
    for name in functional_calls.NAMES:
        given = {key for _, options in functional_calls.calls_of(name) for key in options}
        assert functional_calls.optional_arguments(name) <= given, name


@pytest.mark.filterwarnings('ignore')
@pytest.mark.slow
def test_each_function_of_torch_gives_the_same_bits_and_gradients():
    def outcome(function, arguments, options):
        torch.manual_seed(0)
        copies = functional_calls.fresh((arguments, options))
        tensors = [t for t in functional_calls.leaves((arguments, options)) if t.requires_grad]
        results = functional_calls.leaves(function(*copies[0], **copies[1]))
        total = sum(result.square().sum() for result in results if result.requires_grad)
        gradients = (
            torch.autograd.grad(total, tensors, allow_unused=True) if torch.is_tensor(total) else ()
        )
        return results, gradients, torch.rand(1)

    for name in functional_calls.NAMES:
        for arguments, options in functional_calls.calls_of(name):
            call = getattr(F, name), arguments, options
            seen, _ = watched(lambda call=call: outcome(*call))
            what = f'{name} with {list(options)}'
            torch.testing.assert_close(
                seen, outcome(*call), rtol=0, atol=0, equal_nan=True, msg=what
            )


def test_it_keeps_no_variable_of_the_loop_alive():
    def loop():
        batch = torch.ones(2)
        watched(batch.sum)
        return weakref.ref(batch)

    gc.disable()
    try:
        assert loop()() is None
    finally:
        gc.enable()


def test_no_mode_is_on_and_the_interpreters_hooks_are_given_back():
    def step():
        modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        return modes, bool(sys.gettrace())

    assert watched(step)[0] == ((0, 0), True)
    assert (sys.gettrace(), sys.getprofile(), sys._getframe().f_trace) == (None, None, None)


def test_products_are_counted_with_and_without_a_graph():
    layer, points = nn.Linear(8, 16).requires_grad_(False), torch.ones(4, 8)
    weight = torch.ones(16, 2, requires_grad=True)
    _, facts = watched(lambda: (layer(points) @ weight).sum().backward())
    flops = {call.op: call.flops for call in facts.calls if call.flops}
    assert flops == {'linear': 2 * 4 * 8 * 16, 'matmul': 2 * 2 * 4 * 16 * 2}


def test_reading_the_graph_sets_off_no_recomputation():
    calls, layer = [], nn.Linear(4, 4)

    def block(points):
        calls.append(1)
        return (layer(points) @ layer.weight).tanh()

    checkpoint = torch.utils.checkpoint.checkpoint
    watched(lambda: checkpoint(block, torch.ones(2, 4), use_reentrant=False).sum().backward())
    assert len(calls) == 2


def test_a_function_that_a_script_has_compiled_is_not_compiled_again(tmp_path, fake_clock):
    graphs, model = [], nn.Linear(4, 2)
    loss_of = torch.compile(lambda x: model(x).mean(), backend=lambda g, _: graphs.append(g) or g)
    with runner_pkg.diagnose(tmp_path) as result:
        for points in DataLoader(torch.ones(80, 4), 4):
            loss_of(points).backward()
            clock.sleep(0.1)
    assert len(graphs) == 1 and 'which are compiled' in result.diagnosis.not_measured[0]


def test_a_tracer_of_the_users_stays_on(tmp_path, fake_clock):
    def tracer(*_):
        return None

    model = nn.Linear(4, 2)
    sys.settrace(tracer)
    try:
        with runner_pkg.diagnose(tmp_path) as result:
            for points in DataLoader(torch.ones(40, 4), 4):
                model(points).mean().backward()
                clock.sleep(0.1)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(None)
    assert 'a debugger or a profiler is on' in result.diagnosis.not_measured[0]


def test_a_step_may_resize_an_array(tmp_path, fake_clock):
    def grown():
        array = np.zeros(3)
        array.resize(4)
        return torch.from_numpy(array).float()

    model = nn.Linear(4, 2)
    with runner_pkg.diagnose(tmp_path) as result:
        for _ in DataLoader(range(8)):
            model(grown()).mean().backward()
            clock.sleep(0.1)
    assert result.diagnosis.steps == 8


def test_a_function_mode_of_the_users_hears_only_of_the_steps_own_calls():
    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.append(function.__name__)
            return function(*args, **(kwargs or {}))

    def step():
        with Noting():
            layer(points).sum().backward()

    names, layer, points = [], nn.Linear(4, 2), torch.ones(2, 4)
    watched(step)
    assert names == ['linear', 'sum', 'backward']


def test_a_process_that_a_step_forks_is_not_traced():
    def fork():
        if not (child := os.fork()):
            os._exit(bool(sys.gettrace() or sys.getprofile()))
        return os.waitpid(child, 0)[1]

    assert watched(fork)[0] == 0


def test_a_debugger_that_starts_in_a_watched_step_stops_in_the_users_code(tmp_path, fake_clock):
    def debug(runner):
        if sys.gettrace():
            pdb.Pdb(stdin=io.StringIO('continue\n'), stdout=shown, nosigint=True).set_trace()
            return

    shown = io.StringIO()
    kit.train(kit.config(tmp_path), kit.At('after_train_iter', None, debug))
    assert re.match(r'> \S+test_no_side_effects.py\(\d+\)debug', shown.getvalue())


def test_the_flops_of_frozen_and_trained_layers_are_torchs():
    def step():
        model(torch.ones(2, 3, 8, 8)).sum().backward()

    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.Linear(6, 9).requires_grad_(False), nn.Linear(9, 2)
    )
    with FlopCounterMode(display=False) as counter:
        step()
    assert watched(step)[1].flops == counter.get_total_flops()
