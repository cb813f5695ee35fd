"""Tells the loader which epoch it is."""

from mmengine.hooks import DistSamplerSeedHook as StockHook

from runner_pkg.data.seeking import set_epoch
from runner_pkg.hooks.base import RunnerLike
from runner_pkg.registry import HOOKS


@HOOKS.register_module()
class DistSamplerSeedHook(StockHook):  # type: ignore[misc]
    """Calls `set_epoch` on the loader, its samplers, its datasets and its collate object.

    It is the default hook `sampler_seed`. mmengine's tells the sampler alone.
    """

    def before_train_epoch(self, runner: RunnerLike) -> None:
        set_epoch(runner.train_loop.dataloader, runner.epoch)
