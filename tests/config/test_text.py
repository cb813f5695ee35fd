import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner_pkg import load_config
from runner_pkg.config.text import copy_tree, to_python
from runner_pkg.config.values import seconds
from runner_pkg.logs.redact import redact, redact_command
from tests import kit

LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8)
)
LEAVES |= st.sampled_from([torch.optim.SGD, torch.float16, Path('a'), '{{ fileDirname }}'])
KEYS = st.sampled_from(['a', 'type', 'class', 'a.b', 'é'])
VALUES = st.recursive(
    LEAVES, lambda v: st.lists(v) | st.tuples(v) | st.dictionaries(KEYS, v), max_leaves=10
)


@settings(max_examples=60)
@given(VALUES)
def test_a_saved_config_loads_back_equal(tmp_path_factory, value):
    path = tmp_path_factory.mktemp('text') / 'config.py'
    path.write_text(to_python({'setting': [value]}), 'utf-8')
    assert copy_tree(load_config(path)) == {'setting': [value]}


@pytest.mark.parametrize(
    'text, expected', [('3h50m', 13800), ('90s', 90), ('01:00:30', 3630), (2.5, 2.5)]
)
def test_durations(text, expected):
    assert seconds('max_time', text) == expected


def test_secrets_are_masked_and_settings_are_not():
    given = {
        'hub': {'hf_token': 'x', 'pad_token': '<pad>', 'max_tokens': 5},
        'url': 's3://a:b@c/d?X-Amz-Signature=e',
    }
    masked = {
        'hub': {'hf_token': '***', 'pad_token': '<pad>', 'max_tokens': 5},
        'url': 's3://***@c/d?X-Amz-Signature=***',
    }
    assert redact(given) == masked
    assert redact_command(['--password', 'x', 'a.api_key=y z', 'lr=1']) == [
        '--password',
        '***',
        'a.api_key=***',
        'lr=1',
    ]


OWN_CODE = """
import math
from torch import nn
from torch.nn import functional as F
from tests import kit

width = 6


def squash(scores):
    return scores.tanh() * math.pi


class Net(nn.Sequential):
    def __init__(self, width=width):
        super().__init__(nn.Linear(4, width), nn.Linear(width, 2))

    def forward(self, points):
        return squash(super().forward(points))


model = dict(type=Net)
train_dataloader = dict(dataset=dict(type=kit.Points), batch_size=4)
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.1))
loss, decay = (lambda a, b: F.cross_entropy(a, b)), [lambda step: 0.9**step]
param_scheduler = dict(type='torch.optim.lr_scheduler.LambdaLR', lr_lambda=decay, by_epoch=False)
train_cfg = dict(max_epochs=2)
randomness = dict(seed=1)
"""


def test_a_saved_config_runs_again_with_the_code_that_the_config_defined(here):
    (here / 'base.py').write_text(OWN_CODE)
    (here / 'child.py').write_text("_base_ = 'base.py'\ntrain_cfg = dict(max_epochs=1)\n")
    runs = [kit.train_from(here / 'child.py')]
    (here / 'base.py').unlink()
    for _ in range(2):
        runs.append(kit.train_from(f'{runs[-1].log_dir}/config.py'))
    assert [kit.weights(run) for run in runs] == [kit.weights(runs[0])] * 3
    assert runs[-1].iter == 5


def test_a_function_named_loss_is_the_key_unless_the_config_uses_it_as_a_helper(here):
    path, function = here / 'a.py', 'def loss(a, b):\n    return a - b\n'
    path.write_text(function)
    assert load_config(path).loss(3, 1) == 2
    path.write_text(f'{function}model = dict(criterion=loss)\n')
    assert 'loss' not in load_config(path)


def test_a_saved_config_registers_its_classes_and_finds_the_modules_beside_the_original(here):
    (here / 'project').mkdir()
    (here / 'project/beside.py').write_text('from tests.kit import Points\n')
    text = OWN_CODE.replace('class Net', '@MODELS.register_module()\nclass Net')
    text = text.replace('type=Net', "type='Net'").replace('kit.Points', "'beside.Points'")
    (here / 'project/run.py').write_text(
        f'from runner_pkg.registry import MODELS\n{text}'.replace('Net', 'Own')
    )
    first = kit.train_from(here / 'project/run.py')
    del sys.modules['beside']
    sys.path.remove(str(here / 'project'))
    assert kit.weights(kit.train_from(f'{first.log_dir}/config.py')) == kit.weights(first)
