"""All the state of a run, as one list. A save and a resume both go through it."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from mmengine.hooks import Hook

from runner_pkg.distributed.fsdp import is_sharded
from runner_pkg.errors import ResumeWarning, RunError
from runner_pkg.logs.message_hub import RunHub
from runner_pkg.logs.run_folder import RunFolder
from runner_pkg.loops.built import Loops
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.snapshot.snapshot import Snapshot, StateOf
from runner_pkg.snapshot.walk import Scope, Walker
from runner_pkg.state.layout import Checkpoint, RankState, SharedState
from runner_pkg.state.parts.attributes import Attributes
from runner_pkg.state.parts.base import Part, Saved
from runner_pkg.state.parts.buffers import RankBuffers
from runner_pkg.state.parts.flags import GradAndEvalFlags
from runner_pkg.state.parts.objects import HookStates, Registered
from runner_pkg.state.parts.optimizers import Optimizers
from runner_pkg.state.parts.progress import Generators, Loaders, Log, Machine
from runner_pkg.state.parts.schedule import Schedule
from runner_pkg.state.parts.skips import SkipState
from runner_pkg.state.parts.tensors import Gradients, LossWeights, ModelWeights
from runner_pkg.state.plain import Flattener
from runner_pkg.state.saving import SaveRequest


class RunState:
    def __init__(
        self,
        train_module: TrainModule,
        hooks: list[Hook],
        loops: Loops,
        hub: RunHub,
        folder: RunFolder,
        logger: logging.Logger,
    ) -> None:
        self.train_module, self.hooks = train_module, hooks
        self.schedule = Schedule(train_module, logger)
        self.generators = Generators(train_module.device)
        self.registered = Registered()
        self._hooks = HookStates(hooks)
        self.buffers = RankBuffers(train_module)
        self._gradients, self._flags = Gradients(train_module), GradAndEvalFlags(train_module)
        self.model = ModelWeights(train_module, hooks)
        self.optimizers = Optimizers(train_module, logger)
        loaders = self._loaders = loops.loaders
        self.attributes = Attributes(train_module, hooks, loops, self.registered, self.optimizers)
        # In the order in which they are restored.
        self.parts: list[Part] = [
            self.attributes,
            self.model,
            self.optimizers,
            LossWeights(train_module),
            self.generators,
            self.schedule,
            Log(hub, folder),
            Loaders(loaders),
            self._hooks,
            self.registered,
            self.buffers,
            self._gradients,
            self._flags,
            SkipState(train_module, loaders),
            Machine(train_module.device),
        ]

    def file_entries(self, request: SaveRequest) -> Checkpoint:
        entries: Checkpoint = {}
        for part in self.parts:
            entries.update(part.file_entries(request))
        return entries

    def shared_entries(self) -> SharedState:
        entries: SharedState = {}
        for part in self.parts:
            entries.update(part.shared_entries())
        return entries

    def rank_entries(self) -> RankState:
        """Without the buffers, for which `buffers` has methods for files and for sidecars."""
        entries: RankState = {}
        for part in self.parts:
            entries.update(part.rank_entries())
        return entries

    def restore(self, saved: Saved) -> list[ResumeWarning]:
        """Returns the reasons, if any, why the run will differ from one that never stopped."""
        reasons = [reason for part in self.parts for reason in part.restore(saved)]
        self.attributes.follow_rates(self.schedule.new_rates(saved))
        self.attributes.is_built_alike = not (reasons or saved.changes)
        return reasons

    def reset(self) -> None:
        """Before a `restore` in the middle of a run."""
        for part in self.parts:
            part.reset()

    def note_as_built(self) -> None:
        """Before any step or restore."""
        self.schedule.note_as_built()
        _ = self.model.as_built, self.optimizers.as_built  # which caches them

    def before_hooks(self) -> None:
        """Just before `before_train`."""
        self.attributes.note_before_hooks()
        self.schedule.show_first_rates()

    def begin(self) -> list[ResumeWarning]:
        """After `before_train`, whose hooks may draw and set anything. Returns more reasons."""
        own = {**self.attributes.roots(), **{f'hook {n}': h for n, h in enumerate(self.hooks)}}
        for loader in self._loaders().values():
            inside = set(map(id, loader.objects.roots().values()))
            loader.elsewhere.update({k: v for k, v in own.items() if id(v) not in inside})
        # Loaders come first, since what hooks have set up in them decides about the hooks' flags.
        parts = sorted(self.parts, key=lambda part: not isinstance(part, Loaders))
        parts.sort(key=lambda part: isinstance(part, LossWeights))
        reasons = [reason for part in parts for reason in part.begin()]
        self.model.fill_new_layers(self.attributes.lost_paths)
        self._gradients.fill()
        self.generators.apply()
        return reasons

    def load_deferred(self, *, optimizers: bool = True) -> list[ResumeWarning]:
        """Restore what was waiting for a hook to change the model or the optimizers again."""
        self.attributes.load_deferred()
        late = self.model.load_deferred()
        self._flags.load_for(late)
        self._gradients.fill(only=late)
        return self.optimizers.load_deferred() if optimizers else []

    @property
    def waits_for_hooks(self) -> bool:
        """Whether they must set something up again before the rest can be restored."""
        is_lost = self.attributes.to_set_up or self.attributes.lost_paths
        return bool(is_lost) or self.optimizers.needs_a_hook or self.model.lacks_layers

    def snapshot(self, *, with_parameters: bool, with_updates: bool = False) -> Snapshot:
        """All that hooks can change. `with_updates` adds gradients and the optimizers' state."""
        train_module, wrappers = self.train_module, self.train_module.wrappers

        def set_optimizers(optimizers: list[object]) -> None:
            for wrapper, optimizer in zip(wrappers, optimizers, strict=True):
                wrapper.optimizer = optimizer

        roots = {**self.attributes.roots(), **self._hooks.roots(), **self.registered.roots()}
        if not self.optimizers.is_waiting:  # for a hook to build them again
            roots['optimizers'] = StateOf(lambda: [w.optimizer for w in wrappers], set_optimizers)
        roots['groups'] = [(w.optimizer.param_groups, w.param_groups) for w in wrappers]
        roots['schedulers'] = [getattr(s, 'scheduler', s) for s in train_module.schedulers]
        elsewhere = {
            name: value
            for name, value in self.attributes.elsewhere().items()
            if 'group' not in name and not name.startswith('scheduler')
        }
        if with_updates and not (self.optimizers.is_waiting or is_sharded(train_module.model)):
            tables = [wrapper.optimizer.state for wrapper in wrappers]
            gradients = [weight.grad for weight in train_module.parameters()]
            roots['updates'] = [tables, gradients]
            roots['their places'] = _places_of(train_module, tables, gradients)
            elsewhere = {k: v for k, v in elsewhere.items() if not any(v is t for t in tables)}
        weights = [] if with_parameters else train_module.parameters()
        walker = Walker(
            Scope(roots.copy, elsewhere.copy, weights.copy), self.attributes.tracker.walker.tables
        )
        return Snapshot(walker, device=train_module.device)

    def snapshot_of_hooks(self, hooks: list[Hook]) -> Snapshot:
        roots = {f'hook {number}': hook for number, hook in enumerate(hooks)}
        others = {**self.attributes.roots(), **self.attributes.elsewhere()}
        elsewhere = {k: v for k, v in others.items() if not any(v is hook for hook in hooks)}
        return Snapshot(Walker(Scope(roots.copy, elsewhere.copy, self.train_module.parameters)))

    def snapshot_for_going_back(self, *, with_arrays: bool) -> Snapshot:
        """What no file holds: functions, forward hooks, and what hooks put into a dataset."""
        indexed = [loader for loader in self._loaders().values() if loader.is_indexed]
        walkers = [loader.objects.content.walker for loader in indexed]
        return Snapshot(self.attributes.tracker.walker, *walkers, with_arrays=with_arrays)

    def _of_objects(self) -> RankState:
        return {**self._hooks.rank_entries(), **self.registered.rank_entries()}

    def refuse_what_cannot_be_saved(self) -> None:
        flatten, states = Flattener(), self._of_objects()
        flatten({**states['hooks'], **states['registered']})
        for module in self.train_module.modules:
            flatten(
                {k: v for k, v in module.state_dict().items() if not isinstance(v, torch.Tensor)}
            )
        for name, loader in self._loaders().items():
            for objects in (loader.objects.order, loader.objects.content):
                flatten(objects.changes()['states'], f'{name}_dataloader')
        if flatten.dropped:
            raise RunError(
                f'state_dict() must give tensors and plain values, not {flatten.dropped[0]}.'
            )

    def keeping_data(self) -> Callable[[], None]:
        """A function that puts back the state of the datasets and samplers, as it is now."""
        kept = [
            (
                loader,
                loader.seed_drawn,
                loader.objects.order.changes(),
                loader.objects.content.changes(),
            )
            for loader in self._loaders().values()
        ]

        def put_back() -> None:
            for loader, seed_drawn, order, content in kept:
                loader.seed_drawn = seed_drawn
                loader.objects.restore(order, content)

        return put_back


def _places_of(train_module: TrainModule, tables: list[Any], gradients: list[Any]) -> StateOf:
    """Puts these very objects back as the optimizers' state and the gradients."""
    optimizers, weights = [w.optimizer for w in train_module.wrappers], train_module.parameters()

    def put_back(_: object) -> None:
        for optimizer, table in zip(optimizers, tables, strict=True):
            if optimizer.state is not table:
                optimizer.state = table
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient

    return StateOf(
        lambda: [id(o.state) for o in optimizers] + [id(w.grad) for w in weights], put_back
    )
