"""Small streams, and a job that notes which samples it has trained on."""

import itertools
import random

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from runner_pkg import Runner
from tests import clock, kit

# Module-level, so that no checkpoint restores them.
TRAINED, READ = [], []


class Noting(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, numbers):
        if self.training:
            TRAINED.extend(int(number) for number in numbers)
        scores = super().forward(nn.functional.dropout(numbers[:, None] / 100, 0.1, self.training))
        return {'loss': (scores - 1).square().mean(), 'pred': scores}


class Numbers(IterableDataset):
    def __init__(self, size=40, seconds=0.0):
        self.size, self.seconds = size, seconds

    def order(self):
        return range(self.size)

    def __iter__(self):
        for number in self.order():
            READ.append(number)
            if self.seconds:
                clock.sleep(self.seconds)
            yield torch.tensor(float(number))


class Unseeded(Numbers):
    """It shuffles within blocks of 8, by the system's generator."""

    def order(self):
        for start in range(0, self.size, 8):
            yield from random.SystemRandom().sample(range(start, start + 8), 8)


class KeepsItsPlace(Numbers):
    place = 0

    def order(self):
        while self.place < self.size:
            self.place += 1
            yield self.place - 1
        self.place = 0

    def state_dict(self):
        return {'place': self.place}

    def load_state_dict(self, state):
        self.place = state['place']


class ForgetsItsBuffer(KeepsItsPlace):
    def order(self):
        source, generator = super().order(), random.Random(0)
        buffer = list(itertools.islice(source, 10))
        while buffer:
            yield buffer.pop(generator.randrange(len(buffer)))
            buffer += itertools.islice(source, 1)


class GoesOn(Numbers):
    """Each pass takes the next samples of one endless iterator."""

    def __init__(self, size=40):
        super().__init__(size)
        self.numbers = (number for number in itertools.count())

    def order(self):
        return itertools.islice(self.numbers, self.size)


class CarriesOver(Numbers):
    """It packs 20 at a time, and keeps what is left for the next pass."""

    def __init__(self):
        super().__init__(42)
        self.left = []

    def order(self):
        for number in range(self.size):
            self.left.append(number)
            if len(self.left) == 20:
                full, self.left = self.left, []
                yield from full


class ShufflesAndCarriesOver(CarriesOver):
    def __init__(self):
        super().__init__()
        self.generator = random.Random(1)

    def order(self):
        for number in self.generator.sample(range(self.size), self.size):
            self.left.append(number)
            if len(self.left) == 20:
                full, self.left = self.left, []
                yield from full


class ShufflesAtOnce(Numbers):
    """Its `__iter__` draws before the first sample is asked for."""

    def __iter__(self):
        return iter(torch.tensor(random.sample(range(self.size), self.size)).float())


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def runner_for(work_dir, loader, *hooks, **keys):
    torch.manual_seed(0)
    if isinstance(loader, IterableDataset):
        loader = DataLoader(loader, 4)
    defaults = dict(
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        train_cfg=dict(max_epochs=3),
        randomness=dict(seed=0),
    )
    settings = {**defaults, 'train_dataloader': loader, 'custom_hooks': list(hooks), **keys}
    return Runner(Noting(), work_dir, **settings)


def train(work_dir, loader, *hooks, **keys):
    runner = runner_for(work_dir, loader, *hooks, **keys)
    TRAINED.clear()
    READ.clear()
    runner.train()
    return runner


def halt_at(step):
    return kit.At('after_train_iter', step - 1, lambda runner: runner.halt('preempted', save=True))
