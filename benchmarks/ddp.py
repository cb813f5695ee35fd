"""Throughput on two ranks: the Runner against a hand-written DDP loop, on the MNIST config.

python benchmarks/ddp.py

Both train, validate, log and save alike. They take turns in one launch, so that a change in the
machine's load meets both, and the accuracy of each shows that it did the work.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from runner_pkg.config.load import load_config
from runner_pkg.distributed import launch
from runner_pkg.examples.mnist import MnistDigits, SmallCnn
from runner_pkg.runner import Runner

TARGET_RATIO = 0.98
CONFIG = Path(__file__).parents[1] / 'configs' / 'mnist_cnn.py'


def with_runner(cfg: Any, folder: Path) -> tuple[float, nn.Module]:
    runner = Runner(cfg=cfg, work_dir=str(folder))
    # The other loop's clock also starts with its data and its optimizer built.
    _ = runner.train_loop, runner.val_loop, runner.optim_wrapper, runner.param_schedulers
    dist.barrier()
    began = time.perf_counter()
    model = runner.train()
    dist.barrier()
    return time.perf_counter() - began, model.module


def by_hand(cfg: Any, folder: Path) -> tuple[float, nn.Module]:
    rank, size, epochs = dist.get_rank(), dist.get_world_size(), cfg.train_cfg.max_epochs
    torch.manual_seed(cfg.randomness.seed)
    net = SmallCnn(cfg.model.num_classes, widths=cfg.model.widths)
    with warnings.catch_warnings():  # the option's new name needs a new torch
        warnings.simplefilter('ignore', FutureWarning)
        model = nn.parallel.DistributedDataParallel(net, broadcast_buffers=False)
    train, val_loader = MnistDigits('train'), validation_loader(cfg)
    sampler = DistributedSampler(train, seed=cfg.randomness.seed)
    loader = DataLoader(train, cfg.train_dataloader.batch_size, sampler=sampler)
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.optim_wrapper.optimizer.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    folder.mkdir(exist_ok=True)
    best = 0.0
    dist.barrier()
    began = time.perf_counter()
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        model.train()
        total = torch.zeros(())
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            total += loss.detach()
        dist.all_reduce(total)
        if rank == 0:
            parts = {'model': net, 'optimizer': optimizer, 'scheduler': scheduler}
            torch.save({k: v.state_dict() for k, v in parts.items()}, folder / f'{epoch}.pth')
            (folder / f'{epoch - 2}.pth').unlink(missing_ok=True)
        val_loss, accuracy = validate(net, val_loader)
        if rank == 0:
            with open(folder / 'log.txt', 'a') as log:
                print(epoch, total.item() / len(loader) / size, val_loss, accuracy, file=log)
            if accuracy > best:
                best = accuracy
                torch.save(net.state_dict(), folder / 'best.pth')
    dist.barrier()
    return time.perf_counter() - began, net


def validation_loader(cfg: Any) -> Any:
    held_out = MnistDigits('test')
    share = range(dist.get_rank(), len(held_out), dist.get_world_size())
    return DataLoader(held_out, cfg.val_dataloader.batch_size, sampler=share)


@torch.no_grad()
def validate(net: nn.Module, loader: Any) -> tuple[float, float]:
    net.eval()
    for buffer in net.buffers():
        dist.broadcast(buffer, 0)
    sums = torch.zeros(2)
    for images, labels in loader:
        scores = net(images)
        sums[0] += nn.functional.cross_entropy(scores, labels, reduction='sum')
        sums[1] += (scores.argmax(1) == labels).sum()
    dist.all_reduce(sums)
    loss, accuracy = (sums / len(loader.dataset)).tolist()
    return loss, accuracy


def measure(args: argparse.Namespace) -> None:
    launch.join('pytorch', 'cpu', {})
    cfg = load_config(str(CONFIG), ['device=cpu', 'log_level=WARNING'])
    cfg.custom_hooks = []
    epochs = args.epochs or cfg.train_cfg.max_epochs
    cfg.train_cfg.max_epochs = 1
    sides = [by_hand, with_runner]
    for side in sides:  # pays for imports and cold caches
        side(cfg, args.folder / f'{side.__name__}_warm')
    cfg.train_cfg.max_epochs = epochs
    samples = epochs * len(MnistDigits('train'))
    held_out = validation_loader(cfg)
    ratios: list[float] = []
    say = print if dist.get_rank() == 0 else lambda *_: None
    began = time.perf_counter()
    while True:
        done = {side: side(cfg, args.folder / f'{side.__name__}_{len(ratios)}') for side in sides}
        sides.reverse()
        (hand_s, hand_net), (runner_s, runner_net) = done[by_hand], done[with_runner]
        ratios.append(hand_s / runner_s)
        hand_score, runner_score = (validate(net, held_out)[1] for net in (hand_net, runner_net))
        say(
            f'by hand {samples / hand_s:,.0f} samples/s (accuracy {hand_score:.1%}), '
            f'Runner {samples / runner_s:,.0f} samples/s (accuracy {runner_score:.1%}): '
            f'{ratios[-1]:.1%}'
        )
        with_one_more_s = torch.tensor((time.perf_counter() - began) * (1 + 1 / len(ratios)))
        dist.broadcast(with_one_more_s, 0)
        if with_one_more_s > args.seconds:
            break
    say(
        f'Throughput of the Runner: {statistics.median(ratios):.1%} of the hand-written loop '
        f'(median of {len(ratios)}, {min(ratios):.1%} to {max(ratios):.1%}; '
        f'target {TARGET_RATIO:.0%})'
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--seconds', type=float, default=300, help='take turns for about this long')
    # Shorter turns even out the load, but count the Runner's one-off costs more often.
    parser.add_argument('--epochs', type=int, help="in each turn (default: the config's)")
    parser.add_argument('--folder', type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.folder:
        measure(args)
        return 0
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, '-m', 'torch.distributed.run', '--nproc-per-node=2']
        command += ['--master-addr=127.0.0.1', f'--master-port={port}', __file__, *sys.argv[1:]]
        environment = {'OMP_NUM_THREADS': '1', **os.environ}
        return subprocess.call([*command, '--folder', folder], env=environment)


if __name__ == '__main__':
    sys.exit(main())
