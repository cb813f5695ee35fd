"""mmpretrain's LeNet config, unedited, on both runners and under both train scripts."""

import json

import pytest
import torch

pytestmark = pytest.mark.slow

OPTIONS = [
    *('--cfg-options', 'randomness.seed=0'),
    *('train_dataloader.dataset.download=False', 'val_dataloader.dataset.download=False'),
]
OURS = 'runner_type=runner_pkg.Runner'


@pytest.fixture(scope='module')
def config(lab):
    return lab.shipped('mmpretrain', 'configs/lenet/lenet5_mnist.py')


@pytest.fixture(scope='module')
def their_script(lab, config):
    script = lab.shipped('mmpretrain', 'tools/train.py')
    return lambda work_dir, *more: lab.run(script, config, '--work-dir', work_dir, *OPTIONS, *more)


@pytest.fixture(scope='module')
def stock(lab, their_script):
    their_script('stock')
    return weights(lab.folder / 'stock')


@pytest.fixture(scope='module')
def printed(lab, config):
    return lab.train(config, 'ours', *OPTIONS)


def weights(work_dir):
    return dict(torch.load(work_dir / 'epoch_5.pth', weights_only=False)['state_dict'])


def steps_diagnosed(work_dir):
    return json.loads((work_dir / 'diagnosis.json').read_text())['steps']


def test_our_script_ends_with_the_stock_weights(lab, stock, printed):
    torch.testing.assert_close(weights(lab.folder / 'ours'), stock, rtol=0, atol=0)
    assert steps_diagnosed(lab.folder / 'ours') == 5 * 32


def test_little_is_printed_before_the_first_step(printed):
    before = printed[: printed.index('Epoch 1')].splitlines()
    assert len(before) < 20
    # mmpretrain's MNIST class has two warnings of its own, on any runner.
    theirs = ('test_mode=True', 'mmpretrain/datasets/mnist.py')
    warnings = [line for line in before if 'warning' in line.lower()]
    assert [line for line in warnings if not any(each in line for each in theirs)] == []


def test_their_script_with_our_runner_ends_with_the_stock_weights(lab, stock, their_script):
    their_script('swapped', OURS)
    torch.testing.assert_close(weights(lab.folder / 'swapped'), stock, rtol=0, atol=0)
    assert steps_diagnosed(lab.folder / 'swapped') == 5 * 32


def test_a_resumed_run_ends_with_the_stock_weights(lab, stock, printed, their_script):
    their_script('resumed', OURS, '--resume', 'ours/epoch_1.pth')
    torch.testing.assert_close(weights(lab.folder / 'resumed'), stock, rtol=0, atol=0)
    assert steps_diagnosed(lab.folder / 'resumed') == 4 * 32
