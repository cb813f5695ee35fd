"""Models and data with a known cost. They are here so that a saved config can name them."""

import torch
from torch import nn

from tests import kit
from tests.device.tools import work


def ballasted():
    """4 MB that no step touches."""
    model = kit.net()
    model.register_buffer('ballast', torch.zeros(1 << 20), persistent=False)
    return model


def deep():
    """For a batch of 1,024, its activations take 16 MB, and 2 MB if the blocks are recomputed."""
    blocks = (nn.Sequential(*(nn.Tanh() for _ in range(8))) for _ in range(8))
    return nn.Sequential(nn.Linear(4, 64), *blocks, nn.Linear(64, 2))


class Blocks(nn.ModuleList):
    def forward(self, hidden):
        for block in self:
            hidden = block(hidden).tanh()
        return hidden


def blocks():
    return nn.Sequential(Blocks([nn.Linear(4, 256), nn.Linear(256, 256)]), nn.Linear(256, 2))


class Busy(nn.Linear):
    """Its forward pass keeps the device busy for `seconds`."""

    def __init__(self, seconds=0.02):
        super().__init__(4, 2)
        self.seconds = seconds

    def forward(self, points):
        work(self.seconds)
        return super().forward(points)


class BadLabel(kit.Points):
    def __init__(self, index):
        super().__init__(size=2400)
        self.index = index

    def __getitem__(self, index):
        point, label = super().__getitem__(index)
        return point, 7 if index == self.index else label


class Recurrent(nn.LSTM):
    def __init__(self):
        super().__init__(4, 2, num_layers=2, dropout=0.5)

    def forward(self, points):
        return super().forward(points[None])[0][0]


class RootBehindAttention(nn.Linear):
    """The kernel pads a length of 50, and the root of 0 has no gradient."""

    def __init__(self):
        super().__init__(4, 50 * 16)

    def forward(self, points, labels):
        rows = super().forward(points).view(-1, 1, 50, 16)
        attended = nn.functional.scaled_dot_product_attention(rows, rows, rows)
        return (0 * attended).square().sum().sqrt()
