"""Builds small real runs on mmengine's Runner and on ours."""

import logging
import random
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, MODELS
from torch import nn


def small_net():
    """BatchNorm and dropout show any stray forward pass and any draw from the RNG."""
    return nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 3)
    )


class Classifier(BaseModel):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, inputs, target=None, mode='tensor'):
        scores = self.net(inputs)
        if mode == 'loss':
            return {'loss': nn.functional.cross_entropy(scores, target)}
        if mode == 'predict':
            return [dict(pred=row, target=label) for row, label in zip(scores, target, strict=True)]
        return scores


class Points(torch.utils.data.Dataset):
    """Three classes: which of the first three numbers is largest."""

    metainfo = {'classes': ('first', 'second', 'third')}

    def __init__(self, size, shape):
        self.inputs = torch.randn(size, *shape, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.inputs[index].flatten()[:3].argmax()


class Witness(Hook):
    """Keeps what the run really did, and crashes it on request."""

    def __init__(self, crash_at):
        self.crash_at, self.losses, self.metrics = crash_at, {}, {}

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == self.crash_at:
            raise ZeroDivisionError('planted')

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.losses[runner.iter + 1] = outputs['loss'].item()

    def after_val_epoch(self, runner, metrics=None):
        self.metrics[runner.iter] = dict(metrics)


class Run:
    """A runner, and what a test asks about it."""

    def __init__(self, runner, crash_at):
        self.runner, self.work_dir = runner, Path(runner.work_dir)
        witness = Witness(crash_at)
        runner.register_hook(witness)
        self.losses, self.metrics, self.records = witness.losses, witness.metrics, []
        handler = logging.Handler(logging.INFO)
        handler.emit = self.records.append
        runner.logger.addHandler(handler)

    def train(self):
        self.runner.train()
        return self

    def crash(self):
        with pytest.raises(Exception, match='planted'):
            self.runner.train()
        return self

    def hook(self, name):
        return next(hook for hook in self.runner.hooks if type(hook).__name__ == name)

    def mean_loss(self, first, last):
        return np.mean([self.losses[step] for step in range(first, last + 1)])

    def outcome(self):
        """All that a hook which only watches must leave as it would be without it."""
        weights = {key: value.tolist() for key, value in self.runner.model.state_dict().items()}
        rngs = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return self.losses, weights, rngs

    @property
    def net(self):
        return getattr(self.runner.model, 'net', self.runner.model)

    @property
    def lines(self):
        return [line for record in self.records for line in record.getMessage().splitlines()]

    @property
    def log(self):
        return '\n'.join(self.lines)

    @property
    def warnings(self):
        """Those about hooks; mmengine has some of its own."""
        messages = [each.getMessage() for each in self.records if each.levelno >= logging.WARNING]
        return [each for each in messages if 'FileClient' not in each and 'HardDisk' not in each]


@pytest.fixture(params=['stock', 'ours', 'plain'])
def runner_kind(request):
    """mmengine's Runner, ours with the same BaseModel, or ours with a plain nn.Module.

    A test narrows it with `pytest.mark.parametrize('runner_kind', [...])`.
    """
    return request.param


@pytest.fixture
def runner_from(runner_kind, monkeypatch):
    """A function from a config dict to a runner."""
    if runner_kind == 'stock':
        from mmengine.runner import Runner

        # Neither matters here, and they are most of the time that a small run takes.
        monkeypatch.setattr(Runner, '_log_env', lambda *_: None)
        monkeypatch.setattr('mmengine.Config.pretty_text', '')
        # It cannot read its own checkpoints otherwise.
        monkeypatch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')
    else:
        from runner_pkg import Runner
    return Runner.from_cfg


@pytest.fixture
def make_run(runner_kind, runner_from, tmp_path, monkeypatch):
    """A function from hook configs to a Run: by default two epochs of six steps, validated."""

    def make(*hooks, net=small_net, shape=(4,), size=48, batch_size=8, epochs=2, **changes):
        def model():
            return net() if runner_kind == 'plain' else Classifier(net())

        monkeypatch.setitem(MODELS.module_dict, 'HookTestModel', model)
        monkeypatch.setitem(DATASETS.module_dict, 'HookTestPoints', Points)
        crash_at = changes.pop('crash_at', None)

        def loader(shuffle):
            return dict(
                dataset=dict(type='HookTestPoints', size=size, shape=shape),
                sampler=dict(type='DefaultSampler', shuffle=shuffle),
                collate_fn=dict(type='default_collate'),
                batch_size=batch_size,
            )

        cfg = dict(
            model=dict(type='HookTestModel'),
            work_dir=str(tmp_path / 'work'),
            experiment_name=uuid.uuid4().hex,
            randomness=dict(seed=0),
            train_dataloader=loader(True),
            train_cfg=dict(by_epoch=True, max_epochs=epochs),
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.2)),
            default_hooks=dict(checkpoint=None),
            custom_hooks=[{**hook, 'type': f'runner_pkg.{hook["type"]}'} for hook in hooks],
        )
        for phase in ('val', 'test'):
            cfg[f'{phase}_dataloader'] = loader(False)
            cfg[f'{phase}_evaluator'] = dict(type='runner_pkg.Accuracy')
            cfg[f'{phase}_cfg'] = {}
        if runner_kind == 'plain':
            cfg['loss'] = dict(type='CrossEntropyLoss')
        if 'resume' in changes:
            cfg['default_hooks'] = dict(checkpoint=dict(type='CheckpointHook', interval=1))
        return Run(runner_from({**cfg, **changes}), crash_at)

    return make
