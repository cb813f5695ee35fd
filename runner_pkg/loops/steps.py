"""From a batch to named values. The step of a plain module is in plain_step.py."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.structures import BaseDataElement

from runner_pkg.compat.autograd import weight_of_cross_entropy
from runner_pkg.compat.dynamo import compiling_train_step
from runner_pkg.compat.modules import is_compiled, keeps_own_statistics, pytree
from runner_pkg.compat.optim import (
    accumulation,
    count_a_step,
    end_at,
    has_pending_gradients,
    pending_steps,
    scale_all,
    steps_counted,
    wrapping_method,
)
from runner_pkg.compat.preprocessors import casting_with
from runner_pkg.data.batches import count_samples, length_of, to_device
from runner_pkg.data.loader import ResumableLoader
from runner_pkg.distributed import comm, rng
from runner_pkg.distributed.fsdp import is_sharded
from runner_pkg.distributed.wrappers import average_gradients, is_ddp
from runner_pkg.errors import ConfigError
from runner_pkg.logs import names
from runner_pkg.loops.accumulation import Weight, Window, without_nan
from runner_pkg.loops.averaging import averaging_before_updates, parameters_of
from runner_pkg.loops.device_state import owning_gradients
from runner_pkg.loops.feeding import Feeder
from runner_pkg.loops.plain_model import (
    as_samples,
    call_model,
    loss_in,
    named_losses,
    numbers_in,
    prediction_in,
)
from runner_pkg.loops.splitting import Splitter
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.loops.weighing import Reduction, is_torchs, weight_under
from runner_pkg.loops.wrapper_timing import timed_wrapper
from runner_pkg.registry import STEPS
from runner_pkg.timer import Timeline

# Single numbers by name. They are logged, and hooks get them as `outputs`.
Values = dict[str, Any]


class SkippedStep(dict[str, Any]):
    """The values of a skipped step. Hooks find the last step's in it, and they are not logged."""


@dataclass(frozen=True)
class StepContext:
    """`compile` holds the arguments of `torch.compile`, or is None."""

    train_module: TrainModule
    timeline: Timeline
    compile: Mapping[str, Any] | None = None
    eval_step: Callable[['Step', Any], Any] | None = None
    runner: Any = None


@dataclass(frozen=True)
class Evaluated:
    """What `Step.evaluate` returns for a batch.

    Args:
        samples: They go to the metrics.
        outputs: It goes to the hooks.
        losses: For each name, pairs of a value and its weight in the mean over the batches.
    """

    samples: list[Any]
    outputs: Any
    losses: dict[str, list[tuple[torch.Tensor, Weight]]]


class Step:
    """What the loops do with a batch. A subclass gives `train`."""

    def __init__(self, context: StepContext) -> None:
        self.context = context
        self.learner, self.timeline = context.train_module, context.timeline
        self.loader: ResumableLoader | None = None  # where the batch in hand has come from
        self.runner = context.runner
        self.phase = 'train'  # or val, test or predict
        # The last batch's weight and the number of its update, if batches are weighed.
        self.weighed: tuple[Weight, int] | None = None
        self._feeder = Feeder(self.learner.module)
        self._reduction = self._new_reduction()
        self._fed_model = self.learner.model
        self.weighed_by = ''
        self._splitter = Splitter()
        self.is_sharded = False
        self._on_host = self.learner.device.type == 'cpu'

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around all steps of a run. It refuses a set-up that this step cannot train."""
        self.is_sharded = is_sharded(self.learner.model)
        with self.timing(), owning_gradients(self.learner) if self._may_replay() else nullcontext():
            yield

    def _may_replay(self) -> bool:
        """Whether a graph of the device may run twice for one update."""
        if self._on_host or not self._adds_up_passes():
            return False
        return self.context.compile is not None or any(map(is_compiled, self.learner.layers()))

    def _adds_up_passes(self) -> bool:
        return max(map(accumulation, self.learner.wrappers)) > 1

    def own_parts(self) -> dict[str, object]:
        """Where the user's state in a step may be."""
        return {'step': self}

    def timing(self) -> AbstractContextManager[object]:
        """Tells backward and the optimizer from forward, for a `train` that does not say."""
        ddp, compiled = is_ddp(self.learner.model), self.context.compile is not None
        return timed_wrapper(self.optim_wrapper, self.timeline, ddp=ddp, compiled=compiled)

    @property
    def model(self) -> Any:
        """The model, inside DDP in training, and with no wrapper in an evaluation."""
        return self.learner.model if self.phase == 'train' else self.learner.module

    @property
    def is_summed(self) -> bool:
        """Whether the loss is a sum over samples, and no mean."""
        return self.reduction.is_summed

    @property
    def reduction(self) -> Reduction:
        if self.learner.loss is not self._reduction.loss:  # a hook has put another in its place
            self._reduction = self._new_reduction()
        return self._reduction

    def _new_reduction(self) -> Reduction:
        will_compile = self.context.compile is not None
        return Reduction(self.learner.module, self.learner.loss, will_compile=will_compile)

    @property
    def optim_wrapper(self) -> OptimWrapper:
        return self.learner.optim_wrapper

    def set_gradient_sync(self) -> None:
        """Before each step of a sharded model, which otherwise reduces inside an accumulation."""
        fsdp: Any = self.learner.model
        syncs = self.learner.shards_gradients or self.optim_wrapper.should_sync()
        fsdp.set_requires_gradient_sync(syncs)

    def skip(self, *, is_last: bool) -> Values:
        """In place of `train`. Pending gradients wait for the next update, if there is one."""
        train_module, wrappers = self.learner, self.learner.wrappers
        window = train_module.windows['']
        if window.total is None:  # give this step weight 0; None would mean 'not counted yet'
            window.total = float(pending_steps(wrappers[0]))
        if is_last and len(wrappers) == 1 and not self.is_sharded:
            self._update_with_what_is_pending(wrappers[0], window)
        for wrapper in wrappers:
            count_a_step(wrapper)
        self.timeline.steps += 1
        return SkippedStep()

    def _update_with_what_is_pending(self, wrapper: OptimWrapper, window: Window) -> None:
        parameters = parameters_of(wrapper)
        if not comm.any_rank([any(each.grad is not None for each in parameters)])[0]:
            return
        if is_ddp(self.learner.model):  # which has not exchanged them yet
            average_gradients(parameters)
        if window.unit is not None:
            window.add(0.0, wrapper, self.learner.device)
            window.close(wrapper)
        wrapper.step()
        wrapper.zero_grad()

    def apply_what_is_pending(self) -> bool:
        """When the run's data end inside an accumulation. Returns whether it made an update."""
        train_module, several = self.learner, self.optim_wrapper
        named = several.items() if isinstance(several, OptimWrapperDict) else [('', several)]
        pending = [(name, wrapper) for name, wrapper in named if has_pending_gradients(wrapper)]
        for name, wrapper in pending:
            window, parameters = train_module.windows[name], parameters_of(wrapper)
            if is_ddp(train_module.model):  # which has not exchanged them yet
                average_gradients(parameters)
            if window.unit is not None:
                window.close_early(wrapper, train_module.device)
            elif not self.is_summed:
                gradients = [each.grad for each in parameters if each.grad is not None]
                scale_all(gradients, accumulation(wrapper) / pending_steps(wrapper))
            wrapper.step()
            wrapper.zero_grad()
            end_at(wrapper, steps_counted(wrapper))
        return bool(pending)

    def stand_in(self, batch: Any) -> Values:
        """In place of `train`, on a rank whose data have ended before the others'.

        It takes part in each exchange of the step, with gradients of zero.
        """
        train_module = self.learner
        norms = [layer for layer in train_module.layers() if keeps_own_statistics(layer)]
        statistics = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
        several = self.optim_wrapper
        names = list(several.keys()) if isinstance(several, OptimWrapperDict) else ['']
        with ExitStack() as stack:
            stack.enter_context(rng.preserved(train_module.device))
            for name, wrapper in zip(names, train_module.wrappers, strict=True):
                stack.enter_context(wrapping_method(wrapper, 'backward', _of_zero))
                train_module.windows[name].ignores_batches = True
                stack.callback(setattr, train_module.windows[name], 'ignores_batches', False)
            self.train(batch)
        for buffer, before in statistics:
            buffer.copy_(before)
        return SkippedStep()

    def train(self, batch: Any) -> Values:
        """Forward, backward and the update. See `PlainStep` in plain_step.py, and `ModelStep`."""
        raise NotImplementedError

    def is_loss(self, name: str) -> bool:
        """Whether a NaN in this value of `train` must stop the run."""
        return names.is_loss(name)

    def loss_in(self, values: Values) -> Any:
        """The total, or else the first of the losses."""
        loss = values.get('loss')
        if loss is None:
            loss = next((value for name, value in values.items() if self.is_loss(name)), None)
        return loss

    def evaluate(self, batch: Any, phase: str, *, samples_wanted: bool) -> Evaluated:
        """Score one batch of the phase 'val' or 'test'. A model's own `val_step` or `test_step`
        comes first.
        """
        train_module, graph, uses_the_loss = self.learner, None, True
        if self.context.eval_step:
            batch = self.on_device(batch)
            with _noting_calls(train_module.loss) as calls, self.reduction.counting(trains=False):
                output = losses = self._run_eval_step(batch, phase)
            uses_the_loss = bool(calls)
            prediction, target = output.get('pred'), self._target_in(batch)
            if samples_wanted and prediction is None:
                raise ConfigError(f"eval_step: {phase}_evaluator needs it to return 'pred'.")
        elif train_module.evaluates_itself(phase):
            has_it = hasattr(train_module.model, f'{phase}_step')
            owner = train_module.model if has_it else train_module.module
            with self._preprocessing():
                return _split_losses(getattr(owner, f'{phase}_step')(batch))
        elif train_module.loss is None:
            batch = self.on_device(batch)
            self.settle_reduction(batch)
            arguments = self.feeder.arguments(batch)
            with self.reduction.counting(trains=False):
                output = losses = call_model(train_module.module, arguments)
            prediction, target = prediction_in(output), self.feeder.target(batch)
        else:
            batch = self.on_device(batch)
            self.settle_reduction(batch)
            inputs, target = self.feeder.inputs_and_target(batch)
            prediction = output = call_model(train_module.module, inputs)
            losses, graph = self._loss_with_a_graph(output, target)
        values = {**numbers_in(output), **(named_losses(losses) or {})}
        returned, is_own = values.pop('weight', None), bool(self.context.eval_step)
        weight = of_others = self.weight_of(batch, returned, of=graph, by_class=uses_the_loss)
        if is_own and returned is None:  # its other numbers need not be over the loss's targets
            of_others = self.samples_in(batch)
        if self.is_summed and 'loss' in values:  # it is reported for one sample
            weight = of_others = self.samples_in(batch)
            values['loss'] = values['loss'] / (1 if is_own else weight)
        count = self._rows_for(prediction, batch)
        samples = as_samples(output, prediction, target, count) if samples_wanted else []
        weighed = {
            name: [(torch.as_tensor(value), weight if name == 'loss' else of_others)]
            for name, value in values.items()
        }
        return Evaluated(samples, output, weighed)

    def _rows_for(self, prediction: Any, batch: Any) -> int:
        """A batch that is a list of as many dicts as there are predictions was left unstacked."""
        is_of_dicts = type(batch) is list and all(isinstance(item, Mapping) for item in batch)
        has_rows = not isinstance(prediction, tuple | Mapping)
        if (
            is_of_dicts
            and has_rows
            and self.context.eval_step
            and length_of(prediction) == len(batch)
        ):
            return len(batch)
        return count_samples(batch) or self.samples_in(batch)

    def _loss_with_a_graph(self, output: Any, target: Any) -> tuple[Any, torch.Tensor | None]:
        """The graph of a loss of the user's own over class numbers shows what it is a mean over."""
        loss = self.learner.loss
        assert loss is not None
        is_scores = type(output) is torch.Tensor and output.is_floating_point()
        if is_torchs(loss) or not is_scores or getattr(target, 'dtype', None) != torch.int64:
            return loss(output, target), None
        with torch.enable_grad():
            result = loss(output.detach().requires_grad_().clone(), target)
            total = loss_in(result)
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, result), total

    def _run_eval_step(self, batch: Any, phase: str) -> Mapping[str, Any]:
        assert self.context.eval_step is not None
        outer, self.phase = self.phase, phase
        try:
            output = self.context.eval_step(self, batch)
        finally:
            self.phase = outer
        if not isinstance(output, Mapping | None):
            raise ConfigError(
                "eval_step: it must return a dict with any of 'loss', 'pred' and 'target', not a "
                f'{type(output).__name__}.'
            )
        return output or {}

    def _target_in(self, batch: Any) -> Any:
        if self.learner.loss is None:
            return self.feeder.target(batch)
        with suppress(ConfigError):  # an eval_step may read batches of any form
            return self.feeder.inputs_and_target(batch)[1]
        return None

    def predict(self, batch: Any) -> list[dict[str, Any]]:
        """For each sample of a batch that needs no target: `pred`, and what names the sample."""
        module: Any = self.learner.module
        if self.context.eval_step:
            prediction = self._run_eval_step(self.on_device(batch), 'predict').get('pred')
            if prediction is None:
                raise ConfigError("eval_step: predict() needs it to return 'pred'.")
            return self._splitter.predictions(prediction, batch, self._rows_for(prediction, batch))
        if self.learner.evaluates_itself('test'):
            with self._preprocessing():
                return [{'pred': each} for each in _split_losses(module.test_step(batch)).samples]
        inputs = self.feeder.inputs(self.on_device(batch), own_loss=self.learner.loss is None)
        output = call_model(module, inputs)
        return self._splitter.predictions(
            output, batch, count_samples(inputs) or self.samples_in(batch)
        )

    @property
    def feeder(self) -> Feeder:
        if self.learner.model is not self._fed_model:  # a hook has put another in its place
            self._fed_model, self._feeder = self.learner.model, Feeder(self.learner.module)
            self._reduction = self._new_reduction()
        return self._feeder

    def settle_reduction(self, batch: Any) -> None:
        """Before the pass of a batch that `weight_of` or `is_summed` will be asked about."""
        if not self.reduction.is_settled:
            self.reduction.settle(batch, self._bare_loss_of, self.learner.device)

    def _bare_loss_of(self, batch: Any) -> Any:
        module, loss = self.learner.module, self.learner.loss
        if loss is None:
            return loss_in(call_model(module, self.feeder.arguments(batch)))
        inputs, target = self.feeder.inputs_and_target(batch)
        return loss_in(loss(call_model(module, inputs), target))

    def weight_of(
        self,
        batch: Any,
        returned: Weight | None = None,
        *,
        samples: int | None = None,
        of: torch.Tensor | None = None,
        by_class: bool = True,
    ) -> Weight:
        """How many things the batch's loss is a mean over, unless the step has returned that.

        `of` is that loss. Where it has a graph, that may show it.
        """
        if returned is not None:
            self.weighed_by = 'the weight that is returned with the loss'
            return returned.detach() if isinstance(returned, torch.Tensor) else returned
        loss = self.learner.loss
        weight: Weight | None
        if of is not None and (weight := weight_of_cross_entropy(of)) is not None:
            self.weighed_by = 'the targets that the loss counts'
        elif loss is None:
            weight, self.weighed_by = self.reduction.weight_of(batch), 'their labels, less padding'
        else:
            weight = weight_under(loss, self._target_in(batch), by_class=by_class)
            self.weighed_by = 'the targets that the loss counts'
        if weight is None:
            weight, self.weighed_by = samples or self.samples_in(batch), 'their samples'
        return weight

    def samples_in(self, batch: Any) -> int:
        return self.loader.samples_in(batch) if self.loader else count_samples(batch) or 1

    def on_device(self, batch: Any) -> Any:
        """Move a batch to the run's device, and keep its type."""
        if self._on_host:
            return batch
        with self._copying():
            return self._move(batch, self.learner.device)

    def _move(self, data: Any, device: torch.device) -> Any:
        """What has come from another process was pinned here, into memory of its own."""
        return to_device(data, device, is_new=bool(self.loader and self.loader.workers))

    def _copying(self) -> AbstractContextManager[None]:
        timeline = self.timeline
        is_in_forward = timeline.current is timeline.forward
        return timeline.during(timeline.to_device) if is_in_forward else nullcontext()

    def _preprocessing(self) -> AbstractContextManager[None]:
        """Around a model's own step, which moves the batch itself."""
        leave_alone = self._on_host or self.context.compile is not None
        return nullcontext() if leave_alone else casting_with(self._move, self._copying)


@contextmanager
def _noting_calls(loss: object) -> Iterator[list[object]]:
    """Calls of a function cannot be seen, so it counts as called."""
    if not isinstance(loss, torch.nn.Module) or isinstance(loss, torch.jit.ScriptModule):
        yield [loss]
        return
    calls: list[object] = []
    with loss.register_forward_pre_hook(lambda *_: calls.append(loss)):
        yield calls


def _of_zero(backward: Callable[..., None]) -> Callable[..., None]:
    return lambda wrapper, loss, **options: backward(without_nan(loss, 0), **options)


def _split_losses(outputs: Any) -> Evaluated:
    """mmengine lets a model append its validation losses as one more data element."""
    last = outputs[-1] if isinstance(outputs, list | tuple) and outputs else None
    if not (isinstance(last, BaseDataElement) and last.keys() == ['loss']):
        return Evaluated(outputs, outputs, {})
    losses: dict[str, list[tuple[torch.Tensor, Weight]]] = {
        name: [(each, 1) for each in (value if isinstance(value, list) else [value])]
        for name, value in last.loss.items()
    }
    return Evaluated(outputs[:-1], outputs[:-1], losses)


@STEPS.register_module()
class ModelStep(Step):
    """The training step of a model that has its own `train_step`, as mmengine's BaseModel does."""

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
                stack.enter_context(compiling_train_step(model, self.context.compile))
            if is_ddp(model):
                stack.enter_context(averaging_before_updates(self.learner))
            stack.enter_context(self._preprocessing())
            stack.enter_context(super().training())
            yield

    def train(self, batch: Any) -> Values:
        model: Any = self.learner.model
        values: Values = model.train_step(batch, optim_wrapper=self.learner.optim_wrapper)
        return values
