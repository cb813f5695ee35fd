"""The peak of a memory profile, against torch's MemTracker around a hand-written loop.

python benchmarks/memory_peak.py [MODEL ...]

MemTracker follows tensors through the dispatcher, and shares nothing with the profiler's events.
"""

import sys
import tempfile

import torch
from real_models import MODELS, batches
from torch.distributed._tools.mem_tracker import MemTracker

from runner_pkg import Runner
from runner_pkg.analysis.traces.analyze import analyze
from runner_pkg.hooks import ProfilerHook

STEPS = 3


def ours(name: str):
    model, hook = (
        MODELS[name][0](),
        ProfilerHook(by_epoch=False, start=STEPS - 1, profile_memory=True),
    )
    with tempfile.TemporaryDirectory() as folder:
        Runner(
            model=model,
            loss=torch.nn.CrossEntropyLoss(),
            work_dir=folder,
            train_dataloader=batches(name, STEPS),
            optim_wrapper=dict(optimizer=torch.optim.AdamW(model.parameters())),
            train_cfg=dict(by_epoch=True, max_epochs=1),
            default_hooks=dict(checkpoint=None),
            custom_hooks=[hook],
            log_level='ERROR',
        ).train()
        return analyze(hook.saved[0]).traces[0].memory[0]


def by_hand(name: str) -> int:
    model = MODELS[name][0]().train()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(inputs, target):
        torch.nn.functional.cross_entropy(model(inputs), target).backward()
        optimizer.step()
        optimizer.zero_grad()

    *first, last = batches(name, STEPS)
    for batch in first:
        step(*batch)
    tracker = MemTracker()
    tracker.track_external(model, optimizer, *last)
    with tracker:
        step(*last)
    return tracker.get_tracker_snapshot('peak')[torch.device('cpu')]['Total']


def main() -> int:
    errors = []
    for name in sys.argv[1:] or MODELS:
        peak, counted = ours(name), by_hand(name)
        errors.append(peak.size_bytes / counted - 1)
        activations = [group for group in peak.tensors if group.role == 'activations']
        placed = sum(group.size_bytes for group in activations if group.line)
        print(
            f'{name:16}{peak.size_bytes / 2**20:8.1f} MB against{counted / 2**20:8.1f} MB'
            f'{errors[-1]:+8.1%}   {placed / max(peak.by_role["activations"], 1):.0%} of the '
            'activations are listed with a line',
            flush=True,
        )
    return int(max(map(abs, errors)) > 0.05)


if __name__ == '__main__':
    raise SystemExit(main())
