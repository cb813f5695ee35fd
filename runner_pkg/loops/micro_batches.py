"""`micro_batch_size`: one step's gradients from several smaller passes."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from mmengine.logging import MMLogger
from mmengine.optim import OptimWrapper

from runner_pkg.compat.modules import BatchNorm
from runner_pkg.compat.optim import count_a_step, has_own_update, steps_counted
from runner_pkg.data.rows import Cutter, Indivisible, Rows, tensors_in
from runner_pkg.distributed import rng
from runner_pkg.distributed.memory import free_what_it_holds, is_out_of_memory
from runner_pkg.errors import ConfigError, a_few
from runner_pkg.loops.accumulation import Weight, without_nan
from runner_pkg.loops.additivity import Kind, SameNoise, kind_of_loss
from runner_pkg.loops.averaging import parameters_of
from runner_pkg.loops.modes import evaluating
from runner_pkg.loops.plain_model import named_losses
from runner_pkg.loops.side_pass import is_lazy, undisturbed
from runner_pkg.loops.steps import Values

if TYPE_CHECKING:
    from runner_pkg.loops.plain_step import PlainStep

_CHECKS = 3
Size = int | Literal['auto']


class MicroBatches:
    """It takes the place of a plain step's `train`. The ranks exchange gradients only at the
    update, with no DDP, so each may cut its batch in its own way, and begin again."""

    def __init__(self, step: 'PlainStep', size: Size) -> None:
        self.steps_split = 0
        self.is_on = True
        self._step, self._train_module, self._size = step, step.learner, size
        self._has_warned = False
        self._cutter: Cutter | None = None
        self._kind: Kind = 'mean'
        self._checks_left, self._tries = _CHECKS, 0

    def refuse_what_it_cannot_split(self, *, needs_closure: bool) -> None:
        wrapper = self._step.optim_wrapper
        if needs_closure or has_own_update(wrapper):
            owner = wrapper.optimizer if needs_closure else wrapper
            raise ConfigError(
                f'micro_batch_size: {type(owner).__name__} makes its update from one pass.'
            )
        if self._train_module.model is not self._train_module.module:
            raise ConfigError('micro_batch_size: give the model without a DDP wrapper.')

    @contextmanager
    def turned_off(self) -> Iterator[None]:
        """The step takes each batch whole for a while."""
        self.is_on = False
        try:
            yield
        finally:
            self.is_on = True

    def train(self, batch: Any) -> Values:
        step, wrapper = self._step, self._step.optim_wrapper
        window, count = self._train_module.windows[''], step.samples_in(batch)
        if not step.reduction.is_settled:
            step.settle_reduction(step.on_device(self._first_rows(batch, count)))
        summed = step.is_summed
        if not summed and window.unit is None:
            window.begin(count, self._train_module.device)
        if self._checks_left and count > (1 if self._size == 'auto' else self._size):
            self._check_the_loss(batch, count)
        if self._size == 'auto':
            values, weight = self._in_pieces_that_fit(batch, count, wrapper)
        else:
            values, weight = self._in_pieces(batch, count, self._size, wrapper)
        if not summed:
            step.note_weight(weight, wrapper)
            window.add(weight, wrapper, self._train_module.device)
        count_a_step(wrapper)
        step.update_if_due(wrapper, None if summed else window)
        return values

    def _first_rows(self, batch: Any, count: int) -> Any:
        """As many as are sure to fit."""
        size = 1 if self._size == 'auto' else self._size
        with suppress(ConfigError):  # a batch that cannot be cut is refused only when it must be
            return batch if size >= count else self._take(batch, slice(0, size), count)
        return batch

    def _in_pieces_that_fit(
        self, batch: Any, count: int, wrapper: OptimWrapper
    ) -> tuple[Values, Weight]:
        train_module, size = self._train_module, count
        while (
            train_module.too_large is not None
            and size > 1
            and (_numbers_in(batch) * size // count >= train_module.too_large)
        ):
            size = -(-size // 2)
        device = train_module.device
        # A model may change its inputs in place, unless it gets copies on another device.
        is_exposed = any(tensor.device.type == device.type for _, tensor in tensors_in(batch))
        generators = rng.capture(device)
        while True:
            try:
                with _gradients_kept_on_error(wrapper):
                    own = copy.deepcopy(batch) if is_exposed else batch
                    result = self._in_pieces(own, count, size, wrapper)
            except Exception as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                # A probe that watches this step holds its graph, and lets go in any other phase.
                self._step.timeline.switch(self._step.timeline.garbage)
                free_what_it_holds(error)
                rng.restore(generators, device)
            else:
                self.steps_split += size < count
                return result
            step = steps_counted(wrapper) + 1
            train_module.too_large = _numbers_in(batch) * size // count
            size = -(-size // 2)
            step_text = (
                f'Step {step} ran out of memory. Trying its {count} samples {size} at a time.'
            )
            MMLogger.get_current_instance().warning(step_text, extra={'any_rank': True})

    def _in_pieces(
        self, batch: Any, count: int, size: int, wrapper: OptimWrapper
    ) -> tuple[Values, Weight]:
        """The values of the whole batch, and its weight. No count or window has moved yet."""
        if size >= count:
            return self._backward(batch, count, wrapper)
        # Running sums: a small tensor kept from each piece would fragment the host's heap.
        sums: Values = {}
        total: Weight = 0
        adds_up = self._step.is_summed or self._kind == 'sum'
        added = ('weight', 'loss') if adds_up else ('weight',)
        whole_weight = self._step.weight_of(self._step.on_device(batch)) if adds_up else None
        for piece, rows in self._pieces(batch, count, size):
            values, weight = self._backward(piece, rows, wrapper, whole_weight)
            total = total + weight
            for name, value in values.items():
                part = (
                    value if name in added else without_nan(torch.as_tensor(value), weight) * weight
                )
                sums[name] = sums.get(name, 0) + part
        means = {k: without_nan(each / total, total) for k, each in sums.items() if k not in added}
        return {**sums, **means}, total

    def _check_the_loss(self, batch: Any, count: int) -> None:
        """On the first few batches, since a new model may give every sample the same loss."""
        step = self._step
        self._checks_left -= 1
        if step.is_summed or is_lazy(self._train_module.module):
            return
        # The model may have no loss in eval mode, and then there is nothing to go by.
        with suppress(Exception):
            self._kind = kind_of_loss(
                partial(self._loss_of, batch, count), count, self._tolerance()
            )
        self._checks_left *= self._kind == 'mean'
        if self._kind == 'neither':
            raise ConfigError(
                'micro_batch_size: the loss is no plain mean or sum over samples, so its pieces '
                "would not give the whole batch's update. If it is a mean over something else, "
                'return dict(loss=..., weight=<how many of those>). If it compares samples, remove '
                'micro_batch_size, and save memory with activation_checkpointing.'
            )

    def _tolerance(self) -> float:
        """For rounding. A GPU may multiply float32 in TF32."""
        if any(weight.element_size() < 4 for weight in self._train_module.parameters()):
            return 2e-2
        return 2e-5 if self._train_module.device.type == 'cpu' else 1e-3

    def _loss_of(self, batch: Any, count: int, rows: list[int]) -> tuple[float, Weight]:
        step, loss = self._step, self._train_module.loss
        piece = step.on_device(copy.deepcopy(self._take(batch, rows, count)))
        module, device = self._train_module.module, self._train_module.device
        self._tries += 1
        others = loss, *step.own_parts().values()
        with undisturbed(module, *others, device=device, is_own_step=True), evaluating(loss):
            rng.seed_host('trial', self._tries)  # noise that is left then shows as a difference
            # The graph of a single sample shows what its loss is a mean over.
            counting = step.reduction.counting(trains=True)
            with SameNoise(), torch.set_grad_enabled(len(rows) == 1), counting:  # type: ignore[no-untyped-call]
                values = named_losses(step.losses(piece)) or {}
            total, returned = values['loss'], values.get('weight')
            return total.item(), step.weight_of(piece, returned, samples=len(rows), of=total)

    def _take(self, batch: Any, rows: Rows, count: int) -> Any:
        self._cutter = self._cutter or Cutter(self._step.loader and self._step.loader.dataloader)
        try:
            return self._cutter.take(batch, rows, count)
        except Indivisible as error:
            raise ConfigError(
                f'micro_batch_size: the batch cannot be split, since {error}. Lower batch_size '
                'and set optim_wrapper.accumulative_counts.'
            ) from None

    def _pieces(self, batch: Any, count: int, size: int) -> Iterator[tuple[Any, int]]:
        self._warn_of_batch_norm()
        # Of nearly one size, so that none is left with a single sample if that can be helped.
        pieces = -(-count // size)
        for number in range(pieces):
            rows = slice(number * count // pieces, (number + 1) * count // pieces)
            yield self._take(batch, rows, count), rows.stop - rows.start

    def _backward(
        self, piece: Any, count: int, wrapper: OptimWrapper, whole_weight: Weight | None = None
    ) -> tuple[Values, Weight]:
        """With the `whole_weight` of its batch, the piece's loss is a part of a sum."""
        step, timeline = self._step, self._step.timeline
        timeline.switch(timeline.forward)
        piece = step.on_device(piece)
        counting = step.reduction.counting(trains=True) if whole_weight is None else nullcontext()
        with wrapper.optim_context(self._train_module.model), counting:
            values = step.by_name(step.losses(piece))
        weight = step.weight_of(piece, values.get('weight'), samples=count, of=values['loss'])
        loss = values['loss'] = without_nan(values['loss'], weight)
        if step.is_summed:
            loss = loss * step.ranks
        else:
            counted = weight if whole_weight is None else whole_weight
            loss = wrapper.scale_loss(loss * (counted / (self._train_module.windows[''].unit or 1)))
        timeline.switch(timeline.backward)
        wrapper.backward(loss)
        count_a_step(wrapper, -1)
        detached = {k: v.detach() if isinstance(v, torch.Tensor) else v for k, v in values.items()}
        return detached, weight

    def summarise(self) -> None:
        if self.steps_split:
            MMLogger.get_current_instance().info(
                f"micro_batch_size='auto' has split the batches of {self.steps_split:,} steps.",
                extra={'any_rank': True},
            )

    def _warn_of_batch_norm(self) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        layers = self._train_module.module.named_modules()
        if names := [
            name for name, each in layers if isinstance(each, BatchNorm) and each.training
        ]:
            _warn(
                f'BatchNorm ({a_few(names)}) takes its statistics from each piece, so the update '
                "is not the whole batch's."
            )


def _warn(text: str) -> None:
    MMLogger.get_current_instance().warning(f'micro_batch_size: {text}', extra={'any_rank': True})


def _numbers_in(batch: Any) -> int:
    return sum(tensor.numel() for _, tensor in tensors_in(batch)) or 1


@contextmanager
def _gradients_kept_on_error(wrapper: OptimWrapper) -> Iterator[None]:
    """A backward pass that fails has added to some gradients and not to others."""
    parameters = parameters_of(wrapper)
    pending = [(each, each.grad) for each in parameters if each.grad is not None]
    for parameter, _ in pending:
        parameter.grad = None
    try:
        yield
    except BaseException:
        for parameter in parameters:
            parameter.grad = None
        raise
    finally:
        for parameter, gradient in pending:
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)
