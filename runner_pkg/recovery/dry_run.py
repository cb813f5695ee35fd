"""Trying a batch on the model as it stands, in a way that leaves the model as it was."""

import copy
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from runner_pkg.compat.autograd import memory_of
from runner_pkg.compat.optim import count_a_step, steps_counted, wrapping_method
from runner_pkg.data.rows import tensors_in
from runner_pkg.distributed import comm
from runner_pkg.distributed.fsdp import local_part
from runner_pkg.loops.steps import Step
from runner_pkg.profiling.places import Place, paths_of
from runner_pkg.recovery.check_finite import WeightGuard, is_finite, local_values
from runner_pkg.recovery.tracer import Origin, Tracer
from runner_pkg.snapshot.snapshot import snapshot_of

_SLICE = 1 << 20


@dataclass
class Outcome:
    """`bad` says what is not finite: 'the loss', 'a gradient' or a weight's name."""

    loss: float = 0.0
    gradient_norm: float = 0.0
    bad: str | None = None
    origin: Origin | None = None
    error: Exception | None = None
    tracer: Tracer | None = field(default=None, repr=False)

    def note_bad(self, what: str, value: object) -> None:
        self.bad, self.origin = what, self.tracer.origin_of(value) if self.tracer else None


class DryRunStep:
    """Every rank must make each attempt, since a step may exchange gradients or statistics."""

    def __init__(self, step: Step, guard: WeightGuard | None, budget_s: float) -> None:
        self.step, self.train_module = step, step.learner
        self.paths = paths_of(self.train_module.module, self.train_module.loss)
        self._guard = guard
        self._deadline = time.monotonic() + budget_s

    @property
    def has_time(self) -> bool:
        return comm.broadcast(time.monotonic() < self._deadline)

    def attempt(self, batch: Any, *, traced: bool = False, update: bool = False) -> Outcome:
        """With `update`, the optimizer takes its step, and that is not undone."""
        outcome, timeline = Outcome(), self.step.timeline
        batch = copy_of(batch)  # models and preprocessors may work in place
        if traced:
            known = self._origins_before(batch)
            outcome.tracer = Tracer(self.paths, known, lambda: timeline.current.name == 'optimizer')

        def train() -> Any:
            return self.step.train(batch)

        with ExitStack() as stack:
            stack.enter_context(self._undone(keep_gradients=update))
            for wrapper in () if update else self.train_module.wrappers:
                stack.enter_context(
                    wrapping_method(wrapper, 'step', lambda _: self._no_update(outcome))
                )
            timeline.switch(timeline.forward)
            try:
                values = outcome.tracer.run(train) if outcome.tracer else train()
                self._judge(values or {}, outcome)
            except Exception as error:
                outcome.error = error
        return outcome

    def _origins_before(self, batch: Any) -> dict[int, Origin]:
        known = {memory_of(each): Origin('input') for _, each in bad_tensors_in(batch)}
        for name, tensor in self._bad_weights().items():
            place = Place(name.rpartition('.')[0], 'its layer')
            known[memory_of(tensor)] = Origin('weights', operation=name, place=place)
        return known

    def _bad_weights(self) -> dict[str, torch.Tensor]:
        train_module, names = self.train_module, self._guard.bad_keys_now() if self._guard else []
        weights = dict(train_module.module.state_dict())
        if isinstance(train_module.loss, torch.nn.Module):
            weights.update(train_module.loss.state_dict(prefix='loss.'))
        return {name: local_part(weights[name]) for name in names}

    def _no_update(self, outcome: Outcome) -> Callable[..., None]:
        def look_at_gradients(wrapper: object, closure: Callable[[], object] | None = None) -> None:
            if closure:
                closure()
            self._judge_gradients(outcome)

        return look_at_gradients

    def _judge_gradients(self, outcome: Outcome) -> None:
        gradients = [each.grad for each in self.train_module.parameters() if each.grad is not None]
        outcome.gradient_norm = max(outcome.gradient_norm, norm_of(gradients))
        if not (outcome.bad or self.train_module.has_scaler):
            for gradient in gradients:
                if not is_finite(gradient):
                    outcome.note_bad('a gradient', gradient)
                    return

    def _judge(self, values: dict[str, Any], outcome: Outcome) -> None:
        loss = self.step.loss_in(values)
        outcome.loss = 0.0 if loss is None else float(loss)
        losses = [loss, *(each for name, each in values.items() if self.step.is_loss(name))]
        for each in losses:
            if each is not None and not math.isfinite(float(each)):
                outcome.note_bad('the loss', each)
                return
        self._judge_gradients(outcome)
        if not outcome.bad and (weights := self._bad_weights()):
            outcome.note_bad(*next(iter(weights.items())))

    @contextmanager
    def _undone(self, *, keep_gradients: bool) -> Iterator[None]:
        train_module, timeline = self.train_module, self.step.timeline
        gradients = (
            [] if keep_gradients else [(each, each.grad) for each in train_module.parameters()]
        )
        counts = [(each, steps_counted(each)) for each in train_module.wrappers]
        windows = {name: replace(each) for name, each in train_module.windows.items()}
        parts, phase = (
            (train_module.module, train_module.loss, *self.step.own_parts().values()),
            timeline.current,
        )
        snapshot = snapshot_of(*parts, device=train_module.device, weights=train_module.parameters)
        for parameter, _ in gradients:
            parameter.grad = None
        try:
            eager = torch.compiler.set_stance('force_eager')
            with eager, warnings.catch_warnings():
                warnings.simplefilter('ignore')
                yield
        finally:
            timeline.switch(phase)
            snapshot.restore()
            for parameter, gradient in gradients:
                parameter.grad = gradient
            for wrapper, count in counts:
                count_a_step(wrapper, count - steps_counted(wrapper))
            for name, window in windows.items():
                train_module.windows[name].total = window.total


def copy_of(batch: Any) -> Any:
    try:
        return copy.deepcopy(batch)
    except (RuntimeError, TypeError):  # it holds a graph, or a handle
        return batch


def bad_tensors_in(batch: Any) -> list[tuple[str, torch.Tensor]]:
    found = tensors_in(batch)
    return [
        (path, each) for path, each in found if each.is_floating_point() and not is_finite(each)
    ]


def norm_of(tensors: list[torch.Tensor]) -> float:
    """Of this rank's parts. It scales first, since the squares of large values would overflow.
    It goes in slices, since there may be no room for a copy of a whole tensor."""
    norms = []
    for tensor in tensors:
        for piece in torch.split(local_values(tensor).detach().flatten(), _SLICE):
            sizes = piece.abs().float()
            if sizes.numel() and (largest := float(sizes.max())):
                norms.append(largest * float((sizes / largest).norm()))
    return math.hypot(*norms)
