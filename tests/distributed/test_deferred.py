"""A model that is built without memory gets the weights of an ordinary build."""

import copy
from uuid import uuid4

import pytest
import torch
from mmengine.logging import MMLogger
from mmengine.model import BaseModule
from torch import nn

from runner_pkg.compat.deferred import Deferred, Tape
from runner_pkg.loops.preparation import initialise


def tensors_of(model):
    named = [*model.named_parameters(), *model.named_buffers()]
    return {name: each.made() if isinstance(each, Deferred) else each for name, each in named}


def assert_built_alike(build):
    MMLogger.get_instance(uuid4().hex)  # for init_weights, since an earlier run's is closed
    torch.manual_seed(0)
    expected = build()
    initialise(expected)
    next_draw = torch.rand(1)
    torch.manual_seed(0)
    with Tape():
        model = build()
    initialise(model)
    assert any(isinstance(each, Deferred) for each in model.parameters())
    torch.testing.assert_close(tensors_of(model), tensors_of(expected), rtol=0, atol=0)
    assert torch.rand(1) == next_draw
    needs = [[each.requires_grad for each in tensors_of(m).values()] for m in (model, expected)]
    assert needs[0] == needs[1]


class Handmade(nn.Module):
    def __init__(self):
        super().__init__()
        self.scaled = nn.Parameter(torch.randn(200, 100) * 0.02)
        self.old_style = nn.Parameter(torch.Tensor(200, 100))
        self.old_style.data.uniform_(-1, 1, generator=torch.Generator().manual_seed(5))
        self.twin = nn.Parameter(self.scaled.detach().clone(), requires_grad=False)
        self.scaled.data[:3] = 7
        self.words, self.head = nn.Embedding(200, 100, padding_idx=1), nn.Linear(100, 200)
        self.head.weight = self.words.weight
        nn.init.trunc_normal_(self.words.weight, std=1.5)
        self.square = nn.Linear(130, 130)
        nn.init.orthogonal_(self.square.weight)
        self.square.bias.data.fill_(self.square.weight.std().item())
        self.swapped = nn.Linear(130, 130)
        self.swapped.weight.data = torch.tensor([[0.5] * 130] * 130)
        self.register_buffer('mask', torch.ones(150, 150).tril(), persistent=False)
        self.copied = copy.deepcopy(self.square)
        self.square.weight.data.mul_(2)


class WithInitCfg(BaseModule):
    def __init__(self):
        super().__init__(init_cfg=dict(type='Kaiming', layer='Conv2d', bias=0.1))
        self.conv = nn.Conv2d(64, 64, 3)


@pytest.mark.parametrize(
    'build',
    [
        Handmade,
        WithInitCfg,
        lambda: nn.Transformer(128, 2, 2, 1, 256, batch_first=True),
        lambda: nn.LSTM(100, 100),
        lambda: nn.Linear(200, 200).bfloat16(),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(200, 200)),
    ],
)
def test_it_gets_the_same_bits_and_leaves_the_generator_as_ever(build):
    assert_built_alike(build)


def test_a_stand_in_that_is_left_over_acts_as_its_tensor():
    with Tape() as tape:
        hidden = torch.ones(200, 200)
    tape.close()
    hidden.mul_(2)
    assert type(hidden + 1) is torch.Tensor and (hidden + 1).mean() == 3
