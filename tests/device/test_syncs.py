"""How often the host waits for the device."""

from collections import UserDict
from pathlib import Path

import pytest
import torch
from mmengine.structures import BaseDataElement, InstanceData

from runner_pkg import Runner
from runner_pkg.data.batches import to_device
from runner_pkg.logs.journal import Journal
from runner_pkg.recovery.check_finite import not_finite
from tests import kit
from tests.device.models import Busy
from tests.device.tools import DEVICE, counting_syncs, work

WRAPPERS = {
    'plain': {},
    'accumulation': dict(accumulative_counts=3, clip_grad=dict(max_norm=1.0)),
    'amp': dict(type='AmpOptimWrapper', dtype='bfloat16'),
}


@pytest.mark.parametrize('wrapper', WRAPPERS)
@pytest.mark.parametrize('make', [kit.config, kit.base_model_config])
def test_a_step_with_the_default_hooks_never_waits_and_a_log_line_does_once(
    tmp_path, device_time, make, wrapper
):
    cfg = make(tmp_path, by_epoch=False, default_hooks={})
    cfg['optim_wrapper'].update(WRAPPERS[wrapper])
    cfg.update(train_cfg=dict(max_iters=22), param_scheduler=dict(type='LinearLR', by_epoch=False))
    counts = []
    with counting_syncs() as syncs:
        note = kit.At('before_train_iter', None, lambda _: counts.append(len(syncs)))
        kit.train(cfg, note, kit.At('after_train_iter', None, lambda _: work(0.08), 'HIGHEST'))
    waits = {step: syncs[counts[step - 1] : counts[step]] for step in range(4, 22)}
    assert [record['iter'] for record in kit.records(tmp_path)] == [10, 20, 22]
    assert {step: len(each) for step, each in waits.items() if each} == {10: 1, 20: 1}, waits


@pytest.mark.parametrize('kind', ['Accuracy', 'TorchMetric', 'TopN'])
def test_an_evaluation_waits_at_most_once_for_each_batch(tmp_path, kind):
    metric = dict(type=kind, **(dict(from_scores=True) if kind == 'TopN' else {}))
    if kind == 'TorchMetric':
        pytest.importorskip('torchmetrics')
        metric['metric'] = dict(type='torchmetrics.Accuracy', task='multiclass', num_classes=2)
    cfg = kit.config(tmp_path, model=dict(type=Busy, seconds=0.05), val_evaluator=metric)
    cfg['val_dataloader'] = dict(dataset=dict(type=kit.Points, size=30), batch_size=8)
    runner = Runner.from_cfg(cfg)
    runner.val()
    with counting_syncs() as syncs:
        found = runner.val()
    assert len(syncs) <= (4 if kind == 'TopN' else 1), syncs
    points, labels = torch.utils.data.default_collate(list(kit.Points(30)))
    right = (runner.model(points.to(DEVICE)).argmax(1).cpu() == labels).float().mean().item()
    assert next(iter(found.values())) == pytest.approx(right * (100 if kind == 'Accuracy' else 1))


def test_a_save_waits_only_for_the_losses(tmp_path):
    cfg = kit.config(tmp_path, every=5, model=dict(type=kit.net, width=8192), val_evaluator=None)
    cfg['default_hooks']['logger']['interval'] = 100
    cfg.update(val_dataloader=None, train_cfg=dict(max_iters=12), param_scheduler=None)
    counts = []
    with counting_syncs() as syncs:
        note = kit.At('before_train_iter', None, lambda _: counts.append(len(syncs)))
        kit.train(cfg, note, kit.At('after_train_iter', None, lambda _: work(0.08), 'HIGHEST'))
    waits = syncs[counts[9] : counts[10]]
    assert 'iter_10.pth' in kit.checkpoints(tmp_path) and len(waits) <= 1, waits


def test_a_base_model_predicts_without_a_blocking_copy(tmp_path):
    runner = Runner.from_cfg(kit.base_model_config(tmp_path))
    batch = next(iter(runner.train_dataloader))
    with counting_syncs() as syncs:
        assert len(runner.step.predict(batch)) > 1
    assert not syncs


def test_a_batch_of_any_form_goes_to_the_device_without_a_wait():
    boxes = InstanceData(boxes=torch.ones(2, 4))
    sample = BaseDataElement(metainfo=dict(name='a'), instances=boxes)
    batch = [torch.ones(1).expand(3), UserDict(ids=torch.arange(3)), sample, 'text']
    with counting_syncs() as syncs:
        spread, tokens, moved, text = to_device(batch, torch.device(DEVICE))
    assert not syncs and (moved.name, text, type(tokens)) == ('a', 'text', UserDict)
    assert {t.device.type for t in (spread, tokens['ids'], moved.instances.boxes)} == {DEVICE}
    assert boxes.boxes.is_cpu and batch[1]['ids'].is_cpu


def test_the_journal_has_each_step_of_a_run_on_a_stream_of_its_own(tmp_path):
    module, cfg = getattr(torch, DEVICE), kit.config(tmp_path, probes=False)
    slow = kit.At('before_train_iter', None, lambda _: work(0.06))
    with module.stream(module.Stream()), pytest.raises(kit.Crash):
        kit.train(cfg, slow, kit.crash_at(7))
    found = Journal.read(next(tmp_path.glob('2*'))).entries
    assert {step: entry.loss for step, entry in found.items()} == {
        record['iter']: record['loss'] for record in kit.records(tmp_path)
    }
    assert 'Steps 6 to 7 ran again, and matched' in kit.log_of(kit.train(cfg, resume=True))


def test_weights_are_checked_for_nan_with_one_wait():
    weights = {number: torch.ones(3, device=DEVICE) for number in range(20)}
    with counting_syncs() as syncs:
        assert not not_finite(weights)
    weights[7] = weights[7] / 0
    assert len(syncs) <= 1 and not_finite(weights) == [7]


def test_logged_tensors_cost_no_wait(tmp_path, device_time):
    def log(runner):
        weight = runner.model[0].weight
        work(0.02)
        runner.log('norm', weight.norm())
        runner.log_image('weights', weight)
        runner.log_table('first', dict(value=[weight[0, 0]]))

    cfg, counts = kit.config(tmp_path, by_epoch=False, default_hooks={}), []
    with counting_syncs() as syncs:
        note = kit.At('before_train_iter', None, lambda _: counts.append(len(syncs)))
        runner = kit.train(
            cfg, note, kit.At('after_train_iter', None, log), train_cfg=dict(max_iters=9)
        )
    assert counts[3] == counts[8] and runner.history[0]['norm'] > 0
    assert len(list(Path(runner.log_dir).glob('media/*/*'))) == 18
