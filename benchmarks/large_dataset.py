"""The time and the memory of a start and of a resume, on 100 million shuffled samples."""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LOADERS = ('DefaultSampler', 'InfiniteSampler', 'DataLoader')


def train(kind, size, folder, steps):
    import torch

    from runner_pkg import Runner

    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return size

        def __getitem__(self, index):
            return torch.full((4,), index / size), index % 2

    loader = dict(dataset=Numbers(), batch_size=32, sampler=dict(type=kind))
    began = time.perf_counter()
    Runner(
        torch.nn.Linear(4, 2),
        folder,
        loss=dict(type='CrossEntropyLoss'),
        train_dataloader=torch.utils.data.DataLoader(Numbers(), 32, True)
        if kind == 'DataLoader'
        else loader,
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        train_cfg=dict(max_iters=steps),
        resume=True,
        log_level='ERROR',
    ).train()
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps([time.perf_counter() - began, peak_gb]))


def start_and_resume(checkout, kind, size):
    """Seconds and GB of a run of 20 steps, then of a new process that adds one step."""
    figures = []
    with tempfile.TemporaryDirectory() as folder:
        for steps in (20, 21):
            output = subprocess.check_output(
                [sys.executable, __file__, '--one', json.dumps([kind, size, folder, steps])],
                env=dict(os.environ, PYTHONPATH=str(checkout)),
            )
            figures += json.loads(output.splitlines()[-1])
    return figures


def compare(checkouts, kind, size, rounds):
    turns = [[start_and_resume(each, kind, size) for each in checkouts] for _ in range(rounds)]
    for checkout, figures in zip(checkouts, zip(*turns, strict=True), strict=True):
        medians = map(statistics.median, zip(*figures, strict=True))
        text = 'start {:.2f} s, {:.2f} GB; resume {:.2f} s, {:.2f} GB'.format(*medians)
        print(f'{kind}, {size:,}, {checkout}: {text}')


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--against', nargs='*', default=[], help='other checkouts, run in turns')
    parser.add_argument('--rounds', type=int, default=3)
    parser.add_argument('--one', help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        train(*json.loads(args.one))
    else:
        for kind, size in (('DefaultSampler', 1000), *((each, 10**8) for each in LOADERS)):
            compare([Path(__file__).parents[1], *args.against], kind, size, args.rounds)
