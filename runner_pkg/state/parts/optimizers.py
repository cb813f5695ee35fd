"""The optimizers' state, and their groups if training has changed those."""

import copy
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner_pkg.compat.optim import nested_schedulers
from runner_pkg.data.batches import digest_of
from runner_pkg.distributed import fsdp
from runner_pkg.errors import CheckpointError, ResumeWarning
from runner_pkg.loops.combined_optimizer import parts_of
from runner_pkg.loops.loss import LOSS_GROUP, loss_parameters
from runner_pkg.loops.torch_schedule import TorchSchedule
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.snapshot.states import is_plain
from runner_pkg.state.layout import Checkpoint, SharedState, State
from runner_pkg.state.parts.base import Part, Saved
from runner_pkg.state.saving import SaveRequest

# For each optimizer, the names of the parameters in each group.
_Groups = list[list[list[str]]]


class Optimizers(Part):
    """If a hook changed them, it gets until the first step to do so again: see `load_deferred`."""

    def __init__(self, train_module: TrainModule, logger: logging.Logger) -> None:
        self._train_module, self._logger = train_module, logger
        self._late: Saved | None = None
        self._loaded: tuple[Saved, list[Optimizer]] | None = None  # until `begin`
        # What is no plain data in their state and their groups, by its place. Attributes saves it.
        self.objects: dict[tuple[int, str, object, str], object] = {}

    @property
    def is_waiting(self) -> bool:
        return self._late is not None

    @property
    def waits_for_parameters_alone(self) -> bool:
        """And for no other groups, which a hook that adds them once more must not find there."""
        return self._late is not None and not self._late.shared['optimizer_groups']

    @property
    def needs_a_hook(self) -> bool:
        """Whether training has changed to an optimizer that only a hook can make."""
        if self._late is None:
            return False
        kinds, now = self._late.shared['optimizer_kinds'], self._kinds()
        others = (kind for kind, own in zip(kinds, now, strict=False) if kind != own)
        return len(kinds) != len(now) or not all(hasattr(torch.optim, kind) for kind in others)

    def _tables(self) -> Iterator[tuple[tuple[int, str, object], dict[str, object]]]:
        for number, wrapper in enumerate(self._train_module.wrappers):
            optimizer = wrapper.optimizer
            parameters = (each for group in optimizer.param_groups for each in group['params'])
            places = {id(parameter): place for place, parameter in enumerate(parameters)}
            for place, group in enumerate(optimizer.param_groups):
                yield (number, 'group', place), group
            for key, state in optimizer.state.items():
                if isinstance(state, dict) and (id(key) in places or isinstance(key, str)):
                    yield (number, 'state', places.get(id(key), key)), state

    def gather_objects(self) -> None:
        self.objects.clear()
        for place, table in self._tables():
            for key, value in table.items():
                if not (isinstance(value, torch.Tensor) or key == 'params' or is_plain(value)):
                    self.objects[(*place, key)] = value

    def hand_back_objects(self) -> None:
        tables = dict(self._tables()) if self.objects else {}
        for (number, section, place, key), value in self.objects.items():
            tables.get((number, section, place), {})[key] = value

    def _kinds(self) -> list[str]:
        optimizers = (parts_of(wrapper.optimizer) for wrapper in self._train_module.wrappers)
        return [' + '.join(type(part).__name__ for part in parts) for parts in optimizers]

    def _parameters(self) -> dict[str, nn.Parameter]:
        of_loss = {f'/{name}': each for name, each in loss_parameters(self._train_module).items()}
        return {**dict(self._train_module.module.named_parameters()), **of_loss}

    def _groups(self) -> _Groups:
        names = {id(each): name for name, each in self._parameters().items()}
        return [
            [
                [names.get(id(each), '') for each in group['params']]
                for group in wrapper.optimizer.param_groups
            ]
            for wrapper in self._train_module.wrappers
        ]

    @cached_property
    def as_built(self) -> tuple[list[str], _Groups]:
        return self._kinds(), self._groups()

    def file_entries(self, request: SaveRequest) -> Checkpoint:
        wrapper = self._train_module.optim_wrapper
        if not (request.optimizer and wrapper):
            return {}
        self.gather_objects()
        state, objects = wrapper.state_dict(), set(map(id, self.objects.values()))
        return {'optimizer': _without(state, objects) if objects else state}

    def shared_entries(self) -> SharedState:
        kinds, groups = self._kinds(), self._groups()
        return {
            'optimizer_kinds': kinds,
            'scheduled_optimizers': [
                self._number_of(s.optimizer) for s in self._torchs_schedulers()
            ],
            'optimizers_as_built': digest_of(repr(self.as_built)),
            'optimizer_groups': None if (kinds, groups) == self.as_built else groups,
        }

    def reset(self) -> None:
        kinds, groups = self.as_built
        if self._kinds() == kinds and self._groups() != groups:  # a hook has added some
            for wrapper, names in zip(self._train_module.wrappers, groups, strict=True):
                _regroup(wrapper.optimizer, self._groups_of(names))

    def _groups_of(self, names: list[list[str]]) -> list[dict[str, State]]:
        """What is no longer in the model still needs a place, so that the numbers fit."""
        named = self._parameters()
        return [{'params': [named.get(name, nn.Parameter()) for name in each]} for each in names]

    def restore(self, saved: Saved) -> list[ResumeWarning]:
        self._late = self._loaded = None
        if 'optimizer' not in saved.content or self._train_module.optim_wrapper is None:
            reason = 'the file holds no optimizer state'
            optimizers = (wrapper.optimizer for wrapper in self._train_module.wrappers)
            return [ResumeWarning(reason, certain=not all(map(_has_no_state, optimizers)))]
        is_own = saved.shared.get('optimizers_as_built') == digest_of(repr(self.as_built))
        if not _has_loss_groups(saved.content['optimizer'].get('param_groups', ())):
            self._stop_training_the_loss()
        if is_own:
            self._bind_schedulers(saved)
        if is_own and (
            saved.shared['optimizer_groups']
            or 'rewiring' in saved.shared
            or saved.shared['optimizer_kinds'] != self._kinds()  # when the run goes back
        ):
            self._late = saved
        else:
            self._load(saved)
            self._loaded = (saved, self.every_optimizer()) if is_own else None
        return []

    def begin(self) -> list[ResumeWarning]:
        """`before_train` may have built the same optimizer anew, as it did in the saved run."""
        loaded, self._loaded = self._loaded, None
        if loaded and loaded[1] != self.every_optimizer():
            had_no_such_hook = loaded[0].shared.get('hooks_before_train') == []
            if (self._kinds(), self._groups()) == self.as_built and not had_no_such_hook:
                self._late = loaded[0]
        return []

    def load_deferred(self) -> list[ResumeWarning]:
        """Give them the groups and the kind that they had, unless a hook has, and their state."""
        needs_a_hook, saved, self._late = self.needs_a_hook, self._late, None
        if saved is None:
            return []
        kinds = saved.shared['optimizer_kinds']
        groups = saved.shared['optimizer_groups'] or self.as_built[1]
        now = list(zip(self._kinds(), self._groups(), strict=True))
        if needs_a_hook:
            changed = f'training changed the optimizer to {" and ".join(kinds)}'
            return [ResumeWarning(f'{changed}, and no hook did so again')]
        for wrapper, kind, names, own in zip(
            self._train_module.wrappers, kinds, groups, now, strict=True
        ):
            if (kind, names) != own:
                made = self._groups_of(names)
                if kind != own[0]:
                    wrapper.optimizer = getattr(torch.optim, kind)(made)
                else:
                    _regroup(wrapper.optimizer, made)
        self._load(saved)
        live = (group for wrapper in self._train_module.wrappers for group in wrapper.param_groups)
        for group, settings in zip(live, saved.shared['groups'], strict=False):
            group.update(settings)
        self.hand_back_objects()
        self._bind_schedulers(saved)
        return []

    def _torchs_schedulers(self) -> Iterator[Any]:
        """Unlike mmengine's, they hold the optimizer itself, and not its wrapper."""
        for scheduler in self._train_module.schedulers:
            yield from nested_schedulers(getattr(scheduler, 'scheduler', scheduler))

    def every_optimizer(self) -> list[Optimizer]:
        """The wrappers' own, and then the parts of each."""
        whole = [wrapper.optimizer for wrapper in self._train_module.wrappers]
        return [*whole, *(part for optimizer in whole for part in parts_of(optimizer))]

    def _number_of(self, held: Optimizer) -> int | None:
        """Of the optimizer that is this one, or is wrapped around it as Lookahead is."""
        every = self.every_optimizer()
        around = (n for n, each in enumerate(every) if any(v is held for v in vars(each).values()))
        return every.index(held) if held in every else next(around, None)

    def _bind_schedulers(self, saved: Saved) -> None:
        """A hook that put another optimizer in place may have left a scheduler on the old one."""
        numbers, every = saved.shared.get('scheduled_optimizers', []), self.every_optimizer()
        if len(numbers) != len(schedulers := list(self._torchs_schedulers())):
            return
        for scheduler, number in zip(schedulers, numbers, strict=True):
            if number == self._number_of(scheduler.optimizer):
                continue
            if number is not None and number < len(every):
                scheduler.optimizer = every[number]
            elif number is None:
                scheduler.optimizer = idle = copy.copy(scheduler.optimizer)
                idle.param_groups = list(map(dict, idle.param_groups))
        for schedule in self._train_module.schedulers:
            if isinstance(schedule, TorchSchedule):
                schedule.follow_its_optimizer()

    def _load(self, saved: Saved) -> None:
        wrapper, kinds = self._train_module.optim_wrapper, saved.shared.get('optimizer_kinds')
        assert wrapper is not None
        state, wrappers = saved.content['optimizer'], self._train_module.wrappers
        try:
            if kinds and kinds != self._kinds():
                raise ValueError(f'it is {" and ".join(kinds)}')
            before = [(each.optimizer.param_groups, each.optimizer.state) for each in wrappers]
            wrapper.load_state_dict(state)
        except (ValueError, KeyError, AssertionError) as error:
            raise CheckpointError(
                f"The optimizer in {saved.path} does not fit this config's: {error}. "
                'To take the weights alone, use load_from.'
            ) from None
        states = [state] if wrappers == [wrapper] else [state[name] for name in wrapper.keys()]  # noqa: SIM118
        for each, tables, own in zip(wrappers, before, states, strict=True):
            _undo_casts(each.optimizer, own)
            _move_into(each.optimizer, *tables)
        fsdp.shard_optimizer_state(wrapper)

    def _stop_training_the_loss(self) -> None:
        """A run that did not train its loss's parameters goes on as it began."""
        for wrapper in self._train_module.wrappers:
            groups = wrapper.optimizer.param_groups
            if _has_loss_groups(groups):
                groups[:] = [group for group in groups if not group.get(LOSS_GROUP)]
                for parameter in loss_parameters(self._train_module).values():
                    parameter.requires_grad_(False)
                self._logger.warning(
                    "The saved run did not train the loss's parameters, so this one does not "
                    'either. To train them, start anew with load_from.'
                )


def _without(state: State, objects: set[int]) -> State:
    if type(state) is list:
        return [_without(item, objects) for item in state]
    if isinstance(state, dict):
        return {k: _without(v, objects) for k, v in state.items() if id(v) not in objects}
    return state


def _move_into(optimizer: Optimizer, groups: list[dict[str, State]], state: State) -> None:
    """torch loads into new lists and dicts, and hooks may hold the old ones."""
    for group, loaded in zip(groups, optimizer.param_groups, strict=False):
        group.update(loaded)
    optimizer.param_groups[: len(groups)] = groups
    if state is not optimizer.state and isinstance(state, dict):
        state.clear()
        state.update(optimizer.state)
    for name, table in (('param_groups', groups), ('state', state)):
        if name in vars(optimizer) and len(table) == len(vars(optimizer)[name]):
            vars(optimizer)[name] = table


def _regroup(optimizer: Optimizer, groups: list[dict[str, State]]) -> None:
    kept = optimizer.param_groups[: len(groups)]
    for old, group in zip(kept, groups, strict=False):
        old.update(group)
    added = [{**optimizer.defaults, **group} for group in groups[len(kept) :]]
    optimizer.param_groups[:] = [*kept, *added]


def _has_loss_groups(groups: Iterable[Mapping[str, object]]) -> bool:
    return any(group.get(LOSS_GROUP) for group in groups)


def _has_no_state(optimizer: Optimizer) -> bool:
    return type(optimizer) is torch.optim.SGD and not any(
        g['momentum'] for g in optimizer.param_groups
    )


def _undo_casts(optimizer: Optimizer, saved: State) -> None:
    """torch loads all state in its parameter's dtype, though it may be float32 or 8-bit."""
    numbers = (number for group in saved.get('param_groups', ()) for number in group['params'])
    parameters = (each for group in optimizer.param_groups for each in group['params'])
    for number, parameter in zip(numbers, parameters, strict=False):
        if number in saved.get('state', {}) and parameter in optimizer.state:
            optimizer.state[parameter] = _as_saved(
                optimizer.state[parameter], saved['state'][number]
            )


def _as_saved(loaded: State, saved: State) -> State:
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device, copy=True)
    if isinstance(loaded, deque) and isinstance(saved, deque):
        return deque(map(_as_saved, loaded, saved), saved.maxlen)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        loaded.update({k: _as_saved(v, saved[k]) for k, v in loaded.items() if k in saved})
    elif (
        type(loaded) in (list, tuple) and type(saved) is type(loaded) and len(saved) == len(loaded)
    ):
        return type(loaded)(map(_as_saved, loaded, saved))
    return saved if isinstance(saved, str) else loaded  # torch takes text for a list of letters
