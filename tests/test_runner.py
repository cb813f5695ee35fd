import json
import types
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from mmengine import registry as root
from mmengine.logging import MessageHub
from mmengine.model import BaseModule
from mmengine.runner import EpochBasedTrainLoop
from torch import nn
from torch.utils.data import DataLoader

from runner_pkg import ConfigError, Runner, hooks, load_config, registry
from tests import kit


@pytest.mark.parametrize('by_epoch', [True, False])
@pytest.mark.parametrize('workers, persistent', [(0, False), (1, False), (1, True)])
def test_hook_calls_and_weights_equal_those_of_the_stock_runner(
    tmp_path, by_epoch, workers, persistent
):
    results = []
    for name, build in (('ours', Runner.from_cfg), ('stock', kit.stock_runner)):
        cfg = kit.base_model_config(
            tmp_path / name,
            by_epoch=by_epoch,
            workers=workers,
            persistent=persistent,
            noisy=not workers,
        )
        if not by_epoch:
            cfg['train_dataloader']['sampler'] = dict(type='InfiniteSampler')
        cfg['train_cfg'].update(val_begin=2, dynamic_intervals=[(3, 2)] if by_epoch else [(8, 3)])
        cfg['optim_wrapper'].update(accumulative_counts=2, clip_grad=dict(max_norm=0.5))
        cfg['param_scheduler'] = [
            dict(type='LinearLR', by_epoch=False, end=4),
            dict(type='MultiStepLR', by_epoch=by_epoch, milestones=[2]),
        ]
        cfg['auto_scale_lr'] = dict(enable=True, base_batch_size=8)
        cfg['custom_hooks'] = [dict(type='EMAHook', momentum=0.1)]
        runner, calls = build(cfg), kit.Calls()
        runner.register_hook(calls)
        runner.train()
        results.append((calls.calls, kit.weights(runner), kit.checkpoints(tmp_path / name)))
    assert results[0] == results[1]


class Giving(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.net, self.wrap = nn.Linear(4, 2), wrap

    def forward(self, points, labels):
        return self.wrap(nn.functional.cross_entropy(self.net(points), labels))


@pytest.mark.parametrize(
    'wrap',
    [lambda x: x, lambda x: {'loss': x, 'twice': 2 * x}, lambda x: types.SimpleNamespace(loss=x)],
)
@pytest.mark.parametrize('as_dict', [True, False])
def test_a_plain_module_that_returns_its_loss_learns(tmp_path, wrap, as_dict):
    data = [dict(points=p, labels=y) if as_dict else (p, y) for p, y in kit.Points(64)]
    loader = dict(dataset=data, batch_size=8)
    runner = Runner(
        model=Giving(wrap),
        work_dir=tmp_path,
        train_dataloader=loader,
        val_dataloader=loader,
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.5)),
        train_cfg=dict(max_epochs=5),
    )
    before = runner.val()['loss']
    runner.train()
    assert runner.val()['loss'] < min(0.3, before)


def test_objects_stand_where_dicts_do(tmp_path):
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    twin = nn.Linear(4, 2)
    twin.load_state_dict(model.state_dict())
    loader = DataLoader(kit.Points(), batch_size=4)
    trained = Runner(
        model=model,
        loss=nn.CrossEntropyLoss(),
        work_dir=tmp_path,
        train_dataloader=loader,
        optim_wrapper=torch.optim.SGD(model.parameters(), lr=0.1),
        train_cfg=dict(by_epoch=True, max_epochs=1),
    ).train()
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for points, labels in loader:
        nn.functional.cross_entropy(twin(points), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert trained is model and torch.equal(model.weight, twin.weight)


def test_a_module_that_returns_predictions_is_told_to_name_a_loss(tmp_path):
    cfg = kit.config(tmp_path, loss=None)
    cfg['train_dataloader']['dataset'] = list(kit.Points().points)
    with pytest.raises(ConfigError, match=r'shape \(4, 2\).*add loss='):
        kit.train(cfg)


def test_amp_on_the_cpu_computes_in_bfloat16(tmp_path):
    cfg = kit.config(tmp_path, val_dataloader=None, val_evaluator=None)
    cfg['optim_wrapper']['type'] = 'AmpOptimWrapper'
    runner, seen = Runner.from_cfg(cfg), set()
    runner.model[0].register_forward_hook(lambda m, i, out: seen.add(out.dtype))
    runner.train()
    assert seen == {torch.bfloat16}


@pytest.mark.parametrize('make', [kit.config, kit.base_model_config])
def test_compiling_keeps_the_weights_and_their_names(tmp_path, make):
    plain = kit.train(make(tmp_path / 'a'))
    compiled = kit.train(make(tmp_path / 'b', compile=dict(backend='eager')))
    assert kit.weights(compiled) == kit.weights(plain)
    assert torch.load(tmp_path / 'b/epoch_3.pth')['state_dict'].keys() == kit.weights(plain).keys()


def test_no_step_makes_a_call_that_a_profile_shows_as_a_sync(tmp_path):
    cfg = kit.config(tmp_path, by_epoch=False, noisy=False, val_dataloader=None, val_evaluator=None)
    cfg['train_dataloader'] = [(torch.randn(4, 4), torch.tensor([0, 1, 0, 1]))] * 15
    cfg['optim_wrapper'] = dict(optimizer=dict(type='SGD', lr=0.1), clip_grad=dict(max_norm=1))
    cfg['default_hooks'] = dict(checkpoint=None, logger=dict(type='LoggerHook', interval=15))
    reads = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ('item', '__float__', '__bool__', 'cpu'):
                reads.append(runner.iter)
            return func(*args, **(kwargs or {}))

    runner = Runner.from_cfg(cfg)
    with Spy():
        runner.train()
    assert set(reads) <= {0, 15} and runner.history[0]['grad_norm'] > 0


@pytest.mark.parametrize('kind', [root.HOOKS, registry.HOOKS])
def test_classes_are_found_in_either_registry(tmp_path, kind, monkeypatch):
    monkeypatch.setitem(kind.module_dict, 'Mine', kit.Calls)
    runner = kit.train(kit.config(tmp_path, custom_hooks=[dict(type='Mine', priority='HIGHEST')]))
    assert runner.hooks[0].at('after_train') == [15]


def test_a_bare_name_is_ours_and_a_prefixed_one_is_mmengines(tmp_path):
    listed = [dict(type='ProfilerHook'), dict(type='mmengine.ProfilerHook')]
    runner = Runner.from_cfg(kit.config(tmp_path, custom_hooks=listed, default_scope='mmengine'))
    assert type(runner.hooks[-2]) is hooks.ProfilerHook
    assert type(runner.hooks[-1]).__module__.startswith('mmengine.')


def test_mmengines_own_default_hooks_run_on_our_runner(tmp_path):
    names = dict(
        runtime_info='RuntimeInfo',
        timer='IterTimer',
        logger='Logger',
        param_scheduler='ParamScheduler',
    )
    stock = {key: dict(type=f'mmengine.{name}Hook') for key, name in names.items()}
    stock['checkpoint'] = dict(type='mmengine.CheckpointHook', interval=1)
    extras = [dict(type='EmptyCacheHook'), dict(type='SyncBuffersHook')]
    whole = kit.train(kit.config(tmp_path / 'a'))
    cfg = kit.config(tmp_path / 'b', default_hooks=stock, custom_hooks=extras)
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(7))
    runner = kit.train(cfg, resume=True)
    assert kit.weights(runner) == kit.weights(whole)
    assert 'Epoch(train) [3][5/5]' in kit.log_of(runner)


def test_our_logger_and_checkpoint_hooks_run_on_the_stock_runner(tmp_path):
    cfg = kit.base_model_config(tmp_path)
    cfg['default_hooks'] = dict(
        logger=dict(type='runner_pkg.LoggerHook', interval=5),
        checkpoint=dict(
            type='runner_pkg.CheckpointHook', interval=1, max_keep_ckpts=1, save_best='acc'
        ),
    )
    kit.stock_runner(cfg).train()
    assert kit.checkpoints(tmp_path) == ['best_acc_epoch_2.pth', 'epoch_3.pth']
    assert [record['iter'] for record in kit.records(tmp_path)] == [5, 10, 15]


def test_a_loop_from_another_package_trains_saves_and_is_diagnosed(tmp_path):
    class Theirs(EpochBasedTrainLoop):
        pass

    ours = kit.train(kit.base_model_config(tmp_path / 'a'))
    cfg = kit.base_model_config(tmp_path / 'b', train_cfg=dict(type=Theirs, max_epochs=3))
    assert kit.weights(kit.train(cfg)) == kit.weights(ours)
    assert torch.load(tmp_path / 'b/epoch_2.pth')['meta']['iter'] == 10
    assert json.loads((tmp_path / 'b/diagnosis.json').read_text())['steps'] == 15


def test_models_see_the_current_step_in_the_message_hub(tmp_path):
    seen = []
    look = kit.At(
        'before_train_iter',
        None,
        lambda _: seen.append(MessageHub.get_current_instance().get_info('iter')),
    )
    runner = Runner.from_cfg(kit.config(tmp_path / 'a'))
    Runner.from_cfg(kit.config(tmp_path / 'b'))
    runner.register_hook(look)
    runner.train()
    assert seen == list(range(15))
    assert isinstance(runner.train_loop, EpochBasedTrainLoop)


def test_an_error_names_the_hook_and_reaches_on_exception(tmp_path):
    runner, calls = Runner.from_cfg(kit.config(tmp_path)), kit.Calls()
    runner.register_custom_hooks([kit.crash_at(7, 'after_train_iter'), calls])
    with pytest.raises(kit.Crash):
        runner.train()
    assert 'Failed in hook: At.after_train_iter at step 8' in kit.log_of(runner)
    assert calls.at('on_exception') == [7] and not calls.at('after_run')
    assert runner.logger.file.stream is None
    assert json.loads((tmp_path / 'diagnosis.json').read_text())['state'] == 'failed'


def test_the_run_folder_has_the_config_and_no_secret(here, monkeypatch, capsys):
    monkeypatch.setenv('SOME_SETTING', 'environment-value')
    cfg = kit.config(here, api_key='hunter2', limit=float('inf'), url='https://me:hunter2@host/x')
    runner = kit.train(cfg)
    folder = Path(runner.log_dir)
    assert load_config(folder / 'config.py').to_dict() == runner.cfg.to_dict()
    info = json.loads((folder / 'run.json').read_text())
    assert (info['seed'], info['versions']['torch']) == (3, torch.__version__)
    others = b''.join(
        p.read_bytes() for p in here.rglob('*') if p.is_file() and p.name != 'config.py'
    )
    assert b'hunter2' not in others and b'environment-value' not in others
    assert (folder / 'config.py').stat().st_mode & 0o077 == 0
    assert 'WARNING' not in capsys.readouterr().out


def test_testing_needs_no_training_data(tmp_path):
    trained = kit.train(kit.config(tmp_path, noisy=False))
    cfg = kit.config(tmp_path, noisy=False, load_from=str(tmp_path / 'epoch_3.pth'))
    cfg.update(test_dataloader=cfg['val_dataloader'], test_evaluator=cfg['val_evaluator'])
    cfg['train_dataloader']['dataset'] = dict(type=lambda: 1 / 0)
    assert Runner.from_cfg(cfg).test() == trained.val()


def test_a_torchmetrics_metric_is_an_evaluator(tmp_path):
    from torchmetrics.classification import MulticlassAccuracy

    metrics = [MulticlassAccuracy(2, average='micro'), dict(type='Accuracy')]
    first, second, _ = Runner.from_cfg(kit.config(tmp_path, val_evaluator=metrics)).val().values()
    assert 100 * first == pytest.approx(second)


def test_a_subclass_sees_every_stage_through_call_hook(tmp_path):
    stages = []

    class Watching(Runner):
        def call_hook(self, fn_name, **kwargs):
            stages.append(fn_name)
            super().call_hook(fn_name, **kwargs)

    runner = Watching.from_cfg(kit.config(tmp_path))
    runner.train()
    assert stages.count('after_train_iter') == runner.max_iters
    assert (stages[0], stages[-1]) == ('before_run', 'after_run')


@pytest.mark.parametrize('name', ['backward', 'step', 'zero_grad'])
def test_a_hook_can_replace_a_method_of_the_wrapper(tmp_path, name):
    class Replacing(hooks.Hook):
        def before_train(self, runner):
            self.spy = MagicMock(wraps=getattr(runner.optim_wrapper, name))
            setattr(runner.optim_wrapper, name, self.spy)

    hook = Replacing()
    runner = kit.train(kit.config(tmp_path), hook)
    assert hook.spy.call_count == runner.max_iters


@pytest.mark.parametrize('base, expected', [(nn.Module, 7.0), (BaseModule, 0.0)])
def test_init_weights_is_called_on_mmengines_modules_alone(tmp_path, base, expected):
    class Pretrained(base):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.full((4, 2), 7.0))

        def init_weights(self):
            nn.init.zeros_(self.weight)

        def forward(self, points):
            return points @ self.weight

    frozen = dict(optimizer=dict(type='SGD', lr=0.0))
    runner = kit.train(kit.config(tmp_path, model=dict(type=Pretrained), optim_wrapper=frozen))
    assert runner.model.weight.unique().tolist() == [expected]
