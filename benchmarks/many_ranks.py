"""Time `runner-pkg report` on a simulated run of 1,024 ranks and a million steps.

Each rank's timeline is a copy of one from a real, short run, stretched to that size.
"""

import argparse
import pickle
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import orjson

from runner_pkg.analysis.run import Run
from runner_pkg.files import read_json, write_json
from runner_pkg.profiling.probes import MAX_STACKS_OF_OTHER_RANKS

CONFIG = Path(__file__).parents[1] / 'configs' / 'mnist_cnn.py'
COMMAND = [sys.executable, '-m', 'runner_pkg']
STEPS, SAMPLES, RECORDS = 1_000_000, 256, 100_000
TARGET_S = 10


def real_timeline(folder):
    options = ['--cfg-options', 'train_cfg.max_epochs=1', 'custom_hooks=[]']
    train = [*COMMAND, 'train', CONFIG, '--work-dir', folder, *options]
    subprocess.run(train, check=True, stdout=subprocess.DEVNULL)
    return read_json(Run.at(folder).folder / 'timeline/rank0.json')


def stretched(real, rank, ranks, rng):
    """The rank two thirds of the way along is a straggler."""
    scale = STEPS / real['steps']
    spent = {name: s * scale * rng.uniform(0.98, 1.02) for name, s in real['steady'].items()}
    late_s = sum(real['steady'].values()) * scale / 2
    is_late = rank == ranks * 2 // 3
    spent['forward'] += late_s * is_late
    spent['waiting_for_ranks'] = late_s * (0.05 if is_late else 1.05)
    series, step_s, data_s = [], 0.0, 0.0
    for sample in range(1, SAMPLES + 1):
        step = sample * STEPS // SAMPLES
        step_s += sum(spent.values()) / SAMPLES * rng.uniform(0.95, 1.05)
        data_s += spent['data_wait'] / SAMPLES
        series.append([step, step - 1, round(step_s, 6), round(data_s, 6), 450.5, 0])
    place = {'rank': rank, 'world_size': ranks, 'host': f'node{rank // 8}', 'steps': STEPS}
    if rank:  # as in a real run, only rank 0 keeps all that the probes saw
        stacks = real['inside']['stacks'][: MAX_STACKS_OF_OTHER_RANKS * 5 // 4]
        place |= {'inside': {'stacks': stacks}, 'layers': {}}
    return {**real, **place, 'totals': spent, 'train': spent, 'steady': spent, 'series': series}


def write_records(path, rng):
    with open(path, 'wb') as file:
        for step in range(STEPS // RECORDS, STEPS + 1, STEPS // RECORDS):
            record = {'format': 1, 'kind': 'train', 'iter': step, 'epoch': 1}
            record |= {'loss': 9 * step**-0.2 * rng.uniform(0.9, 1.1), 'lr': 1 - step / STEPS}
            record |= {'time': 0.1, 'data_time': 0.01, 'samples_per_s': 640.0}
            record |= {'memory_mb': 450.5, 'eta_s': 0.1 * (STEPS - step)}
            file.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--ranks', type=int, default=1024)
    parser.add_argument('--repeats', type=int, default=3)
    parser.add_argument('-o', '--output', type=Path, help='keep the report in this file')
    args = parser.parse_args()
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as temp:
        real, folder = real_timeline(Path(temp, 'real')), Path(temp, 'simulated')
        gathered_bytes = 0
        for rank in range(args.ranks):
            timeline = stretched(real, rank, args.ranks, rng)
            gathered_bytes += len(pickle.dumps(timeline))
            write_json(folder / 'timeline' / f'rank{rank}.json', timeline)
        write_records(folder / 'metrics.jsonl', rng)
        output, times_s = args.output or folder / 'report.html', []
        for _ in range(args.repeats):
            began = time.perf_counter()
            report = [*COMMAND, 'report', folder, '--json', '-o', output]
            printed = subprocess.run(report, check=True, stdout=subprocess.PIPE).stdout
            times_s.append(time.perf_counter() - began)
        print(f'{args.ranks:,} ranks, {STEPS:,} steps, {RECORDS:,} log records')
        print(f'report: {median(times_s):.2f} s ({min(times_s):.2f} to {max(times_s):.2f})')
        print(f'report file: {output.stat().st_size:,} bytes')
        print(f'rank 0 gathers {gathered_bytes:,} bytes, once, at the end of the run')
        print('findings:', ', '.join(each['where'] for each in orjson.loads(printed)['findings']))
    return int(median(times_s) > TARGET_S)


if __name__ == '__main__':
    sys.exit(main())
