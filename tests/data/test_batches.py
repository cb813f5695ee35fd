"""A batch keeps its type when it moves."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from runner_pkg.data.batches import to_device


class Fields(dict):
    """As addict's, it answers to any name."""

    def __getattr__(self, name):
        if name.startswith('__'):
            raise AttributeError(name)
        return self.get(name, Fields())


@dataclass(frozen=True, slots=True)
class Record:
    points: torch.Tensor


def with_default(points):
    return defaultdict(list, points=points)


@pytest.mark.parametrize('make', [Fields, OrderedDict, with_default, Record, SimpleNamespace])
def test_it_keeps_its_type_and_leaves_the_original_alone(make):
    batch = make(points=torch.ones(2))
    moved = to_device(batch, torch.device('meta'))
    before, after = (x['points'] if isinstance(x, dict) else x.points for x in (batch, moved))
    assert type(moved) is type(batch) and before.is_cpu and after.is_meta
