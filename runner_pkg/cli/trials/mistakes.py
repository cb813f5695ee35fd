"""The silent mistakes that a few steps can show, for `--smoke`."""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from runner_pkg.compat import function_modes
from runner_pkg.data.batches import count_samples
from runner_pkg.distributed import comm
from runner_pkg.errors import a_few
from runner_pkg.hooks.base import Hook, RunnerLike
from runner_pkg.loops.train import TrainLoop
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.profiling.places import frames_up_to, place_in

# What each loss must not be given, and why.
_SQUASHED: dict[Callable[..., Any], tuple[str, str]] = {
    functional.cross_entropy: ('Softmax', 'it applies its own. Give it the logits'),
    functional.log_softmax: ('Softmax', 'it applies its own. Give it the logits'),
    functional.nll_loss: ('Softmax', 'it takes log-probabilities. Use log_softmax'),
    functional.binary_cross_entropy_with_logits: (
        'Sigmoid',
        'it applies its own. Give it the logits',
    ),
}
_ELEMENTWISE = (
    functional.mse_loss,
    functional.l1_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
)
_SUBTRACTIONS = ('sub', '__sub__', '__rsub__', 'subtract')
_RESHAPES = (
    'View',
    'UnsafeView',
    'Reshape',
    'Transpose',
    'Permute',
    'Squeeze',
    'Unsqueeze',
    'Clone',
    'ToCopy',
    'Slice',
    'Select',
    'Index',
    'Alias',
    'TBack',
)


def _maker_of(tensor: torch.Tensor) -> str:
    """The name of the operation that its values came from."""
    node = tensor.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return '' if node is None else node.name()


class _LossWatch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: dict[str, str] = {}  # by place
        self.samples = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = [*args, kwargs.get('input'), kwargs.get('target')]
        first, second, *_ = [each for each in operands if each is not None] + [None, None]
        if isinstance(first, torch.Tensor) and (text := self._mistake(func, first, second)):
            stops = (TrainLoop.run_iter.__code__,)
            where = place_in(frames_up_to(sys._getframe(1), stops), {}).where
            self.found.setdefault(where or '', f'{where}: {text}' if where else text)
        return func(*args, **kwargs)

    def _mistake(self, func: Any, first: torch.Tensor, second: object) -> str | None:
        name = getattr(func, '__name__', '')
        if func in _SQUASHED and _maker_of(first).startswith(_SQUASHED[func][0]):
            before, reason = _SQUASHED[func]
            return f'A {before.lower()} comes before {name}, but {reason}.'
        if not isinstance(second, torch.Tensor):
            return None
        if func in _ELEMENTWISE:
            is_wrong = first.shape != second.shape and _grows(first, second)
        else:  # as in `pred - target`. A table of distances has a gradient on both sides, or none.
            shapes = {tuple(first.shape), tuple(second.shape)}
            is_wrong = name in _SUBTRACTIONS and first.requires_grad != second.requires_grad
            is_wrong = (
                is_wrong and self.samples > 1 and shapes == {(self.samples, 1), (self.samples,)}
            )
        if not is_wrong:
            return None
        return (
            f'{name.strip("_")} broadcasts the shapes {tuple(first.shape)} and '
            f'{tuple(second.shape)}, so each prediction meets every target. Give both one shape.'
        )


def _grows(prediction: torch.Tensor, target: torch.Tensor) -> bool:
    """Whether the result is larger than both. One target for all predictions may well be meant."""
    try:
        size = torch.broadcast_shapes(prediction.shape, target.shape).numel()  # type: ignore[no-untyped-call]
    except RuntimeError:  # the loss says so itself
        return False
    return bool(size > prediction.numel())


class LossChecks(Hook):
    """Watches the calls of each step, and which parameters get a gradient."""

    priority = 'LOWEST'

    def __init__(self, train_module: TrainModule, *, watches_calls: bool) -> None:
        self._train_module, self._watches_calls = train_module, watches_calls
        self._watch, self._stack = _LossWatch(), ExitStack()
        self._with_gradient: set[int] = set()

    def state_dict(self) -> None:
        """It has none that a resume needs."""

    def before_train(self, runner: RunnerLike) -> None:
        for wrapper in self._train_module.wrappers:
            handle = wrapper.optimizer.register_step_pre_hook(lambda *_: self._note_gradients())
            self._stack.callback(handle.remove)

    def before_train_iter(self, runner: RunnerLike, batch_idx: int, data_batch: Any = None) -> None:
        self._watch.samples = count_samples(data_batch) or 0
        if self._watches_calls:
            self._watch.__enter__()  # type: ignore[no-untyped-call]

    def after_train_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        function_modes.remove(self._watch)
        self._note_gradients()

    def after_train(self, runner: RunnerLike) -> None:
        self._stack.close()
        for text in (*self._watch.found.values(), *self._about_parameters()):
            runner.logger.warning(text)

    def on_exception(self, runner: RunnerLike, exception: BaseException) -> None:
        function_modes.remove(self._watch)
        self._stack.close()

    def _note_gradients(self) -> None:
        every = self._train_module.module.parameters()
        self._with_gradient.update(id(each) for each in every if each.grad is not None)

    def _about_parameters(self) -> Iterable[str]:
        train_module = self._train_module
        wanted = {
            name: id(p) for name, p in train_module.module.named_parameters() if p.requires_grad
        }
        groups = (group for each in train_module.wrappers for group in each.optimizer.param_groups)
        held = {id(each) for group in groups for each in group['params']}
        used = comm.any_rank([each in self._with_gradient for each in wanted.values()])
        idle = [name for name, is_used in zip(wanted, used, strict=True) if not is_used]
        if unheld := [name for name in wanted if wanted[name] not in held and name not in idle]:
            yield (
                f'No optimizer holds {a_few(unheld)}, which will not be trained. If that is meant, '
                'freeze them, which also spares their gradients.'
            )
        # With no gradient at all, the first update is still to come.
        if (idle := [name for name in idle if wanted[name] in held]) and any(used):
            yield (
                f'No gradient reached {a_few(idle)}. Look for a detach(), a no_grad() or a layer '
                'that forward leaves out. If that is meant, freeze them.'
            )
