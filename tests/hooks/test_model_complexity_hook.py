import random
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from torch import nn

from runner_pkg.errors import ConfigError
from runner_pkg.hooks import ModelComplexityHook
from runner_pkg.profiling.owner import claim, release

HOOK = dict(type='ModelComplexityHook')


def conv_bn(inputs, outputs, size, stride):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = (
            conv_bn(inputs, outputs, 3, stride),
            conv_bn(outputs, outputs, 3, 1),
        )
        self.skip = conv_bn(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


def resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [conv_bn(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


class Restless(nn.Module):
    """Disturbs all that it can, in eval mode too."""

    def __init__(self):
        super().__init__()
        self.linear, self.frozen = nn.Linear(4, 3), nn.BatchNorm1d(3)
        self.register_buffer('moved', torch.zeros(()))
        self.register_buffer('rebound', torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.moved += 1
        self.rebound = self.rebound + 1
        self.linear.bias.data += 0.01
        noise = torch.rand(()) + np.random.rand() + random.random() + 1 / self.calls
        return self.frozen(self.linear(x.mul_(2))) * noise


def count(model, batch, **arguments):
    """The hook after one batch of a plain module that takes the whole batch."""
    hook, runner = (
        ModelComplexityHook(**arguments),
        SimpleNamespace(model=model, logger=MagicMock()),
    )
    hook.before_train_iter(runner, 0, batch)
    log = '\n'.join(call.args[0] for call in runner.logger.method_calls)
    return hook.complexity, log


def test_resnet18_has_its_published_size():
    complexity, log = count(resnet18(), [torch.zeros(2, 3, 224, 224)])
    assert complexity.layers[0].parameters == 11_689_512
    assert '11.69 M parameters' in log
    assert '1.81 G multiply-adds (3.63 G FLOPs) for each sample' in log
    assert complexity.not_counted == []


def test_a_run_logs_each_layer_and_a_profile_once(make_run):
    run = make_run(dict(HOOK, profile=True)).train()
    rows = [line.replace('net.', '').split() for line in run.lines]
    assert rows.count(['(total)', '83', '56', '11']) == 1
    assert ['0', '40', '32', '8'] in rows and ['4', '27', '24', '3'] in rows
    assert 'aten::addmm' in run.log
    assert run.warnings == []


def test_the_run_is_the_same_with_and_without_it(make_run):
    expected = make_run(net=Restless).train().outcome()
    assert make_run(dict(HOOK, profile=True), net=Restless).train().outcome() == expected


def test_each_module_keeps_its_mode():
    model = Restless()
    model.frozen.eval()
    count(model, torch.zeros(2, 4))
    assert [module.training for module in model.modules()] == [True, True, False]


@pytest.mark.parametrize(
    ('model', 'batch', 'expected'),
    [
        (nn.Conv3d(1, 2, 3), torch.zeros(2, 1, 4, 4, 4), 2 * 8 * 2 * 27),
        (nn.LSTM(6, 8, batch_first=True), torch.zeros(2, 5, 6), 10 * 4 * 8 * (6 + 8)),
        (nn.LSTM(6, 8, bidirectional=True), torch.zeros(2, 5, 6), 2 * 10 * 4 * 8 * (6 + 8)),
        (nn.GRU(6, 8), torch.zeros(2, 5, 6), 10 * 3 * 8 * (6 + 8)),
        (
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
            dict(src=torch.zeros(2, 5, 8)),
            10 * (4 * 8 * 8 + 2 * 8 * 16 + 2 * 5 * 8),
        ),
    ],
    ids=['video', 'lstm', 'two-way lstm', 'gru', 'attention'],
)
def test_counts_match_the_formulas(model, batch, expected):
    complexity, _ = count(model, batch)
    assert (complexity.layers[0].multiply_adds, complexity.not_counted) == (expected, [])


def test_a_costly_operator_with_no_formula_is_named():
    assert 'Not counted: aten._trilinear' in count(nn.Bilinear(2, 2, 2), (torch.eye(2),) * 2)[1]


@pytest.mark.parametrize('runner_kind', ['stock'])
class TestOnOneRunner:
    def test_a_model_that_cannot_run_alone_gives_a_warning(self, make_run):
        class NeedsGradients(nn.Linear):
            def forward(self, x):
                output = super().forward(x)
                output.retain_grad()
                return output

        run = make_run(
            HOOK,
            net=lambda: NeedsGradients(4, 3),
            train_cfg=dict(by_epoch=True, max_epochs=1),
            val_cfg=None,
            val_dataloader=None,
            val_evaluator=None,
        ).train()
        [warning] = run.warnings
        assert 'could not count FLOPs' in warning
        assert '15 parameters' in run.log and len(run.losses) == 6


def test_a_lazy_model_is_counted_once_it_has_weights():
    hook, runner = (
        ModelComplexityHook(),
        SimpleNamespace(model=nn.LazyLinear(3), logger=MagicMock()),
    )
    hook.before_train_iter(runner, 0, torch.eye(4))
    assert runner.model.has_uninitialized_params()
    runner.model(torch.eye(4))
    hook.before_train_iter(runner, 1, torch.eye(4))
    assert hook.complexity.layers[0].parameters == 15


def test_the_profile_gives_way_to_another_profiler():
    with torch.profiler.profile():
        _, while_recording = count(nn.Linear(2, 2), torch.eye(2), profile=True)
    other = object()
    claim(other, lambda: None)
    try:
        _, while_claimed = count(nn.Linear(2, 2), torch.eye(2), profile=True)
    finally:
        release(other)
    for log in (while_recording, while_claimed):
        assert '4 multiply-adds' in log and 'could not profile' in log


def test_a_bad_depth_is_named():
    with pytest.raises(ConfigError, match='depth must be'):
        ModelComplexityHook(depth=-1)
