"""The large parts: weights, the optimizer's state, gradients and buffers."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from runner_pkg.compat.optim import accumulation, pending_steps
from runner_pkg.distributed import fsdp, wrappers
from runner_pkg.errors import CheckpointError
from runner_pkg.models.accumulation import Window
from runner_pkg.models.learner import Learner
from runner_pkg.models.loss import LOSS_GROUP, load_loss_state, loss_parameters, loss_state
from runner_pkg.state import weights
from runner_pkg.state.layout import Checkpoint, RankState, SharedState, Tensors
from runner_pkg.state.parts.base import Part, Saved
from runner_pkg.state.saving import SaveRequest


@dataclass(frozen=True)
class ModelWeights(Part):
    learner: Learner

    def file_entries(self, request: SaveRequest) -> Checkpoint:
        return {'state_dict': self.learner.module.state_dict()}

    def shared_entries(self) -> SharedState:
        return {'bucket_order': wrappers.bucket_order(self.learner.model)}

    def restore(self, saved: Saved) -> list[str]:
        weights.load_exactly(self.learner.module, saved.content['state_dict'], saved.path)
        wrappers.restore_bucket_order(self.learner.model, saved.shared.get('bucket_order', []))
        return []


@dataclass(frozen=True)
class LossWeights(Part):
    learner: Learner

    def file_entries(self, request: SaveRequest) -> Checkpoint:
        state = loss_state(self.learner)
        return {'loss_state_dict': state} if state else {}

    def restore(self, saved: Saved) -> list[str]:
        own = loss_state(self.learner)
        lacking = load_loss_state(self.learner, saved.content.get('loss_state_dict', {}), own)
        frozen = {k for k, v in own.items() if isinstance(v, nn.Parameter) and not v.requires_grad}
        lacking = [key for key in lacking if key not in frozen]
        if not lacking:
            return []
        return [f"the file lacks the loss's {lacking[0]}, which matters if training changed it"]


@dataclass(frozen=True)
class Optimizers(Part):
    learner: Learner
    logger: logging.Logger

    def _kinds(self) -> list[str]:
        return [type(wrapper.optimizer).__name__ for wrapper in self.learner.wrappers]

    def file_entries(self, request: SaveRequest) -> Checkpoint:
        wrapper = self.learner.optim_wrapper
        return {'optimizer': wrapper.state_dict()} if request.optimizer and wrapper else {}

    def shared_entries(self) -> SharedState:
        return {'optimizer_kinds': self._kinds()}

    def restore(self, saved: Saved) -> list[str]:
        wrapper, kinds = self.learner.optim_wrapper, saved.shared.get('optimizer_kinds')
        if 'optimizer' not in saved.content or wrapper is None:
            return ['the file holds no optimizer state']
        try:
            if kinds and kinds != self._kinds():
                raise ValueError(f'it is {" and ".join(kinds)}')
            if not _has_loss_groups(saved.content['optimizer'].get('param_groups', ())):
                self._stop_training_the_loss()
            wrapper.load_state_dict(saved.content['optimizer'])
        except (ValueError, KeyError, AssertionError) as error:
            raise CheckpointError(
                f"The optimizer in {saved.path} does not fit this config's: {error}. "
                'To take the weights alone, use load_from.'
            ) from None
        fsdp.shard_optimizer_state(wrapper)
        return []

    def _stop_training_the_loss(self) -> None:
        """A run that did not train its loss's parameters goes on as it began."""
        for wrapper in self.learner.wrappers:
            groups = wrapper.optimizer.param_groups
            if _has_loss_groups(groups):
                groups[:] = [group for group in groups if not group.get(LOSS_GROUP)]
                for parameter in loss_parameters(self.learner).values():
                    parameter.requires_grad_(False)
                self.logger.warning(
                    "The saved run did not train the loss's parameters, so this one does not "
                    'either. To train them, start anew with load_from.'
                )


def _has_loss_groups(groups: Iterable[Mapping[str, object]]) -> bool:
    return any(group.get(LOSS_GROUP) for group in groups)


@dataclass(frozen=True)
class Gradients(Part):
    """Those of an accumulation that is under way."""

    learner: Learner

    def _are_pending(self) -> bool:
        """Under FSDP, looking for them takes an exchange for each unit."""
        counts = (
            pending_steps if fsdp.is_sharded(self.learner.model) else lambda w: accumulation(w) - 1
        )
        return any(map(counts, self.learner.wrappers))

    def file_entries(self, request: SaveRequest) -> Checkpoint:
        if not (request.optimizer and self.learner.shards_gradients and self._are_pending()):
            return {}
        return {'sharded_gradients': _gradients(self.learner.module.named_parameters())}

    def rank_entries(self) -> RankState:
        windows = {name: (each.unit, each.total) for name, each in self.learner.windows.items()}
        if not self._are_pending():
            return {'windows': windows}
        own = () if self.learner.shards_gradients else fsdp.local_parameters(self.learner.module)
        of_model = _gradients(own)
        of_loss = _gradients(loss_parameters(self.learner).items())
        return {'gradients': of_model, 'loss_gradients': of_loss, 'windows': windows}

    def restore(self, saved: Saved) -> list[str]:
        # With other ranks than before, each takes the mean, which is what they would come to.
        sources = [saved.mine] if saved.same_ranks else saved.ranks
        self.learner.windows.clear()
        for name, (unit, _) in saved.mine.get('windows', {}).items():
            totals = [float(each['windows'][name][1] or 0) for each in sources]
            self.learner.windows[name] = Window(unit, sum(totals) / len(totals))
        if saved.mine.get('gradients'):
            parameters = fsdp.local_parameters(self.learner.module)
            _set_gradients(parameters, [each['gradients'] for each in sources])
        for name, parameter in self.learner.module.named_parameters():
            if (shared := saved.content.get('sharded_gradients', {}).get(name)) is not None:
                parameter.grad = fsdp.sharded_as(parameter, shared).to(parameter.device)
        of_loss = [each.get('loss_gradients', {}) for each in sources]
        _set_gradients(loss_parameters(self.learner).items(), of_loss)
        return []


def _gradients(parameters: Iterable[tuple[str, nn.Parameter]]) -> Tensors:
    return {name: each.grad for name, each in parameters if each.grad is not None}


def _set_gradients(parameters: Iterable[tuple[str, nn.Parameter]], sources: list[Tensors]) -> None:
    for name, parameter in parameters:
        found = [source[name] for source in sources if name in source]
        if not found:
            continue
        mean = found[0] if len(sources) == 1 else sum(found[1:], found[0]) / len(sources)
        if mean.is_sparse:
            parameter.grad = mean.to(parameter.device)
        else:  # in the parameter's memory format
            parameter.grad = torch.empty_like(parameter).copy_(mean)
