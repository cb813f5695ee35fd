"""`check_finite`: noticing NaN and infinity in the loss and in the weights."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from runner_pkg.distributed.fsdp import is_sharded, local_parameters, local_part
from runner_pkg.distributed.transfer import fetched
from runner_pkg.errors import NonFiniteError
from runner_pkg.loops.loss import loss_state
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.recovery.base import RecoveryHook, find_hook
from runner_pkg.runner import Runner
from runner_pkg.state.layout import Checkpoint

SCALER_PATIENCE = 25
Key = TypeVar('Key')


def local_values(tensor: torch.Tensor) -> torch.Tensor:
    """The numbers that this rank stores of a tensor that may be sharded or sparse."""
    local = local_part(tensor)
    return local.coalesce().values() if local.is_sparse else local


def is_finite(tensor: torch.Tensor) -> bool:
    """Of this rank's part, if it is sharded."""
    local = local_values(tensor)
    local = local.float() if local.element_size() == 1 else local
    # The sum is a quick test that can only err by overflow, so a failure is confirmed.
    return bool(local.sum().isfinite() or local.isfinite().all())


def not_finite(tensors: Mapping[Key, torch.Tensor]) -> list[Key]:
    """The keys of those that are not. It waits for a device once."""
    sums = {
        key: local_values(tensor).sum(dtype=torch.float32)
        for key, tensor in tensors.items()
        if not tensor.is_cpu and tensor.is_floating_point() and tensor.element_size() > 1
    }
    totals = zip(sums, fetched(list(sums.values())), strict=True)
    cleared = {key for key, total in totals if total.isfinite()}
    return [key for key, tensor in tensors.items() if key not in cleared and not is_finite(tensor)]


class WeightGuard:
    """Finds weights that training has made NaN or infinite.

    It passes over those that were so before training, and over infinity in a buffer that holds no
    statistics, since both are common in masks.
    """

    def __init__(self, train_module: TrainModule) -> None:
        self._train_module = train_module
        self._never_finite: set[str] = set()  # `bad_keys_now` reads it
        self._never_finite = set(self.bad_keys_now())

    def _may_be_infinite(self) -> set[str]:
        """As of now, since training may have added some, such as the observers of quantisation."""
        return {
            prefix + name
            for prefix, module in zip(('', 'loss.'), self._train_module.modules, strict=False)
            for name, _ in module.named_buffers(remove_duplicate=False)
            if not name.endswith(('running_mean', 'running_var'))
        }

    def bad_keys_now(self) -> list[str]:
        return self.bad_keys(self._train_module.module.state_dict(), loss_state(self._train_module))

    def has_bad_gradients(self) -> bool:
        """Those that wait for the next update."""
        train_module = self._train_module
        parameters = train_module.parameters()
        if is_sharded(train_module.model):
            parameters += [each for _, each in local_parameters(train_module.module)]
        return self.are_bad([each.grad for each in parameters if each.grad is not None])

    def are_bad(self, gradients: Iterable[torch.Tensor]) -> bool:
        return not self._train_module.has_scaler and bool(not_finite(dict(enumerate(gradients))))

    def bad_in(self, content: Checkpoint) -> list[str]:
        """What keeps a checkpoint from being written."""
        bad = self.bad_keys(content.get('state_dict', {}), content.get('loss_state_dict', {}))
        ranks = content.get('runner_pkg', {}).get('ranks', [])
        pending = (each for rank in ranks for each in rank.get('gradients', {}).values())
        return bad or (['A gradient'] if self.are_bad(pending) else [])

    def bad_keys(self, of_model: Mapping[str, Any], of_loss: Mapping[str, Any]) -> list[str]:
        weights = {**of_model, **{f'loss.{key}': value for key, value in of_loss.items()}}
        judged = {}
        for key, tensor in weights.items():
            if key in self._never_finite or not isinstance(tensor, torch.Tensor):
                continue
            if nn.parameter.is_lazy(tensor) or not tensor.is_floating_point():
                continue
            judged[key] = tensor
        bad = not_finite(judged)
        excused = self._may_be_infinite() if bad else set()
        return [key for key in bad if key not in excused or weights[key].float().isnan().any()]


class CheckFiniteHook(RecoveryHook):
    """Fails the first step whose loss is not finite, and keeps such weights out of checkpoints.

    It hears of bad values whenever the hub reads them, so it adds no read of its own. A gradient
    scaler skips a step that overflows, so under one only a long streak counts.
    """

    def __init__(self) -> None:
        self.guard: WeightGuard | None = None
        self._streaks: dict[str, tuple[int, int]] = {}  # the first and the last bad step

    @classmethod
    def from_setting(cls, check_finite: bool | None) -> 'CheckFiniteHook | None':
        return None if check_finite is False else cls()

    def after_load_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        if runner.phase == 'train' and runner._resume:  # before the file's weights are in the model
            self._guard_weights(runner)

    def before_train(self, runner: Runner) -> None:
        self._guard_weights(runner)
        self._streaks.clear()
        runner.message_hub.non_finite_listeners[self] = partial(self._on_non_finite, runner)

    def _guard_weights(self, runner: Runner) -> None:
        if self.guard is None:
            self.guard = WeightGuard(runner.train_module)
            runner.checkpointer.saver.checks.append(self.guard.bad_in)

    def after_going_back(self, runner: Runner) -> None:
        self._streaks.clear()

    def after_run(self, runner: Runner) -> None:
        runner.message_hub.non_finite_listeners.pop(self, None)

    def on_exception(self, runner: Runner, exception: BaseException) -> None:
        self.after_run(runner)

    def _on_non_finite(self, runner: Runner, key: str, steps: list[int]) -> None:
        if not key.startswith('train/'):
            return
        name, is_loss = key.removeprefix('train/'), runner.step.is_loss
        fail = partial(runner.stopper.fail, kind=NonFiniteError)
        patience = SCALER_PATIENCE if runner.train_module.has_scaler else 1
        for step in steps:
            first, last = self._streaks.get(name, (step, step))
            first = first if step <= last + 1 else step
            self._streaks[name] = first, step
            if is_loss(name) and step - first + 1 >= patience:
                what = 'The loss' if name == 'loss' else f"The loss '{name}'"
                fail(first, f'{what} became NaN or infinite at step {first}.')
                return
        # A value that is no loss may be a harmless 0/0, so it counts only if a weight is bad too.
        keys = [key for key in runner.message_hub.log_scalars if key.startswith('train/')]
        has_a_loss = any(is_loss(key.removeprefix('train/')) for key in keys)
        if steps and not has_a_loss and self.guard and self.guard.bad_keys_now():
            first = self._streaks[name][0]
            fail(first, f"'{name}' became NaN or infinite at step {first}.")


def weight_guard_of(runner: Runner) -> WeightGuard | None:
    hook = find_hook(runner, CheckFiniteHook)
    return hook.guard if hook else None
