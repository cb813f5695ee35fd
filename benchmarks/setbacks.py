"""Whether `skip_bad` and `micro_batch_size='auto'` end where they should.

    python benchmarks/setbacks.py skip [--ranks 2]
    python benchmarks/setbacks.py memory [--device sim]

`skip` takes each case of failure_cases/ that can be skipped, with two loader workers. It must end
bit-equal to a run that is told what to skip, both straight and across a SIGKILL.
`memory` takes 100 batches of random sizes that do not fit, under RLIMIT_AS or on the simulated
device, and compares each update with a hand-written one from the same weights.
"""

import argparse
import os
import random
import resource
import signal
import socket
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from mmengine.hooks import Hook
from torch import nn

from runner_pkg import Runner
from runner_pkg.cli.trials.processes import Trial
from runner_pkg.data.batches import digest_of

sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parents[1])]

from failure_cases import CASES  # noqa: E402

SKIPPABLE = ('loading', 'nan_input', 'nan_forward', 'nan_backward')
STEPS_BEYOND = 12
ROOM_MB = {'cpu': 160, 'sim': 16}
ARENAS_MB = 144  # the addresses that glibc goes on to reserve for two arenas and a thread


class Ends(Hook):
    def __init__(self, last, kill_at):
        self.last, self.kill_at = last, kill_at

    def state_dict(self):
        return None

    def after_train_iter(self, runner, **_):
        if runner.iter + 1 == self.kill_at:
            os.killpg(0, signal.SIGKILL)
        if runner.iter + 1 >= self.last:
            runner.train_loop.stop_training = True


def train(name, folder, keys, kill_at, variables):
    os.environ.update(variables)
    (case,) = [each for each in CASES if each.name == name]
    with tempfile.TemporaryDirectory(dir=folder.parent) as data:
        cfg = {**case.build(Path(data)), 'work_dir': str(folder), 'resume': True, **keys}
        if isinstance(cfg['train_dataloader'], dict):
            cfg['train_dataloader']['num_workers'] = 2
        cfg['default_hooks'] = dict(checkpoint=dict(by_epoch=False, interval=4, max_keep_ckpts=1))
        runner = Runner.from_cfg(cfg)
        runner.register_hook(Ends(case.steps[0] + STEPS_BEYOND, kill_at))
        runner.train()
    skips = runner.train_loop.loader.skips
    told = dict(samples=list(skips.samples.items()), steps=sorted(skips.steps))
    return digest_of(runner.model.state_dict()), told


def run(case, folder, ranks, keys, kill_at=None):
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        port = probe.getsockname()[1]
    trials = []
    for rank in range(ranks):
        place = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, MASTER_PORT=port)
        variables = {'MASTER_ADDR': '127.0.0.1', **{k: str(v) for k, v in place.items()}}
        arguments = case.name, folder, keys, kill_at, variables if ranks > 1 else {}
        trials.append(Trial(folder.with_suffix(f'.{rank}.log'), train, *arguments))
    return [each.result(timeout_s=200) for each in trials][0]


def skip(ranks):
    verdicts = []
    for case in [each for each in CASES if each.cause in SKIPPABLE]:
        with tempfile.TemporaryDirectory() as name:
            root, allowed = Path(name), dict(skip_bad=100)
            found = run(case, root / 'found', ranks, allowed)
            verdict = found.error
            if not verdict:
                weights, told = found.value
                run(case, root / 'killed', ranks, allowed, kill_at=case.steps[0] // ranks + 2)
                others = [run(case, root / 'killed', ranks, allowed)]
                others.append(run(case, root / 'told', ranks, dict(skip=told)))
                is_equal = all(each.value and each.value[0] == weights for each in others)
                verdict = 'bit-equal' if is_equal else 'DIFFERS'
                verdict = verdict if any(told.values()) else 'no fault came'
        verdicts.append(verdict)
        print(f'{case.name:32}{verdict}', flush=True)
    print(f'{verdicts.count("bit-equal")} of {len(verdicts)} end bit-equal.')


def wide_model():
    return nn.Sequential(nn.Linear(8, 1024), nn.GELU(), nn.Linear(1024, 8), nn.Flatten(0, 1))


def token_loss(scores, labels):
    return nn.functional.cross_entropy(scores, labels.flatten())


def oversized_batches(room_mb):
    """Each needs from 1.5 to 4 times the room for its hidden activations. One sample fits."""
    chance = random.Random(0)
    for _ in range(100):
        count = chance.randint(16, 48)
        length = int(chance.uniform(1.5, 4) * room_mb * 2**20 / (count * 1024 * 4 * 2))
        yield torch.randn(count, length, 8), torch.randint(8, (count, length))


class Updates(Hook):
    """Keeps the weights after each step. It has every batch tried whole."""

    def __init__(self, limit):
        self.weights, self.ran_out, self.limit = [], 0, limit

    def before_train(self, runner):
        self.keep(runner)
        self.limit()

    def after_train_iter(self, runner, **_):
        self.keep(runner)
        self.ran_out += runner.train_module.too_large is not None
        runner.train_module.too_large = None

    def keep(self, runner):
        self.weights.append({k: v.cpu().clone() for k, v in runner.model.state_dict().items()})


def memory(device):
    def limit():
        if device == 'sim':
            torch.sim.limit_memory(ROOM_MB[device] << 20)
        else:
            size = psutil.Process().memory_info().vms + (ROOM_MB[device] + ARENAS_MB << 20)
            resource.setrlimit(resource.RLIMIT_AS, (size, resource.RLIM_INFINITY))

    if device == 'sim':
        import tests.device.sim  # noqa: F401
    torch.manual_seed(0)
    batches, updates = list(oversized_batches(ROOM_MB[device])), Updates(limit)
    with tempfile.TemporaryDirectory() as folder:
        Runner(
            wide_model(),
            folder,
            loss=token_loss,
            device=device,
            train_dataloader=batches,
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
            train_cfg=dict(max_epochs=1),
            micro_batch_size='auto',
            custom_hooks=[updates],
            log_level='ERROR',
        ).train()
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    model, errors = wide_model(), []
    for (inputs, labels), before, after in zip(
        batches, updates.weights, updates.weights[1:], strict=False
    ):
        model.load_state_dict(before)
        model.zero_grad()
        token_loss(model(inputs), labels).backward()
        steps = (each - 0.1 * each.grad - after[name] for name, each in model.named_parameters())
        errors.append(max(each.abs().max().item() for each in steps))
    print(
        f'{updates.ran_out} of {len(batches)} batches ran out of memory, and '
        f'{sum(each <= 1e-5 for each in errors)} updates are within 1e-5. '
        f'The worst is {max(errors):.1e} off.'
    )


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('what', choices=('skip', 'memory'))
    parser.add_argument('--ranks', type=int, default=1)
    parser.add_argument('--device', choices=('cpu', 'sim'), default='cpu')
    args = parser.parse_args()
    skip(args.ranks) if args.what == 'skip' else memory(args.device)
