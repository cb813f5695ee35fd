"""What finding users' state costs, by the number of small objects that training never changes.

python benchmarks/state.py [--scale 1]
"""

import argparse
import os
import statistics
import tempfile
import time
from types import SimpleNamespace

import torch

from runner_pkg import Runner
from runner_pkg.hooks import Hook

BATCHES, EPOCHS = 60, 6


def records(count):
    return [[SimpleNamespace(path='a.jpg', time=n) for n in range(50)] for _ in range(count // 50)]


class Clips(torch.utils.data.Dataset):
    def __init__(self, count):
        self.generator, self.clips = torch.Generator(), records(count)

    def __len__(self):
        return BATCHES

    def __getitem__(self, index):
        return torch.randn(4, generator=self.generator), index % 2


class Laps(Hook):
    def __init__(self):
        self.times = []

    def before_train_epoch(self, runner):
        self.times.append(time.perf_counter())


def measure(*, in_dataset=0, in_model=0, workers=0):
    """Seconds before the first epoch, for an epoch with its save and validation, and in workers."""
    model, dataset, laps = torch.nn.Linear(4, 2), Clips(in_dataset), Laps()
    model.vocabulary = records(in_model)
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(
            model,
            folder,
            loss=torch.nn.CrossEntropyLoss(),
            train_dataloader=dict(dataset=dataset, batch_size=1, num_workers=workers),
            val_dataloader=dict(dataset=dataset, batch_size=BATCHES),
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
            train_cfg=dict(max_epochs=EPOCHS),
            custom_hooks=[laps],
            log_level='ERROR',
        )
        began, children_s = time.perf_counter(), sum(os.times()[2:4])
        runner.train()
    epochs = [end - start for start, end in zip(laps.times, laps.times[1:], strict=False)]
    worker_s = (sum(os.times()[2:4]) - children_s) / EPOCHS
    return laps.times[0] - began, statistics.median(epochs), worker_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--scale', type=float, default=1, help='of the numbers of objects')
    scale = parser.parse_args().scale
    measure()
    print('| Small objects | Start | An epoch | With none | Ratio |\n|---|---|---|---|---|')
    for where, count, workers in (
        ('in_dataset', 50_000, 1),
        ('in_dataset', 500_000, 0),
        ('in_model', 50_000, 0),
        ('in_model', 500_000, 0),
    ):
        count, column = int(count * scale), 2 if workers else 1
        none, many = measure(workers=workers), measure(workers=workers, **{where: count})
        title = f'{count:,} {where.replace("_", " the ")}' + ", in its worker's CPU time" * workers
        figures = f'{many[0]:.2f} s | {many[column]:.2f} s | {none[column]:.2f} s'
        print(f'| {title} | {figures} | {many[column] / none[column]:.1f} |', flush=True)


if __name__ == '__main__':
    main()
