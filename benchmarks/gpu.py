"""On a GPU: the cost of a step, the stall for a save, and the diagnosis beside the profiler.

`--device sim` runs the same code on the tests' simulated device, whose figures mean nothing.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from runner_pkg import Runner
from runner_pkg.analysis.traces.analyze import analyze
from runner_pkg.hooks import Hook


class Bench:
    def __init__(self, device, folder, scale):
        self.device, self.folder, self.scale = device, folder, scale
        self.wait = getattr(torch, device).synchronize

    def train(self, model, loader, *hooks, **settings):
        work_dir = Path(tempfile.mkdtemp(dir=self.folder))
        Runner(
            model,
            work_dir,
            device=self.device,
            loss=nn.CrossEntropyLoss(),
            train_dataloader=loader,
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01)),
            train_cfg=dict(max_iters=len(loader)),
            custom_hooks=list(hooks),
            log_level='WARNING',
            **{'default_hooks': dict(logger=dict(interval=50), checkpoint=None), **settings},
        ).train()
        return work_dir

    def race(self, model, loader, turns):
        """Seconds a step in a bare loop and in ours, each until the device has done its work."""
        bare, ours = [], []
        for _ in range(turns):
            clock = Span(self.wait, len(loader))
            optimizer = torch.optim.SGD(model.to(self.device).parameters(), lr=0.01)
            for batch in loader:
                clock.before_train_iter(None)
                inputs, target = (each.to(self.device, non_blocking=True) for each in batch)
                nn.functional.cross_entropy(model(inputs), target).backward()
                optimizer.step()
                optimizer.zero_grad()
            bare.append(clock.step_s())
            self.train(model, loader, clock := Span(self.wait, len(loader)))
            ours.append(clock.step_s())
        return bare, ours

    def step_cost(self):
        """The host limits the first two, and the device the last."""
        print('Model                 Bare step   We add    In each turn')
        cases = {
            'one linear layer': (nn.Linear(16, 4), (8, 16), 1000),
            'a small transformer': (transformer(128), (8, 64, 128), 150),
            'a large transformer': (transformer(1024), (16, 256, 1024), 40),
        }
        for name, (model, shape, steps) in list(cases.items())[: 3 if self.scale >= 1 else 1]:
            batch = torch.randn(shape), torch.randint(4, shape[:1])
            loader = DataLoader([batch] * (20 + int(steps * self.scale)), None, pin_memory=True)
            bare, ours = self.race(model, loader, 5 if steps == 1000 else 3)
            added = sorted((a - b) * 1e6 for a, b in zip(ours, bare, strict=True))
            row = '{:<22}{:>6.0f} µs {:>6.0f} µs   {:.0f} to {:.0f}'
            times = statistics.median(bare) * 1e6, statistics.median(added), added[0], added[-1]
            print(row.format(name, *times))

    def save_stall(self):
        """Each step waits for the device, so that the copy's own time is in the figure."""
        model, size_mb = nn.Linear(16, 4), int(4096 * self.scale)
        for number in range(16):
            ballast = nn.Parameter(torch.ones(size_mb << 14, device=self.device))
            model.register_parameter(f'ballast{number}', ballast)
        clock = StepClock(self.wait)
        saving = dict(interval=10, by_epoch=False, max_keep_ckpts=1, save_last=False)
        data = TensorDataset(torch.randn(31, 16), torch.randint(4, (31,)))
        pause = LongStepBeforeASave(clock, 25 * self.scale)
        self.train(model, DataLoader(data), clock, pause, default_hooks=dict(checkpoint=saving))
        stalls_s = clock.steps_s()[9::10]
        began = time.perf_counter()
        torch.save(model.state_dict(), self.folder / 'plain.pth')
        plain_s = time.perf_counter() - began
        shown = ', '.join(f'{each:.2f}' for each in stalls_s)
        print(f'Stalls for a save of {size_mb} MB: {shown} s; torch.save takes {plain_s:.2f} s.')

    def diagnoses(self):
        print('Planted          First finding   Waiting for data   In that hook      Device idle')
        print('                                 ours    profiler   ours    profiler  profiler')
        planted = {
            'nothing': (0, []),
            'a slow loader': (0.03, []),
            'a slow hook': (0, [Dawdles()]),
        }
        width = max(16, int(4096 * self.scale))
        for name, (sleep_s, hooks) in planted.items():
            model = nn.Sequential(*(nn.Linear(width, width) for _ in range(8)))
            loader = DataLoader(Batches(width, sleep_s), batch_size=None, pin_memory=True)
            trace = self.folder / f'{name}.json'
            profiler = dict(
                type='ProfilerHook',
                by_epoch=False,
                start=40,
                profile_times=10,
                activity_with_cuda=True,
                json_trace_path=str(trace),
            )
            found = json.loads(
                (self.train(model, loader, *hooks, profiler) / 'diagnosis.json').read_text()
            )
            (seen,) = analyze(trace).traces
            steady_s, stalls = found['train_s'] - found['first_step_s'], seen.stalls
            shares = [
                (found['phases']['data_wait'] or 0) / steady_s,
                stalls.data_us / stalls.window_us,
                found['phases'].get('hook:Dawdles', 0) / steady_s,
                stalls.hook_us.get('Dawdles', 0) / stalls.window_us,
            ]
            idle = (
                f'{seen.device.idle_us / seen.device.span_us:.0%}' if seen.device else 'no kernels'
            )
            cause = found['findings'][0]['cause'] if found['findings'] else 'none'
            row = '{:<17}{:<16}{:<8.0%}{:<11.0%}{:<8.0%}{:<10.0%}{}'
            print(row.format(name, cause, *shares, idle))


def transformer(width):
    layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)
    layers = nn.TransformerEncoder(layer, 4)
    return nn.Sequential(layers, nn.AdaptiveAvgPool2d((1, 4)), nn.Flatten())


class Span(Hook):
    """Times the steps from the tenth to the last."""

    host_only = True

    def __init__(self, wait, steps):
        self._wait, self._steps, self._step, self._times = wait, steps, 0, []

    def before_train_iter(self, runner, **_):
        self._step += 1
        if self._step in (10, self._steps):
            self._wait()
            self._times.append(time.perf_counter())

    def step_s(self):
        return (self._times[1] - self._times[0]) / (self._steps - 10)


class StepClock(Hook):
    host_only = True

    def __init__(self, wait):
        self.times, self.paused_s, self._wait = [], 0.0, wait

    def before_train_iter(self, runner, **_):
        self._wait()
        self.times.append(time.perf_counter() - self.paused_s)

    def steps_s(self):
        return [later - earlier for earlier, later in zip(self.times, self.times[1:], strict=False)]


class LongStepBeforeASave(Hook):
    """Stands for the minutes between real saves, in which the last file gets written."""

    def __init__(self, clock, seconds):
        self._clock, self._seconds = clock, seconds

    def after_train_iter(self, runner, **_):
        if runner.iter % 10 == 5:
            time.sleep(self._seconds)
            self._clock.paused_s += self._seconds


class Dawdles(Hook):
    def after_train_iter(self, runner, outputs, **_):
        outputs['loss'].item()
        time.sleep(0.02)


class Batches(Dataset):
    def __init__(self, width, sleep_s):
        self.batch, self.sleep_s = (
            (torch.randn(width // 4, width), torch.zeros(width // 4).long()),
            sleep_s,
        )

    def __len__(self):
        return 60

    def __getitem__(self, index):
        time.sleep(self.sleep_s)
        return self.batch


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--device', choices=('cuda', 'sim'), default='cuda')
    parser.add_argument('--scale', type=float, default=1.0, help='of every size and count')
    args = parser.parse_args()
    if args.device == 'sim':
        import tests.device.sim  # noqa: F401
    elif not torch.cuda.is_available():
        sys.exit('There is no CUDA device here.')
    name = torch.cuda.get_device_name() if args.device == 'cuda' else 'The simulated device'
    print(f'{name}, torch {torch.__version__}')
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.device, Path(folder), args.scale)
        bench.step_cost()
        bench.save_stall()
        bench.diagnoses()


if __name__ == '__main__':
    main()
