"""From a batch to named values: by the model's own `train_step`, or for a plain module."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.structures import BaseDataElement

from runner_pkg.compat.optim import accumulation, has_own_update
from runner_pkg.compat.patching import replaced
from runner_pkg.data.batches import count_samples, to_device
from runner_pkg.distributed.wrappers import is_ddp, is_sharded
from runner_pkg.errors import ConfigError
from runner_pkg.logs import names
from runner_pkg.loops.plain_model import (
    as_samples,
    call_model,
    inputs_and_target,
    loss_in,
    named_losses,
    prediction_in,
    target_in,
)
from runner_pkg.models.learner import Learner
from runner_pkg.models.loss import averaging_loss_gradients
from runner_pkg.registry import STEPS
from runner_pkg.timeline.recorder import Timeline
from runner_pkg.timeline.wrapper_timing import time_the_wait_for_ranks, timed_wrapper

# Single numbers by name. They are logged, and hooks get them as `outputs`.
Values = dict[str, Any]


@dataclass(frozen=True)
class StepContext:
    """`compile` holds the arguments of `torch.compile`, or is None."""

    learner: Learner
    timeline: Timeline
    compile: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Evaluated:
    """`samples` go to the evaluator and `outputs` to hooks. Each loss comes with its weight."""

    samples: list[Any]
    outputs: Any
    losses: dict[str, list[tuple[torch.Tensor, int]]]


class Step:
    """What the loops do with a batch. A subclass gives `train`."""

    def __init__(self, context: StepContext) -> None:
        self.context = context
        self.learner, self.timeline = context.learner, context.timeline
        self._sharded = False
        self._on_host = self.learner.device.type == 'cpu'

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around all steps of a run. It refuses a set-up that this step cannot train."""
        self._sharded = is_sharded(self.learner.model)
        with self.timing():
            yield

    def timing(self) -> AbstractContextManager[object]:
        """Tells backward and the optimizer from forward, for a `train` that does not say."""
        ddp, compiled = is_ddp(self.learner.model), self.context.compile is not None
        return timed_wrapper(self.optim_wrapper, self.timeline, ddp=ddp, compiled=compiled)

    @property
    def optim_wrapper(self) -> OptimWrapper:
        return self.learner.optim_wrapper

    def run(self, batch: Any) -> Values:
        """One step of training."""
        timeline = self.timeline
        outer = timeline.switch(timeline.forward)
        if self._sharded:
            fsdp: Any = self.learner.model
            fsdp.set_requires_gradient_sync(self.optim_wrapper.should_sync())
        values = self.train(batch)
        timeline.steps += 1
        timeline.switch(outer)
        return values

    __call__ = run

    def train(self, batch: Any) -> Values:
        """Forward, backward and the update."""
        raise NotImplementedError

    def is_loss(self, name: str) -> bool:
        """Whether a NaN in this value of `train` must stop the run."""
        return names.is_loss(name)

    def evaluate(self, batch: Any, phase: str, *, samples_wanted: bool) -> Evaluated:
        """`phase` is 'val' or 'test'. A model's own `val_step` or `test_step` comes first."""
        learner = self.learner
        for owner in (learner.model, learner.module):
            if hasattr(owner, f'{phase}_step') and hasattr(learner.module, f'{phase}_step'):
                return _split_losses(getattr(owner, f'{phase}_step')(batch))
        batch = self.on_device(batch)
        if learner.loss is None:
            output = call_model(learner.module, batch)
            prediction, target, loss = prediction_in(output), target_in(batch), loss_in(output)
        else:
            inputs, target = inputs_and_target(batch)
            prediction = output = call_model(learner.module, inputs)
            loss = loss_in(learner.loss(output, target))
        count = count_samples(batch) or 1
        samples = as_samples(output, prediction, target, count) if samples_wanted else []
        return Evaluated(samples, output, {} if loss is None else {'loss': [(loss, count)]})

    def on_device(self, batch: Any) -> Any:
        return batch if self._on_host else to_device(batch, self.learner.device)


def _split_losses(outputs: Any) -> Evaluated:
    """mmengine lets a model append its validation losses as one more data element."""
    last = outputs[-1] if isinstance(outputs, list | tuple) and outputs else None
    if not (isinstance(last, BaseDataElement) and last.keys() == ['loss']):
        return Evaluated(outputs, outputs, {})
    losses = {
        name: [(each, 1) for each in (value if isinstance(value, list) else [value])]
        for name, value in last.loss.items()
    }
    return Evaluated(outputs[:-1], outputs[:-1], losses)


@STEPS.register_module()
class ModelStep(Step):
    """For a model with its own `train_step`, such as mmengine's BaseModel."""

    @contextmanager
    def training(self) -> Iterator[None]:
        model: Any = self.learner.model
        if not self.learner.has_own_step:
            raise ConfigError(f'custom_step: {type(self).__name__} needs a model with train_step.')
        if not hasattr(model, 'train_step'):
            raise ConfigError(
                f"model_wrapper_cfg: {type(model).__name__} cannot call the model's train_step. "
                "Use type='MMDistributedDataParallel' with an mmengine BaseModel."
            )
        with ExitStack() as stack:
            if self.context.compile is not None:
                compiled = torch.compile(model.train_step, **self.context.compile)
                stack.enter_context(replaced(model, train_step=compiled))
            stack.enter_context(super().training())
            yield

    def train(self, batch: Any) -> Values:
        model: Any = self.learner.model
        values: Values = model.train_step(batch, optim_wrapper=self.learner.optim_wrapper)
        return values


@STEPS.register_module()
class PlainStep(Step):
    """For a plain module. Override `losses` for another objective, `train` for another update."""

    def __init__(self, context: StepContext) -> None:
        super().__init__(context)
        self._compiled: Callable[..., Any] | None = None
        self._ddp = False
        self._has_own_train = type(self).train is not PlainStep.train

    @property
    def model(self) -> Callable[..., Any]:
        """What to call in training: the model inside DDP and torch.compile, where they are on."""
        return self.learner.model if self._compiled is None else self._compiled

    @property
    def loss(self) -> Callable[..., Any] | None:
        return self.learner.loss

    @contextmanager
    def training(self) -> Iterator[None]:
        if isinstance(self.optim_wrapper, OptimWrapperDict) and not self._has_own_train:
            raise ConfigError(
                'optim_wrapper: several optimizers need a model with its own train_step, or a '
                'custom_step with its own train.'
            )
        self._ddp = is_ddp(self.learner.model)
        if self.context.compile is not None:
            self._compiled = torch.compile(self.learner.model, **self.context.compile)
        with averaging_loss_gradients(self.learner), super().training():
            yield

    def timing(self) -> AbstractContextManager[object]:
        """Our `_update` switches the timeline itself."""
        if self._has_own_train or has_own_update(self.optim_wrapper):
            return super().timing()
        return nullcontext()

    def is_loss(self, name: str) -> bool:
        return super().is_loss(name) if self._has_own_train else name == 'loss'

    def train(self, batch: Any) -> Values:
        wrapper, batch = self.learner.optim_wrapper, self.on_device(batch)
        assert wrapper is not None
        # A plain wrapper's context does one thing: it stops DDP's sync inside an accumulation.
        if type(wrapper) is OptimWrapper and not self._ddp:
            output = self.losses(batch)
        else:
            with wrapper.optim_context(self.learner.model):
                output = self.losses(batch)
        values = named_losses(output)
        if values is None:
            raise self._not_a_loss(output)
        self._update(values['loss'], wrapper)
        return values

    def losses(self, batch: Any) -> Any:
        """The loss of a batch that is on the device; or a dict with `loss` and values to log."""
        loss = self.learner.loss
        if loss is None:
            return call_model(self.model, batch)
        inputs, target = inputs_and_target(batch)
        return loss(call_model(self.model, inputs), target)

    def _update(self, loss: torch.Tensor, wrapper: OptimWrapper) -> None:
        """Backward; and at the end of an accumulation, the optimizer's step."""
        if self._has_own_train or has_own_update(wrapper):
            wrapper.update_params(loss)
            return
        timeline = self.timeline
        if accumulation(wrapper) > 1:
            loss = wrapper.scale_loss(loss)
        if self._ddp:
            time_the_wait_for_ranks(loss, timeline)
        timeline.switch(timeline.backward)
        wrapper.backward(loss)
        if wrapper.should_update():
            timeline.switch(timeline.optimizer)
            wrapper.step()
            wrapper.zero_grad()

    def _not_a_loss(self, output: object) -> ConfigError:
        shape = f' of shape {tuple(output.shape)}' if isinstance(output, torch.Tensor) else ''
        got = (
            f'a {type(output).__name__}{shape}, not a loss, '
            "a dict with 'loss' or an object with .loss"
        )
        if type(self).losses is not PlainStep.losses:
            return ConfigError(f'custom_step: {type(self).__name__}.losses returned {got}.')
        source = self.learner.module if self.loss is None else self.loss
        return ConfigError(
            f'model: {type(source).__name__} returned {got}. If it returns predictions, '
            "add loss=dict(type='CrossEntropyLoss') or another loss to the config."
        )
