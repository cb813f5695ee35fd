"""The weights of the model and of the loss, and their gradients."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from mmengine.hooks import Hook
from torch import nn

from runner_pkg.compat.hooks import is_library_hook
from runner_pkg.compat.modules import state_with_variables, with_layer_versions
from runner_pkg.compat.optim import accumulation, pending_steps
from runner_pkg.distributed import fsdp, wrappers
from runner_pkg.errors import CheckpointError, ResumeWarning, a_few
from runner_pkg.loops.accumulation import Window
from runner_pkg.loops.dispatch import uses
from runner_pkg.loops.loss import load_loss_state, loss_parameters, loss_state
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.state import reshaping, weights
from runner_pkg.state.layout import Checkpoint, RankState, SharedState, State, Tensors
from runner_pkg.state.parts.base import Part, Saved
from runner_pkg.state.saving import SaveRequest
from runner_pkg.state.wiring import Rewiring, Wiring

_Named = Iterable[tuple[str, nn.Parameter]]


class ModelWeights(Part):
    """Weights that training added or reshaped wait for `load_deferred`: a hook may do so again."""

    def __init__(self, train_module: TrainModule, hooks: list[Hook]) -> None:
        self.train_module, self._hooks = train_module, hooks
        self.loads_again = False  # whether `before_train` will repeat what it did at step 0
        self._late: dict[str, State] = {}
        self._parameters: set[str] = set()  # of those, the ones that are no buffers
        self._rewiring: Rewiring | None = None
        # Until `begin`: the file's weights, and the tensors that took them.
        self._loaded: tuple[Mapping[str, State], dict[str, State]] | None = None

    @cached_property
    def _as_built(self) -> tuple[str, dict[str, type], Wiring]:
        module = self.train_module.module
        return reshaping.layout_of(module), reshaping.classes_in(module), Wiring(module)

    @property
    def as_built(self) -> str:
        return self._as_built[0]

    def _hooks_before_train(self) -> list[str]:
        own = (hook for hook in self._hooks if not is_library_hook(hook))
        return [type(hook).__name__ for hook in own if uses(hook, 'before_train')]

    def file_entries(self, request: SaveRequest) -> Checkpoint:
        return {'state_dict': self.train_module.module.state_dict()}

    def shared_entries(self) -> SharedState:
        module, (layout, classes, wiring) = self.train_module.module, self._as_built
        entries: SharedState = {
            'bucket_order': wrappers.bucket_order(self.train_module.model),
            'model_as_built': layout,
            'hooks_before_train': self._hooks_before_train(),
            'replaced_layers': reshaping.replaced_in(module, classes),
        }
        # FSDP puts other parameters in place by itself.
        if not fsdp.is_sharded(module) and any((changes := wiring.changes_in(module)).values()):
            entries['rewiring'] = changes
        return entries

    def restore(self, saved: Saved) -> list[ResumeWarning]:
        module, state = self.train_module.module, saved.content['state_dict']
        if saved.shared.get('model_as_built') == self.as_built:
            for own in (*saved.ranks[:1], saved.mine):  # a validation may have moved them since
                if buffers := own.get('buffers'):
                    state = with_layer_versions({**state, **buffers}, state)
            self._late = weights.load_what_fits(module, state)
            self._loaded = state, state_with_variables(module)
            self._note_what_comes_later(saved.shared, state)
        else:
            weights.load_exactly(module, state, saved.path)
        wrappers.restore_bucket_order(self.train_module.model, saved.shared.get('bucket_order', []))
        return []

    def _note_what_comes_later(self, shared: SharedState, state: Mapping[str, State]) -> None:
        hooks = self._hooks_before_train()
        has_new_hooks = set(hooks).difference(shared.get('hooks_before_train', hooks))
        self.loads_again = bool(hooks) and not has_new_hooks
        self._rewiring = shared.get('rewiring')
        moved = self._rewiring['parameters'] if self._rewiring else {}
        self._late.update({key: state[key] for key in moved if key in state})
        groups = (names for own in shared.get('optimizer_groups') or () for names in own)
        self._parameters = set(moved).union(*groups)

    def fill_new_layers(self, to_come: Collection[str]) -> None:
        """Once attributes are restored, which may have put other layers in place.

        Late weights go on waiting, since a hook may yet replace their layer once more. So do those
        under the paths `to_come`. If `before_train` has run the same hooks as in the saved run, all
        weights are loaded again, since it may have initialised some.
        """
        loaded, self._loaded, module = self._loaded, None, self.train_module.module
        if loaded is None:
            return
        (state, took), now = loaded, state_with_variables(module)
        inside = tuple(f'{path.removeprefix("model.")}.' for path in to_come)
        self._late.update({key: state[key] for key in state if key.startswith(inside)})
        own = set(map(id, (*module.parameters(), *module.buffers())))
        took = {} if self.loads_again else took
        new = {k: state[k] for k in state if id(now.get(k)) in own and now[k] is not took.get(k)}
        if new or self._late:
            weights.load_what_fits(module, {**new, **self._late})

    @property
    def lacks_layers(self) -> bool:
        layers = dict(self.train_module.module.named_modules(remove_duplicate=False))
        return any(key.rpartition('.')[0] not in layers for key in self._late)

    def load_deferred(self) -> list[str]:
        """Returns the keys of the weights that had been waiting."""
        module, device = self.train_module.module, self.train_module.device
        (late, rewiring), self._late, self._rewiring = (self._late, self._rewiring), {}, None
        keys = list(late)
        reshaping.add_missing(module, late, device, self._parameters)
        if rewiring:
            self._as_built[2].repeat(rewiring, module)
        if late:
            reshaping.make_room(module, late, device)
            late = weights.load_what_fits(module, late)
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
    _saved: Saved | None = None  # until the first step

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
        self._saved = saved
        self.fill()
        return []

    def fill(self, only: list[str] | None = None) -> None:
        """It is called again as the parameters that training added, moved or reshaped come back.

        The last call names the `only` ones left, since hooks may by then have made new changes.
        """
        saved, module = self._saved, self.train_module.module
        if only is not None:
            self._saved = None
        if saved is None or only == []:
            return

        def chosen(parameters: _Named) -> _Named:
            return [(name, each) for name, each in parameters if only is None or name in only]

        sources = [saved.mine] if saved.same_ranks else saved.ranks
        if saved.mine.get('gradients'):
            of_model = [each['gradients'] for each in sources]
            _set_gradients(chosen(fsdp.local_parameters(module)), of_model)
        for name, parameter in chosen(module.named_parameters()):
            if (shared := saved.content.get('sharded_gradients', {}).get(name)) is not None:
                parameter.grad = fsdp.sharded_as(parameter, shared).to(parameter.device)
        if only is None:
            of_loss = [each.get('loss_gradients', {}) for each in sources]
            _set_gradients(loss_parameters(self.train_module).items(), of_loss)


def _set_gradients(parameters: _Named, sources: list[Tensors]) -> None:
    for name, parameter in parameters:
        found = [source[name] for source in sources if name in source]
        if not found or (not nn.parameter.is_lazy(parameter) and found[0].shape != parameter.shape):
            parameter.grad = None
            continue
        mean = found[0] if len(sources) == 1 else sum(found[1:], found[0]) / len(sources)
        if mean.is_sparse:
            parameter.grad = mean.to(parameter.device)
        else:  # in the parameter's memory format
            parameter.grad = torch.empty_like(parameter).copy_(mean)


def _gradients(parameters: _Named) -> Tensors:
    return {name: each.grad for name, each in parameters if each.grad is not None}
