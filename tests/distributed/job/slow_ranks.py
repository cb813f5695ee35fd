"""Slow parts for the ranks. Importing this puts the process on the fake clock."""

from mmengine.hooks import Hook
from ranks_project import Net, Points

from runner_pkg.distributed import comm
from runner_pkg.registry import DATASETS, HOOKS, MODELS
from tests import clock

clock.install(operators=True)


@HOOKS.register_module()
class Link(Hook):
    """Gradients arrive `seconds` after the slowest rank has them."""

    def __init__(self, seconds=0.0):
        self.seconds = seconds

    def before_train(self, runner):
        clock.join_ranks(runner.model, self.seconds)


@DATASETS.register_module()
class PointsSlowOnRank1(Points):
    def __getitem__(self, index):
        if comm.rank() == 1:
            clock.sleep(0.015)
        return super().__getitem__(index)


@MODELS.register_module()
class NetSlowOnRank1(Net):
    def forward(self, points):
        if comm.rank() == 1:
            clock.compute(0.06)
        return super().forward(points)


@DATASETS.register_module()
class Ragged(Points):
    def __getitem__(self, index):
        point, label = super().__getitem__(index)
        return point.expand(40 if index % 4 in (0, 3) else 1, 6), label


@MODELS.register_module()
class SlowWithLength(Net):
    def forward(self, points):
        clock.compute(0.001 * points.shape[1])
        return super().forward(points.mean(1))
