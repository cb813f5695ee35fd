"""Logs the size and the cost of the model before its first step."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from runner_pkg.config.values import whole_number
from runner_pkg.data.batches import count_samples
from runner_pkg.distributed import comm
from runner_pkg.distributed.device import Device
from runner_pkg.hooks.base import Hook, RunnerLike, train_module_of
from runner_pkg.loops.side_pass import arguments_for, bare_model, is_lazy, undisturbed
from runner_pkg.profiling.owner import claim, release
from runner_pkg.registry import HOOKS

if TYPE_CHECKING:
    from runner_pkg.profiling.complexity import Complexity


@HOOKS.register_module()
class ModelComplexityHook(Hook):
    """Logs parameters, FLOPs and activations for one sample, from the run's first batch.

    The counts stay in its attribute `complexity`.

    Args:
        depth: Levels of layers in the table. With 0 it has only the total.
        profile: Also logs a profile of one forward pass, unless another profiler is running.
        row_limit: The operators in that profile.
    """

    replayed = False

    def __init__(self, *, depth: int = 2, profile: bool = False, row_limit: int = 10) -> None:
        self.depth = whole_number('depth', depth, least=0)
        self.profile = profile
        self.row_limit = whole_number('row_limit', row_limit)
        self.complexity: Complexity | None = None
        self._due = True

    def before_train_iter(self, runner: RunnerLike, batch_idx: int, data_batch: Any = None) -> None:
        if not self._due:
            return
        model = bare_model(train_module_of(runner))
        if is_lazy(model):  # its weights must come from the first real step
            return
        self._due = False
        # Every rank takes part, because a sharded model's forward pass needs them all.
        say = runner.logger.info if comm.rank() == 0 else runner.logger.debug
        say(_parameters(model))
        with self.never_fatal(runner, 'count FLOPs'), undisturbed(model):
            from runner_pkg.profiling.complexity import measure

            self.complexity = measure(model, *arguments_for(train_module_of(runner), data_batch))
            say(_report(self.complexity, count_samples(data_batch), self.depth))
        if self.profile:
            with self.never_fatal(runner, 'profile a forward pass'), undisturbed(model):
                say(self._profile(model, *arguments_for(train_module_of(runner), data_batch)))

    def _profile(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        on_gpu = Device.of(model).is_gpu
        kinds = torch.profiler.ProfilerActivity
        profiler = torch.profiler.profile(
            activities=[kinds.CPU, kinds.CUDA] if on_gpu else [kinds.CPU]
        )
        # The block below always stops it, which leaves nothing to do at interpreter exit.
        claim(self, lambda: None)
        try:
            with profiler:
                model(*args, **kwargs)
        finally:
            release(self)
        column = 'self_device_time_total' if on_gpu else 'self_cpu_time_total'
        table = profiler.key_averages().table(sort_by=column, row_limit=self.row_limit)
        return f'Profile of one forward pass:\n{table.rstrip()}'


def _short(count: float) -> str:
    for size, unit in ((1e12, 'T'), (1e9, 'G'), (1e6, 'M'), (1e3, 'k')):
        if count >= size:
            return f'{count / size:.2f} {unit}'
    return f'{count:.0f}'


def _parameters(model: nn.Module) -> str:
    total = sum(weight.numel() for weight in model.parameters())
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return f'{type(model).__name__} has {_short(total)} parameters, {_short(trainable)} trainable.'


def _report(complexity: 'Complexity', samples: int | None, depth: int) -> str:
    whole, *layers = complexity.layers
    shown = [
        layer
        for layer in layers
        if layer.path.count('.') < depth and (layer.parameters or layer.multiply_adds)
    ]
    per = samples or 1
    rows = [('layer', 'parameters', 'multiply-adds', 'activations')]
    for layer in (whole, *shown):
        counts = (layer.parameters, layer.multiply_adds / per, layer.activations / per)
        parameters, multiply_adds, activations = map(_short, counts)
        rows.append((layer.path or '(total)', parameters, multiply_adds, activations))
    width = max(len(row[0]) for row in rows)
    lines = [
        f'A forward pass takes {_short(whole.multiply_adds / per)} multiply-adds '
        f'({_short(2 * whole.multiply_adds / per)} FLOPs) for each '
        f'{"sample" if samples else "batch"}, in matrix products and convolutions.',
        *(f'  {row[0]:<{width}}{row[1]:>12}{row[2]:>15}{row[3]:>13}' for row in rows),
    ]
    if complexity.not_counted:
        lines.append(f'  Not counted: {", ".join(complexity.not_counted)}')
    return '\n'.join(lines)
