"""The device gives the CPU's results, and a resume on it is exact."""

import json

import pytest
import torch
from torch import nn

from runner_pkg import Runner, load_config
from runner_pkg.cli import main
from runner_pkg.cli.train import use_amp
from runner_pkg.config.text import RunConfig, to_python
from tests import kit
from tests.device.models import ballasted, deep
from tests.device.tools import DEVICE, only_sim, work

EXACT = dict(seed=3, deterministic=True)
METRICS = [
    dict(type='Accuracy', topk=(1, 2)),
    dict(type='TopN', from_scores=True, n=(1, 2)),
]


def without_dropout(runner):
    """Each device draws other random numbers."""
    for layer in runner.model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0


def behind():
    """The host runs ahead of the device, so that a missing wait shows."""
    return [kit.At(f'before_{loop}_iter', None, lambda _: work(0.01)) for loop in ('train', 'val')]


@pytest.mark.parametrize('make', [kit.config, kit.base_model_config])
@pytest.mark.parametrize('by_epoch, counts', [(True, 1), (False, 2)])
def test_weights_logs_and_files_are_those_of_the_cpu(tmp_path, make, by_epoch, counts):
    results = []
    for device in ('cpu', DEVICE):
        cfg = make(tmp_path / device, by_epoch=by_epoch, device=device)
        cfg['optim_wrapper'] = dict(
            optimizer=dict(type='SGD', lr=0.1, momentum=0.9),
            accumulative_counts=counts,
            clip_grad=dict(max_norm=0.5),
        )
        if make is kit.config:
            cfg['val_evaluator'] = METRICS
        runner = kit.train(cfg, kit.At('before_run', None, without_dropout), *behind())
        assert next(runner.model.parameters()).device.type == device
        logged = [
            {
                key: each
                for key, each in record.items()
                if 'loss' in key or 'top' in key or '@' in key
            }
            for kind in ('train', 'val')
            for record in kit.records(tmp_path / device, kind)
        ]
        saved = torch.load(tmp_path / device / ('epoch_2.pth' if by_epoch else 'iter_10.pth'))
        assert all(each.is_cpu for each in saved['state_dict'].values())
        results.append(
            (kit.weights(runner), logged, saved['state_dict'], saved['optimizer']['state'])
        )
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize('dtype', [None, 'bfloat16', 'float16'])
@pytest.mark.parametrize('by_epoch, workers', [(True, 0), (False, 1)])
def test_a_resume_inside_an_accumulation_is_exact(tmp_path, by_epoch, workers, dtype):
    def config(name):
        cfg = kit.config(tmp_path / name, by_epoch=by_epoch, workers=workers, every=2)
        cfg['train_dataloader']['pin_memory'] = True
        cfg['optim_wrapper']['accumulative_counts'] = 3
        cfg['optim_wrapper'].update(dict(type='AmpOptimWrapper', dtype=dtype) if dtype else {})
        return dict(cfg, randomness=EXACT, custom_hooks=[dict(type='EMAHook')])

    whole = kit.train(config('whole'))
    with pytest.raises(kit.Crash):
        kit.train(config('cut'), kit.crash_at(9), *behind())
    resumed = kit.train(config('cut'), resume=True)
    assert kit.weights(resumed) == kit.weights(whole) and 'WARNING' not in kit.log_of(resumed)


def test_a_large_state_is_saved_as_it_was_while_training_goes_on(tmp_path):
    cfg = kit.config(tmp_path, every=5, model=dict(type=kit.net, width=8192), val_dataloader=None)
    seen = {}
    note = kit.At(
        'after_train_iter', None, lambda r: seen.update({r.iter + 1: r.model[0].weight.clone()})
    )
    runner = kit.train(dict(cfg, val_evaluator=None), note, *behind())
    for step in (5, 10, 15):
        assert torch.load(tmp_path / f'iter_{step}.pth')['state_dict']['0.weight'].equal(
            seen[step].cpu()
        )
    buffers = [buffer for _, buffer in runner.checkpointer.saver._buffers._used]
    assert len(buffers) == 6 and all(buffer.is_pinned() for buffer in buffers)


def test_a_half_precision_validation_loss_is_summed_in_full_precision(tmp_path):
    data = [(point.bfloat16(), label) for point, label in kit.Points(300)]
    cfg = kit.config(tmp_path, val_dataloader=dict(dataset=data, batch_size=1))
    cfg['model'] = dict(type=lambda: nn.Linear(4, 2).bfloat16())
    runner = Runner.from_cfg(cfg)
    found = runner.val()['loss']
    points, labels = torch.utils.data.default_collate(data)
    expected = nn.functional.cross_entropy(runner.model(points.to(DEVICE)).cpu().float(), labels)
    assert found == pytest.approx(expected.item(), abs=2e-3)


def test_a_loss_whose_memory_the_next_step_reuses_is_logged_as_it_was(tmp_path):
    memory, losses = torch.zeros((), device=DEVICE), []

    class AsInAGraph(torch.autograd.Function):
        forward = staticmethod(lambda _, loss: memory.data.copy_(loss))
        backward = staticmethod(lambda _, gradient: gradient)

    def loss(scores, labels):
        losses.append(nn.functional.cross_entropy(scores, labels))
        return AsInAGraph.apply(losses[-1])

    cfg = kit.config(tmp_path, loss=loss, default_hooks=dict(logger=dict(interval=5)))
    kit.train(cfg)
    assert kit.records(tmp_path)[0]['loss'] == pytest.approx(sum(losses[:5]).item() / 5)


@pytest.mark.parametrize('format, name', [('export', 'model.pt2'), ('trace', 'model.pt')])
def test_an_export_is_the_trained_model(tmp_path, format, name):
    runner = kit.train(kit.config(tmp_path, custom_hooks=[dict(type='ExportHook', format=format)]))
    assert 'WARNING' not in kit.log_of(runner)
    path, points = tmp_path / name, torch.randn(3, 4, device=DEVICE)
    loaded = torch.export.load(path).module() if format == 'export' else torch.jit.load(path)
    torch.testing.assert_close(loaded(points).cpu(), runner.model.eval()(points).cpu())


def test_predictions_are_the_models(tmp_path):
    runner, points = kit.train(kit.config(tmp_path)), kit.Points(7).points
    work(0.05)
    lines = runner.predict(dict(dataset=list(points), batch_size=3)).read_text().splitlines()
    expected = runner.model.eval()(points.to(DEVICE)).tolist()
    torch.testing.assert_close(
        [json.loads(line)['pred'] for line in lines], expected, rtol=0, atol=1e-5
    )


@only_sim
def test_amp_takes_bfloat16_where_it_can_and_a_resume_keeps_the_choice(tmp_path):
    def train(name, has_bfloat16, *hooks):
        torch.sim.has_bfloat16 = has_bfloat16
        cfg = RunConfig(kit.config(tmp_path / name, resume=True), cfg_text=' ')
        use_amp(cfg)
        runner = kit.train(cfg, *hooks)
        wrapper = runner.optim_wrapper
        return wrapper.cast_dtype, wrapper.loss_scaler.is_enabled(), kit.weights(runner)

    assert train('new', True)[:2] == (torch.bfloat16, False)
    old = train('old', False)
    assert old[:2] == (torch.float16, True)
    with pytest.raises(kit.Crash):
        train('moved', False, kit.crash_at(7))
    assert train('moved', True) == old


@pytest.mark.parametrize(
    'name', ['mnist_cnn', 'video_conv3d', 'slow_loader', 'text_transformer', 'gan', 'distill']
)
def test_a_shipped_config_runs_deterministically(tmp_path, name):
    from runner_pkg.examples.mnist import SmallCnn

    options = [f'work_dir={tmp_path}', 'randomness.deterministic=True', 'custom_hooks=[]']
    if name == 'distill':
        torch.save(SmallCnn(widths=(32, 64)).state_dict(), tmp_path / 'teacher.pt')
        options.append(f'teacher_weights={tmp_path}/teacher.pt')
    results = []
    for _ in range(2):
        runner = Runner.from_cfg(load_config(kit.ROOT / f'configs/{name}.py', options))
        runner.register_hook(kit.At('after_train_iter', 1, lambda each: each.halt('enough')))
        results.append(runner.train().state_dict())
    assert all(results[0][key].equal(each) for key, each in results[1].items())


@pytest.mark.parametrize('shape', [(2, 1, 56, 56), (2, 1, 6, 36, 36)])
def test_the_shipped_model_pools_alike_when_deterministic(shape):
    from runner_pkg.examples.mnist import SmallCnn

    model = SmallCnn(dims=len(shape) - 2).eval().to(DEVICE)
    images = torch.randn(shape, device=DEVICE)
    usual = model(images).cpu()
    torch.use_deterministic_algorithms(True)
    scores = model(images)
    scores.sum().backward()
    torch.testing.assert_close(scores.cpu(), usual, rtol=1e-3, atol=1e-3)


@only_sim
def test_smoke_needs_room_for_one_model_only(here):
    cfg = kit.config(here / 'run', model=dict(type=ballasted))
    (here / 'run.py').write_text(to_python(cfg))
    torch.sim.limit_memory(6 << 20)
    assert main(['train', 'run.py', '--smoke']) == 0


@only_sim
def test_time_heeds_activation_checkpointing(here):
    cfg = kit.config(here / 'run', model=dict(type=deep))
    cfg['train_dataloader'] = dict(dataset=dict(type=kit.Points, size=1024), batch_size=1024)
    cfg['activation_checkpointing'] = [str(number) for number in range(1, 9)]
    (here / 'run.py').write_text(to_python(cfg))
    torch.sim.limit_memory(10 << 20)
    assert main(['time', 'run.py', '--steps', '1', '--warmup', '1']) == 0
    with pytest.raises(torch.OutOfMemoryError):
        main(['time', 'run.py', '--cfg-options', 'activation_checkpointing=[]'])
