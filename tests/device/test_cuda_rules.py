"""What CUDA forbids or does in its own way, and the runner must allow for."""

import gc
import json
import time

import pytest
import torch
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import runner_pkg
from runner_pkg.loops.plain_step import PlainStep
from tests import kit
from tests.device.models import deep
from tests.device.tools import only_sim, work

pytestmark = only_sim
SGD = dict(type='SGD', lr=0.1, weight_decay=0.1)
ALONE = dict(val_dataloader=None, val_evaluator=None)


class InGraphMemory(torch.autograd.Function):
    """A CUDA graph writes each gradient to the same place."""

    @staticmethod
    def forward(ctx, weight, memory):
        ctx.memory = memory
        return weight.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.memory.copy_(gradient).detach(), None


@pytest.mark.parametrize('how', ['accumulative_counts', 'micro_batch_size'])
def test_gradients_add_up_under_graphs_and_an_unused_weight_stays(tmp_path, monkeypatch, how):
    def graphed(model=None, **options):
        memory = torch.zeros_like(model.weight)
        return lambda x: nn.functional.linear(x, InGraphMemory.apply(model.weight, memory))

    def weights(compiled):
        torch.manual_seed(0)
        model = nn.Linear(4, 2)
        model.forward = lambda x: nn.functional.linear(x, model.weight)
        cfg = kit.config(tmp_path, model=model, compile=compiled, optim_wrapper=dict(optimizer=SGD))
        (cfg if how == 'micro_batch_size' else cfg['optim_wrapper'])[how] = 2
        return kit.weights(kit.train(cfg, **ALONE))

    monkeypatch.setattr(torch, 'compile', graphed)
    assert weights(dict(mode='reduce-overhead')) == weights(False)


class SpareBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.spare = deep(), deep()

    def forward(self, points):
        self.spare(points)
        return self.main(points)


def test_a_watched_step_takes_no_more_memory(tmp_path, device_time):
    def peak(probes):
        gc.collect()
        torch.sim.reset()
        before = torch.sim.memory_allocated()
        cfg = kit.config(tmp_path, model=dict(type=SpareBranch), probes=probes, **ALONE)
        cfg['train_dataloader'] = dict(dataset=dict(type=kit.Points, size=64), batch_size=64)
        kit.train(cfg, train_cfg=dict(max_iters=6), default_hooks=dict(checkpoint=None))
        return torch.sim.max_memory_allocated() - before

    assert peak(False) == peak(True)
    assert json.loads((tmp_path / 'diagnosis.json').read_text())['modules']


@pytest.mark.parametrize('stage', ['after_train_iter', 'after_val_iter'])
def test_no_pinned_memory_is_freed_after_a_fault(tmp_path, stage):
    def fail_soon(runner):
        work(0.05)
        torch.sim.trip()
        time.sleep(0.06)

    cfg = kit.config(tmp_path, default_hooks={})
    with pytest.raises(RuntimeError, match='device-side assert'):
        kit.train(cfg, kit.At(stage, 10, fail_soon, 'LOWEST'))
    gc.collect()
    assert not torch.sim.aborts and (tmp_path / 'failure.json').exists()


def test_pinned_memory_is_let_go_while_the_device_works(tmp_path):
    from runner_pkg.distributed import pinned

    counts = []
    count = kit.At('after_train_iter', None, lambda _: counts.append(len(pinned._held.tensors)))
    kit.train(kit.config(tmp_path, default_hooks={}, train_cfg=dict(max_iters=150), **ALONE), count)
    assert max(counts) < counts[0] + 150


class HiddenDropout(nn.LSTM):
    def __init__(self):
        super().__init__(4, 2, num_layers=2, dropout=0.5)

    def forward(self, points):
        kept = torch.sim.recurrent_dropout(points) if self.training else points
        return kept @ self.weight_ih_l0[:2].T


def test_a_recurrent_layer_with_dropout_resumes_exactly_when_deterministic(tmp_path):
    keys = dict(model=dict(type=HiddenDropout), randomness=dict(seed=0, deterministic=True))
    whole = kit.weights(kit.train(kit.config(tmp_path / 'whole', **keys)))
    with pytest.raises(kit.Crash):
        kit.train(kit.config(tmp_path, **keys), kit.crash_at(7))
    assert kit.weights(kit.train(kit.config(tmp_path, **keys), resume=True)) == whole


def test_a_side_pass_does_not_reseed_that_dropout(tmp_path):
    cfg = kit.config(tmp_path, model=dict(type=HiddenDropout), noisy=False)
    looking = kit.At('after_train_iter', 7, lambda runner: runner.val())
    assert kit.weights(kit.train(cfg, looking)) == kit.weights(kit.train(cfg))


@pytest.mark.parametrize('captured', [1, 2, 3])
def test_a_step_may_capture_a_graph(tmp_path, captured):
    class Capturing(PlainStep):
        def train(self, batch):
            if self.timeline.steps != captured:
                return super().train(batch)
            points, labels = self.on_device(batch)
            with torch.sim.capture():
                loss = self.loss(self.model(points), labels)
                self.update(loss)
                time.sleep(0.45)  # for any other thread of ours
            return {'loss': loss}

    cfg = kit.config(
        tmp_path, custom_step=dict(type=Capturing), model=dict(type=kit.net, width=8192)
    )
    assert kit.train(cfg, train_cfg=dict(max_iters=5), default_hooks={}, **ALONE).iter == 5


def test_a_batch_of_many_tensors_takes_few_events(tmp_path):
    class Stacking(BaseModel):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def forward(self, inputs, data_samples, mode):
            return dict(loss=self.layer(torch.stack(inputs)).mean())

    rows = [dict(inputs=torch.ones(4), data_samples=BaseDataElement(y=torch.ones(1)))] * 100
    cfg, counts = kit.base_model_config(tmp_path, probes=False, default_hooks={}), []
    cfg.update(model=Stacking(), train_cfg=dict(max_iters=4), val_cfg=None, **ALONE)
    cfg['train_dataloader'] = dict(
        dataset=rows, batch_size=100, sampler=dict(type='DefaultSampler')
    )
    kit.train(
        cfg, kit.At('before_train_iter', None, lambda _: counts.append(torch.sim.events_recorded))
    )
    assert counts[3] - counts[2] < 25


def test_an_accumulated_update_scales_all_gradients_with_one_kernel(tmp_path):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            names.append(operator.overloadpacket.__name__)
            return operator(*args, **(kwargs or {}))

    names, model = [], nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))
    wrapper = dict(optimizer=dict(type='SGD', lr=0.1), accumulative_counts=2)
    cfg = kit.config(tmp_path, model=model, optim_wrapper=wrapper, probes=False, **ALONE)
    with Counting():
        kit.train(cfg, train_cfg=dict(max_iters=2), default_hooks=dict(checkpoint=None))
    assert names.count('_foreach_mul_') == 1 and names.count('mul_') < 5


def test_a_script_is_timed_on_its_models_device(tmp_path, device_time):
    model = nn.Linear(4, 2).to('sim:1')
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with torch.autograd.set_multithreading_enabled(False), runner_pkg.diagnose(tmp_path) as result:
        for points in DataLoader(torch.ones(40, 4), 4):
            torch.sim.work(0.5, device=1)
            model(points.pin_memory().to('sim:1', non_blocking=True)).sum().backward()
            optimizer.step()
    assert result.diagnosis.phases['forward'] == pytest.approx(9 * 0.5, rel=0.01)


def test_a_run_on_the_second_device_saves_through_pinned_memory(tmp_path):
    cfg = kit.config(tmp_path, device='sim:1', model=dict(type=kit.net, width=8192), every=5)
    cfg['default_hooks']['logger']['interval'] = 100
    counts = []
    with torch.autograd.set_multithreading_enabled(False), torch.sim.counting_syncs() as syncs:
        note = kit.At('before_train_iter', None, lambda _: counts.append(len(syncs)))
        runner = kit.train(cfg, note, train_cfg=dict(max_iters=7), **ALONE)
    assert counts[5] - counts[4] <= 1 and runner.model[0].weight.device.index == 1


def test_a_pinned_buffer_that_a_loader_fills_again_is_not_read_late(tmp_path):
    from tests.device.sim.memory import used_by_a_copy

    buffer = torch.empty(4, 4).pin_memory()

    def into_the_buffer(samples):
        points, labels = torch.utils.data.default_collate(samples)
        return buffer.copy_(points), labels

    loader = DataLoader(kit.Points(), 4, collate_fn=into_the_buffer, pin_memory=False)
    kit.train(kit.config(tmp_path, train_dataloader=loader))
    assert buffer.untyped_storage() not in used_by_a_copy
