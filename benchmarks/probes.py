"""What looking inside costs in the example configs, and how much time the timeline cannot place.

The cost is far below the noise between two runs. So after a real run, probed and plain steps and
batches take turns, and the median difference is multiplied by the probes that the run made.
"""

import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from runner_pkg import Runner, load_config
from runner_pkg.analysis.diagnosis import diagnose
from runner_pkg.analysis.run import Run
from runner_pkg.hooks import Hook
from runner_pkg.timeline.data_probe import BatchTimer

CONFIGS = Path(__file__).parents[1] / 'configs'
PAIRS = 40


def extra_s(plain, probed):
    differences = []
    for number in range(PAIRS):
        seconds = {}
        for work in (plain, probed) if number % 2 else (probed, plain):
            began = perf_counter()
            work()
            seconds[work] = perf_counter() - began
        differences.append(seconds[probed] - seconds[plain])
    return max(0.0, statistics.median(differences))


class Costs(Hook):
    def after_train(self, runner):
        monitor = runner._training.monitor
        self.timeline = monitor.snapshot('finished')
        loop, layers = runner.train_loop, monitor.layers
        loader, probed_steps = loop.dataloader, layers.steps

        def load():
            return loader.collate_fn([loader.dataset[i] for i in range(loader.batch_size)])

        def load_traced():
            timer = BatchTimer(trace=True)
            load()
            timer.finish()

        def step_probed():
            layers.watch_next_step()
            loop.step.run(batch)

        batch = load()
        layers.stop()
        step_s = extra_s(lambda: loop.step.run(batch), step_probed)
        self.seconds = probed_steps * step_s + loop.stream.probe.traced * extra_s(load, load_traced)


def measure(name):
    with tempfile.TemporaryDirectory() as folder:
        options = [f'work_dir={folder}', 'log_level=ERROR', 'custom_hooks=[]']
        runner = Runner.from_cfg(load_config(CONFIGS / f'{name}.py', options))
        costs = runner.register_hook(Costs())
        runner.train()
    found = diagnose(Run(Path(), [costs.timeline]))
    probes, remainder = costs.seconds / found.train_s, found.phases['other'] / found.train_s
    print(f'{name}: probes {probes:.2%} (target: 1%), remainder {remainder:.2%} (target: 2%)')
    return probes < 0.01 and remainder < 0.02


if __name__ == '__main__':
    names = ('mnist_cnn', 'text_transformer', 'video_conv3d', 'slow_loader')
    sys.exit(not all([measure(name) for name in names]))
