"""The step of a plain module: forward, backward and the update."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from mmengine.logging import MMLogger
from mmengine.optim import OptimWrapper, OptimWrapperDict
from torch.optim import Optimizer

from runner_pkg.compat.optim import accumulation, changes_to, has_own_update, steps_counted
from runner_pkg.data.batches import as_arguments
from runner_pkg.distributed import comm
from runner_pkg.distributed.wrappers import average_gradients, is_ddp
from runner_pkg.errors import ConfigError, a_few, suggest
from runner_pkg.loops.accumulation import Weight, Window, without_nan
from runner_pkg.loops.averaging import averaging_before_updates, parameters_of, unsynced_parameters
from runner_pkg.loops.dispatch import uses
from runner_pkg.loops.micro_batches import MicroBatches
from runner_pkg.loops.plain_model import (
    doubtful_terms,
    named_losses,
    numbers_in,
    terms_beside,
    totals_among_terms,
)
from runner_pkg.loops.steps import Step, StepContext, Values
from runner_pkg.loops.stopping import Refusal
from runner_pkg.loops.wrapper_timing import time_the_wait_for_ranks
from runner_pkg.registry import STEPS


@STEPS.register_module()
class PlainStep(Step):
    """The training step of a plain `nn.Module`.

    Override `losses` for another objective, or `train` for another update.
    """

    def __init__(self, context: StepContext) -> None:
        super().__init__(context)
        self._compiled: Callable[..., Any] | None = None
        self._ddp = self._ddp_unused = self._needs_closure = False
        self.ranks, self._is_first, self._has_said_how = 1, True, False
        self.micro_batches: MicroBatches | None = None
        self._has_own_train = type(self).train is not PlainStep.train

    @property
    def model(self) -> Any:
        """What to call in training: the model inside DDP and torch.compile, where they are on."""
        if self.phase != 'train':
            return self.learner.module
        self._ddp_unused = False
        return self.learner.model if self._compiled is None else self._compiled

    @property
    def can_be_split(self) -> bool:
        """Whether `micro_batch_size` would work."""
        return not self._has_own_train

    @property
    def loss(self) -> Callable[..., Any] | None:
        return self.learner.loss

    @contextmanager
    def training(self) -> Iterator[None]:
        wrapper = self.optim_wrapper
        if isinstance(wrapper, OptimWrapperDict) and not self._has_own_train:
            raise ConfigError(
                'optim_wrapper: several optimizers need a model with its own train_step, or a '
                'custom_step that says what each one minimises.'
            )
        self._ddp = self._ddp_unused = is_ddp(self.learner.model)
        self.ranks = comm.world_size()
        self._needs_closure = not self._has_own_train and _needs_closure(wrapper)
        if self._needs_closure and any(uses(hook, 'before_update') for hook in self.runner.hooks):
            raise ConfigError(
                f'optim_wrapper: {type(wrapper.optimizer).__name__} makes its gradients inside the '
                'update, so no hook can use before_update.'
            )
        if self.micro_batches:
            self.micro_batches.refuse_what_it_cannot_split(needs_closure=self._needs_closure)
        if self.context.compile is not None:
            self._compiled = torch.compile(self.learner.model, **self.context.compile)
        with averaging_before_updates(self.learner), super().training():
            try:
                yield
            finally:
                if self.micro_batches:
                    self.micro_batches.summarise()

    def _adds_up_passes(self) -> bool:
        return self.micro_batches is not None or super()._adds_up_passes()

    def timing(self) -> AbstractContextManager[object]:
        """Our `update` switches the timeline itself."""
        if self._has_own_train or has_own_update(self.optim_wrapper):
            return super().timing()
        return nullcontext()

    def is_loss(self, name: str) -> bool:
        return super().is_loss(name) if self._has_own_train else name == 'loss'

    def train(self, batch: Any) -> Values:
        """Run forward, backward and the update for the loader's batch. Returns numbers to log."""
        if self.micro_batches and self.micro_batches.is_on:
            return self.micro_batches.train(batch)
        wrapper, batch = self.learner.optim_wrapper, self.on_device(batch)
        assert wrapper is not None
        if self._needs_closure:
            return self._train_by_closure(batch, wrapper)
        is_weighed = self.ranks > 1 or accumulation(wrapper) > 1
        # A plain wrapper's context does one thing: it stops DDP's sync inside an accumulation.
        if type(wrapper) is OptimWrapper and not is_weighed:
            values = self.by_name(self.losses(batch))
            self.update(values['loss'])
            return values
        if is_weighed:
            self.settle_reduction(batch)
        counting = self.reduction.counting(trains=True) if is_weighed else nullcontext()
        with wrapper.optim_context(self.learner.model), counting:
            values = self.by_name(self.losses(batch))
        weight = None
        if is_weighed:
            weight = self.weight_of(batch, values.get('weight'), of=values['loss'])
            values['loss'] = without_nan(values['loss'], weight)
        self.update(values['loss'], weight=weight)
        return values

    def losses(self, batch: Any) -> Any:
        """The loss of a batch that is on the device; or a dict with `loss` and values to log."""
        loss = self.learner.loss
        if loss is None:
            args, kwargs = as_arguments(self.feeder.arguments(batch))
            return self.model(*args, **kwargs)
        inputs, target = self.feeder.inputs_and_target(batch)
        args, kwargs = as_arguments(inputs)
        return loss(self.model(*args, **kwargs), target)

    def by_name(self, output: Any) -> Values:
        """What `losses` has returned, as named values of which `loss` is the total."""
        values = named_losses(output)
        if values is None:
            raise self._not_a_loss(output)
        if output is values['loss']:
            return values
        if doubtful := doubtful_terms(output):
            self._refuse(
                f'{a_few(doubtful)} has a gradient, and could be a term of the loss or only for '
                "the log. Return the total as 'loss'."
            )
        if self._is_first and (doubtful := totals_among_terms(output)):
            self._refuse(
                f'{a_few(doubtful)} may not be meant to be added to the other losses. '
                "Return the total as 'loss'."
            )
        if self._is_first and values['loss'].requires_grad:
            if left_out := terms_beside(values['loss'], output):
                self._refuse(
                    f"{a_few(left_out)} would train parameters that 'loss' does not reach. Add it "
                    "to 'loss'; or if it is only for the log, detach() it."
                )
            self._is_first = False
        return values

    def _refuse(self, problem: str) -> None:
        """Once steps have been taken, the run ends after this one, and saves first."""
        message = f'{"model" if self.loss is None else "loss"}: {problem}'
        if self._is_first:
            raise ConfigError(message)
        self.runner.stopper.request(Refusal(message))

    def note_weight(self, weight: Weight, wrapper: OptimWrapper) -> None:
        """Before the wrapper counts the step."""
        self.weighed = weight, steps_counted(wrapper) // accumulation(wrapper)
        if not self._has_said_how:
            self._has_said_how = True
            how = self.weighed_by or 'the weight that the step gives'
            MMLogger.get_current_instance().info(f'The batches of an update are weighed by {how}.')

    def update(self, loss: torch.Tensor, optimizer: str = '', weight: Weight | None = None) -> None:
        """Backward; and at the end of an accumulation, the optimizer's step.

        Of several optimizers, only the named one's parameters get gradients. `weight` is what the
        loss is a mean over. Without it, all batches count alike.
        """
        wrapper, options = self.learner.optim_wrapper, {}
        assert wrapper is not None
        if optimizer or isinstance(wrapper, OptimWrapperDict):
            wrapper = self._wrapper_named(optimizer)
            options['inputs'] = parameters_of(wrapper)
        if self._ddp_unused:
            raise ConfigError(
                'custom_step: on many ranks it must call self.model, and not the bare module, or '
                'the ranks do not exchange their gradients.'
            )
        if has_own_update(wrapper):
            wrapper.update_params(loss)
            return
        timeline, window = self.timeline, None
        if weight is None:
            loss = wrapper.scale_loss(loss) if accumulation(wrapper) > 1 else loss
        elif self.is_summed:  # sums add up, and DDP's mean must be undone
            loss = loss * self.ranks
        else:
            window = self.learner.windows[optimizer]
            if not optimizer:
                self.note_weight(weight, wrapper)
            loss = window.scaled(loss, weight, wrapper)
        if self._ddp:
            time_the_wait_for_ranks(loss, timeline)
        outer = timeline.switch(timeline.backward)
        wrapper.backward(loss, **options)
        self.update_if_due(wrapper, window)
        timeline.switch(outer)

    def update_if_due(self, wrapper: OptimWrapper, window: Window | None) -> None:
        if wrapper.should_update():
            self.timeline.switch(self.timeline.optimizer)
            if window:
                window.close(wrapper)
            wrapper.step()
            wrapper.zero_grad()

    def _wrapper_named(self, name: str) -> OptimWrapper:
        several = self.optim_wrapper
        names = list(several.keys()) if isinstance(several, OptimWrapperDict) else []
        if name not in names:
            raise ConfigError(f"custom_step: there is no optimizer '{name}'.{suggest(name, names)}")
        return several[name]

    def _train_by_closure(self, batch: Any, wrapper: OptimWrapper) -> Values:
        """For LBFGS, which evaluates the batch as often as it likes. The first result is logged."""
        timeline, results = self.timeline, []

        def closure() -> torch.Tensor:
            timeline.switch(timeline.forward)
            wrapper.zero_grad()
            values = self.by_name(self.losses(batch))
            results.append(values)
            if self.learner.windows[''].ignores_batches:
                values['loss'] = without_nan(values['loss'], 0)
            timeline.switch(timeline.backward)
            values['loss'].backward()
            loss: torch.Tensor = values['loss'].detach().clone()
            if self.ranks > 1:  # all ranks must take the same path through the line search
                average_gradients(unsynced_parameters(self.learner, wrapper))
                dist.all_reduce(loss)
            timeline.switch(timeline.optimizer)
            return loss / self.ranks

        wrapper.step(closure=closure)
        wrapper.zero_grad()
        return results[0]

    def _not_a_loss(self, output: object) -> ConfigError:
        if any(getattr(number, 'requires_grad', False) for number in numbers_in(output).values()):
            names = a_few(list(map(str, numbers_in(output))))
            return ConfigError(
                f"model: nothing says which of {names} to minimise. Return the total as 'loss'."
            )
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


def requires_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get('closure')
    return closure is not None and closure.default is closure.empty


def _needs_closure(wrapper: OptimWrapper) -> bool:
    """It also refuses what cannot go with such an optimizer."""
    if not requires_closure(wrapper.optimizer):
        return False
    if type(wrapper) is not OptimWrapper or accumulation(wrapper) > 1 or wrapper.clip_grad_kwargs:
        raise ConfigError(
            f'optim_wrapper: {type(wrapper.optimizer).__name__} evaluates each batch many times, '
            'so it cannot go with mixed precision, accumulative_counts or clip_grad.'
        )
    return True


class FunctionStep(PlainStep):
    """For a `custom_step` whose type is a function of the step and a batch on the device."""

    def __init__(self, context: StepContext, function: Callable[[PlainStep, Any], Values]) -> None:
        super().__init__(context)
        self._function = function

    def own_parts(self) -> dict[str, object]:
        return {'step': self._function}

    def train(self, batch: Any) -> Values:
        with ExitStack() as stack:  # mixed precision, and no exchange inside an accumulation
            for wrapper in self.learner.wrappers:
                stack.enter_context(wrapper.optim_context(self.learner.model))
            if self._is_first:
                return self._first_step(batch)
            return self._call(batch)

    def _call(self, batch: Any) -> Values:
        values = self._function(self, self.on_device(batch))
        return {'loss': values} if isinstance(values, torch.Tensor) else values or {}

    def _first_step(self, batch: Any) -> Values:
        def state() -> list[object]:
            weights = self.learner.parameters()
            counts = map(steps_counted, self.learner.wrappers)
            return [*counts, *map(changes_to, weights), *(id(weight.grad) for weight in weights)]

        before, values = state(), self._call(batch)
        self._is_first = False
        if getattr(self.loss_in(values), 'requires_grad', False) and state() == before:
            raise ConfigError(
                'custom_step: it has returned a loss, and trained nothing. Call step.update(loss); '
                'or in a step that should not train, return loss.detach().'
            )
        return values

    def update(self, loss: torch.Tensor, optimizer: str = '', weight: Weight | None = None) -> None:
        with torch.autocast(self.learner.device.type, enabled=False):
            super().update(loss, optimizer, weight)
        torch.clear_autocast_cache()  # it holds casts of the weights from before the update
