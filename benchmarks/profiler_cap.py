"""Peak memory and closing time of a default ProfilerHook over an epoch of 20,000 steps."""

import resource
import sys
import tempfile
from pathlib import Path

import torch

from runner_pkg import Runner
from runner_pkg.cli.trials.processes import Trial


def train(folder, hooks):
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(16, 16), torch.nn.ReLU())]
    data = torch.utils.data.TensorDataset(torch.randn(80_000, 16), torch.randint(16, (80_000,)))
    runner = Runner(
        model=torch.nn.Sequential(*layers),
        loss=dict(type='CrossEntropyLoss'),
        work_dir=folder,
        train_dataloader=dict(dataset=data, batch_size=4),
        optim_wrapper=dict(optimizer=dict(type='Adam')),
        train_cfg=dict(max_epochs=1),
        env_cfg=dict(num_threads=1),
        custom_hooks=hooks,
    )
    runner.train()
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return peak_mb, runner.timeline.totals().get('profiling', 0), runner.timeline.profiled()[1]


if __name__ == '__main__':
    variants = {
        'unprofiled': [],
        'default arguments': [dict(type='ProfilerHook')],
        'all 20,000 steps asked for': [
            dict(type='ProfilerHook', by_epoch=False, profile_times=20_000)
        ],
    }
    with tempfile.TemporaryDirectory() as folder:
        results = {
            n: Trial(Path(folder, 'output'), train, folder, h).result().value
            for n, h in variants.items()
        }
    base_mb = results.pop('unprofiled')[0]
    for name, (peak_mb, seconds, steps) in results.items():
        print(
            f'{name}: {steps} steps recorded, {peak_mb - base_mb:+.0f} '
            f'MB, {seconds:.1f} s in the hook'
        )
    peak_mb, seconds, _ = results['default arguments']
    sys.exit(peak_mb - base_mb > 500 or seconds > 5)
