"""What a step costs under each runner, beyond the model's own work.

Every contender trains the same tiny model on the same ready batches, with its default hooks and
logging, taking turns in one process. Steps are timed from the loader's side, between one batch
being taken and the next, so start-up is in no figure and logging is in all of them.
"""

import argparse
import contextlib
import logging
import os
import statistics
import sys
import tempfile
import warnings
from time import perf_counter
from unittest.mock import patch

import psutil
import torch
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner as StockRunner
from torch import nn

from runner_pkg import Runner

WARM_UP = 200
BATCH = (torch.randn(8, 16), torch.randint(4, (8,)))


class Batches:
    """A loader with no cost of its own. It notes the time and memory at the steps in `marks`."""

    dataset = ()

    def __init__(self, steps, marks=None):
        self.steps, self.marks = steps, dict.fromkeys(marks or (WARM_UP, steps - 1))

    def __len__(self):
        return self.steps

    def __iter__(self):
        marks = self.marks
        for step in range(self.steps):
            if step in marks:
                marks[step] = perf_counter(), psutil.Process().memory_info().rss
            yield BATCH

    def step_s(self, first, last):
        return (self.marks[last][0] - self.marks[first][0]) / (last - first)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 4)

    def forward(self, inputs, target):
        return nn.functional.cross_entropy(self.linear(inputs), target)


class Wrapped(BaseModel):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 4)

    def forward(self, inputs, target, mode):
        return {'loss': nn.functional.cross_entropy(self.linear(inputs), target)}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def bare(loader, folder):
    model = Plain()
    optimizer = sgd(model)
    for batch in loader:
        model(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def train_step(loader, folder):
    model = Wrapped()
    wrapper = OptimWrapper(sgd(model))
    for batch in loader:
        model.train_step(batch, wrapper)


def with_runner(runner, kind):
    def run(loader, folder):
        model = kind()
        with patch('mmengine.runner.runner.collect_env', dict):
            built = runner(
                model=model,
                work_dir=folder,
                experiment_name=os.path.basename(folder),
                train_dataloader=loader,
                optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01)),
                train_cfg=dict(by_epoch=True, max_epochs=1),
            )
        built.train()

    return run


def ignite(loader, folder):
    from ignite.engine import create_supervised_trainer

    model = nn.Sequential(nn.Linear(16, 4))
    create_supervised_trainer(model, sgd(model), nn.functional.cross_entropy).run(loader)


def ignite_engine(loader, folder):
    """Ignite's loop alone, around a step written by hand. It logs, times and saves nothing."""
    from ignite.engine import Engine

    model = Plain()
    optimizer = sgd(model)

    def step(engine, batch):
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    Engine(step).run(loader, max_epochs=1)


def lightning(loader, folder):
    import lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Plain()

        def training_step(self, batch):
            loss = self.model(*batch)
            self.log('loss', loss)
            return loss

        def configure_optimizers(self):
            return sgd(self)

    logging.getLogger('lightning.pytorch').setLevel(logging.ERROR)
    pl.Trainer(max_epochs=1, accelerator='cpu', default_root_dir=folder).fit(Module(), loader)


CONTENDERS = {
    'bare loop': bare,
    'ours, plain module': with_runner(Runner, Plain),
    'Ignite': ignite,
    'Ignite, own step': ignite_engine,
    'train_step alone': train_step,
    'ours, BaseModel': with_runner(Runner, Wrapped),
    'mmengine': with_runner(StockRunner, Wrapped),
    'Lightning': lightning,
}


def run_quietly(run, loader):
    with (
        tempfile.TemporaryDirectory() as folder,
        open(os.devnull, 'w') as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
    ):
        run(loader, folder)


def compare(steps, rounds):
    times = {name: [] for name in CONTENDERS}
    for number in range(rounds):
        for name, run in CONTENDERS.items():
            if name != 'Lightning' or number < 3:
                loader = Batches(steps)
                run_quietly(run, loader)
                times[name].append(loader.step_s(WARM_UP, steps - 1) * 1e6)

    def added(name, base):
        return statistics.median(a - b for a, b in zip(times[name], times[base], strict=False))

    print(f'{"":20}{"us a step":>10}{"over the bare loop":>20}')
    for name, each in times.items():
        print(f'{name:20}{statistics.median(each):10.1f}{added(name, "bare loop"):20.1f}')
    ours, theirs = (added(name, 'train_step alone') for name in ('ours, BaseModel', 'mmengine'))
    plain, other = (added(name, 'bare loop') for name in ('ours, plain module', 'Ignite'))
    print(
        f'BaseModel: we add {ours:.1f} us, mmengine {theirs:.1f}: '
        f'{ours / theirs:.2f} (target: 0.25)'
    )
    print(
        f'Plain module: we add {plain:.1f} us, Ignite {other:.1f}: {plain / other:.2f} (target: 1)'
    )
    return ours <= theirs / 4 and plain < other


def endure(steps):
    """The median of 20 stretches of 500 steps from step 1,000, and of the last 20."""
    starts = (range(1000, 11_001, 500), range(steps - 10_001, steps, 500))
    loader = Batches(steps, [*starts[0], *starts[1]])
    run_quietly(CONTENDERS['ours, plain module'], loader)
    early, late = (
        statistics.median(loader.step_s(at, at + 500) for at in each[:-1]) for each in starts
    )
    memory = loader.marks[steps - 1][1] / loader.marks[1000][1]
    print(
        f'Step {steps:,} against step 1,000: time {late / early:.3f}, '
        f'memory {memory:.3f} (target: 1.1)'
    )
    return late <= 1.1 * early and memory <= 1.1


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--steps', type=int, default=2000)
    parser.add_argument('--rounds', type=int, default=15)
    parser.add_argument('--million', action='store_true', help='run the long-run check instead')
    args = parser.parse_args()
    warnings.simplefilter('ignore')
    torch.set_num_threads(1)
    sys.exit(not (endure(1_000_000) if args.million else compare(args.steps, args.rounds)))
