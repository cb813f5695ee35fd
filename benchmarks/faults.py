"""Kill a run at a random moment, resume it, and compare its weights with a run never killed.

Each runner trains the same model in the same set-ups, and keeps `--keep` checkpoints, saved every
third step. The whole process group gets SIGKILL, at a moment after the first checkpoint is
complete. For every other kill, that moment is inside a save: a few milliseconds after one begins.

With `--setups`, ours alone is stopped twice in each of those set-ups and those of fault_setups.py,
by SIGKILL and then by SIGTERM, and what its log says is checked against its weights.
"""

import argparse
import itertools
import os
import random
import signal
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import fault_setups
import numpy as np
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner as StockRunner
from torch import nn

from runner_pkg import Runner
from runner_pkg.cli.trials import processes
from runner_pkg.data.batches import digest_of

STEPS, EPOCHS, SAVE_EVERY = 24, 3, 3
SETUPS = [
    dict(by_epoch=by_epoch, workers=workers, persistent=persistent, extras=extras)
    for by_epoch in (True, False)
    for workers, persistent in ((0, False), (2, False), (2, True))
    for extras in (False, True)  # accumulation, a warm-up, mixed precision and EMA
]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 4 * STEPS // EPOCHS

    def __getitem__(self, index):
        return torch.rand(32) + np.random.rand() + random.random() + index / 10, index % 4


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(32, 384),
            nn.BatchNorm1d(384),
            nn.Dropout(),
            nn.Linear(384, 384),
            nn.Linear(384, 4),
        )

    def forward(self, inputs, target, mode='loss'):
        return {'loss': nn.functional.cross_entropy(self.net(inputs), target)}


class Killer(Hook):
    """From step `step` on, kills after `delay_s`; with `in_save`, counted from the next save."""

    def __init__(self, folder, step, delay_s, in_save):
        self.step, self.delay_s, self.in_save = step, delay_s, in_save
        self.armed, self.saving, self.folder, save = False, 0, folder, torch.save

        def watched_save(*args, **kwargs):
            self.saving += 1
            if self.armed and in_save:
                self.start()
            save(*args, **kwargs)
            self.saving -= 1

        torch.save = watched_save

    def start(self):
        threading.Timer(self.delay_s, self.kill).start()

    def kill(self):
        if self.saving:
            (self.folder / 'killed_in_save').touch()
        os.killpg(0, signal.SIGKILL)

    def reached(self, step):
        if step >= self.step and not self.armed:
            self.armed = True
            if not self.in_save:
                self.start()

    def before_train_iter(self, runner, **_):
        self.reached(runner.iter)

    def after_train(self, runner=None):
        self.kill()


class Signal(Hook):
    priority = 'LOWEST'

    def __init__(self, step, number):
        self.step, self.number = step, number

    def before_train_iter(self, runner, **_):
        if runner.iter == self.step:
            runner.checkpointer.saver.wait()
            os.killpg(0, self.number)


def digest(model):
    return digest_of([*model.parameters(), *model.buffers()])


def run_config(kind, folder, setup, kill, resume):
    limit = dict(max_epochs=EPOCHS) if setup['by_epoch'] else dict(max_iters=STEPS)
    cfg = dict(
        work_dir=str(folder),
        model=dict(type=Model),
        train_dataloader=dict(
            dataset=dict(type=Noisy),
            sampler=dict(type='DefaultSampler' if setup['by_epoch'] else 'InfiniteSampler'),
            collate_fn=dict(type='default_collate'),
            batch_size=4,
            num_workers=setup['workers'],
            persistent_workers=setup['persistent'],
        ),
        optim_wrapper=dict(optimizer=dict(type='Adam')),
        train_cfg=dict(by_epoch=setup['by_epoch'], **limit),
        default_hooks=dict(
            checkpoint=dict(
                type='CheckpointHook',
                by_epoch=False,
                interval=SAVE_EVERY,
                max_keep_ckpts=setup['keep'],
            )
        ),
        randomness=dict(seed=0),
        resume=resume,
    )
    if setup['extras']:
        # mmengine has no mixed precision on the CPU.
        cfg['optim_wrapper'].update(
            accumulative_counts=2, type='AmpOptimWrapper' if kind is Runner else 'OptimWrapper'
        )
        cfg.update(
            param_scheduler=dict(type='LinearLR', by_epoch=False, end=10),
            custom_hooks=[dict(type='EMAHook')],
        )
    if kind is StockRunner:  # without this it cannot open its own checkpoints at all
        os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'
    with patch('mmengine.runner.runner.collect_env', dict):
        runner = kind.from_cfg(Config(cfg, format_python_code=False))
    began = []
    watcher = Hook()
    watcher.after_load_checkpoint = lambda runner, checkpoint: began.append(
        checkpoint['meta']['iter']
    )
    runner.register_hook(watcher)
    if kill:
        runner.register_hook(kill if isinstance(kill, Signal) else Killer(folder, *kill))
    return digest(runner.train().net), bool(began)


def run_lightning(folder, setup, kill, resume):
    import lightning as pl

    killer = Killer(folder, *kill) if kill else None

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.steps_run = Model(), 0

        def training_step(self, batch):
            self.steps_run += 1
            if killer:
                killer.reached(self.steps_run - 1)
            return self.model(*batch)['loss']

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=5)
            schedulers = [{'scheduler': warm_up, 'interval': 'step'}] if setup['extras'] else []
            return [optimizer], schedulers

    pl.seed_everything(0, workers=True)
    accumulation = 1 + setup['extras']
    limit = dict(max_epochs=EPOCHS) if setup['by_epoch'] else dict(max_steps=STEPS // accumulation)
    saving = pl.pytorch.callbacks.ModelCheckpoint(
        folder, every_n_train_steps=SAVE_EVERY // accumulation
    )
    trainer = pl.Trainer(
        **limit,
        accumulate_grad_batches=accumulation,
        precision='bf16-mixed' if setup['extras'] else 32,
        accelerator='cpu',
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
    )
    loader = torch.utils.data.DataLoader(
        Noisy(),
        4,
        True,
        num_workers=setup['workers'],
        persistent_workers=setup['persistent'],
        multiprocessing_context='fork' if setup['workers'] else None,  # as the other two use
    )
    newest = max(folder.glob('*.ckpt'), key=os.path.getmtime, default=None) if resume else None
    module = Module()
    trainer.fit(module, loader, ckpt_path=newest)
    if killer:
        killer.kill()
    return digest(module.model.net), newest is not None


def train(name, folder, setup, kill=None, resume=False):
    torch.set_num_threads(1)
    if name == 'Lightning':
        return run_lightning(folder, setup, kill, resume)
    return run_config(Runner if name == 'ours' else StockRunner, folder, setup, kill, resume)


def attempt(name, folder, *arguments):
    return processes.Trial(folder / 'output', train, name, folder, *arguments).result(120)


def contend(name, kills, keep):
    chance, counts, expected = random.Random(0), Counter(), {}
    setups = [{**setup, 'keep': keep} for setup in SETUPS]
    for number, (index, setup) in zip(range(kills), itertools.cycle(enumerate(setups))):
        with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as parts:
            if index not in expected:
                expected[index] = attempt(name, Path(whole), setup).value[0]
            in_save = (number + number // len(SETUPS)) % 2 == 0
            kill = (
                chance.randrange(2 * SAVE_EVERY + 1, STEPS - 4),
                chance.uniform(0, 0.002 if in_save else 0.02),
                in_save,
            )
            killed = attempt(name, Path(parts), setup, kill)
            if killed.status != -signal.SIGKILL:
                raise RuntimeError(f'{name} was not killed: {killed}')
            weights, resumed = attempt(name, Path(parts), setup, None, True).value or (None, False)
            counts['inside a save'] += Path(parts, 'killed_in_save').exists()
            counts['resumed'] += resumed
            counts['bit-equal'] += resumed and weights == expected[index]
    print(
        f'{name}: {kills} kills, ' + ', '.join(f'{count} {what}' for what, count in counts.items()),
        flush=True,
    )
    return counts['bit-equal'] == kills


def train_setup(setup, folder, stop):
    torch.set_num_threads(1)
    if isinstance(setup, dict):
        return run_config(Runner, folder, {**setup, 'keep': 1}, stop, True)[0]
    runner = Runner.from_cfg(fault_setups.config(setup, folder))
    if stop:
        runner.register_hook(stop)
    return digest(runner.train())


def verdict(setup, number):
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as parts:

        def run(folder, stop=None):
            return processes.Trial(
                Path(folder, 'output'), train_setup, setup, Path(folder), stop
            ).result(120)

        expected = run(whole)
        stops = [run(parts, Signal(step, number)).status for step in (10, 19)]
        found, log = run(parts), Path(parts, 'output').read_text()
    if expected.error or found.error or set(stops) - {-number, 128 + number}:
        return f'error: {expected.error or found.error or stops}'
    if found.value != expected.value:
        return 'differs, and says so' if 'bit-exact' in log else 'SILENT DIFFERENCE'
    if 'bit-exact' in log:
        return 'FALSE ALARM' if 'not bit-exact' in log else 'bit-equal, with a doubt'
    return 'bit-equal'


def try_setups():
    setups, good = [*SETUPS, *fault_setups.SETUPS], True
    for number in (signal.SIGKILL, signal.SIGTERM):
        counts = Counter()
        for setup in setups:
            counts[found := verdict(setup, number)] += 1
            if found != 'bit-equal':
                print(f'  {setup}: {found}', flush=True)
            good &= found.startswith(('bit-equal', 'differs'))
        print(f'{number.name}, {len(setups)} set-ups: {dict(counts)}', flush=True)
    return good


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--kills', type=int, default=200)
    parser.add_argument('--runners', nargs='+', default=['ours', 'mmengine', 'Lightning'])
    parser.add_argument('--keep', type=int, default=1, help='Lightning always keeps 1')
    parser.add_argument('--setups', action='store_true')
    args = parser.parse_args()
    if 'Lightning' in args.runners and not args.setups:
        processes.PRELOAD.append('lightning')
    processes.PRELOAD += ['matplotlib.figure', 'matplotlib.backends.backend_agg']
    if args.setups:
        sys.exit(not try_setups())
    results = {name: contend(name, args.kills, args.keep) for name in args.runners}
    sys.exit(not results.get('ours', True))
