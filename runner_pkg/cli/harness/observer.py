"""Following any training by its updates, to time them or to compare them."""

import os
import shutil
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import length_hint
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from runner_pkg import files
from runner_pkg.cli.harness.comparing import CannotFollow, Comparer
from runner_pkg.cli.harness.plan import OBSERVED, Observed, Plan
from runner_pkg.cli.harness.tape import fields_of, host_copy
from runner_pkg.compat.arguments import editing_arguments
from runner_pkg.compat.autograd import result_of, wrapping_backward
from runner_pkg.compat.dynamo import never_compiled
from runner_pkg.compat.entry_points import is_transforming
from runner_pkg.compat.loader_events import around_loaders
from runner_pkg.distributed import kernels
from runner_pkg.distributed.device import Device
from runner_pkg.profiling.graphs import nodes_behind
from runner_pkg.profiling.scripts.search import all_models_and_optimizers, leaves_of, parameters_of

# Where the plan gives no number of steps. A recording also ends once its tape is too large.
LEAST_STEPS, MOST_STEPS = 6, 300
LONGER_FOR_A_SECOND_PASS, STEPS_OF_A_SECOND_PASS = 3, 3
MOST_TAPE_BYTES = 8 << 30


class Observer:
    """A step ends when a parameter is updated again; or with no optimizer, at each backward.

    `stop` ends the training.
    """

    def __init__(self, plan: Plan, stop: Callable[[], None]) -> None:
        self.observed = Observed()
        self.loader_id: int | None = None  # of the one that is trained on
        self.optimizer_id: int | None = None  # of the first
        self._loader: weakref.ref[Any] | None = None
        self._plan, self._stop = plan, stop
        self._owner = os.getpid(), threading.get_ident()
        self._comparer = Comparer(plan, self.observed) if plan.compares else None
        self._most_bytes = min(MOST_TAPE_BYTES, shutil.disk_usage(plan.folder).free // 2)
        self._has_optimizer: bool | None = None  # until the first backward
        self._updated: set[int] = set()  # the parameters of this step's updates so far
        self._depth = 0  # an optimizer may wrap another, and a backward call another
        self._in_backward = self._is_over = self._has_compared = False
        self._length = 0  # of the loader, if it has one
        self._steps_at_pass = self._fetched = 0
        self._seen: dict[str, Any] = {'batch': {}, 'input': {}, 'losses': []}
        self._batch: dict[str, Any] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.save)
            stack.enter_context(around_loaders(self._start, self._fetch, lambda indices: indices))
            stack.enter_context(wrapping_backward(self._watched))
            stack.enter_context(register_optimizer_step_pre_hook(never_compiled(self._updating)))
            stack.enter_context(
                register_optimizer_step_post_hook(never_compiled(self._has_updated))
            )
            if self._comparer:
                stack.enter_context(register_module_forward_pre_hook(self._calling))
            if self._plan.without_autocast:
                stack.enter_context(editing_arguments(torch.autocast, _turn_off))
            yield

    def save(self) -> None:
        if os.getpid() == self._owner[0]:
            files.write_json(self._plan.path(OBSERVED), self.observed)

    def _is_the_loop(self) -> bool:
        return (os.getpid(), threading.get_ident()) == self._owner

    # Batches, which say where a difference comes from and never decide one

    def _start(self, original: Callable[[], Any], loader: Any) -> Any:
        if self._is_the_loop() and torch.is_grad_enabled():
            if not self.observed.steps:
                self._loader, self.observed.passes = weakref.ref(loader), 1
                self._length = length_hint(loader)
                self.loader_id = id(loader)
            elif self._loader and self._loader() in (loader, None):  # one may be made each epoch
                self._loader, self._steps_at_pass = weakref.ref(loader), self.observed.steps
                self.observed.passes += 1
        return original()

    def _fetch(self, original: Callable[[], Any], iterator: Any) -> Any:
        batch = original()
        if self._is_the_loop() and torch.is_grad_enabled():
            self._fetched += 1
            if self._comparer:
                self._batch = _copied(batch, 'batch')
        return batch

    def _calling(self, module: nn.Module, arguments: Any) -> None:
        if torch.compiler.is_compiling() or not (self._comparer and torch.is_grad_enabled()):
            return
        if self._is_the_loop() and not (self._in_backward or is_transforming()):
            self._comparer.before_forward(module)
            if not self._seen['input']:
                self._seen['input'] = _copied([x for x in arguments if _is_data(x)], 'input')

    # Backward

    def _watched(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def backward(*args: Any, **kwargs: Any) -> Any:
            if self._in_backward or not self._is_the_loop():
                return original(*args, **kwargs)
            given = args[0] if args else kwargs.get('tensors')
            losses = list(given) if isinstance(given, list | tuple) else [given]
            if self._has_optimizer is None:
                self._has_optimizer = bool(all_models_and_optimizers()[1])
                self._note_precision(losses)
            if self._comparer:
                self._note_losses(losses)
            leaves = [] if self._has_optimizer else leaves_of(losses)
            self._in_backward = True
            try:
                result = original(*args, **kwargs)
            finally:
                self._in_backward = False
            if leaves and self._begin_update(leaves, is_a_new_step=True):
                self._compare(leaves)
            return result

        return never_compiled(backward)

    def _note_losses(self, losses: list[Any]) -> None:
        seen = self._seen
        number = f' {len(seen["losses"]) + 1}' if seen['losses'] else ''
        seen['batch'].update({f'batch{number}{key[5:]}': x for key, x in self._batch.items()})
        self._batch = {}
        for loss in losses:
            is_a_number = torch.is_tensor(loss) and loss.numel() == 1
            seen['losses'].append(float(loss.detach()) if is_a_number else None)

    def _note_precision(self, losses: list[Any]) -> None:
        nodes = nodes_behind(getattr(loss, 'grad_fn', None) for loss in losses)
        dtypes = {result[1] for node in nodes if (result := result_of(node))}
        found = {str(each)[6:]: torch.finfo(each).eps for each in dtypes if each.is_floating_point}
        if any(getattr(loss, 'is_cuda', False) for loss in losses):
            convolves = any(node.name().startswith('Convolution') for node in nodes)
            if kernels.uses_tf32() or (convolves and torch.backends.cudnn.allow_tf32):
                found['TF32'] = 2.0**-10
        for name, epsilon in found.items():
            if epsilon > self.observed.epsilon:
                self.observed.precision, self.observed.epsilon = name, epsilon

    # Updates

    def _updating(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not self._is_the_loop():
            return None
        self._depth += 1
        if self._depth > 1 or not (parameters := parameters_of(optimizer)):
            return None
        self._has_optimizer, self.optimizer_id = True, self.optimizer_id or id(optimizer)
        is_new = not self._updated or not self._updated.isdisjoint(map(id, parameters))
        self._has_compared = False
        if not (self._begin_update(parameters, is_a_new_step=is_new) and self._comparer):
            return None
        scale = getattr(optimizer, 'grad_scale', None)  # a fused one divides by it as it goes
        closure = args[1] if args[1:] and callable(args[1]) else kwargs.get('closure')
        if closure is None:
            self._compare(parameters, 1.0 if scale is None else float(scale))
            return None

        def closure_and_comparison() -> Any:
            result = closure()
            if not self._has_compared:
                self._compare(parameters)
            return result

        if 'closure' in kwargs:
            return args, {**kwargs, 'closure': closure_and_comparison}
        return (args[0], closure_and_comparison, *args[2:]), kwargs

    def _has_updated(self, optimizer: Optimizer, *_: object) -> None:
        if self._is_the_loop():
            self._depth = max(0, self._depth - 1)
            if not self._depth and self._comparer and self._has_compared and not self._is_over:
                self._comparer.after_update(self.observed.steps)
                self._seen['input'] = {}

    def _begin_update(self, parameters: Sequence[torch.Tensor], *, is_a_new_step: bool) -> bool:
        """Returns whether the run goes on."""
        observed = self.observed
        if is_a_new_step and not self._is_over:
            has_enough = self._has_enough()
            if has_enough or observed.steps < 3:  # the ends of what is timed
                Device(parameters[0].device).synchronize()
            observed.began_s.append(perf_counter())
            self._updated.clear()
            if has_enough and self._comparer:
                self._comparer.at_the_end(observed.steps)
            self._is_over = observed.was_stopped = has_enough
            observed.steps += not has_enough
        self._updated.update(map(id, parameters))
        if self._is_over:
            self._end()
        return not self._is_over

    def _end(self) -> None:
        self._is_over, self._depth = True, 0
        self.save()
        self._stop()

    def _compare(self, parameters: Sequence[torch.Tensor], scale: float = 1.0) -> None:
        if self._comparer is None:
            return
        seen, self._seen = self._seen, {'batch': {}, 'input': {}, 'losses': []}
        self._has_compared = True
        try:
            with torch.no_grad():
                self._comparer.before_update(self.observed.steps, parameters, seen, scale)
        except CannotFollow as error:
            self.observed.mismatch, self.observed.was_stopped = str(error), True
            self._end()

    def _has_enough(self) -> bool:
        observed, plan = self.observed, self._plan
        steps = observed.steps
        is_full = bool(self._comparer and self._comparer.tape.size_bytes > self._most_bytes)
        if (plan.steps is not None and steps >= plan.steps) or (is_full and steps > 1):
            return True
        if plan.seconds is None or steps < LEAST_STEPS:
            return False
        spent = (perf_counter() - observed.began_s[0]) / plan.seconds
        if not plan.records:
            return spent >= 1
        spent = max(spent, steps / MOST_STEPS)
        # What is cached shows only in a second pass, so go on to that if it is near.
        done = self._fetched / self._length if self._length else 0.0
        if observed.passes == 1 and spent <= LONGER_FOR_A_SECOND_PASS * min(done, 1):
            return False
        has_just_begun = steps < self._steps_at_pass + STEPS_OF_A_SECOND_PASS
        return spent >= 1 and not (observed.passes == 2 and has_just_begun)


def _turn_off(arguments: dict[str, Any]) -> None:
    arguments['enabled'] = False


def _is_data(value: object) -> bool:
    return not isinstance(value, nn.Module) and not getattr(value, 'requires_grad', False)


def _copied(value: Any, name: str) -> dict[str, Any]:
    fields = fields_of(value, name)
    return {path: host_copy(each) if torch.is_tensor(each) else each for path, each in fields}
