"""What a step costs under each runner, beyond the model's own work.

Every contender trains one linear layer from the same DataLoader, and logs its mean loss every 50
steps. A machine's speed drifts, so all of them are under way at once, each in a thread, and they
take turns of 250 steps. Turns are timed in the loader's collate function, so start-up is in no
figure and logging is in all of them. What we do by the clock, such as saving the timeline, falls
due in each of our turns, which counts against us.

Each side is set against the loop that does the same arithmetic: a plain module against a bare
loop, and a BaseModel against its own `train_step` with mmengine's optimizer wrapper. All train on
the GPU if there is one.
"""

import argparse
import contextlib
import logging
import os
import socket
import statistics
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from time import perf_counter
from unittest.mock import patch

import psutil
import torch
from mmengine.device import get_device
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner as StockRunner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from runner_pkg import Runner

BATCH_SIZE = 8
TURN_STEPS = 250
SHORT_RUN_STEPS = 4000
DEVICE = get_device()  # mmengine's Runner cannot be told another


class Stopwatch:
    """A collate function that notes the time and the memory at the steps in `marks`."""

    def __init__(self, marks):
        self.marks, self.step = dict.fromkeys(marks), 0

    def __call__(self, samples):
        if self.step in self.marks:
            self.marks[self.step] = perf_counter(), psutil.Process().memory_info().rss
        self.step += 1
        return default_collate(samples)

    def step_s(self, first, last):
        return (self.marks[last][0] - self.marks[first][0]) / (last - first)


class Relay:
    """A collate function that times a turn, then wakes the next contender and waits."""

    def __init__(self, awake, following, turns):
        self.awake, self.following, self.turns = awake, following, turns
        self.step_us, self.step, self.began = [], 0, 0.0

    def __call__(self, samples):
        turn, within = divmod(self.step, TURN_STEPS)
        self.step += 1
        if not within and turn <= self.turns + 1:
            if turn > 1:  # the first is a warm-up
                self.step_us.append((perf_counter() - self.began) / TURN_STEPS * 1e6)
            self.following.release()
            self.awake.acquire()
            self.began = perf_counter()
        return default_collate(samples)


def make_loader(steps, collate):
    size = steps * BATCH_SIZE
    data = TensorDataset(torch.randn(size, 16), torch.randint(4, (size,)))
    # The Runner would take the timer's count of steps for state of the loader, and keep it.
    hidden = collate if '--stateful-loader' in sys.argv else lambda samples: collate(samples)
    return DataLoader(data, BATCH_SIZE, collate_fn=hidden, pin_memory=DEVICE != 'cpu')


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 4)

    def forward(self, inputs, target):
        return nn.functional.cross_entropy(self.linear(inputs), target)


class Wrapped(BaseModel):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 4)

    def forward(self, inputs, target, mode):
        return {'loss': nn.functional.cross_entropy(self.linear(inputs), target)}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def on_device(batch):
    return batch if DEVICE == 'cpu' else [each.to(DEVICE, non_blocking=True) for each in batch]


def bare(loader, folder, interval):
    model = Plain().to(DEVICE)
    optimizer = sgd(model)
    for batch in loader:
        model(*on_device(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()


def train_step(loader, folder, interval):
    model = Wrapped().to(DEVICE)
    wrapper = OptimWrapper(sgd(model))
    for batch in loader:
        model.train_step(batch, wrapper)


def with_runner(runner, kind, **keys):
    def run(loader, folder, interval):
        with patch('mmengine.runner.runner.collect_env', dict):
            built = runner(
                model=kind(),
                work_dir=folder,
                experiment_name=os.path.basename(folder),
                train_dataloader=loader,
                optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01)),
                train_cfg=dict(by_epoch=True, max_epochs=1),
                default_hooks=dict(logger=dict(type='LoggerHook', interval=interval)),
                **keys,
            )
        built.train()

    return run


def with_a_silent_server(loader, folder, interval):
    """MLflowHook, and a server that accepts connections and never answers."""
    os.environ['MLFLOW_DISABLE_TELEMETRY'] = 'true'
    with socket.create_server(('127.0.0.1', 0)) as server:
        uri = f'http://127.0.0.1:{server.getsockname()[1]}'
        hook = dict(type='MLflowHook', tracking_uri=uri, interval=interval, wait=0)
        with_runner(Runner, Plain, custom_hooks=[hook])(loader, folder, interval)


def ignite_engine():
    from ignite.engine import Engine

    model = Plain().to(DEVICE)
    optimizer = sgd(model)

    def step(engine, batch):
        loss = model(*on_device(batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return Engine(step)


def log_the_loss(engine, folder, interval):
    from ignite.engine import Events
    from ignite.utils import setup_logger

    logger = setup_logger('bench', stream=sys.stdout, filepath=f'{folder}/log', reset=True)

    @engine.on(Events.ITERATION_COMPLETED(every=interval))
    def log():
        logger.info(f'Step {engine.state.iteration}  loss: {engine.state.metrics["loss"]:.4f}')


def ignite(loader, folder, interval):
    """An Engine around a hand-written step, with Ignite's running loss and a log line."""
    from ignite.metrics import RunningAverage

    engine = ignite_engine()
    RunningAverage(output_transform=lambda loss: loss).attach(engine, 'loss')
    log_the_loss(engine, folder, interval)
    engine.run(loader, max_epochs=1)


def ignite_by_hand(loader, folder, interval):
    """The same with a handler of two lines for the running loss, which reads it in each step."""
    from ignite.engine import Events

    engine = ignite_engine()

    @engine.on(Events.ITERATION_COMPLETED)
    def average():
        metrics = engine.state.metrics
        metrics['loss'] = 0.98 * metrics.get('loss', 0.0) + 0.02 * engine.state.output.item()

    log_the_loss(engine, folder, interval)
    engine.run(loader, max_epochs=1)


def ignite_alone(loader, folder, interval):
    """The same Engine with nothing attached: it logs, times and saves nothing."""
    ignite_engine().run(loader, max_epochs=1)


def lightning(loader, folder, interval):
    import lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Plain()

        def training_step(self, batch):
            loss = self.model(*batch)
            self.log('loss', loss)
            return loss

        def configure_optimizers(self):
            return sgd(self)

    logging.getLogger('lightning.pytorch').setLevel(logging.ERROR)
    pl.Trainer(
        max_epochs=1,
        accelerator=DEVICE,
        devices=1,
        default_root_dir=folder,
        log_every_n_steps=interval,
        callbacks=[pl.pytorch.callbacks.TQDMProgressBar(refresh_rate=interval)],
    ).fit(Module(), loader)


# Each contender, and the loop that it is set against.
CONTENDERS = {
    'bare loop': (bare, 'bare loop'),
    'ours, plain module': (with_runner(Runner, Plain), 'bare loop'),
    'ours, with skip_bad': (with_runner(Runner, Plain, skip_bad=10), 'ours, plain module'),
    'ours, MLflow silent': (with_a_silent_server, 'ours, plain module'),
    'Ignite': (ignite, 'bare loop'),
    'Ignite, loss by hand': (ignite_by_hand, 'bare loop'),
    'Ignite, no logging': (ignite_alone, 'bare loop'),
    'Lightning': (lightning, 'bare loop'),
    'train_step alone': (train_step, 'train_step alone'),
    'ours, BaseModel': (with_runner(Runner, Wrapped), 'train_step alone'),
    'mmengine': (with_runner(StockRunner, Wrapped), 'train_step alone'),
}


@contextlib.contextmanager
def quietly():
    """Gives a folder to work in."""
    with (
        tempfile.TemporaryDirectory() as folder,
        open(os.devnull, 'w') as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
    ):
        yield folder


def take_turns(turns, interval):
    """The time of a step in each turn, for each contender."""
    awake = [threading.Semaphore(0) for _ in CONTENDERS]
    relays = [Relay(*pair, turns) for pair in zip(awake, [*awake[1:], awake[0]], strict=True)]

    def contend(run, relay, folder):
        relay.awake.acquire()
        try:
            torch.set_num_threads(1)
            run(make_loader((turns + 1) * TURN_STEPS + 1, relay), folder, interval)
        finally:  # after an error, so that the others can finish and it can be shown
            relay.following.release(turns + 3)

    with quietly() as root, ThreadPoolExecutor(len(relays)) as pool:
        jobs = [
            pool.submit(contend, run, relay, tempfile.mkdtemp(dir=root))
            for (run, _), relay in zip(CONTENDERS.values(), relays, strict=True)
        ]
        awake[0].release()
    for job in jobs:
        job.result()
    return {name: relay.step_us for name, relay in zip(CONTENDERS, relays, strict=True)}


def show(times_us):
    """Print each contender's times, and return what it adds to the loop that it is set against."""
    added_us = {}
    print(f'{"":22}{"us a step":>10}{"added":>8}   middle half of the turns')
    for name, times in times_us.items():
        differences = [a - b for a, b in zip(times, times_us[CONTENDERS[name][1]], strict=True)]
        low, added_us[name], high = statistics.quantiles(differences, n=4, method='inclusive')
        median = statistics.median(times)
        print(f'{name:22}{median:10.0f}{added_us[name]:8.0f}   {low:.0f} to {high:.0f}')
    return added_us


def judge(added_us):
    plain = added_us['ours, plain module'] / added_us['Ignite']
    wrapped = added_us['ours, BaseModel'] / added_us['mmengine']
    print(f"Plain module: {plain:.2f} of Ignite's (target: under 1)")
    print(f"BaseModel: {wrapped:.2f} of mmengine's (target: 0.5)")
    return plain < 1 and wrapped <= 0.5


def compare(turns, interval):
    added_us = show(take_turns(turns, interval))
    by_hand = added_us['ours, plain module'] / added_us['Ignite, loss by hand']
    print(f"Plain module: {by_hand:.2f} of Ignite's with a hand-written running loss")
    return judge(added_us)


def first_second(runs, interval):
    """Whole runs of about a second, one after another, from their first batch to their last.

    They are in the main thread, where our sampler is on. Its rate is highest at a run's start.
    """
    names = ('bare loop', 'ours, plain module', 'Ignite')
    names += ('train_step alone', 'ours, BaseModel', 'mmengine')
    times_us = {name: [] for name in names}
    for _ in range(runs + 1):
        for name in names:
            watch = Stopwatch([0, SHORT_RUN_STEPS])
            with quietly() as folder:
                CONTENDERS[name][0](make_loader(SHORT_RUN_STEPS + 1, watch), folder, interval)
            times_us[name].append(watch.step_s(0, SHORT_RUN_STEPS) * 1e6)
    added_us = show({name: times[1:] for name, times in times_us.items()})  # less a warm-up
    return judge(added_us)


def endure(steps, interval):
    """The median of 20 stretches of 500 steps from step 1,000, and of the last 20."""
    starts = (range(1000, 11_001, 500), range(steps - 10_001, steps, 500))
    watch = Stopwatch([*starts[0], *starts[1]])
    loader = make_loader(steps, watch)
    with quietly() as folder:
        with_runner(Runner, Plain)(loader, folder, interval)
    early, late = (
        statistics.median(watch.step_s(at, at + 500) for at in each[:-1]) for each in starts
    )
    grown_mb = (watch.marks[steps - 1][1] - watch.marks[1000][1]) / 2**20
    # The samples are left out, or they would hide a leak.
    held_mb = (watch.marks[1000][1] - sum(each.nbytes for each in loader.dataset.tensors)) / 2**20
    memory = 1 + grown_mb / held_mb
    print(
        f'Step {steps:,} against step 1,000: time {late / early:.3f}, '
        f'memory {memory:.3f} (target: 1.1)'
    )
    return late <= 1.1 * early and memory <= 1.1


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--turns', type=int, default=60)
    parser.add_argument('--interval', type=int, default=50, help='steps between log lines')
    parser.add_argument('--million', action='store_true', help='run the long-run check instead')
    parser.add_argument('--stateful-loader', action='store_true', help='one with a counter')
    parser.add_argument('--first-second', action='store_true', help='time short runs instead')
    args = parser.parse_args()
    warnings.simplefilter('ignore')
    if DEVICE == 'cpu':  # cores drift apart too; but backward on a GPU has a thread of its own
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    if not find_spec('mlflow'):
        del CONTENDERS['ours, MLflow silent']
    torch.set_num_threads(1)
    if args.million:
        sys.exit(not endure(1_000_000, args.interval))
    if args.first_second:
        sys.exit(not first_second(args.turns // 3, args.interval))
    sys.exit(not compare(args.turns, args.interval))
