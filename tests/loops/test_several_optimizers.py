"""The manual's GAN step, against the loop that people write for a GAN."""

import re

import pytest
import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

from runner_pkg import ConfigError, Runner
from runner_pkg.hooks import Hook
from tests import kit

REAL = torch.randn(24, 3, generator=torch.Generator().manual_seed(1)) + 2


def pair():
    torch.manual_seed(0)
    judge = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    return nn.ModuleDict(dict(generator=nn.Linear(16, 3), discriminator=judge))


def from_the_manual():
    blocks = re.findall(r'```python\n(.*?)```', (kit.ROOT / 'docs/steps.md').read_text(), re.S)
    names = {}
    exec('\n'.join(block for block in blocks if 'gan_step' in block), names)
    return dict(custom_step=dict(type=names['gan_step']), optim_wrapper=names['optim_wrapper'])


class Reseed(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        torch.manual_seed(runner.iter)


def runner_of(folder, **settings):
    return Runner(
        pair(),
        folder,
        train_dataloader=DataLoader(REAL, batch_size=8),
        train_cfg=dict(max_epochs=2),
        **{**from_the_manual(), **settings},
    )


def test_it_ends_with_the_weights_of_the_hand_written_loop(tmp_path):
    halving = dict(type='torch.optim.lr_scheduler.ExponentialLR', gamma=0.5, by_epoch=False)
    runner = runner_of(tmp_path, param_scheduler=dict(generator=halving), custom_hooks=[Reseed()])
    trained, model = runner.train(), pair()
    judge = model.discriminator
    for_g = torch.optim.Adam(model.generator.parameters(), lr=2e-4)
    for_d = torch.optim.Adam(judge.parameters(), lr=4e-4)
    schedule = torch.optim.lr_scheduler.ExponentialLR(for_g, 0.5)
    for index, real in enumerate(REAL.split(8) * 2):
        torch.manual_seed(index)
        fake = model.generator(torch.randn(8, 16))
        for_d.zero_grad()
        (softplus(-judge(real)).mean() + softplus(judge(fake.detach())).mean()).backward()
        for_d.step()
        for_g.zero_grad()
        softplus(-judge(fake)).mean().backward()
        for_g.step()
        schedule.step()
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_it_resumes_exactly(tmp_path):
    whole = runner_of(tmp_path / 'a', randomness=dict(seed=3)).train()
    again = runner_of(tmp_path / 'b', resume=True, load_from=str(tmp_path / 'a/epoch_1.pth'))
    torch.testing.assert_close(again.train().state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ('settings', 'message'),
    [
        (dict(custom_step=None), 'several optimizers need'),
        (dict(optim_wrapper=dict(generater=dict(optimizer=dict(type='SGD')))), "'generator'\\?"),
    ],
)
def test_a_mistake_is_named(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        runner_of(tmp_path, **settings).train()


def test_a_step_function_runs_in_mixed_precision_on_the_newest_weights(tmp_path):
    outputs = []

    def twice(step, real):
        for _ in range(2):
            outputs.append(step.model.discriminator(real))
            step.update(outputs[-1].float().sum())
        return {'loss': outputs[-1].sum()}

    wrapper = dict(type='AmpOptimWrapper', optimizer=dict(type='SGD', lr=0.1))
    runner_of(tmp_path, custom_step=dict(type=twice), optim_wrapper=wrapper, device='cpu').train()
    assert outputs[0].dtype == torch.bfloat16 and outputs[1].sum() < outputs[0].sum()
