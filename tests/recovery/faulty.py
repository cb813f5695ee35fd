"""Models and data with a fault at a known sample. Unshuffled, sample n comes at step n // 4 + 1."""

import json
import os
import signal
import threading
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tests import kit


class Spoiled(kit.Points):
    """`how` says what is wrong with the samples in `bad`."""

    def __init__(self, how, bad=(13,), size=40, noisy=False):
        super().__init__(size, noisy)
        self.how, self.bad = how, bad
        self.files = [f'images/{index}.png' for index in range(size)]

    def __getitem__(self, index):
        point, label = super().__getitem__(index)
        return getattr(self, self.how)(point, label) if index in self.bad else (point, label)

    def nan(self, point, label):
        return point * float('nan'), label  # spoils

    def divides(self, point, label):
        return torch.from_numpy(point.numpy() / np.float32(0)), label  # divides

    def raises(self, point, label):
        raise OSError('image file is truncated, password=hunter2hunter2')  # raises

    def ragged(self, point, label):
        return point[:3], label

    def none(self, point, label):
        return None

    def mislabelled(self, point, label):
        return point, 7

    def zero(self, point, label):
        return point * 0, label

    def huge(self, point, label):
        return point * 1e5, label

    def crashes(self, point, label):
        os.kill(os.getpid(), signal.SIGKILL)


class CutOff:
    """As a `collate_fn`, a batch whose worker dies while it is fetched, and is slow to go."""

    def __init__(self, samples):
        pass

    def __reduce__(self):
        return cut_off, (os.getpid(),)


def cut_off(pid):
    threading.Timer(0.3, os.kill, (pid, signal.SIGKILL)).start()
    raise ConnectionResetError(104, 'Connection reset by peer')


class Normalise(nn.Module):
    def forward(self, points):
        return points / points.norm(dim=1, keepdim=True)  # normalises


class Length(nn.Module):
    """Finite at zero, with a gradient that is not. Its mask is a harmless infinity."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4, bias=False)

    def forward(self, points):
        masked = points.masked_fill(torch.arange(4, device=points.device) == 0, float('-inf'))
        hidden = self.inner(points)
        length = hidden.square().sum(1, keepdim=True).sqrt()  # takes the root
        return hidden + length + masked.softmax(1)


class Overwrites(nn.Module):
    def forward(self, points):
        gate = (points * self.scale).sigmoid()
        if not points.any(dim=1).all():
            gate += 1  # overwrites
        return gate

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))


class Squared(nn.Module):
    def forward(self, scores, labels):
        return (scores[:, 0] - labels).square().mean()


def behind(first):
    return nn.Sequential(first(), kit.net())


def line_of(comment):
    lines = Path(__file__).read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f'# {comment}')]
    return f'{__file__}:{number}'


def config(work_dir, how, *, bad=(13,), first=None, workers=0, noisy=True, shuffle=False, **keys):
    cfg = kit.config(work_dir, workers=workers, **keys)
    dataset = dict(type=Spoiled, how=how, bad=bad, noisy=noisy)
    cfg['train_dataloader'].update(dataset=dataset, shuffle=shuffle)
    cfg['default_hooks']['logger']['interval'] = 4
    return {**cfg, 'model': dict(type=behind, first=first)} if first else cfg


def failure_in(work_dir):
    return json.loads((Path(work_dir) / 'failure.json').read_text())
