"""The stages `before_update` and `after_update`, once for each update that changes the weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from runner_pkg.compat.optim import is_being_skipped, unscaled, wrapping_method
from runner_pkg.errors import ConfigError, a_few
from runner_pkg.loops.dispatch import Dispatcher
from runner_pkg.loops.modes import noting_use_of_mode
from runner_pkg.loops.train_module import TrainModule


class UpdateStages:
    def __init__(
        self, train_module: TrainModule, dispatcher: Dispatcher, *, compiled: bool
    ) -> None:
        self._train_module, self._dispatcher, self._is_compiled = train_module, dispatcher, compiled
        self._is_inside = False
        self._unchecked = set(map(id, train_module.wrappers))
        self._mode_matters: set[str] = set()  # paths of parts that were switched to training mode
        self._watching = ExitStack()

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Around training. Enter it before whatever averages gradients, which then comes first."""
        with ExitStack() as stack:
            stack.enter_context(self._watching)
            self._watch_switched_parts()
            for wrapper in self._train_module.wrappers:
                stack.enter_context(wrapping_method(wrapper, 'step', self._with_stages))
            if self._is_wanted():  # a step may call its optimizer itself, or a hook replace it
                stack.enter_context(register_optimizer_step_pre_hook(self._before_bare_step))
                stack.enter_context(register_optimizer_step_post_hook(self._after_bare_step))
            yield

    def _watch_switched_parts(self) -> None:
        train_module = self._train_module
        for path, part in train_module.module.named_modules():
            if path not in train_module.modes.switched:
                continue
            if self._is_compiled:  # hooks would break its graphs
                self._mode_matters.add(path)
            else:
                note = partial(self._mode_matters.add, path)
                self._watching.enter_context(noting_use_of_mode(part, train_module.device, note))

    def _is_wanted(self) -> bool:
        return self._dispatcher.has('before_update') or self._dispatcher.has('after_update')

    def _with_stages(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def step_with_stages(wrapper: OptimWrapper, *args: Any, **kwargs: Any) -> Any:
            if self._unchecked and 'closure' not in kwargs:
                self._check_first_gradients(wrapper)
            if not self._is_wanted():
                return step(*args, **kwargs)
            self._is_inside = True
            try:
                with unscaled(wrapper) as is_real:
                    if is_real:
                        self._dispatcher.call('before_update', {})
                    result = step(*args, **kwargs)
            finally:
                self._is_inside = False
            if is_real:
                self._dispatcher.call('after_update', {})
            return result

        if self._is_compiled:
            return torch.compiler.disable(step_with_stages)  # type: ignore[no-untyped-call, no-any-return]
        return step_with_stages

    def _is_bare_step(self, optimizer: Optimizer) -> bool:
        is_ours = any(optimizer is wrapper.optimizer for wrapper in self._train_module.wrappers)
        return is_ours and not (self._is_inside or is_being_skipped(optimizer))

    def _before_bare_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._is_bare_step(optimizer):
            self._dispatcher.call('before_update', {})

    def _after_bare_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._is_bare_step(optimizer):
            self._dispatcher.call('after_update', {})

    def _check_first_gradients(self, wrapper: OptimWrapper) -> None:
        """A part that arrived in eval mode is now in training mode, which no teacher may be."""
        self._unchecked.discard(id(wrapper))
        if not self._unchecked:
            self._watching.close()
        if not self._mode_matters:
            return
        held = {weight for group in wrapper.optimizer.param_groups for weight in group['params']}
        idle = []
        for path, part in self._train_module.module.named_modules():
            if path in self._mode_matters and part.training:
                weights = [weight for weight in part.parameters() if weight in held]
                if weights and all(weight.grad is None for weight in weights):
                    idle.append(path)
        if idle:
            raise ConfigError(
                f'model: {a_few(idle)} arrived in eval mode, and got no gradient. If it is a '
                'teacher, call requires_grad_(False) on it. If it trains, call train() on it.'
            )
