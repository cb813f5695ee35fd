import gzip
import json
import os
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from runner_pkg import Runner, load_config
from runner_pkg.cli import main
from runner_pkg.errors import InputError
from runner_pkg.examples.mnist import MnistDigits
from runner_pkg.examples.text import TextWindows
from tests import clock, kit

CONFIGS = kit.ROOT / 'configs'


def train(name, folder, *overrides):
    runner = Runner.from_cfg(load_config(CONFIGS / name, [f'work_dir={folder}', *overrides]))
    runner.train()
    return kit.records(folder, 'val')


@pytest.mark.slow
def test_the_mnist_config_reaches_95_percent_through_the_tools(tmp_path):
    def tool(name, *arguments):
        command = [sys.executable, kit.ROOT / 'tools' / name, CONFIGS / 'mnist_cnn.py', *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True, stderr=subprocess.STDOUT)

    output = tool('train.py')
    assert 'Self CPU time total' in output and 'warning' not in output.lower()
    accuracy = kit.records(tmp_path / 'work_dirs/mnist_cnn', 'val')[-1]['accuracy/top1']
    assert accuracy >= 95
    assert f'accuracy/top1: {accuracy:.4f}' in tool('test.py', 'work_dirs/mnist_cnn/epoch_6.pth')


@pytest.mark.parametrize('name, pack', [(str, bytes), (lambda n: n.upper() + '.GZ', gzip.compress)])
def test_idx_files_give_the_same_digits(tmp_path, name, pack):
    digits = MnistDigits('test')
    pixels = (digits.images * 255).round().byte().numpy().tobytes()
    (tmp_path / name('t10k-images-idx3-ubyte')).write_bytes(
        pack(struct.pack('>4I', 0x803, 1000, 28, 28) + pixels)
    )
    labels = tmp_path / name('t10k-labels.idx1-ubyte')
    labels.write_bytes(pack(struct.pack('>2I', 0x801, 1000) + bytes(digits.labels)))
    read = MnistDigits('test', str(tmp_path))
    assert torch.equal(read.images, digits.images) and read.labels == digits.labels
    labels.write_bytes(labels.read_bytes()[:20])
    with pytest.raises(InputError, match='not a whole IDX file'):
        MnistDigits('test', str(tmp_path))


def test_the_language_model_learns(tmp_path):
    first, second = train(
        'text_transformer.py', tmp_path, 'train_cfg.max_iters=40', 'train_cfg.val_interval=20'
    )
    assert second['loss'] < first['loss'] < np.log(256) - 1


def test_text_as_users_save_it_gives_the_same_tokens(tmp_path):
    text = 'café au lait\n' * 40
    for data in (text.encode(), text.replace('\n', '\r\n').encode('utf-8-sig')):
        (tmp_path / 'text').write_bytes(data)
        assert bytes(TextWindows(str(tmp_path / 'text')).tokens) == text.encode()[:-64]
    for data in (text.encode('utf-16'), gzip.compress(text.encode())):
        (tmp_path / 'text').write_bytes(data)
        with pytest.raises(InputError, match='Save it as UTF-8, uncompressed'):
            TextWindows(str(tmp_path / 'text'))


def test_folders_of_images_train(tmp_path):
    for colour in ('red', 'blue'):
        (tmp_path / 'photos' / colour).mkdir(parents=True)
        (tmp_path / 'photos' / colour / '._junk.png').write_text('left by macOS')
        for index in range(40):
            image = Image.new('RGB', (20 + index, 30), colour)
            image.convert('P' if index % 2 else 'RGB').save(
                tmp_path / 'photos' / colour / f'{index}.{"PNG" if index % 2 else "jpg"}'
            )
    results = train(
        'image_folder.py', tmp_path / 'run', f'data_root={tmp_path}/photos', 'num_classes=2'
    )
    assert results[-1]['accuracy/top1'] == 100


@pytest.mark.slow
@pytest.mark.parametrize(
    'name', ['video_conv3d.py', 'slow_loader.py', 'diffusion.py', 'packed_muon.py']
)
def test_the_other_configs_pass_a_smoke_run(name, here, capsys):
    assert main(['train', str(CONFIGS / name), '--smoke']) == 0
    assert 'WARNING' not in capsys.readouterr().out


def test_a_starter_project_trains_in_mixed_precision_and_is_not_overwritten(here):
    assert main(['init', 'my project']) == 0
    assert main(['train', 'my project/config.py', '--amp', '--work-dir', 'out', '--progress']) == 0
    assert kit.records(here / 'out', 'val')[-1]['accuracy/top1'] > 95
    assert 'loss_scaler' in torch.load(here / 'out/epoch_5.pth')['optimizer']
    assert main(['init', 'my project']) == 2


@pytest.mark.slow
@pytest.mark.skipif(
    'RUNNER_PKG_HUB' not in os.environ, reason='downloads a model; set RUNNER_PKG_HUB'
)
def test_gpt2_is_fine_tuned_and_hub_weights_load(tmp_path):
    short = ['train_cfg.max_iters=12', 'train_cfg.val_interval=12']
    cfg = load_config(CONFIGS / 'finetune_gpt2.py', [f'work_dir={tmp_path}/a'])
    pretrained = Runner.from_cfg(cfg)
    before = pretrained.val()['loss']
    with clock.faked(), clock.costed_operators():
        assert train('finetune_gpt2.py', tmp_path / 'b', *short)[-1]['loss'] < before - 0.1
    assert (
        json.loads((tmp_path / 'b/diagnosis.json').read_text())['modules'][0]['name'] == 'lm_head'
    )
    cfg.model = type(pretrained.model)(pretrained.model.config)
    cfg.load_from = 'hf://distilbert/distilgpt2'
    assert Runner.from_cfg(cfg).val()['loss'] == pytest.approx(before)
