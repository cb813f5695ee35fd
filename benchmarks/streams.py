"""Resuming other libraries' loaders: random kills, and the time that reading again takes.

`kills` takes its jobs from the conformance matrix, and needs what `make test-slow` installs.
"""

import argparse
import io
import random
import signal
import statistics
import sys
import tempfile
from collections import Counter
from contextlib import closing, redirect_stdout
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

sys.path.insert(0, str(Path(__file__).parents[1]))

from runner_pkg import Runner
from runner_pkg.hooks import Hook
from tests.conformance.child import Signal
from tests.conformance.forking import ForkServer
from tests.conformance.rows import ROWS, loaders
from tests.conformance.runs import Runs

EPOCHS = 6
SAVING = dict(default_hooks=dict(checkpoint=dict(interval=1, by_epoch=False, max_keep_ckpts=1)))


def kills(count, seed):
    """Each run saves after every step, and gets SIGKILL up to 20 ms after a random one."""
    chance, outcomes = random.Random(seed), Counter()
    names = [name for name, row in ROWS.items() if row.__module__ == loaders.__name__]
    setups = [(name, ranks) for name in names for ranks in (1, 2)]
    with tempfile.TemporaryDirectory() as root, closing(ForkServer()) as server:
        for number, (name, ranks) in enumerate(setups):
            runs = Runs(ROWS[name], lambda _: server, Path(tempfile.mkdtemp(dir=root)))
            plan = dict(ranks=ranks, epochs=EPOCHS)
            with redirect_stdout(io.StringIO()):
                straight = runs.runner(keys=SAVING, **plan)
            for _ in range(number, count, len(setups)):
                step, delay_s = chance.randrange(2, straight.steps - 2), chance.uniform(1e-4, 0.02)
                kill, folder = (
                    Signal(signal.SIGKILL, 'before_train_iter', step, delay_s),
                    runs.new_folder(),
                )
                with redirect_stdout(io.StringIO()):
                    runs.runner(work_dir=folder, keys=SAVING, signal=kill, **plan)
                    resumed = runs.runner(work_dir=folder, keys=dict(SAVING, resume='auto'), **plan)
                is_equal = resumed.state == straight.state
                has_warned = any('bit-exact' in text for text in resumed.warnings)
                outcomes[is_equal, has_warned] += 1
                if has_warned or not is_equal:
                    print(f'{name}, {ranks} ranks, step {step + 1}: {is_equal=} {resumed.warnings}')
    equal, warned = outcomes[True, False] + outcomes[True, True], outcomes[True, True]
    print(f'{equal} of {outcomes.total()} kills end bit-equal, {warned} of them with a warning.')
    return equal == outcomes.total()


class Buffered(IterableDataset):
    """Arrays of `width` numbers through a shuffle buffer."""

    def __init__(self, width):
        self.width = width

    def __iter__(self):
        generator, buffer = np.random.default_rng(0), []
        while True:
            buffer.append(generator.standard_normal(self.width, np.float32))
            if len(buffer) == 256:
                yield buffer.pop(random.randrange(256))


class Model(torch.nn.Linear):
    calls = 0

    def forward(self, inputs):
        Model.calls += 1
        return super().forward(inputs).square().mean()


class Stopwatch(Hook):
    """From the start of the steps to the first batch."""

    def before_steps(self, runner):
        Stopwatch.began, Model.calls = perf_counter(), 0

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        Stopwatch.seconds, Stopwatch.calls = perf_counter() - Stopwatch.began, Model.calls


def reading(batches, width, workers, rounds=7):
    def loader():
        return DataLoader(Buffered(width), 32, num_workers=workers)

    def train(folder, steps, **keys):
        Runner(
            Model(width, 1),
            folder,
            train_dataloader=loader(),
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=1e-6)),
            train_cfg=dict(max_iters=steps),
            log_level='ERROR',
            **keys,
        ).train()

    ratios = []
    with tempfile.TemporaryDirectory() as root:
        train(root, batches, default_hooks=dict(checkpoint=dict(interval=batches)))
        for number in range(rounds):
            began, iterator = perf_counter(), iter(loader())
            for _ in range(batches + 1):
                next(iterator)
            alone_s = perf_counter() - began
            del iterator
            start = f'{root}/iter_{batches}.pth'
            train(f'{root}/{number}', batches + 1, resume=start, custom_hooks=[Stopwatch()])
            ratios.append(Stopwatch.seconds / alone_s)
    print(
        f'{alone_s / batches * 1e3:.2f} ms a batch, {workers} workers: '
        f'{statistics.median(ratios):.2f} of the loader alone ({min(ratios):.2f} to '
        f'{max(ratios):.2f}; target 1.1), with {Stopwatch.calls} calls of the model'
    )
    return statistics.median(ratios) <= 1.1


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('what', choices=('kills', 'reading'))
    parser.add_argument('--kills', type=int, default=200)
    parser.add_argument('--seed', type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.what == 'kills':
        sys.exit(not kills(args.kills, args.seed))
    sys.exit(not all([reading(5000, 16, 0), reading(600, 4096, 0), reading(600, 4096, 1)]))
