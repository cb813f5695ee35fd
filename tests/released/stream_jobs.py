"""Runs over loaders that are not sought, stopped inside an epoch. It runs on release 0.1.0 too.

To write the fixture: PYTHONPATH=<a checkout of 98e871a> python stream_jobs.py <folder>
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from runner_pkg import Runner
from runner_pkg.hooks import Hook

POINTS = torch.randn(24, 2, generator=torch.Generator().manual_seed(0))


class WithState(IterableDataset):
    place = 0

    def __len__(self):
        return 24

    def __iter__(self):
        while self.place < 24:
            self.place += 1
            yield POINTS[self.place - 1] + torch.rand(2), POINTS[self.place - 1, :1]
        self.place = 0

    def state_dict(self):
        return {'place': self.place}

    def load_state_dict(self, state):
        self.place = state['place']


class Shuffling:
    def __len__(self):
        return 6

    def __iter__(self):
        for rows in torch.randperm(24).split(4):
            yield POINTS[rows] + torch.rand(2), POINTS[rows, :1]


LOADERS = {'with_state': lambda: DataLoader(WithState(), 4), 'shuffling': Shuffling}


class Stop(Hook):
    def after_train_iter(self, runner, **_):
        if runner.iter == 8:
            runner.halt('preempted', save=True)


def train(name, work_dir, **keys):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.2), nn.Linear(2, 1))
    Runner(
        model,
        work_dir,
        loss=nn.MSELoss(),
        train_dataloader=LOADERS[name](),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        train_cfg=dict(max_epochs=3),
        randomness=dict(seed=0),
        **keys,
    ).train()
    return model[1].weight[0].tolist()


if __name__ == '__main__':
    fixture, weights = Path(sys.argv[1]).absolute(), {}
    fixture.mkdir()
    for name in LOADERS:
        with tempfile.TemporaryDirectory(dir='.') as scratch:
            weights[name] = train(name, f'{scratch}/straight')
            train(name, f'{scratch}/stopped', custom_hooks=[Stop()])
            shutil.copy(f'{scratch}/stopped/iter_9.pth', fixture / f'{name}.pth')
    (fixture / 'weights.json').write_text(json.dumps(weights) + '\n')
