"""Throughput on two ranks: the Runner against a hand-written DDP loop, on the MNIST config.

python benchmarks/ddp.py

Both train, validate, log and save alike, with the same allocator settings, and the accuracy of each
shows that it did the work. They take turns: see turns.py. For long epochs the data is repeated.
"""

import argparse
import json
import os
import socket
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import turns
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler

from runner_pkg.compat import heap
from runner_pkg.config.load import load_config
from runner_pkg.distributed import launch
from runner_pkg.examples.mnist import MnistDigits, SmallCnn
from runner_pkg.runner import Runner

TARGET_RATIO = 0.98
TURN_S = 0.25
CONFIG = Path(__file__).parents[1] / 'configs' / 'mnist_cnn.py'


def digits(repeats: int) -> Any:
    return ConcatDataset([MnistDigits('train')] * repeats)


def with_runner(cfg: Any, folder: Path) -> tuple[float, float, nn.Module]:
    runner = Runner(cfg=cfg, work_dir=str(folder))
    # The other loop's clock also starts with its data and its optimizer built.
    _ = runner.train_loop, runner.val_loop, runner.optim_wrapper, runner.param_schedulers
    dist.barrier()
    began = time.time()
    model = runner.train()
    dist.barrier()
    return began, time.time(), model.module


@heap.keeping_what_is_freed()
def by_hand(cfg: Any, folder: Path) -> tuple[float, float, nn.Module]:
    rank, size, epochs = dist.get_rank(), dist.get_world_size(), cfg.train_cfg.max_epochs
    torch.manual_seed(cfg.randomness.seed)
    net = SmallCnn(cfg.model.num_classes, widths=cfg.model.widths)
    with warnings.catch_warnings():  # the option's new name needs a new torch
        warnings.simplefilter('ignore', FutureWarning)
        model = nn.parallel.DistributedDataParallel(net, broadcast_buffers=False)
    train, val_loader = digits(cfg.train_dataloader.dataset.repeats), validation_loader(cfg)
    sampler = DistributedSampler(train, seed=cfg.randomness.seed)
    loader = DataLoader(train, cfg.train_dataloader.batch_size, sampler=sampler)
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.optim_wrapper.optimizer.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    folder.mkdir(exist_ok=True)
    best = 0.0
    dist.barrier()
    began = time.time()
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
    return began, time.time(), net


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


SIDES = {'by_hand': by_hand, 'with_runner': with_runner}


def one_rank(side: str, epochs: int, repeats: int, folder: Path) -> None:
    launch.join('pytorch', 'cpu', {})
    cfg = load_config(
        str(CONFIG), ['device=cpu', 'log_level=WARNING', 'env_cfg.keep_freed_memory=True']
    )
    cfg.custom_hooks = []
    for name, length, times in (('warm', 1, 1), ('timed', epochs, repeats)):
        cfg.train_cfg.max_epochs = length
        cfg.train_dataloader.dataset = dict(type=digits, repeats=times)
        began, ended, net = SIDES[side](cfg, folder / name)
    accuracy = validate(net, validation_loader(cfg))[1]
    if dist.get_rank() == 0:
        (folder / 'result.json').write_text(json.dumps([began, ended, accuracy]))


def contender(side: str, epochs: int, repeats: int, folder: Path) -> turns.Contender:
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        port = probe.getsockname()[1]
    folder.mkdir()
    command = [sys.executable, __file__, '--one-rank', side, str(epochs), str(repeats), folder]
    env = {'OMP_NUM_THREADS': '1', **os.environ, 'WORLD_SIZE': '2'}
    env.update(MASTER_ADDR='127.0.0.1', MASTER_PORT=str(port))
    launches = [(command, {**env, 'RANK': rank, 'LOCAL_RANK': rank}) for rank in '01']
    return turns.Contender(launches, folder / 'output.txt')


def ratio_of_one_race(epochs: int, repeats: int) -> float:
    seconds = {}
    with tempfile.TemporaryDirectory() as root:
        field = {side: contender(side, epochs, repeats, Path(root, side)) for side in SIDES}
        turns.race(field.values(), TURN_S)
        for side, each in field.items():
            began, ended, accuracy = json.loads(Path(root, side, 'result.json').read_text())
            seconds[side] = each.seconds_in(began, ended)
            print(f'  {side}: {seconds[side] / epochs:.3f} s an epoch, accuracy {accuracy:.1%}')
    return seconds['by_hand'] / seconds['with_runner']


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--races', type=int, default=3, help='for each length of epoch')
    parser.add_argument('--one-rank', nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one_rank:
        side, epochs, repeats, folder = args.one_rank
        one_rank(side, int(epochs), int(repeats), Path(folder))
        return
    for epochs, repeats in ((24, 1), (3, 8)):
        ratios = [ratio_of_one_race(epochs, repeats) for _ in range(args.races)]
        print(
            f'{epochs} epochs of {repeats} times the data: {statistics.median(ratios):.1%} of the '
            f"hand-written loop's throughput (median of {len(ratios)}, {min(ratios):.1%} to "
            f'{max(ratios):.1%}; target {TARGET_RATIO:.0%})',
            flush=True,
        )


if __name__ == '__main__':
    main()
