"""What happens once for each real update, and several optimizers for one loss."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from runner_pkg import ConfigError, Runner
from runner_pkg.hooks import Hook
from tests import kit

X = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


def runner_of(folder, model, batch_size, wrapper, epochs=1, **keys):
    loader = DataLoader(TensorDataset(X.to(next(model.parameters()).dtype), Y), batch_size)
    keys.update(loss=F.cross_entropy, optim_wrapper=wrapper, train_cfg=dict(max_epochs=epochs))
    return Runner(model, folder, loader, probes=False, **keys)


class Notes(Hook):
    def __init__(self):
        self.gradients, self.weights = [], []

    def before_update(self, runner):
        self.gradients.append(next(runner.model.parameters()).grad.clone())

    def after_update(self, runner):
        self.weights.append(next(runner.model.parameters()).detach().clone())


@pytest.mark.parametrize('amp', [{}, dict(type='AmpOptimWrapper', dtype='float16')])
def test_hooks_see_the_whole_unscaled_gradient_before_it_is_clipped(tmp_path, amp):
    model, notes = nn.Linear(4, 2), Notes()
    (expected,) = torch.autograd.grad(F.cross_entropy(model(X), Y), model.weight)
    wrapper = dict(optimizer=dict(type='SGD', lr=0.1), accumulative_counts=3, **amp)
    wrapper['clip_grad'] = dict(max_norm=1e-3)
    runner_of(tmp_path, model, 6, wrapper, custom_hooks=[notes]).train()
    (gradient,), (weight,) = notes.gradients, notes.weights
    torch.testing.assert_close(gradient, expected, atol=2e-3 if amp else 1e-6, rtol=0)
    assert torch.equal(weight, model.weight)


@pytest.mark.parametrize('fused', [True, False])
def test_an_update_that_the_scaler_skips_moves_nothing(tmp_path, fused):
    wrapper = dict(type='AmpOptimWrapper', dtype='float16', loss_scale=dict(init_scale=2.0**22))
    wrapper['optimizer'] = dict(type='AdamW', lr=1.0, fused=fused)
    schedule = dict(type='torch.optim.lr_scheduler.ExponentialLR', gamma=0.5, by_epoch=False)
    hooks = [notes := Notes(), dict(type='EMAHook', momentum=0.1)]
    torch.manual_seed(0)
    runner = runner_of(
        tmp_path, nn.Linear(4, 2), 4, wrapper, 3, param_scheduler=schedule, custom_hooks=hooks
    )
    runner.train()
    optimizer = runner.optim_wrapper.optimizer
    updates = int(optimizer.state[runner.model.weight]['step'])
    assert 0 < updates < 12 and optimizer.param_groups[0]['lr'] == 0.5**updates
    averaged = torch.load(tmp_path / 'epoch_3.pth')['ema_state_dict']['steps']
    assert len(notes.gradients) == len(notes.weights) == averaged == updates


def test_a_step_that_calls_its_optimizer_itself_has_the_stages_too(tmp_path):
    def step(step, batch):
        (loss := step.loss(step.model(batch[0]), batch[1])).backward()
        step.optim_wrapper.optimizer.step()
        return {'loss': loss}

    wrapper, notes = dict(optimizer=dict(type='SGD', lr=0.1)), Notes()
    runner_of(tmp_path, nn.Linear(4, 2), 4, wrapper, custom_step=step, custom_hooks=[notes]).train()
    assert len(notes.gradients) == len(notes.weights) == 4


def test_the_average_of_bfloat16_weights_is_exact_in_float32_across_validations_and_a_resume(
    tmp_path,
):
    def train(folder, epochs):
        torch.manual_seed(0)
        wrapper = dict(optimizer=dict(type='SGD', lr=0.1), accumulative_counts=2)
        keys = dict(
            custom_hooks=[notes := Notes(), dict(type='EMAHook', momentum=0.001)], resume=True
        )
        keys['val_dataloader'] = DataLoader(TensorDataset(X.bfloat16(), Y), 8)
        runner_of(tmp_path / folder, nn.Linear(4, 2).bfloat16(), 4, wrapper, epochs, **keys).train()
        return notes.weights, torch.load(tmp_path / folder / f'epoch_{epochs}.pth')['state_dict']

    weights, saved = train('whole', 4)
    expected = weights[0].float()
    for weight in weights[1:]:
        expected.lerp_(weight.float(), 0.001)
    train('parts', 2)
    assert torch.equal(saved['weight'], expected) and torch.equal(
        train('parts', 4)[1]['weight'], expected
    )


def test_a_run_that_mmengines_average_began_goes_on_with_it(tmp_path):
    wrapper = dict(optimizer=dict(type='SGD', lr=0.1), accumulative_counts=2)
    for kind, epochs in (('mmengine.EMAHook', 1), ('EMAHook', 2)):
        hooks = [dict(type=kind, momentum=0.1)]
        runner_of(
            tmp_path, nn.Linear(4, 2), 4, wrapper, epochs, custom_hooks=hooks, resume=True
        ).train()
    assert torch.load(tmp_path / 'epoch_2.pth')['ema_state_dict']['steps'] == 8


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2))


def two_optimizers(model):
    matrices = [model[0].weight, model[2].weight]
    rest = [weight for weight in model.parameters() if weight.ndim == 1]
    return [torch.optim.SGD(matrices, lr=0.1, momentum=0.9), torch.optim.AdamW(rest, lr=0.01)]


CONFIGS = [
    dict(type='SGD', lr=0.1, momentum=0.9, params=['*.weight', '!1']),
    dict(type='AdamW', lr=0.01),
]


@pytest.mark.parametrize('given', [two_optimizers, lambda model: copy.deepcopy(CONFIGS)])
def test_a_list_of_optimizers_shares_clipping_accumulation_schedule_and_resume(tmp_path, given):
    twin = mlp()
    optimizers = two_optimizers(twin)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]
    for rows in [slice(8), slice(8, 16)] * 3:
        twin.zero_grad()
        F.cross_entropy(twin(X[rows]), Y[rows]).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        for part in (*optimizers, *schedules):
            part.step()
    schedule = dict(type='torch.optim.lr_scheduler.ExponentialLR', gamma=0.9, by_epoch=False)
    for stops in ([kit.At('after_train_iter', 4, lambda runner: runner.halt('', save=True))], []):
        model = mlp()
        wrapper = dict(optimizer=given(model), accumulative_counts=2, clip_grad=dict(max_norm=0.5))
        runner = runner_of(tmp_path, model, 4, wrapper, 3, param_scheduler=schedule, resume=True)
        [*map(runner.register_hook, stops)]
        runner.train()
    assert 'after step 5' in kit.log_of(runner) and 'WARNING' not in kit.log_of(runner)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    'optimizers, cause',
    [
        ([dict(type='SGD'), dict(type='AdamW')], 'all but one must name their parameters'),
        ([dict(type='SGD', params='0'), dict(type='Adam', params='2')], 'none of them trains 1.w'),
        ([dict(type='SGD', params='3'), dict(type='Adam')], "has no layer '3'"),
        ([dict(type='SGD', params='*'), dict(type='Adam')], 'leave no parameter'),
        (dict(type='SGD', params='0'), 'freeze the others'),
    ],
)
def test_parameters_that_do_not_divide_are_refused(tmp_path, optimizers, cause):
    with pytest.raises(ConfigError, match=cause):
        runner_of(tmp_path, mlp(), 4, dict(optimizer=optimizers)).train()
