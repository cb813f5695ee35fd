"""Time the operator table: export and `summarize`, against torch's `key_averages().table()`.

python benchmarks/log_trace.py
"""

import argparse
import gc
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from runner_pkg.analysis.traces.summary import summarize

TARGET_RATIO = 0.25
SORT_BY = 'self_cpu_time_total'


def record(steps: int) -> profile:
    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(16, 16), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch = torch.ones(4, 16)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
    return profiler


def one_round(steps: int, path: Path) -> tuple[int, float, float]:
    """A fresh recording each time, because torch caches its events and exports only once."""
    profiler = record(steps)
    gc.collect()
    start = time.perf_counter()
    profiler.export_chrome_trace(str(path))
    summarize(path, sort_by=SORT_BY)
    middle = time.perf_counter()
    profiler.key_averages().table(sort_by=SORT_BY)
    end = time.perf_counter()
    return len(profiler.events()), middle - start, end - middle


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--events', type=int, default=100_000)
    parser.add_argument('--rounds', type=int, default=3)
    args = parser.parse_args()
    steps = -(-args.events // len(record(1).events()))
    with tempfile.TemporaryDirectory() as folder:
        rounds = [one_round(steps, Path(folder, 'trace.json')) for _ in range(args.rounds)]
    events, ours_s, torch_s = map(statistics.median, zip(*rounds, strict=True))
    print(f'{events:,.0f} events, median of {args.rounds} rounds')
    print(f'export_chrome_trace + summarize  {ours_s:.2f} s')
    print(f'key_averages().table()           {torch_s:.2f} s')
    print(f'ratio {ours_s / torch_s:.3f} (target: at most {TARGET_RATIO})')
    return int(ours_s / torch_s > TARGET_RATIO)


if __name__ == '__main__':
    raise SystemExit(main())
