import ctypes
import gc
import json
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from runner_pkg import Runner
from runner_pkg.analysis.run import Run
from runner_pkg.distributed import device as devices
from runner_pkg.profiling import monitor
from runner_pkg.profiling.device_clock import DeviceClock
from runner_pkg.timer import Timeline
from tests import clock, kit

pytestmark = pytest.mark.usefixtures('fake_clock')


def diagnosis(folder):
    return json.loads(Path(folder, 'diagnosis.json').read_text())


def with_costs(cfg, costs):
    """Trains with 1 s for forward, 2 s for backward, and `costs` at those stages."""
    runner = Runner.from_cfg({**cfg, 'watchdog': False})
    runner.model.register_forward_hook(lambda *_: clock.compute(1))
    runner.model[0].weight.register_hook(lambda _: clock.compute(2))
    for stage, step, seconds in costs:
        runner.register_hook(kit.At(stage, step, lambda _, seconds=seconds: clock.sleep(seconds)))
    runner.train()
    return runner


def test_each_second_goes_to_one_phase_and_a_rare_stall_counts_in_full(tmp_path):
    with_costs(kit.config(tmp_path), [('after_train_iter', 8, 200)])
    result = diagnosis(tmp_path)
    measured = {name: seconds for name, seconds in result['phases'].items() if seconds}
    assert measured == {'forward': 15, 'backward': 30, 'validation': 6, 'hook:At': 200}
    assert result['train_s'] == 251 and result['phases']['waiting_for_ranks'] is None
    (finding,) = result['findings']
    assert (finding['cause'], finding['where']) == ('hook', 'At')
    assert finding['speedup'] == pytest.approx(251 / 51)


@pytest.mark.parametrize(
    'stage, step', [('before_train', 0), ('after_train_iter', 0), ('after_train', 15)]
)
def test_what_happens_once_at_either_end_is_no_finding(tmp_path, stage, step):
    with_costs(kit.config(tmp_path), [(stage, step, 200)])
    assert diagnosis(tmp_path)['findings'] == [] and diagnosis(tmp_path)['phases']['hook:At'] == 200


def test_the_saved_timeline_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, 'MAX_SAMPLES', 16)
    cfg = kit.config(tmp_path, train_cfg=dict(max_epochs=40), default_hooks=dict(checkpoint=None))
    with_costs(cfg, [])
    series = Run.at(tmp_path).ranks[0].series
    assert len(series) <= 16 and series[-1][:3] == (200, 199, 199 * 3)


class Waits:
    def __call__(self, point):
        clock.sleep(0.004)
        return point


def computes(point):
    clock.compute(0.004)
    return point


@pytest.mark.parametrize('workers', [0, 1])
@pytest.mark.parametrize(
    'transform, name, kind',
    [(Waits(), 'Waits.__call__', 'waits'), (computes, 'in computes', 'computes')],
)
def test_a_slow_transform_is_named_with_its_file_and_its_kind(
    tmp_path, workers, transform, name, kind
):
    cfg = kit.config(
        tmp_path,
        workers=workers,
        val_dataloader=None,
        val_evaluator=None,
        train_cfg=dict(max_epochs=1),
    )
    cfg['train_dataloader']['dataset'] = kit.Points(200, transform=transform)
    with clock.batches_from_workers_take(4 * 0.004):
        kit.train(cfg)
    finding = next(
        each for each in diagnosis(tmp_path)['findings'] if each['cause'] == 'data_loading'
    )
    assert (
        f'{name} (test_timeline.py:' in finding['where'] and f'which {kind}' in finding['summary']
    )


class SlowBackward(torch.nn.Module):
    def forward(self, values):
        values = values * 1
        if values.requires_grad:
            values.grad_fn.register_hook(lambda *_: clock.sleep(0.03))
        return values


def test_a_layer_is_billed_for_its_backward_and_probes_change_no_weight(tmp_path):
    def model():
        return torch.nn.Sequential(
            kit.net(), torch.nn.Sequential(SlowBackward(), torch.nn.Linear(2, 2))
        )

    probed = kit.train(kit.config(tmp_path / 'a', model=dict(type=model)))
    plain = kit.train(kit.config(tmp_path / 'b', model=dict(type=model), probes=False))
    assert (
        diagnosis(tmp_path / 'a')['modules'][0]['name'] == '1.0'
        and not diagnosis(tmp_path / 'b')['modules']
    )
    assert kit.weights(probed) == kit.weights(plain)


def test_garbage_collection_has_its_own_phase(tmp_path):
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            clock.compute(1)

    def collect(runner):
        Garbage()
        gc.collect()
        clock.compute(0.25)

    kit.train(kit.config(tmp_path), kit.At('after_train_iter', 3, collect))
    phases = diagnosis(tmp_path)['phases']
    assert (phases['garbage_collection'], phases['hook:At']) == (1, 0.25)


def test_a_model_that_calls_backward_itself_gets_one_phase_for_both(tmp_path, costed_operators):
    class Own(kit.Wrapped):
        def train_step(self, data, optim_wrapper):
            losses = self(*data, mode='loss')
            losses['loss'].backward()
            optim_wrapper.step()
            optim_wrapper.zero_grad()
            return losses

    kit.train(kit.base_model_config(tmp_path) | {'model': dict(type=Own)})
    phases = diagnosis(tmp_path)['phases']
    assert phases['forward+backward'] > 0 and phases['forward'] is phases['backward'] is None


class Device:
    """A queue of work that runs behind the host, with events as CUDA has them."""

    def __init__(self):
        self.host = self.busy_until = 0.0
        self.made = 0

    def launch(self, seconds):
        self.busy_until = max(self.busy_until, self.host) + seconds

    def event(self):
        self.made += 1
        return Event(self)


class Event:
    def __init__(self, device):
        self.device = device

    def record(self):
        self.at = max(self.device.busy_until, self.device.host)

    def query(self):
        return self.at <= self.device.host

    def synchronize(self):
        self.device.host = max(self.device.host, self.at)

    def elapsed_time(self, later):
        assert later.query(), 'CUDA refuses to time an event that has not passed'
        return 1000 * (later.at - self.at)


def test_the_device_clock_bills_work_to_who_launched_it_and_reuses_its_events():
    device = Device()
    timeline = Timeline(lambda: device.host)
    device_clock, logger = (
        DeviceClock(devices.Device(torch.device('cpu')), device.event, timeline),
        timeline.phase('hook:Logger'),
    )
    timeline.add_listener(device_clock)
    for _ in range(500):
        timeline.switch(timeline.data_wait)
        device.host += 1
        timeline.switch(timeline.forward)
        device.launch(5)
        timeline.switch(logger)
        device.host = device.busy_until  # reading the loss waits for the device
    timeline.switch(timeline.validation)
    device_clock.read(wait=True)
    assert timeline.totals() == {'data_wait': 500, 'hook:Logger': 2500}
    assert device_clock.totals == {'data_wait': 500, 'forward': 2500, 'hook:Logger': 0}
    assert device.made < 300


def test_a_whole_run_can_be_judged_on_the_device_clock(tmp_path, monkeypatch, costed_operators):
    class Passed(Event):
        def record(self):
            self.at = clock.now()

        def query(self):
            return True

    monkeypatch.setattr(devices.Device, 'event_maker', lambda device: lambda: Passed(Device()))
    runner = kit.train(
        kit.config(tmp_path), kit.At('after_train_iter', None, lambda _: clock.sleep(0.02))
    )
    result = diagnosis(tmp_path)
    assert (
        result['clock'] != 'host' and result['findings'][0]['where'] == 'At' and result['modules']
    )
    assert not runner.timeline.listeners


def test_the_stock_runner_gets_a_diagnosis_that_says_what_it_cannot_see(tmp_path, costed_operators):
    cfg = kit.base_model_config(tmp_path, custom_hooks=[dict(type='runner_pkg.DiagnosisHook')])
    runner = kit.stock_runner(cfg)
    runner.register_hook(kit.At('after_train_iter', None, lambda _: clock.sleep(0.05)))
    runner.train()
    result = diagnosis(tmp_path)
    assert (result['steps'], result['findings'][0]['where']) == (15, 'At')
    assert (
        result['phases']['checkpoint'] > 0 and 'lines in loader workers' in result['not_measured']
    )
    assert 'call_hook' not in vars(runner)


def test_a_signal_during_a_collection_still_raises():
    class Garbage:
        # In C, so that the signal's handler has to wait, as it does for a long collection.
        __del__ = staticmethod(partial(ctypes.PyDLL(None)['raise'], int(signal.SIGUSR2)))

    others, before = gc.callbacks[:], signal.signal(signal.SIGUSR2, signal.default_int_handler)
    gc.collect()
    gc.callbacks.clear()  # hypothesis has one in Python
    try:
        with Timeline(time.perf_counter).watching_garbage(), pytest.raises(KeyboardInterrupt):
            garbage = Garbage()
            garbage.itself = garbage
            del garbage
            gc.collect()
            clock.sleep(0.01)
    finally:
        gc.callbacks[:] = others
        signal.signal(signal.SIGUSR2, before)


def test_a_collection_that_began_before_the_watch_is_left_out():
    timeline = Timeline(time.perf_counter)
    with timeline.watching_garbage():
        gc.callbacks[-1]('stop', {})
        timeline.totals()
        gc.callbacks[-1]('stop', {})
        gc.collect()
    assert timeline.garbage.seconds >= timeline.longest_collection_s > 0


def test_a_late_sample_belongs_to_the_collection_that_held_it_up():
    class Cycle:
        def __del__(self):
            clock.compute(0.3)

    timeline, cycle = Timeline(), Cycle()
    cycle.itself = cycle
    with timeline.watching_garbage():
        del cycle
        gc.collect()
        clock.compute(0.005)  # the handler, on cold caches
        gc.collect(0)
        clock.compute(0.001)
        assert timeline.was_collecting(0.3) and not timeline.was_collecting(0.002)
