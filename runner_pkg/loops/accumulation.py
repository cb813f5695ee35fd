"""Making accumulated gradients, on any number of ranks, those of one joined batch.

The total weight of a window is known only at its end. So each loss is scaled by its weight over a
fixed `unit`, and the gradients are put right once, before the update. Batches of equal weight get a
factor of exactly 1 both times.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from mmengine.optim import OptimWrapper

from runner_pkg.compat.optim import accumulation, pending_steps, scale_all
from runner_pkg.distributed import comm
from runner_pkg.distributed.host_sum import HostSum

Weight = float | torch.Tensor


def without_nan(value: torch.Tensor, weight: Weight) -> torch.Tensor:
    """A mean over nothing is NaN, and must count as nothing."""
    if isinstance(weight, torch.Tensor) and not weight.is_cpu:
        return torch.where(weight > 0, value, 0)
    return value if weight else torch.where(value.new_zeros((), dtype=torch.bool), value, 0)


def _on(device: torch.device, weight: Weight) -> torch.Tensor:
    """A new tensor. `torch.tensor` would copy the number from the host, and wait."""
    if isinstance(weight, torch.Tensor) and weight.device == device:
        return weight.to(torch.float32, copy=True)
    return torch.full((), float(weight), dtype=torch.float32, device=device)


def _mean_over_ranks(weight: Weight, device: torch.device) -> float:
    if comm.world_size() == 1:
        return float(weight)
    total = _on(device, weight)
    dist.all_reduce(total)
    return float(total) / comm.world_size()


@dataclass
class Window:
    """One optimizer's. `unit` is the mean weight of the run's first batches, and `total` is the
    weight of this rank's pending ones, in units. Both are None until they are known."""

    unit: float | None = None
    total: Weight | None = None
    ignores_batches: bool = False  # they then have no weight
    _divisor: int = 1
    _total_of_all_ranks: Callable[[], Weight] | None = None
    _host_sum: HostSum | None = None

    def scaled(self, loss: torch.Tensor, weight: Weight, wrapper: OptimWrapper) -> torch.Tensor:
        """The loss to call backward on."""
        share = self.add(weight, wrapper, loss.device)
        if not isinstance(share, torch.Tensor) and share == self._divisor == 1:
            return loss
        scaled: torch.Tensor = wrapper.scale_loss(without_nan(loss, weight) * share)
        return scaled

    def begin(self, weight: Weight, device: torch.device) -> float:
        self.unit = _mean_over_ranks(weight, device) or 1.0
        return self.unit

    def add(self, weight: Weight, wrapper: OptimWrapper, device: torch.device) -> Weight:
        """Count a step's batch, before the wrapper counts the step. Returns its weight in units."""
        if isinstance(weight, torch.Tensor) and weight.is_cpu:
            weight = float(weight)
        unit = self.begin(weight, device) if self.unit is None else self.unit
        if self.total is None:  # gradients from a checkpoint with no weights count one unit each
            self.total = float(pending_steps(wrapper))
        share = 0.0 if self.ignores_batches else weight / unit
        self.total = self.total + share
        if comm.world_size() > 1 and wrapper.should_sync():  # it travels while backward runs
            self._total_of_all_ranks = self._begin_sum(self.total, device)
        self._divisor = round(1 / wrapper.scale_loss(1.0))
        return share

    def _begin_sum(self, value: Weight, device: torch.device) -> Callable[[], Weight]:
        if device.type == 'cpu':
            self._host_sum = self._host_sum or HostSum()
            return self._host_sum.begin(float(value))
        total = _on(device, value)
        work = dist.all_reduce(total, async_op=True)

        def summed() -> Weight:
            work.wait()
            return total

        return summed

    def close_early(self, wrapper: OptimWrapper, device: torch.device) -> None:
        """In place of `close`, when the data have ended inside the window."""
        assert self.total is not None
        self._divisor = accumulation(wrapper)
        if comm.world_size() > 1:
            self._total_of_all_ranks = self._begin_sum(self.total, device)
        self.close(wrapper)

    def close(self, wrapper: OptimWrapper) -> None:
        """After the last backward of the window, and before clipping."""
        total = self._total_of_all_ranks() if self._total_of_all_ranks else self.total
        assert total is not None
        self.total, self._total_of_all_ranks = 0.0, None
        steps = self._divisor * comm.world_size()
        factor: Weight
        if isinstance(total, torch.Tensor):  # no step may wait for the device
            factor = torch.where(total > 0, steps / total, 0)
        elif (factor := steps / total if total else 0.0) == 1:
            return
        groups = wrapper.optimizer.param_groups
        scale_all(
            [p.grad for group in groups for p in group['params'] if p.grad is not None], factor
        )
