"""Time `runner-pkg runs` on 1,000 runs.

Each is a copy of one real run of configs/mnist_cnn.py with a rate of its own, and with a log as
long as that of 100 epochs.
"""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import orjson

from runner_pkg.analysis.run import Run
from runner_pkg.files import read_json, write_json

CONFIG = Path(__file__).parents[1] / 'configs' / 'mnist_cnn.py'
COMMAND = [sys.executable, '-m', 'runner_pkg']
RATE = 0.001234
TARGET_S = 2


def real_run(folder):
    options = ['train_cfg.max_epochs=1', f'optim_wrapper.optimizer.lr={RATE}']
    train = [*COMMAND, 'train', CONFIG, '--work-dir', folder, '--cfg-options', *options]
    subprocess.run(train, check=True, stdout=subprocess.DEVNULL)
    return Run.at(folder).folder


def write_copy(real, folder, epochs, rng):
    shutil.copytree(real, folder)
    info = read_json(real / 'run.json')
    config = info['config'].replace(str(RATE), str(rng.uniform(1e-4, 1e-2)))
    write_json(folder / 'run.json', {**info, 'config': config})
    records = list(map(orjson.loads, (real / 'metrics.jsonl').read_bytes().splitlines()))
    steps = records[-1]['iter']
    with open(folder / 'metrics.jsonl', 'wb') as file:
        for epoch in range(epochs):
            for record in records:
                place = {'epoch': epoch + 1, 'iter': epoch * steps + record['iter']}
                file.write(orjson.dumps({**record, **place, 'loss': rng.random()}) + b'\n')


def seconds_of(*words):
    began = time.perf_counter()
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--runs', type=int, default=1000)
    parser.add_argument('--epochs', type=int, default=100)
    parser.add_argument('--folder', type=Path, help='keep the runs there')
    args, rng = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        real, root = real_run(Path(scratch, 'real')), args.folder or Path(scratch, 'runs')
        for number in range(args.runs):
            write_copy(real, root / str(number) / real.name, args.epochs, rng)
        size_mb = sum(each.stat().st_size for each in root.glob('*/*/metrics.jsonl')) / 1e6
        print(f'{args.runs:,} runs, with {size_mb:.0f} MB of records. The median of 5:')
        slowest_s = 0
        for options in ([], ['--sort', 'loss', '--csv'], ['--json']):
            spent_s = median(seconds_of(*COMMAND, 'runs', root, *options) for _ in range(5))
            print(f'  runs {" ".join(options):20}{spent_s:.2f} s (target: {TARGET_S} s)')
            slowest_s = max(slowest_s, spent_s)
    sys.exit(slowest_s > TARGET_S)
