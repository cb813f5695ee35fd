"""State that mmengine's own hooks have, but do not offer."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import zip_longest
from typing import Any

import mmengine.runner.checkpoint as loading
import torch
from mmengine.hooks import EarlyStoppingHook, EMAHook, Hook
from mmengine.registry import HOOKS
from mmengine.utils import ManagerMixin

from runner_pkg.compat.patching import replaced
from runner_pkg.compat.registries import instances_of
from runner_pkg.errors import ConfigError


def hook_state(hook: Hook) -> Any:
    """A hook's state, or None. EarlyStoppingHook has some but does not offer it."""
    if hasattr(hook, 'state_dict'):
        return hook.state_dict()
    if isinstance(hook, EarlyStoppingHook):
        return {'wait_count': hook.wait_count, 'best_score': hook.best_score}
    return None


def set_hook_state(hook: Hook, state: Any) -> None:
    if hasattr(hook, 'load_state_dict'):
        hook.load_state_dict(state)
    elif isinstance(hook, EarlyStoppingHook):
        vars(hook).update(state)


class AveragingHook(EMAHook):  # type: ignore[misc]
    """mmengine's EMAHook, whose average may be more precise than the model's weights."""

    _training_weights: list[tuple[torch.Tensor, torch.Tensor]] | None = None
    _has_moved = False

    def before_run(self, runner: Any) -> None:
        try:
            super().before_run(runner)
        except RuntimeError:
            for path, layer in runner.model.named_modules():
                for name, value in vars(layer).items():
                    if isinstance(value, torch.Tensor) and not value.is_leaf:
                        raise ConfigError(
                            f"EMAHook cannot copy the model, since '{path}.{name}' is computed "
                            'from other weights. Use torch.nn.utils.parametrizations in place of '
                            'the older weight_norm, or with pruning leave EMAHook out.'
                        ) from None
            raise

    def keep_average_in(self, dtype: torch.dtype | None) -> None:
        """Of the weights in half precision that train. None is the weights' own dtype."""
        ema = self.ema_model
        for average, weight in zip(
            ema.module.parameters(), self.src_model.parameters(), strict=False
        ):
            if weight.dtype in (torch.float16, torch.bfloat16) and weight.requires_grad:
                average.data = average.data.to(dtype or weight.dtype)
        if ema.update_buffers:
            ema.avg_parameters = ema.module.state_dict()

    def after_train_iter(self, runner: Any, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        average_with = self.ema_model.avg_func

        def in_its_dtype(average: torch.Tensor, weight: torch.Tensor, steps: int) -> None:
            average_with(average, weight.to(average.dtype), steps)

        self._follow_the_buffers()
        try:
            with replaced(self.ema_model, avg_func=in_its_dtype):
                super().after_train_iter(runner, batch_idx)
        except (KeyError, RuntimeError):
            self._refuse_other_weights()
            raise
        self._has_moved = True

    def _follow_the_buffers(self) -> None:
        """A quantiser's buffers get their shape in the first call."""
        ema, own = self.ema_model, dict(self.src_model.named_buffers())
        for name, copy in ema.module.named_buffers():
            if name in own and own[name].shape != copy.shape:
                copy.data = own[name].detach().to(copy.device, copy=True)
            if name in ema.avg_parameters:  # a load may have resized it too
                ema.avg_parameters[name] = copy.data

    def _refuse_other_weights(self) -> None:
        """mmengine pairs them by their order, so only new ones at the end do no harm."""
        copies, own = (
            [(name, weight.shape) for name, weight in model.named_parameters()]
            for model in (self.ema_model.module, self.src_model)
        )
        for copy, weight in zip_longest(copies, own[: len(copies)]):
            if copy != weight:
                raise ConfigError(
                    f"Training has changed the model at or before '{copy[0]}', and EMAHook's copy "
                    'cannot follow pruning or other layers. Leave EMAHook out of this run.'
                )

    def _swap_ema_parameters(self) -> None:
        """An exchange would round the average, so a more precise one is only copied."""
        if self._has_moved:
            self._refuse_other_weights()
        pairs = zip(self.ema_model.module.parameters(), self.src_model.parameters(), strict=False)
        precise = [(mean, weight) for mean, weight in pairs if mean.dtype != weight.dtype]
        averages = [mean.data for mean, _ in precise]
        held, self._training_weights = self._training_weights, None
        if held is None and precise:
            self._training_weights = [(weight, weight.data.clone()) for _, weight in precise]
        for mean, weight in precise:
            mean.data = mean.data.to(weight.dtype)
        super()._swap_ema_parameters()
        for (mean, _), average in zip(precise, averages, strict=True):
            mean.data = average
        for weight, before in held or ():
            weight.data.copy_(before)


class _Swap:
    """Stands in for EMAHook's exchange of weights, and knows which way round they are."""

    def __init__(self, hook: EMAHook) -> None:
        self.swapped = False
        outer = hook._swap_ema_parameters
        # Inside another evaluation the averaged weights may be in the model already.
        self._swap = None if getattr(outer, 'swapped', False) else outer

    def __call__(self) -> None:
        self.swapped = not self.swapped
        if self._swap:
            self._swap()

    def undo(self) -> None:
        if self.swapped:  # the evaluation has failed, and perhaps the device with it
            with suppress(RuntimeError):
                self()


@contextmanager
def guarding_ema(hooks: Iterable[Hook]) -> Iterator[None]:
    """Around an evaluation. EMAHook swaps its weights in, and back only if that runs to its end."""
    with ExitStack() as stack:
        for hook in hooks:
            if isinstance(hook, EMAHook):
                swap = _Swap(hook)
                stack.enter_context(replaced(hook, _swap_ema_parameters=swap))
                stack.callback(swap.undo)
        yield


def has_resolved_out_dir(hook: Hook) -> bool:
    """In `before_train`, mmengine's CheckpointHook replaces `out_dir` by the folder in it."""
    return hasattr(hook, 'file_backend')


def _averaging(hooks: Iterable[Hook]) -> list[EMAHook]:
    return [hook for hook in hooks if isinstance(hook, EMAHook) and hasattr(hook, 'ema_model')]


@contextmanager
def averaged_weights(hooks: Iterable[Hook]) -> Iterator[None]:
    """The model has the weights that EMAHook validates, for a while."""
    with ExitStack() as stack:
        for hook in _averaging(hooks):
            if getattr(hook, 'evaluate_on_ema', True):  # mmpretrain's hook can be told not to
                hook._swap_ema_parameters()
                stack.callback(hook._swap_ema_parameters)
        yield


@contextmanager
def keeping_averages(hooks: Iterable[Hook]) -> Iterator[bool]:
    """Around `before_run`, in which EMAHook would drop its average for a copy of the model.
    Yields whether there is one to keep."""
    averages = [(hook, hook.ema_model) for hook in _averaging(hooks)]
    yield bool(averages)
    for hook, average in averages:
        hook.ema_model = average


@contextmanager
def averages_from_the_model(hooks: Iterable[Hook]) -> Iterator[None]:
    """Around a load of weights. EMAHook would fill its copy from the file's keys as they stand,
    which need not be the model's. A hook that loads the file's whole average, as mmpretrain's
    does, keeps that."""
    unfilled, stock = _averaging(hooks), loading.load_state_dict
    copies = [hook.ema_model.module for hook in unfilled]

    def load_others(module: object, *args: Any, **kwargs: Any) -> None:
        if module not in copies:
            stock(module, *args, **kwargs)

    def load_average(hook: EMAHook, *args: Any, **kwargs: Any) -> Any:
        unfilled[:] = [other for other in unfilled if other is not hook]
        return type(hook.ema_model).load_state_dict(hook.ema_model, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(replaced(loading, load_state_dict=load_others))
        for hook in unfilled:
            load = partial(load_average, hook)
            stack.enter_context(replaced(hook.ema_model, load_state_dict=load))
        yield
    restart_averages(unfilled)


def restart_averages(hooks: Iterable[Hook]) -> None:
    """After the model has been given other weights."""
    for hook in _averaging(hooks):
        hook.ema_model.module.load_state_dict(hook.src_model.state_dict())


def is_library_hook(hook: Hook) -> bool:
    """One of ours or of mmengine's, whose state is known."""
    return type(hook).__module__.startswith(
        ('runner_pkg.hooks.', 'runner_pkg.recovery.', 'mmengine.hooks.')
    )


def counts_on_being_built_anew(hook: Hook) -> bool:
    """One of an OpenMMLab package. mmengine restores nothing, so their flags say what to redo."""
    scopes = (child for name, child in HOOKS.children.items() if name != 'runner_pkg')
    return any(type(hook) in scope.module_dict.values() for scope in scopes)


def average_of(hook: Hook) -> object:
    """EMAHook puts it into checkpoints itself."""
    return vars(hook).get('ema_model') if isinstance(hook, EMAHook) else None


def stopping_early(hooks: Iterable[Hook]) -> list[EarlyStoppingHook]:
    return [hook for hook in hooks if isinstance(hook, EarlyStoppingHook)]


def has_run_out_of_patience(hook: Hook) -> bool:
    return isinstance(hook, EarlyStoppingHook) and hook.wait_count >= hook.patience


@contextmanager
def muted_backends(kind: type[ManagerMixin]) -> Iterator[None]:
    """No visualizer writes or sends anything for a while."""
    with ExitStack() as stack:
        for visualizer in instances_of(kind).values():
            stack.enter_context(replaced(visualizer, _vis_backends={}))
        yield


def passing_for(stock: type[Hook]) -> Any:
    """A base class whose hooks pass `isinstance(hook, stock)`, and do nothing that `stock` does."""
    stages = [name for name in vars(stock) if callable(vars(Hook).get(name))]
    plain = {name: vars(Hook)[name] for name in stages}
    return type(
        stock.__name__, (stock,), {**plain, '__init__': Hook.__init__, '__module__': __name__}
    )
