"""The weights of the model and of the loss, and their gradients."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import nn

from runner_pkg.compat.modules import state_with_variables, with_layer_versions
from runner_pkg.compat.optim import accumulation, pending_steps
from runner_pkg.distributed import fsdp, wrappers
from runner_pkg.errors import CheckpointError, ResumeWarning, a_few
from runner_pkg.loops.accumulation import Window
from runner_pkg.loops.loss import load_loss_state, loss_parameters, loss_state
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.state import reshaping, weights
from runner_pkg.state.layout import Checkpoint, RankState, SharedState, State, Tensors
from runner_pkg.state.parts.base import Part, Saved
from runner_pkg.state.saving import SaveRequest

_Named = Iterable[tuple[str, nn.Parameter]]


class ModelWeights(Part):
    """Weights that training added or reshaped wait for `load_deferred`: a hook may do so again."""

    def __init__(self, train_module: TrainModule) -> None:
        self.train_module = train_module
        self._late: dict[str, State] = {}
        self._parameters: set[str] = set()  # of those, the ones that are no buffers
        # Until `begin`: the file's weights, and the tensors that took them.
        self._loaded: tuple[Mapping[str, State], dict[str, State]] | None = None

    @cached_property
    def _as_built(self) -> tuple[str, dict[str, type]]:
        module = self.train_module.module
        return reshaping.layout_of(module), reshaping.classes_in(module)

    @property
    def as_built(self) -> str:
        return self._as_built[0]

    def file_entries(self, request: SaveRequest) -> Checkpoint:
        return {'state_dict': self.train_module.module.state_dict()}

    def shared_entries(self) -> SharedState:
        order = wrappers.bucket_order(self.train_module.model)
        replaced = reshaping.replaced_in(self.train_module.module, self._as_built[1])
        return {'bucket_order': order, 'model_as_built': self.as_built, 'replaced_layers': replaced}

    def restore(self, saved: Saved) -> list[ResumeWarning]:
        module, state = self.train_module.module, saved.content['state_dict']
        if saved.shared.get('model_as_built') == self.as_built:
            for own in (*saved.ranks[:1], saved.mine):  # a validation may have moved them since
                if buffers := own.get('buffers'):
                    state = with_layer_versions({**state, **buffers}, state)
            self._late = weights.load_what_fits(module, state)
            self._loaded = state, state_with_variables(module)
            groups = (names for own in saved.shared.get('optimizer_groups') or () for names in own)
            self._parameters = set(saved.mine.get('needs_gradient', ())).union(*groups)
        else:
            weights.load_exactly(module, state, saved.path)
        wrappers.restore_bucket_order(self.train_module.model, saved.shared.get('bucket_order', []))
        return []

    def fill_new_layers(self, to_come: Collection[str]) -> None:
        """Once attributes are restored, which may have put other layers in place.

        Late weights go on waiting, since a hook may yet replace their layer once more. So do those
        under the paths `to_come`.
        """
        loaded, self._loaded, module = self._loaded, None, self.train_module.module
        if loaded is None:
            return
        (state, took), now = loaded, state_with_variables(module)
        inside = tuple(f'{path.removeprefix("model.")}.' for path in to_come)
        self._late.update({key: state[key] for key in state if key.startswith(inside)})
        own = set(map(id, (*module.parameters(), *module.buffers())))
        new = {k: state[k] for k in state if id(now.get(k)) in own and now[k] is not took.get(k)}
        if new or self._late:
            weights.load_what_fits(module, {**new, **self._late})

    def load_deferred(self) -> list[str]:
        """Returns the keys of the weights that had been waiting."""
        late, self._late = self._late, {}
        keys = list(late)
        if late:
            reshaping.make_room(
                self.train_module.module, late, self.train_module.device, self._parameters
            )
            late = weights.load_what_fits(self.train_module.module, late)
        if late:
            raise CheckpointError(
                f'Training added {a_few(list(late))} to the model, and no hook has done so again, '
                'so the resume would lose them. Have your hook make the change whenever the model '
                "lacks it, as in `if runner.epoch >= 2 and not hasattr(layer, 'name'):`."
            )
        return keys


@dataclass
class LossWeights(Part):
    train_module: TrainModule
    _loaded: tuple[Mapping[str, State], dict[str, State]] | None = None

    def begin(self) -> list[ResumeWarning]:
        """After attributes, which may have put other tensors in place."""
        if self._loaded:
            (state, took), self._loaded = self._loaded, None
            new = {k: v for k, v in loss_state(self.train_module).items() if v is not took.get(k)}
            load_loss_state(self.train_module, state, new)
        return []

    def file_entries(self, request: SaveRequest) -> Checkpoint:
        state = loss_state(self.train_module)
        return {'loss_state_dict': state} if state else {}

    def restore(self, saved: Saved) -> list[ResumeWarning]:
        own = loss_state(self.train_module)
        self._loaded = saved.content.get('loss_state_dict', {}), own
        lacking = load_loss_state(self.train_module, *self._loaded)
        frozen = {k for k, v in own.items() if isinstance(v, nn.Parameter) and not v.requires_grad}
        lacking = [key for key in lacking if key not in frozen]
        if not lacking:
            return []
        return [
            ResumeWarning(
                f"the file lacks the loss's {lacking[0]}, which matters if training changed it",
                certain=False,
            )
        ]


@dataclass
class Gradients(Part):
    """Those of an accumulation that is under way, and any that a step has left for the next."""

    train_module: TrainModule
    # Until the first step: the file, and the parameters that have their gradients from it.
    _saved: Saved | None = None
    _filled: dict[int, nn.Parameter] = field(default_factory=dict)

    def _are_pending(self) -> bool:
        """Whether an accumulation may be under way. Under FSDP only one that is counts, since
        looking for gradients there takes an exchange for each unit."""
        if fsdp.is_sharded(self.train_module.model):
            return any(map(pending_steps, self.train_module.wrappers))
        return any(accumulation(each) > 1 for each in self.train_module.wrappers)

    def file_entries(self, request: SaveRequest) -> Checkpoint:
        if not (request.optimizer and self.train_module.shards_gradients and self._are_pending()):
            return {}
        return {'sharded_gradients': _gradients(self.train_module.module.named_parameters())}

    def rank_entries(self) -> RankState:
        windows = {
            name: (each.unit, each.total) for name, each in self.train_module.windows.items()
        }
        is_pending, train_module = self._are_pending(), self.train_module
        if not is_pending and fsdp.is_sharded(train_module.model):
            return {'windows': windows}
        own = () if train_module.shards_gradients else fsdp.local_parameters(train_module.module)
        groups = (group for each in train_module.wrappers for group in each.optimizer.param_groups)
        trained = {id(parameter) for group in groups for parameter in group['params']}
        of_model = _gradients(each for each in own if is_pending or id(each[1]) in trained)
        of_loss = _gradients(loss_parameters(train_module).items())
        return {'gradients': of_model, 'loss_gradients': of_loss, 'windows': windows}

    def reset(self) -> None:
        for module in self.train_module.modules:
            module.zero_grad(set_to_none=True)
        for _, parameter in fsdp.local_parameters(self.train_module.module):
            parameter.grad = None

    def restore(self, saved: Saved) -> list[ResumeWarning]:
        # With other ranks than before, each takes the mean, which is what they would come to.
        sources = [saved.mine] if saved.same_ranks else saved.ranks
        self.train_module.windows.clear()
        for name, (unit, _) in saved.mine.get('windows', {}).items():
            totals = [float(each['windows'][name][1] or 0) for each in sources]
            self.train_module.windows[name] = Window(unit, sum(totals) / len(totals))
        self._saved, self._filled = saved, {}
        self.fill_new_parameters()
        return []

    def fill_new_parameters(self, only: Collection[str] | None = None) -> None:
        """Those that training added, replaced or reshaped come back later than the others.

        The last call names the `only` ones left, since hooks may by then have made new changes.
        """
        saved, module = self._saved, self.train_module.module
        if saved is None:
            return

        def unfilled(parameters: _Named) -> _Named:
            new = ((name, each) for name, each in parameters if id(each) not in self._filled)
            return [(name, each) for name, each in new if only is None or name in only]

        sources = [saved.mine] if saved.same_ranks else saved.ranks
        if saved.mine.get('gradients'):
            of_model = [each['gradients'] for each in sources]
            self._fill(unfilled(fsdp.local_parameters(module)), of_model)
        for name, parameter in unfilled(module.named_parameters()):
            if (shared := saved.content.get('sharded_gradients', {}).get(name)) is not None:
                parameter.grad = fsdp.sharded_as(parameter, shared).to(parameter.device)
                self._filled[id(parameter)] = parameter
        of_loss = [each.get('loss_gradients', {}) for each in sources]
        self._fill(unfilled(loss_parameters(self.train_module).items()), of_loss)
        if only is not None:
            self._saved, self._filled = None, {}

    def _fill(self, parameters: _Named, sources: list[Tensors]) -> None:
        for name, parameter in parameters:
            found = [source[name] for source in sources if name in source]
            is_lazy = nn.parameter.is_lazy(parameter)
            if not found or (not is_lazy and found[0].shape != parameter.shape):
                continue
            mean = found[0] if len(sources) == 1 else sum(found[1:], found[0]) / len(sources)
            if mean.is_sparse:
                parameter.grad = mean.to(parameter.device)
            else:  # in the parameter's memory format
                parameter.grad = torch.empty_like(parameter).copy_(mean)
            self._filled[id(parameter)] = parameter


def _gradients(parameters: _Named) -> Tensors:
    return {name: each.grad for name, each in parameters if each.grad is not None}
