"""`runner.log` and its kin, `eval_step`, metrics that are functions, and `hparams`."""

import argparse
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from runner_pkg import Runner
from runner_pkg.cli import main
from runner_pkg.errors import InputError
from runner_pkg.hooks import Hook
from runner_pkg.logs.sinks.json_lines import read_media
from tests import kit

MARKUP = '<script>alert(1)</script> **bold**'


class Logs(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        runner.log('step', torch.tensor(runner.iter + 1))
        if runner.iter % 4 == 3:
            runner.log('rare', runner.iter + 1)

    def after_val_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        runner.log('batch', batch_idx)

    def after_train_epoch(self, runner):
        runner.log('per epoch', runner.epoch)
        runner.log_image('a/picture', torch.full((3, 3, 2, 2), runner.epoch / 2))
        runner.log_text('note', MARKUP)
        runner.log_table('rows', [{'text': MARKUP, 'score': torch.tensor(0.5)}])


def values(runner, kind, name):
    return [(r['iter'], r[name]) for r in runner.history if r['kind'] == kind and name in r]


def test_everything_is_logged_once_in_each_place_across_a_crash(tmp_path):
    hooks = [Logs(), dict(type='TensorboardHook', graph=False, interval=5)]
    cfg = kit.config(tmp_path, every=4, resume=True)
    cfg['default_hooks']['logger']['interval'] = 5
    with pytest.raises(kit.Crash):
        kit.train(cfg, *hooks, kit.crash_at(11))
    runner = kit.train(cfg, *hooks)
    assert values(runner, 'train', 'step') == [(5, 3), (10, 8), (15, 13)]
    assert values(runner, 'train', 'rare') == values(runner, 'epoch', 'rare')
    assert values(runner, 'train', 'rare') == [(5, 4), (10, 8), (15, 12)]
    assert values(runner, 'val', 'batch') == [(5, 0.5), (10, 0.5), (15, 0.5)]
    assert values(runner, 'log', 'per epoch') == [(5, 0), (10, 1), (15, 2)]
    media = list(read_media(sorted(tmp_path.glob('2*'))))
    assert [(item.iter, item.kind) for item in media] == [
        (step, kind) for step in (5, 10, 15) for kind in ('image', 'text', 'table')
    ]
    assert (
        np.asarray(Image.open(media[3].path))[..., 0].tolist()
        == [[128] * 4] * 2 + [[128, 128, 0, 0]] * 2
    )
    assert media[1].text() == MARKUP and media[2].table().rows == [[MARKUP, 0.5]]

    events = EventAccumulator(
        str(next((tmp_path / 'tensorboard').iterdir())), {'tensors': 0}
    ).Reload()
    for found in (
        events.Scalars('train/rare'),
        events.Scalars('per epoch'),
        events.Images('a/picture'),
        events.Tensors('rows/text_summary'),
    ):
        assert [event.step for event in found] == [5, 10, 15]
    assert b'<script>' not in events.Tensors('note/text_summary')[0].tensor_proto.string_val[0]

    assert main(['report', str(tmp_path), '--output', str(tmp_path / 'page.html')]) == 0
    page = (tmp_path / 'page.html').read_text()
    assert page.count('data:image/png') == 3 and 'per epoch' in page
    assert '&lt;script&gt;' in page and '<script>' not in page


@pytest.mark.parametrize(
    'image, size, first',
    [
        (torch.ones(5, 7), (7, 5), 255),
        (torch.zeros(3, 5, 7).bfloat16(), (7, 5), (0, 0, 0)),
        (np.full((5, 7, 3), 9, np.uint8), (7, 5), (9, 9, 9)),
        (np.ones((4, 5, 3)), (5, 4), (255, 255, 255)),
        ([Image.new('L', (7, 5), 3)] * 2, (14, 5), (3, 3, 3)),
    ],
)
def test_images_of_each_kind_and_from_the_visualizer(tmp_path, image, size, first):
    def log(runner):
        runner.log_image('own', image)
        runner.visualizer.add_image('drawn', np.zeros((2, 6, 3), np.uint8))

    runner = Runner.from_cfg(kit.config(tmp_path))
    runner.register_hook(kit.At('before_val', None, log))
    runner.val()
    own, drawn = (Image.open(item.path) for item in read_media([Path(runner.log_dir)]))
    assert (own.size, own.getpixel((0, 0)), drawn.size) == (size, first, (6, 2))


@pytest.mark.parametrize(
    'method, arguments, cause',
    [
        ('log', ('a', torch.ones(2)), 'must be a single number'),
        ('log', (1.0, 'a'), 'needs a name first'),
        ('log_image', ('a', torch.ones(8, 5, 5)), r'images\[:, None\]'),
        ('log_text', ('a', ['b']), 'must be text'),
        ('log_table', ('a', [[1, 2]]), 'columns='),
    ],
)
def test_what_cannot_be_logged_is_named(tmp_path, method, arguments, cause):
    with pytest.raises(InputError, match=cause):
        getattr(Runner(kit.net(), tmp_path), method)(*arguments)


def words(step, batch, suffix):
    assert not (torch.is_grad_enabled() or step.model.training)
    step.runner.log('phase', ['val', 'test', 'predict'].index(step.phase))
    pred = [f'{int(x[0] > 0)}{suffix}' for x in batch[0]]
    return dict(pred=pred, target=[f'{int(x[0] > 0)}!' for x in batch[0]], loss=torch.tensor(2.0))


def share_right(preds, targets):
    Runner.current().log_text('first', preds[0])
    return dict(right=sum(map(str.__eq__, preds, targets)) / len(preds), count=len(preds))


def test_an_eval_step_gives_text_to_a_function_to_torchmetrics_and_to_predict(tmp_path):
    text = pytest.importorskip('torchmetrics.text')
    cfg = kit.config(tmp_path, eval_step=dict(type=words, suffix='!'))
    cfg.update(test_dataloader=cfg['val_dataloader'], test_evaluator=text.CharErrorRate())
    runner = Runner.from_cfg({**cfg, 'val_evaluator': share_right})
    assert runner.val() == dict(right=1, count=8, loss=2, phase=0)
    assert runner.test() == dict(CharErrorRate=0, loss=2, phase=1)
    lines = runner.predict().read_text().splitlines()
    assert len(lines) == 8 and {json.loads(line)['pred'] for line in lines} == {'0!', '1!'}


def test_a_metric_that_names_its_first_argument_y_true_gets_the_targets_there(tmp_path):
    def first(y_true, y_pred):
        return y_true[0].numel()

    assert Runner.from_cfg(kit.config(tmp_path, val_evaluator=first)).val()['first'] == 1


def test_hparams_reach_run_json_and_the_table_of_runs_without_secrets(tmp_path, capsys):
    for width in (16, 32):
        hparams = argparse.Namespace(width=width, data=Path('a'), api_key='made-up-1')
        hparams.kinds = [torch.bfloat16, torch.nn.ReLU]
        keys = dict(hparams=hparams, train_cfg=dict(max_epochs=1))
        runner = kit.train(kit.config(tmp_path / str(width), **keys))
    saved = json.loads(Path(runner.log_dir, 'run.json').read_text())
    kinds = ['torch.bfloat16', 'torch.nn.modules.activation.ReLU']
    assert saved['hparams'] == dict(width=32, data='a', api_key='***', kinds=kinds)
    capsys.readouterr()
    assert main(['runs', str(tmp_path)]) == 0 and 'width' in capsys.readouterr().out
