"""What the ranks train, and hooks that watch and disturb them."""

import json
import os
import signal
import threading
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from torch import nn

from runner_pkg.distributed import comm
from runner_pkg.distributed.wrappers import unwrap
from runner_pkg.registry import DATASETS, HOOKS, METRICS, MODELS
from runner_pkg.state.frozen import fingerprint


@DATASETS.register_module()
class AlikeAtFirst(torch.utils.data.IterableDataset):
    """It divides itself among the ranks, and begins with the same samples on each."""

    def __iter__(self):
        own = float(torch.distributed.get_rank() + 1)
        return (Points()[0][0] * (own if index > 3 else 1) for index in range(8))


@DATASETS.register_module()
class Points(torch.utils.data.Dataset):
    """The first feature is a hundredth of the index, so a batch says which samples it holds."""

    def __init__(self, size=96, ignored=False):
        self.ignored = ignored
        self.points = torch.randn(size, 6, generator=torch.Generator().manual_seed(1))
        self.points[:, 0] = torch.arange(size) / 100

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        if self.ignored and self.points[index, 4] > 0:
            return self.points[index], torch.tensor(-100)
        return self.points[index], self.points[index, 1:4].argmax()


@DATASETS.register_module()
class PointStream(torch.utils.data.IterableDataset):
    def __init__(self, divided):
        self.start, self.stride = (comm.rank(), comm.world_size()) if divided else (0, 1)

    def __iter__(self):
        points = Points(32)
        return (points[index] for index in range(self.start, 32, self.stride))


def two_part_step(step, batch):
    points, labels = batch
    losses = {}
    for name in ('head', 'stem'):
        losses[f'loss_{name}'] = step.loss(step.model(points), labels)
        step.update(losses[f'loss_{name}'], name)
    return losses


class Block(nn.Sequential):
    def __init__(self, noisy):
        extra = [nn.BatchNorm1d(7), nn.Dropout(0.3)] if noisy else []
        super().__init__(nn.Linear(7, 7), *extra, nn.Tanh())


@MODELS.register_module()
class Net(nn.Module):
    """Its width of 7 divides evenly among neither two nor three ranks."""

    def __init__(self, noisy=False, unused=False):
        super().__init__()
        self.stem = nn.Linear(6, 7)
        self.blocks = nn.ModuleList([Block(noisy), Block(noisy)])
        self.head = nn.Linear(7, 3)
        self.spare = nn.Linear(2, 2) if unused else None

    def forward(self, points):
        hidden = self.stem(points)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


@MODELS.register_module()
class Tied(nn.Module):
    """Its tensors are large enough to be built without memory."""

    def __init__(self, tie):
        super().__init__()
        self.stem, self.head = nn.Linear(6, 256), nn.Linear(256, 3)
        first, second = nn.Linear(256, 256), nn.Linear(256, 256)
        if tie == 'weight':
            second.weight = first.weight
        for each in (first, second):
            each.register_buffer('calls', getattr(first, 'calls', torch.zeros(256, 256)))
        self.blocks = nn.ModuleList([first, first if tie == 'module' else second])

    def forward(self, points):
        hidden = self.stem(points)
        for block in self.blocks:
            hidden = block(hidden).tanh()
            block.calls += 1
        return self.head(hidden)


@MODELS.register_module()
class EngineNet(BaseModel):
    def __init__(self, **options):
        super().__init__()
        self.net = Net(**options)

    def forward(self, points, labels, mode='tensor'):
        scores = self.net(points)
        if mode == 'loss':
            return {'loss': nn.functional.cross_entropy(scores, labels)}
        return [{'pred': row, 'target': label} for row, label in zip(scores, labels, strict=True)]


@MODELS.register_module()
class Large(nn.Module):
    """`blocks` times 4 MB of weights, and `table_mb` of a buffer that never changes."""

    def __init__(self, blocks=0, table_mb=0, by_numpy=False):
        super().__init__()
        self.stem, self.head = nn.Linear(6, 1024), nn.Linear(1024, 3)
        self.blocks = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(blocks))
        for block in self.blocks:
            nn.init.normal_(block.weight, std=0.03)
        if by_numpy:
            self.blocks[0].weight.data.numpy()[0] = 1
        self.register_buffer('table', torch.arange(table_mb << 18, dtype=torch.float32))
        self.register_buffer('own', torch.zeros(1 << 15))

    def forward(self, points):
        self.own += points.sum()
        hidden = self.stem(points)
        for block in self.blocks:
            hidden = block(hidden).tanh()
        return self.head(hidden)


def _memory_mb(name):
    line = next(each for each in Path('/proc/self/status').read_text().split('\n') if name in each)
    return int(line.split()[1]) / 1024


@HOOKS.register_module()
class Peak(Hook):
    """How far memory has grown by the first step, since the hooks were built or `since_import`.

    It also samples that growth less the pages of mapped files, which the system keeps as it likes.
    """

    priority = 'HIGHEST'

    def __init__(self, folder, since_import=False):
        self.folder = Path(folder)
        self.start_mb = AT_IMPORT_MB if since_import else _start_measuring()
        threading.Thread(target=_sample_own_memory, daemon=True).start()

    def before_train(self, runner):
        SAMPLED.set()
        own_mb = max(OWN_MB) - OWN_MB[0]
        grown_mb = _memory_mb('VmHWM') - self.start_mb
        prints = [fingerprint(each) for each in unwrap(runner.model).parameters()]
        (self.folder / f'peak{runner.rank}').write_text(json.dumps([grown_mb, prints, own_mb]))


def _start_measuring():
    Path('/proc/self/clear_refs').write_text('5')
    return _memory_mb('VmRSS')


def _sample_own_memory():
    while not SAMPLED.wait(0.002):
        OWN_MB.append(_memory_mb('RssAnon'))


AT_IMPORT_MB = _start_measuring()
OWN_MB, SAMPLED = [_memory_mb('RssAnon')], threading.Event()


@MODELS.register_module()
class Tempered(nn.Module):
    """With `counting`, its buffer differs between ranks and weighs on the result."""

    def __init__(self, counting=False):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))
        self.register_buffer('seen', torch.ones(3))
        self.counting = counting

    def forward(self, scores, labels):
        if self.counting and self.training:
            self.seen += labels.bincount(minlength=3)
        return nn.functional.cross_entropy(scores * self.log_scale.exp() + self.seen.log(), labels)


def indices_in(batch):
    if isinstance(batch, dict):
        return []
    return (batch[0][:, 0] * 100).round().long().tolist()


@METRICS.register_module()
class Census(BaseMetric):
    """Changes if a sample is missing, repeated or out of order."""

    default_prefix = 'census'

    def process(self, data_batch, data_samples):
        self.results += indices_in(data_batch)

    def compute_metrics(self, results):
        return {'count': len(results), 'in_order': float(results == list(range(len(results))))}


class Padding(torch.utils.data.DistributedSampler):
    """A subclass, of which the runner knows nothing."""


def _whole(model):
    return {
        key: (value.full_tensor() if hasattr(value, 'full_tensor') else value).clone()
        for key, value in unwrap(model).state_dict().items()
    }


def _collectives(group):
    return group._get_sequence_number_for_group()


@HOOKS.register_module()
class Witness(Hook):
    """Saves what this rank saw, outside the work_dir."""

    priority = 'HIGH'

    def __init__(self, folder):
        self.folder, self.seen = Path(folder), defaultdict(list)

    def before_train(self, runner):
        model = runner.model
        self.seen.update(
            first_iter=runner.iter,
            max_iters=runner.max_iters,
            first_weights=_whole(model),
            wrapper=type(model).__name__,
            bucket_bytes=getattr(model, 'bucket_bytes_cap', None),
            sharded=[name for name, each in model.named_modules() if hasattr(each, 'unshard')],
            backend=dist.get_backend() if comm.active() else None,
        )
        with torch.random.fork_rng():
            self.seen['noise'] = torch.rand(4).tolist()

    def state_dict(self):
        """It tells of this process alone."""

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.seen['indices'].append(indices_in(data_batch))
        if comm.active():
            self._before = _collectives(dist.group.WORLD)
            self.seen['exchanges'].append(_collectives(comm.side_group()))

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.seen['losses'].append(next(v for k, v in outputs.items() if 'loss' in k).item())
        if comm.active():
            self.seen['collectives'].append(_collectives(dist.group.WORLD) - self._before)

    def after_val_epoch(self, runner, metrics=None):
        self.seen['metrics'].append(dict(metrics))

    after_test_epoch = after_val_epoch

    def after_train(self, runner):
        self.seen['own'] = getattr(unwrap(runner.model), 'own', None)
        self.seen['weights'] = _whole(runner.model)
        self.seen['loss_state'] = {} if runner.loss is None else _whole(runner.loss)

    def after_run(self, runner):
        self.seen.update(last_iter=runner.iter, world_size=runner.world_size)
        torch.save(dict(self.seen), self.folder / f'seen{runner.rank}.pt')

    def on_exception(self, runner, exception):
        self.after_run(runner)


@HOOKS.register_module()
class Fault(Hook):
    """Disturbs one rank before `step`, counted from 1. With a `marker` file it does so once."""

    def __init__(self, kind, rank, step, marker=None):
        self.kind, self.rank, self.step, self.marker = kind, rank, step, marker

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if (runner.rank, runner.iter + 1) != (self.rank, self.step):
            return
        if self.marker:
            if Path(self.marker).exists():
                return
            Path(self.marker).touch()
        getattr(self, self.kind)(runner, data_batch)

    def kill(self, runner, batch):
        os.kill(os.getpid(), signal.SIGKILL)

    def terminate(self, runner, batch):
        os.kill(os.getpid(), signal.SIGTERM)

    def nan(self, runner, batch):
        batch[0].fill_(float('nan'))

    def throw(self, runner, batch):
        raise ZeroDivisionError('planted fault')

    def freeze(self, runner, batch):
        time.sleep(600)

    def stall(self, runner, batch):
        """Until rank 0's watchdog has named this hook."""
        log = Path(runner.log_dir, f'{runner.timestamp}.log')
        deadline = time.monotonic() + 60
        while 'in hook: Fault' not in log.read_text() and time.monotonic() < deadline:
            time.sleep(0.1)


@HOOKS.register_module()
class HeldWriter(Hook):
    """Shards cannot be written before step 3 is done, which a save that blocks would prevent."""

    def before_train(self, runner):
        from runner_pkg.state import sharded

        self.stepped, write = threading.Event(), sharded.write

        def held(*arguments):
            assert self.stepped.wait(30)
            write(*arguments)

        sharded.write = held

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter == 2:
            self.stepped.set()


@DATASETS.register_module()
class Spoiled(Points):
    """Unshuffled on two ranks, with batches of 4, sample n is rank n % 2's at step n // 8 + 1."""

    def __init__(self, raises=(), nan=(), zero=(), mislabelled=()):
        super().__init__()
        self.raises, self.nan, self.zero, self.mislabelled = raises, nan, zero, mislabelled

    def __getitem__(self, index):
        point, label = super().__getitem__(index)
        point = point + 0.01 * torch.rand(6)
        if index in self.raises:
            raise OSError('image file is truncated')
        factor = float('nan') if index in self.nan else float(index not in self.zero)
        return point * factor, label + 9 * (index in self.mislabelled)


@MODELS.register_module()
class Rooted(Net):
    """Its gradient is NaN for a sample of zeros. Rank 1 runs out with over `room` samples."""

    def __init__(self, room=100, **options):
        super().__init__(**options)
        self.scale, self.room = nn.Parameter(torch.ones(6)), room

    def forward(self, points):
        scaled = points * self.scale
        if comm.rank() == 1 and len(points) > self.room:
            scaled.register_hook(lambda _: torch.empty(1 << 60, dtype=torch.uint8))
        return super().forward(scaled + scaled.square().sum(1, keepdim=True).sqrt())


class OverTokens(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5)

    def forward(self, ids, labels):
        scores = self.head(self.embed(ids)).transpose(1, 2)
        return torch.nn.functional.cross_entropy(scores, labels, reduction='sum') / (
            labels != -100
        ).sum().clamp(min=1)


def prompts():
    """The first has been cut off before its answer."""
    ids = torch.randint(5, (8, 6), generator=torch.Generator().manual_seed(0))
    answers = ids.masked_fill(torch.arange(6) >= torch.arange(8)[:, None], -100)
    return [dict(ids=row, labels=labels) for row, labels in zip(ids, answers, strict=True)]
