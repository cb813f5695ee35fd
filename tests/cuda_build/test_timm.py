"""timm and torchvision, which need the CUDA build of torch. No GPU is needed."""

import subprocess
import sys

import pytest
import torch
from PIL import Image

from runner_pkg import Runner, load_config
from runner_pkg.examples.mnist import MnistDigits
from runner_pkg.hooks import Hook
from tests import kit

pytestmark = [pytest.mark.slow, pytest.mark.cuda_build]
CONFIG = kit.ROOT / 'configs/finetune_timm.py'
STEPS = 5


class FirstSteps(Hook):
    def __init__(self):
        self.losses = []

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.losses.append(outputs['loss'].item())
        if len(self.losses) == STEPS:
            runner.halt('enough')


def by_hand():
    """The same job with nothing of ours but the raw digits, and nothing of mmengine's."""
    import timm
    from torchvision.transforms import v2

    torch.manual_seed(0)
    model = timm.create_model('resnet18.a1_in1k', pretrained=True, num_classes=10)
    statistics = model.pretrained_cfg['mean'], model.pretrained_cfg['std']
    prepare = v2.Compose([v2.Resize(64), v2.RGB(), v2.Normalize(*statistics)])
    digits = MnistDigits('train')
    order = torch.randperm(len(digits), generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * 125)
    losses = []
    for indices in order.split(32)[:STEPS]:
        images = torch.stack([prepare(digits.images[index]) for index in indices])
        labels = torch.tensor(digits.labels)[indices]
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return model, losses


def test_this_is_the_cuda_build():
    assert torch.version.cuda


def test_the_first_steps_equal_a_hand_written_loops(tmp_path):
    runner = Runner.from_cfg(load_config(CONFIG, [f'work_dir={tmp_path}', 'device=cpu']))
    first = runner.register_hook(FirstSteps())
    runner.train()
    model, losses = by_hand()
    assert first.losses == losses
    torch.testing.assert_close(runner.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_config_reaches_96_percent_through_the_tool(tmp_path):
    command = [sys.executable, kit.ROOT / 'tools/train.py', CONFIG]
    threads = ['--cfg-options', 'env_cfg.num_threads=2']
    output = subprocess.check_output(command + threads, cwd=tmp_path, text=True)
    assert 'WARNING' not in output
    assert kit.records(tmp_path / 'work_dirs/finetune_timm', 'val')[-1]['accuracy/top1'] >= 96


def test_it_takes_a_folder_of_the_users_images(tmp_path):
    for colour in ('red', 'green', 'blue'):
        (tmp_path / colour).mkdir()
        for index in range(10):
            Image.new('RGB', (40 + index, 50), colour).save(tmp_path / colour / f'{index}.jpg')
    options = [f'data_root={tmp_path}', 'num_classes=3', 'size=32', f'work_dir={tmp_path}/.run']
    runner = Runner.from_cfg(load_config(CONFIG, options))
    assert runner.train().fc.out_features == 3 and len(runner.val_dataloader.dataset) == 6
