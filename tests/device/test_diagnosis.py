"""Time is booked where the device spent it, and a failed or a bare device is said to be so."""

import json
import re
import traceback

import pytest
import torch

from runner_pkg.analysis.run import Run
from runner_pkg.analysis.traces.analyze import analyze
from runner_pkg.logs.sinks.base import Sink
from tests import clock, kit
from tests.device.models import Busy
from tests.device.tools import DEVICE, only_sim, work

pytestmark = pytest.mark.usefixtures('device_time')


class Kept(Sink):
    def __init__(self):
        self.records = []

    def write(self, record):
        self.records.append(record)


def busy(work_dir, seconds=0.03, sleep_s=0.0, steps=20, **keys):
    cfg = kit.config(work_dir, model=dict(type=Busy, seconds=seconds), default_hooks={}, **keys)
    cfg['train_dataloader']['dataset'].update(sleep_s=sleep_s, size=400)
    return dict(cfg, train_cfg=dict(max_iters=steps), val_dataloader=None, val_evaluator=None)


def diagnosis(work_dir):
    return json.loads((work_dir / 'diagnosis.json').read_text())


def test_a_wait_that_the_device_hides_is_booked_nowhere(tmp_path):
    """On the host's clock, the loader would take a third of the time and the logger the rest."""
    kit.train(busy(tmp_path / 'warm', 0.0, steps=2))  # a GPU loads each kernel at its first use
    sink = Kept()
    kit.train(busy(tmp_path, 0.06, 0.005, custom_hooks=[dict(type='SinkHook', sink=sink)]))
    found, last = diagnosis(tmp_path), Run.at(tmp_path).ranks[0].series[-1]
    assert found['clock'] == f'{DEVICE} event' and not found['findings']
    assert found['phases']['forward'] > 0.7 * found['train_s'] and 'to_device' in found['phases']
    assert last.steps == 19 and last.data_s < 0.15 * last.step_s
    phases = sink.records[-1].phases_s
    assert phases['forward'] > 0.7 * sum(phases.values())


def test_a_loader_that_starves_the_device_is_named(tmp_path):
    kit.train(busy(tmp_path, 0.002, 0.01))
    assert diagnosis(tmp_path)['findings'][0]['cause'] == 'data_loading'


def test_a_base_models_copy_has_its_own_phase_too(tmp_path):
    kit.train(kit.base_model_config(tmp_path))
    assert Run.at(tmp_path).ranks[0].totals['to_device'] > 0


def test_a_trace_without_kernels_does_not_blame_the_hook_that_waits(tmp_path):
    trace = tmp_path / 'trace.json'
    hook = dict(type='ProfilerHook', by_epoch=False, profile_times=12, json_trace_path=str(trace))
    kit.train(busy(tmp_path, 0.05, steps=13, custom_hooks=[hook]))
    analysis = analyze(trace)
    assert not analysis.findings and 'none of its kernels' in analysis.traces[0].notes[0]


@only_sim
def test_a_device_with_no_events_or_memory_figures_trains_and_the_summary_says_so(tmp_path):
    expected = kit.weights(kit.train(kit.config(tmp_path / 'full')))
    torch.sim.be_bare()
    sink = Kept()
    runner = kit.train(kit.config(tmp_path, custom_hooks=[dict(type='SinkHook', sink=sink)]))
    assert kit.weights(runner) == expected and not any(each.phases_s for each in sink.records)
    assert re.search(
        'Not measured: memory on the sim .*; time on the sim device', kit.log_of(runner)
    )


@only_sim
@pytest.mark.parametrize('stage', ['before_train_iter', 'after_train_iter', 'after_val_iter'])
def test_after_a_device_side_assert_the_error_is_not_our_clocks(tmp_path, stage):
    def trip(runner):
        work(0.001)
        torch.sim.trip()

    cfg = kit.config(tmp_path, default_hooks={}, custom_hooks=[dict(type='EMAHook')])
    with pytest.raises(RuntimeError, match='device-side assert') as caught:
        kit.train(cfg, kit.At(stage, 10, trip, 'LOWEST'))
    shown = ''.join(traceback.format_exception(caught.value))
    assert 'During handling' not in shown and 'device_clock' not in shown
    assert diagnosis(tmp_path)['state'] == 'failed' and 'epoch_1.pth' in kit.checkpoints(tmp_path)


def test_it_says_whether_the_host_or_the_device_is_the_limit_and_what_is_unused(tmp_path):
    kit.train(busy(tmp_path / 'a', 0.06))
    use = diagnosis(tmp_path / 'a')['device']
    assert use['limit'] == 'device' and use['busy'] > 0.85 and not use['waits']
    assert {'mixed precision', 'pinned memory'} <= {*use['unused']}
    assert use['free_mb'] > 0 and use['flops_per_s'] > 0
    cfg = busy(tmp_path / 'b', 0.01, 0.01)
    cfg['optim_wrapper'].update(type='AmpOptimWrapper', dtype='auto')
    kit.train(cfg)
    use = diagnosis(tmp_path / 'b')['device']
    assert use['limit'] == 'host' and 0.08 < use['busy'] < 0.3
    assert 'mixed precision' not in use['unused']


class Waits(Busy):
    """The host and the device each take 30 ms, and could take them together."""

    def __init__(self, how):
        super().__init__(0.03)
        self.how = how

    def forward(self, points):
        scores = super().forward(points)
        if self.how == 'device_sync':
            scores.sum().item()
        elif self.how == 'branch' and scores.sum() > 1e9:
            raise AssertionError
        elif self.how == 'blocking_copy':
            torch.ones(2).to(points.device)
        clock.sleep(0.03)
        return scores


@pytest.mark.parametrize(
    'way, code',
    [('device_sync', '.item()'), ('branch', '> 1e9'), ('blocking_copy', '.to(points.device)')],
)
def test_the_line_of_a_wait_is_named_with_about_the_gain_of_removing_it(tmp_path, way, code):
    cause = way.replace('branch', 'device_sync')
    for how in (way, 'nothing'):
        kit.train(dict(busy(tmp_path / how, steps=30), model=dict(type=Waits, how=how)))
    slow, mended = diagnosis(tmp_path / way), diagnosis(tmp_path / 'nothing')
    (finding,) = [each for each in slow['findings'] if each['cause'] == cause]
    assert code in finding['code'] and code in slow['device']['waits'][0]['code']
    assert finding['speedup'] == pytest.approx(slow['train_s'] / mended['train_s'], rel=0.3)
    assert not mended['device']['waits']


def test_a_batch_that_leaves_the_device_idle(tmp_path):
    cfg = busy(tmp_path, 0.0, steps=400)
    cfg['train_dataloader']['dataset']['noisy'] = False  # the noise would cost as much as the step
    kit.train(cfg)
    finding = diagnosis(tmp_path)['findings'][0]
    assert finding['cfg_options'] == {'train_dataloader.batch_size': 16}
