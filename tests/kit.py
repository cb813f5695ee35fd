"""Small real models, data and hooks that the tests and the fault benchmark share."""

import json
import os
import random
from pathlib import Path

import numpy as np
import torch
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from torch import nn

from runner_pkg import Runner, load_config
from runner_pkg.hooks import Hook
from tests import clock

ROOT = Path(__file__).parents[1]


class Points(torch.utils.data.Dataset):
    """`noisy` draws from all three global generators. `reads` is per process."""

    reads = 0

    def __init__(self, size=20, noisy=False, sleep_s=0.0, transform=None):
        self.points = torch.randn(size, 4, generator=torch.Generator().manual_seed(1))
        self.noisy, self.sleep_s, self.transform = noisy, sleep_s, transform

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        Points.reads += 1
        point = self.points[index]
        if self.noisy:
            point = point + 0.1 * (torch.rand(4) + np.random.rand() + random.random())
        if self.sleep_s:
            clock.sleep(self.sleep_s)
        return self.transform(point) if self.transform else point, int(self.points[index, 0] > 0)


def net(width=8):
    return nn.Sequential(
        nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.ReLU(), nn.Linear(width, 2)
    )


class Wrapped(BaseModel):
    def __init__(self):
        super().__init__()
        self.net = net()

    def forward(self, points, labels, mode='tensor'):
        scores = self.net(points)
        return {'loss': nn.functional.cross_entropy(scores, labels)} if mode == 'loss' else scores


class Scripted(BaseMetric):
    """Gives the score that is listed for the current epoch."""

    def __init__(self, scores):
        super().__init__(prefix='')
        self.scores = scores

    def process(self, data_batch, data_samples):
        self.results.append(len(data_samples))

    def compute_metrics(self, results):
        from mmengine.logging import MessageHub

        return {'acc': self.scores[MessageHub.get_current_instance().get_info('epoch')]}


class Crash(Exception):
    pass


class At(Hook):
    """Calls `action(runner)` at `stage`, once `runner.iter` is `step`."""

    def __init__(self, stage, step, action, priority='NORMAL'):
        self.priority = priority

        def call(runner, **_):
            if step is None or runner.iter == step:
                action(runner)

        setattr(self, stage, call)


def crash(runner):
    raise Crash


def crash_at(step, stage='before_train_iter'):
    return At(stage, step, crash)


def signal_at(stage, step, number, group=False):
    return At(
        stage, step, lambda _: os.killpg(0, number) if group else os.kill(os.getpid(), number)
    )


class Calls(Hook):
    """Writes down each hook call."""

    def __init__(self):
        self.calls = []
        for stage in (*Hook.stages, 'on_exception'):
            setattr(self, stage, self._recorder(stage))

    def _recorder(self, stage):
        def record(runner, *_, batch_idx=None, **__):
            self.calls.append((stage, runner.epoch, runner.iter, batch_idx))

        return record

    def at(self, stage):
        return [call[2] for call in self.calls if call[0] == stage]


def config(work_dir, *, by_epoch=True, workers=0, persistent=False, noisy=True, every=None, **keys):
    """15 steps, 5 to an epoch, and three validations. `every` saves by steps."""
    loader = dict(batch_size=4, num_workers=workers, persistent_workers=persistent)
    limit = dict(max_epochs=3) if by_epoch else dict(max_iters=15, val_interval=5)
    saving = dict(type='CheckpointHook', **({} if by_epoch and not every else {'by_epoch': False}))
    saving['interval'] = every or (1 if by_epoch else 5)
    return {
        'work_dir': str(work_dir),
        'model': dict(type=net),
        'loss': dict(type='CrossEntropyLoss'),
        'train_dataloader': dict(loader, dataset=dict(type=Points, noisy=noisy)),
        'val_dataloader': dict(loader, dataset=dict(type=Points, size=8, noisy=noisy)),
        'val_evaluator': dict(type='Accuracy'),
        'optim_wrapper': dict(optimizer=dict(type='Adam', lr=0.01)),
        'train_cfg': dict(by_epoch=by_epoch, **limit),
        'randomness': dict(seed=3),
        'default_hooks': dict(checkpoint=saving, logger=dict(type='LoggerHook', interval=1)),
        **keys,
    }


def base_model_config(work_dir, **keys):
    """The same in mmengine's terms, so that its Runner takes it too."""
    cfg = config(work_dir, **keys)
    del cfg['loss']
    cfg.update(
        model=dict(type=Wrapped), val_cfg={}, val_evaluator=dict(type=Scripted, scores=[1, 3, 2, 4])
    )
    for name in ('train_dataloader', 'val_dataloader'):
        cfg[name]['sampler'] = dict(type='DefaultSampler', shuffle=name == 'train_dataloader')
        cfg[name]['collate_fn'] = dict(type='default_collate')
    return cfg


def stock_runner(cfg):
    from unittest.mock import patch
    from uuid import uuid4

    from mmengine.config import Config
    from mmengine.runner import Runner as Stock

    with patch('mmengine.runner.runner.collect_env', dict):
        settings = {**cfg, 'experiment_name': uuid4().hex}
        return Stock.from_cfg(Config(settings, format_python_code=False))


def train(cfg, *hooks, **keys):
    runner = Runner.from_cfg({**cfg, **keys})
    for hook in hooks:
        runner.register_hook(hook)
    runner.train()
    return runner


def train_from(path, *options):
    runner = Runner.from_cfg(load_config(path, options))
    runner.train()
    return runner


def train_until_signalled(cfg, stage, step, number, group=True):
    """For a process of its own."""
    train(cfg, signal_at(stage, step, number, group))


def weights(runner):
    return {key: value.tolist() for key, value in runner.model.state_dict().items()}


def log_of(runner):
    return Path(runner.logger.log_file).read_text()


def records(work_dir, kind='train'):
    files = sorted(Path(work_dir).glob('*/metrics.jsonl'))
    lines = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return [line for line in lines if line['kind'] == kind]


def checkpoints(work_dir):
    return sorted(path.name for path in Path(work_dir).glob('*.pth'))
