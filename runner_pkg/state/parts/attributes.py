"""The plain data of the model, the loss, the step, the optimizers and the hooks."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from mmengine.hooks import Hook
from torch import nn

from runner_pkg.compat.hooks import average_of, counts_on_being_built_anew, is_library_hook
from runner_pkg.compat.modules import gradient_hooks_of, state_with_variables
from runner_pkg.config.diff import literal_of
from runner_pkg.distributed import comm
from runner_pkg.distributed.fsdp import is_sharded
from runner_pkg.distributed.transfer import is_dense
from runner_pkg.errors import ConfigError, ResumeWarning, a_few
from runner_pkg.logs.redact import note_environment
from runner_pkg.loops.built import Loops
from runner_pkg.loops.loss import loss_state
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.snapshot.calls import CallRecord
from runner_pkg.snapshot.contents import Place
from runner_pkg.snapshot.records import REFERENCE, Changes, mark_of, no_changes
from runner_pkg.snapshot.restoring import Restoration
from runner_pkg.snapshot.tracker import Tracker, warnings_about
from runner_pkg.snapshot.walk import Node, Scope
from runner_pkg.state.layout import RankState
from runner_pkg.state.parts.base import Part, Saved
from runner_pkg.state.parts.objects import Registered
from runner_pkg.state.parts.optimizers import Optimizers

_FAILURES = ('on_bad_step', 'on_exception', 'after_failure')
_LOOKS_IN_A_STEP = 3
_PLAN = 'train_loop.val_interval'


class Attributes(Part):
    """Each loader has those of its own dataset and sampler."""

    def __init__(
        self,
        train_module: TrainModule,
        hooks: list[Hook],
        loops: Loops,
        registered: Registered,
        optimizers: Optimizers,
    ) -> None:
        self.step: dict[str, object] = {}
        self.is_built_alike = False  # whether nothing says that a resume should build other values
        self._train_module, self._hooks, self._loops = train_module, hooks, loops
        self._registered, self._optimizers = registered, optimizers
        self.tracker = Tracker(
            Scope(self.roots, self.elsewhere, self._weights, self._caches), train_module.device
        )
        self._calls: dict[int, CallRecord] = {}  # by the id of each hook
        self.tracker.outside = self._set_up_outside
        self._before_hooks: list[Any] = []
        self._parts_as_built: dict[str, object] = {}
        self._new_settings: list[tuple[str, Any]] = []
        self._restoration: Restoration | None = None
        self._undoes = False
        self._in_file: set[str] = set()  # the arrays that the latest checkpoint has for this rank

    # Where to look

    def _named_hooks(self, *, own: bool) -> dict[str, Hook]:
        """`own` are those that neither come with a library nor say what their state is."""
        seen, named = Counter[str](), {}
        for hook in self._hooks:
            if own != (is_library_hook(hook) or hasattr(hook, 'state_dict')):
                seen[name := type(hook).__name__] += 1
                named[name if seen[name] == 1 else f'{name}#{seen[name]}'] = hook
        return named

    def _named_optimizers(self) -> dict[str, Any]:
        optimizers = enumerate(dict.fromkeys(self._optimizers.every_optimizer()))
        return {f'optimizer#{n + 1}' if n else 'optimizer': found for n, found in optimizers}

    def roots(self) -> dict[str, object]:
        train_module = self._train_module
        roots = {'model': train_module.module, 'loss': train_module.loss, **self.step}
        registered = set(map(id, self._registered.objects.values()))
        return {
            **{name: root for name, root in roots.items() if id(root) not in registered},
            **{k: v for k, v in self._named_optimizers().items() if not _is_torchs(v)},
            'objects of the optimizer': self._optimizers.objects,
            'on the parameters': self._on_parameters,
            **self._named_hooks(own=True),
        }

    @cached_property
    def _on_parameters(self) -> dict[str, object]:
        """Such as `weight.mask`. FSDP puts other parameters in their place."""
        is_whole = not is_sharded(self._train_module.model)
        named = self._train_module.module.named_parameters() if is_whole else ()
        return {name: vars(weight) for name, weight in named if type(weight) is nn.Parameter}

    def elsewhere(self) -> dict[str, object]:
        train_module = self._train_module
        found: dict[str, object] = {
            f'registered {name}': part for name, part in self._registered.objects.items()
        }
        for name, hook in self._named_hooks(own=False).items():
            found[f'hook {name}'] = hook
        for number, hook in enumerate(self._hooks):
            found[f'average {number}'] = average_of(hook)
        for name, optimizer in self._named_optimizers().items():
            found[name] = optimizer if _is_torchs(optimizer) else None
            found.update({f'{name}.{key}': getattr(optimizer, key, None) for key in _OF_OPTIMIZERS})
            found.update({f'{name} group {n}': g for n, g in enumerate(optimizer.param_groups)})
        for number, scheduler in enumerate(train_module.schedulers):
            found[f'scheduler {number}'] = getattr(scheduler, 'scheduler', scheduler)
        own = set(map(id, self.roots().values()))  # a model may collate its own batches
        for name, loader in self._loops.loaders().items():
            found[f'{name}_dataloader'] = loader.dataloader
            for part, root in loader.objects.roots().items():
                found[f'{name}_dataloader.{part}'] = root if id(root) not in own else None
        if train_module.model is not train_module.module:
            found['wrapped model'] = train_module.model
        return {name: value for name, value in found.items() if value is not None}

    def _weights(self) -> Iterator[object]:
        """A `state_dict` may rename tensors or leave some out, so they go by their memory."""
        train_module = self._train_module
        saved = [*state_with_variables(train_module.module).values()]
        saved += loss_state(train_module).values()
        ids = set(map(id, saved))
        tensors = [t for module in train_module.modules for t in _tensors_of(module)]
        held = set(map(_memory_of, saved)) if any(id(t) not in ids for t in tensors) else set()
        yield from (t for t in tensors if id(t) in ids or _memory_of(t) in held)
        yield from train_module.layers()

    def _caches(self) -> list[object]:
        return [x for loader in self._loops.loaders().values() for x in loader.objects.filled]

    def follow_up(self, hook: Hook, stage: str) -> Callable[..., None] | None:
        """What must be called after a hook, to see which of its attributes change together."""
        if is_library_hook(hook) or hasattr(hook, 'state_dict') or stage in _FAILURES:
            return None
        return partial(self._calls_of(hook).note, stage)

    def _calls_of(self, hook: Hook) -> CallRecord:
        if id(hook) not in self._calls:
            self._calls[id(hook)] = CallRecord(hook)
        return self._calls[id(hook)]

    def _replaceable(self) -> dict[str, object]:
        train_module = self._train_module
        gradient_hooks = gradient_hooks_of(train_module.module).items()
        return {
            **{f'model.{path}': hook for path, hook in gradient_hooks},
            'runner.model': train_module.module,
            'runner.loss': train_module.loss,
            'runner.param_schedulers': train_module.param_schedulers,
            _PLAN: getattr(self._loops.train, 'plan', None),
        }

    def _set_up_outside(self) -> dict[str, object]:
        as_built = self._parts_as_built
        now = self._replaceable() if as_built else {}
        found = {path: part for path, part in now.items() if as_built.get(path) is not part}
        for name, loader in self._loops.loaders().items():
            found.update({f'{name}_dataloader': loader.dataloader} if loader.is_replaced else {})
        if train := self._loops.loaders().get('train'):
            found.update({f'train_dataloader.{k}': v for k, v in train.objects.set_up().items()})
        return found

    # Saving

    def rank_entries(self) -> RankState:
        note_environment()  # a hook may have read a file of variables since the start
        self._optimizers.gather_objects()
        changes = self.tracker.changes()
        if not self.tracker.waiting:
            hooks = self._named_hooks(own=True).items()
            changes['calls'] = {name: dict(self._calls_of(hook).calls) for name, hook in hooks}
        return {'attributes': changes}

    def less_repeats(self, changes: Changes, *, is_sidecar: bool, latest: bool) -> Changes:
        """Every rank calls it. Each array is stored once, in the checkpoint or in its sidecar."""
        mine = set(changes['arrays'])
        first = comm.broadcast(mine)
        stored = (first if comm.rank() else set()) | (self._in_file if is_sidecar else set())
        if latest:
            self._in_file = mine | first
        return {**changes, 'arrays': {key: changes['arrays'][key] for key in sorted(mine - stored)}}

    def forget_file(self) -> None:
        self._in_file = set()

    # Restoring

    def note_before_hooks(self) -> None:
        self._before_hooks = [] if self.tracker.has_begun else self.tracker.values()

    def reset(self) -> None:
        self._undoes = True

    def restore(self, saved: Saved) -> list[ResumeWarning]:
        self.forget_file()
        self._new_settings = [
            (path.rpartition('.')[2], literal_of(new)) for path, _, new in saved.changes if new
        ]
        if changes := saved.mine.get('attributes'):
            arrays = {}
            for ranks in (saved.content['runner_pkg'].get('ranks', []), saved.ranks):
                for state in (ranks[0], ranks[comm.rank() % len(ranks)]) if ranks else ():
                    arrays.update(state['attributes']['arrays'] if 'attributes' in state else {})
            self.tracker.load({**changes, 'arrays': arrays})
            self._refuse_new_lists(saved, changes)
        return []

    def _refuse_new_lists(self, saved: Saved, changes: Changes) -> None:
        """A list that training has used up in part cannot be joined with the config's new one."""
        for name, hook in self._named_hooks(own=True).items():
            home = getattr(hook, 'config_path', '').replace('[', '.').rstrip(']')
            for path, old, _ in saved.changes:
                owner, _, key = path.rpartition('.')
                if old and owner == home and 'items' in changes['edits'].get(f'{name}.{key}', ()):
                    raise ConfigError(
                        f'resume: {path} cannot take effect, since training has changed that list. '
                        f'Set {key}={old}, or give {name} a state_dict.'
                    )

    def follow_rates(self, rates: dict[float, float]) -> None:
        """Where a hook has noted the config's rates in the first step, it gets the new ones."""
        changes, groups = self.tracker.waiting, sum(map(_group_count, self._train_module.wrappers))
        for name in self._named_hooks(own=True) if changes and rates else ():
            assert changes is not None
            attributes = changes['edits'].get(name, {}).get('attributes', {})
            for key, item in attributes.items():
                if changes['seen'].get(f'{name}.{key}', (0, 0))[1] > _LOOKS_IN_A_STEP:
                    continue
                record = changes['new'].get(item[1], {}) if mark_of(item) == REFERENCE else {}
                if type(item) is float:
                    attributes[key] = rates.get(item, item)
                elif len(items := record.get('items', ())) == groups:
                    record['items'] = [rates.get(x, x) if type(x) is float else x for x in items]

    def begin(self) -> list[ResumeWarning]:
        self._optimizers.gather_objects()
        if not self.tracker.has_begun:
            self._note_as_built()
        hooks, undoes, self._undoes = self._named_hooks(own=True), self._undoes, False
        waiting = self.tracker.waiting or no_changes()
        built = waiting['built']
        self._restoration = self.tracker.begin(
            undo_others=undoes,
            hooks=hooks,
            built_anew=[name for name, hook in hooks.items() if counts_on_being_built_anew(hook)],
            new_settings=self._new_settings,
        )
        self._optimizers.hand_back_objects()
        for name, hook in hooks.items():
            calls = self._calls_of(hook)
            calls.skip_ahead()
            calls.calls.update(waiting['calls'].get(name, {}))
        reasons = warnings_about(self._restoration.take_missed())
        now = {name: self.tracker.built.get(name, {}).get('digest') for name in built}
        other = [name for name, digest in built.items() if (now[name] or digest) != digest]
        if other and self.is_built_alike:
            text = (
                f'{a_few(other)} was built with other values, so seed it or save it in a state_dict'
            )
            reasons.append(ResumeWarning(text, certain=False))
        return reasons

    def _note_as_built(self) -> None:
        """A copy of the weights that `before_train` makes is state, since a resume has others."""
        before = set(map(id, self._before_hooks))
        weights = (t for t in _tensors_of(self._train_module.module) if not nn.parameter.is_lazy(t))
        shapes = {tuple(weight.shape) for weight in weights}

        def is_state(node: Node) -> bool:
            return (
                id(node.value) not in before and tuple(getattr(node.value, 'shape', '?')) in shapes
            )

        def is_checked(node: Node) -> bool:
            return id(node.value) not in before or node.name.startswith(
                ('model.', 'loss.', 'step.')
            )

        self._parts_as_built = self._replaceable()
        self.tracker.note_as_built(is_state, is_checked)
        self._before_hooks = []

    @property
    def to_set_up(self) -> set[Place]:
        """What a resume could not restore, and hooks should make again."""
        return self._restoration.to_set_up if self._restoration else set()

    @property
    def lost_paths(self) -> list[str]:
        return [loss.path for loss in self._restoration.losses] if self._restoration else []

    def calls_to_repeat(self) -> list[tuple[Hook, str]]:
        """The hooks, with their stages, whose functions on layers and weights are missing."""
        mine = self._restoration.calls_that_set_up_layers() if self._restoration else []
        calls, hooks = dict.fromkeys(sum(comm.all_gather(mine), [])), self._named_hooks(own=True)
        return [(hooks[name], stage) for name, stage in calls if name in hooks]

    def keep_companions(self) -> None:
        if self._restoration:
            self._restoration.keep_companions()

    def load_deferred(self) -> None:
        if self._restoration:
            self._restoration.retry()
            for calls in self._calls.values():
                calls.skip_ahead()

    def after_first_step(self) -> list[ResumeWarning]:
        restoration, self._restoration = self._restoration, None
        changed = self.tracker.look()['seen']
        missing = restoration.still_missing(changed) if restoration else []
        return warnings_about([path for path in missing if path != _PLAN])


_OF_OPTIMIZERS = ('state', 'param_groups', 'defaults')


def _group_count(wrapper: Any) -> int:
    return len(wrapper.optimizer.param_groups)


def _is_torchs(optimizer: object) -> bool:
    return type(optimizer).__module__.startswith(('torch.', 'runner_pkg.'))


def _tensors_of(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def _memory_of(value: Any) -> object:
    """A shard, or any tensor of another class, is taken to be in the state dict."""
    is_plain = type(value) in (torch.Tensor, nn.Parameter)
    return value.data_ptr() if is_plain and is_dense(value) else None
