"""Several optimizers for one loss."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer

from runner_pkg.errors import ConfigError

OWNER = 'of_optimizer'  # in each group: the place of its optimizer in the list


class CombinedOptimizer(Optimizer):
    """It has the very groups and the state of its `optimizers`, so a wrapper, a gradient scaler, a
    scheduler and a checkpoint all see one. A later group goes to the one at `rest`."""

    def __init__(self, optimizers: Sequence[Optimizer], rest: int) -> None:
        self.optimizers, self.rest = list(optimizers), rest
        held = [p for each in optimizers for group in each.param_groups for p in group['params']]
        if len(set(held)) < len(held):
            raise ConfigError(
                'two of its optimizers hold the same parameter, and would both move it.'
            )
        for number, optimizer in enumerate(optimizers):
            for group in optimizer.param_groups:
                group[OWNER] = number
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        super().__init__(groups, {'lr': groups[0].get('lr')})
        for optimizer in optimizers:
            self.state.update(optimizer.state)
        self._share()

    def _share(self) -> None:
        """Loading a state dict replaces the groups and the state."""
        for number, optimizer in enumerate(self.optimizers):
            optimizer.param_groups[:] = [g for g in self.param_groups if g[OWNER] == number]
            optimizer.state = self.state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if OWNER not in param_group:
            self.optimizers[self.rest].add_param_group(param_group)
            param_group[OWNER] = self.rest
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure() if closure else None
        self._share()
        for optimizer in self.optimizers:
            optimizer.step()
        return loss

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), 'optimizers': self.optimizers, 'rest': self.rest}


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.optimizers if isinstance(optimizer, CombinedOptimizer) else [optimizer]
