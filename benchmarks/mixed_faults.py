"""Runs that save to a real S3 server meet one fault each, and are only ever started again.

python benchmarks/mixed_faults.py PATH_OF_WEED

The faults take turns: a kill, a hang, a kill with the disk wiped, a bucket that is down for two
seconds, and an upload that is cut. With every other cut, the run is killed and its disk wiped too.
"""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import faults
from mmengine.hooks import Hook

from runner_pkg import Runner
from runner_pkg.cli.trials import processes

sys.path.append(str(Path(__file__).parents[1]))
from tests.services import servers

KINDS = ('kill', 'hang', 'wiped disk', 'outage', 'cut upload')
MOST_STARTS = 4


class Strike(Hook):
    """At one step it hangs, or tells the parent that it is there."""

    def __init__(self, step, kind, sign):
        self.step, self.kind, self.sign = step, kind, sign

    def before_train_iter(self, runner, **_):
        time.sleep(0.02)  # so that uploads keep up, and faults fall between them
        if runner.iter == self.step and not self.sign.exists():
            self.sign.touch()
            time.sleep(3600 if self.kind == 'hang' else 0)


def train(folder, name, port, strike):
    bucket = dict(
        out_dir=f's3://runs/{name}', backend_args={'endpoint_url': f'http://127.0.0.1:{port}'}
    )
    runner = Runner(
        work_dir=str(folder / 'work'),
        model=dict(type=faults.Model),
        train_dataloader=dict(dataset=dict(type=faults.Noisy), batch_size=4, num_workers=1),
        optim_wrapper=dict(optimizer=dict(type='Adam'), accumulative_counts=2),
        train_cfg=dict(max_epochs=faults.EPOCHS),
        default_hooks=dict(checkpoint=dict(by_epoch=False, interval=3, max_keep_ckpts=1, **bucket)),
        custom_hooks=[strike] if strike else [],
        randomness=dict(seed=0),
        env_cfg=dict(num_threads=1),
        watchdog=dict(timeout=2, exit=True),
        resume=True,
    )
    return faults.digest(runner.train())


def strike(kind, number, trial, link, chance):
    """Says whether the disk is to be wiped."""
    time.sleep(chance.uniform(0, 0.05))
    if kind == 'outage':
        link.down = True
        threading.Timer(2, setattr, (link, 'down', False)).start()
    elif kind == 'cut upload':
        link.on_cut = trial.kill if number % 2 else lambda: None
        link.cut_after = chance.randrange(10_000, 1_500_000)
        return bool(number % 2)
    elif kind != 'hang':
        trial.kill(signal.SIGKILL)
    return kind == 'wiped disk'


def survive(number, link, chance):
    """The weights at the end, and the log."""
    kind = KINDS[number % len(KINDS)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        hook = Strike(chance.randrange(7, faults.STEPS - 4), kind, folder / 'sign')
        for start in range(MOST_STARTS):
            trial = processes.Trial(folder / 'output', train, folder, number, link.port, hook)
            wipes = False
            if not start:
                servers.wait_for(hook.sign.exists)
                wipes = strike(kind, number, trial, link, chance)
            outcome = trial.result(180)
            if outcome.value:
                break
            if wipes:
                shutil.rmtree(folder / 'work')
        assert link.cut_after is None and not link.down, 'the fault was not met'
        return kind, outcome.value, (folder / 'output').read_text()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('weed', help="SeaweedFS's program")
    parser.add_argument('--faults', type=int, default=100)
    args = parser.parse_args()
    os.environ.update(servers.ENVIRONMENT)
    processes.PRELOAD += ['s3fs', 'matplotlib.figure', 'matplotlib.backends.backend_agg']
    chance, counts = random.Random(0), Counter()
    with tempfile.TemporaryDirectory() as name, servers.seaweedfs(args.weed, Path(name)) as port:
        link, folder = servers.Link(port), Path(name)
        expected = (
            processes.Trial(folder / 'output', train, folder, 'whole', port, None).result(180).value
        )
        assert expected, (folder / 'output').read_text()
        for number in range(args.faults):
            kind, weights, log = survive(number, link, chance)
            counts['bit-equal'] += weights == expected
            counts['went on from a checkpoint'] += 'Resuming from' in log
            counts['alarms'] += 'bit-exact' in log
            if weights != expected:
                print(f'Fault {number}, {kind}:\n{log}', flush=True)
    print(f'{args.faults} faults: {dict(counts)}')
    return counts['bit-equal'] != args.faults


if __name__ == '__main__':
    sys.exit(main())
