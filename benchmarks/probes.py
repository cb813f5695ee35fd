"""What the diagnosis costs in a run of a minute, and how much time the timeline cannot place.

The cost is below the noise between two runs, so its parts are timed and added: the sampler's
handler, planning and saving, and what each watched step takes beyond the median step.
"""

import argparse
import json
import statistics
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

from runner_pkg import Runner, load_config
from runner_pkg.hooks import DiagnosisHook, Hook
from runner_pkg.profiling import interrupts
from runner_pkg.profiling.monitor import Monitor

CONFIGS = Path(__file__).parents[1] / 'configs'
LONG = {
    'mnist_cnn': 'train_cfg.max_epochs=10000',
    'text_transformer': 'train_cfg.max_iters=1000000',
}
PARTS = (
    ('samples', interrupts, '_on_signal'),
    ('planning and saving', Monitor, 'tick'),
)


class Steps(Hook):
    def __init__(self):
        self.seconds = {True: [], False: []}  # by whether the step was watched

    def before_train_iter(self, runner, **_):
        self._began = perf_counter()

    def after_train_iter(self, runner, **_):
        diagnosis = next(hook for hook in runner.builtin_hooks if isinstance(hook, DiagnosisHook))
        watched = diagnosis.monitor.probes.step_probe.is_watching
        self.seconds[watched].append(perf_counter() - self._began)

    def extra_s(self):
        usual_s = statistics.median(self.seconds[False])
        return sum(max(0.0, each - usual_s) for each in self.seconds[True])


def timed(function, spent, name):
    def call(*args):
        began = perf_counter()
        function(*args)
        spent[name] += perf_counter() - began

    return call


def measure(name, seconds):
    spent = Counter()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        options = [f'work_dir={folder}', 'log_level=ERROR', 'custom_hooks=[]', LONG[name]]
        runner = Runner.from_cfg(
            load_config(CONFIGS / f'{name}.py', [*options, f'max_time={seconds}'])
        )
        steps = runner.register_hook(Steps())
        runner._build_lazy_parts()
        for part, owner, function in PARTS:
            stack.enter_context(
                patch.object(owner, function, timed(getattr(owner, function), spent, part))
            )
        runner.train()
        found = json.loads(Path(folder, 'diagnosis.json').read_text())
    spent['watched steps'], train_s = steps.extra_s(), found['train_s']
    parts = ', '.join(f'{part} {each / train_s:.2%}' for part, each in spent.items())
    print(
        f'{name}, {train_s:.0f} s: {sum(spent.values()) / train_s:.2%} (target: 1%): '
        f'{parts}. Remainder {found["phases"]["other"] / train_s:.2%} (target: 2%).',
        flush=True,
    )


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--seconds', type=int, default=60)
    parser.add_argument('--config', choices=LONG, action='append')
    args = parser.parse_args()
    for config in args.config or LONG:
        measure(config, args.seconds)
