"""The settings of the optimizers' groups, and the schedulers that move them.

If the config has changed either since the checkpoint, the run goes on as the new config would have
at that step.
"""

import copy
import logging
import math
import warnings
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from runner_pkg.compat import optim
from runner_pkg.compat.optim import Scheduler
from runner_pkg.errors import ConfigError, ResumeWarning
from runner_pkg.loops.torch_schedule import TorchSchedule
from runner_pkg.loops.train import Position
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.snapshot.states import is_plain, is_same
from runner_pkg.state.layout import Checkpoint, SharedState, State
from runner_pkg.state.parts.base import Part, Saved
from runner_pkg.state.plain import Flattener, revive
from runner_pkg.state.reading import Inert
from runner_pkg.state.saving import SaveRequest

Groups = list[dict[str, Any]]
_KEYS = ('optim_wrapper.optimizer', 'optim_wrapper.paramwise', 'auto_scale_lr', 'param_scheduler')
# An optimizer or a scheduler that an earlier Runner has trained with no longer shows its settings.
_as_given: WeakKeyDictionary[object, Any] = WeakKeyDictionary()


class Schedule(Part):
    def __init__(self, train_module: TrainModule, logger: logging.Logger) -> None:
        self.changes: list[str] = []  # what the last restore has found changed
        self._train_module, self._logger = train_module, logger
        self._groups_as_built: Groups = []
        self._schedulers_as_built: list[State] = []
        self._first_rates: list[float | None] | None = None  # after the first `before_train`
        self._first_rates_before: list[list[float | None]] = []  # what they should be again
        self._restored: Groups | None = None

    def note_as_built(self) -> None:
        """Call it before any step, so that what the config set can be told from what has moved."""
        self._groups_as_built = []
        for wrapper in self._train_module.wrappers:
            groups = _settings_of(wrapper.param_groups)
            self._groups_as_built += _as_given.setdefault(wrapper.optimizer, groups)
        self._schedulers_as_built = [
            _as_given.setdefault(_inner(scheduler), revive(Flattener()(scheduler.state_dict())))
            for scheduler in self._train_module.schedulers
        ]

    def _groups(self) -> Groups:
        return [group for wrapper in self._train_module.wrappers for group in wrapper.param_groups]

    def _set(self, settings: Groups) -> None:
        for group, values in zip(self._groups(), copy.deepcopy(settings), strict=False):
            group.update(values)

    def _kinds(self) -> list[str]:
        return [type(_inner(scheduler)).__name__ for scheduler in self._train_module.schedulers]

    # Saving

    def file_entries(self, request: SaveRequest) -> Checkpoint:
        """In mmengine's layout, for its Runner."""
        found = self._train_module.param_schedulers
        if not (request.schedulers and found):
            return {}
        if isinstance(found, dict):
            return {'param_schedulers': {name: _states(group) for name, group in found.items()}}
        return {'param_schedulers': _states(found)}

    def shared_entries(self) -> SharedState:
        pairs = zip(self._train_module.schedulers, self._schedulers_as_built, strict=False)
        return {
            **self.entries_as_built(),
            'groups': self._restored or _settings_of(self._groups()),
            'schedulers': [
                {k: v for k, v in scheduler.state_dict().items() if _has_moved(v, built.get(k))}
                for scheduler, built in pairs
            ],
            'groups_as_built': self._groups_as_built,
            'first_rates': self._first_rates,
        }

    def entries_as_built(self) -> SharedState:
        """To restore these leaves the schedulers alone."""
        return {
            'schedulers': [{} for _ in self._schedulers_as_built],
            'schedulers_as_built': self._schedulers_as_built,
            'scheduler_kinds': self._kinds(),
        }

    # Restoring

    def reset(self) -> None:
        self._load(self._schedulers_as_built)

    def _load(self, states: list[State]) -> None:
        for scheduler, state in zip(self._train_module.schedulers, states, strict=False):
            scheduler.load_state_dict({**scheduler.state_dict(), **copy.deepcopy(state)})

    def restore(self, saved: Saved) -> list[ResumeWarning]:
        shared, self.changes, self._first_rates_before = saved.shared, [], []
        if not shared:
            self._restore_mmengines(saved.content.get('param_schedulers', []))
            return []
        self._set(shared['groups'])
        if has_same_kinds := shared['scheduler_kinds'] == self._kinds():
            self._load(shared['schedulers'])
        if shared['groups'] and (not has_same_kinds or self._has_new_settings(saved)):
            self._follow_the_config(saved, has_same_kinds=has_same_kinds)
        then, built = shared.get('first_rates'), _rates(shared.get('groups_as_built', []))
        pairs = zip(then or (), built, _rates(self._groups_as_built), strict=False)
        scaled = [rate * new / old if rate and old and new else new for rate, old, new in pairs]
        self._first_rates_before = [then or [], scaled or _rates(self._groups_as_built)]
        return []

    def new_rates(self, saved: Saved) -> dict[float, float]:
        """For each rate that the saved run's config had, this one's, if that is another."""
        then, now = _rates(saved.shared.get('groups_as_built', [])), _rates(self._groups_as_built)
        return {old: new for old, new in zip(then, now, strict=False) if old and new and old != new}

    def _restore_mmengines(self, states: list[State] | dict[str, list[State]]) -> None:
        """Nothing in such a file says which values came from the config, so all are taken."""
        flat = sum(states.values(), []) if isinstance(states, dict) else states
        for scheduler, state in zip(self._train_module.schedulers, flat, strict=False):
            usable = {k: v for k, v in state.items() if not isinstance(v, Inert) and k != 'end'}
            scheduler.load_state_dict(usable)

    def _has_new_settings(self, saved: Saved) -> bool:
        shared, schedulers = saved.shared, self._train_module.schedulers
        is_edited = any(path.startswith((*_KEYS, 'train_cfg.max_')) for path, _, _ in saved.changes)
        if 'groups_as_built' not in shared:
            return is_edited
        for scheduler in map(_inner, schedulers):  # a function is in no state dict
            if isinstance(scheduler, LambdaLR) and scheduler.last_epoch > 0:
                rules = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=False)
                rates = [float(base * rule(scheduler.last_epoch)) for base, rule in rules]
                if rates != optim.last_rates_of(scheduler)[: len(rates)]:
                    return True
        return (
            any(map(_changed_keys, shared['groups_as_built'], self._groups_as_built))
            or any(map(_changed_keys, shared['schedulers_as_built'], self._schedulers_as_built))
            or (is_edited and any(map(_has_functions, map(_inner, schedulers))))
        )

    def _follow_the_config(self, saved: Saved, *, has_same_kinds: bool) -> None:
        """Run the schedule from its start. What a hook or a plateau has done to a number, by which
        it differs from the old schedule's, stays as a factor."""
        shared, schedulers = saved.shared, self._train_module.schedulers
        before, position = shared['groups'], Position(**shared['position'])
        counts = [
            optim.steps_taken_by(s.state_dict()) if has_same_kinds else None for s in schedulers
        ]
        old: Groups = []
        if 'groups_as_built' in shared and not shared['scheduler_kinds']:
            old = shared['groups_as_built']
        elif 'groups_as_built' in shared and has_same_kinds:
            with suppress(Exception):  # their settings may not fit the new ones' parts
                if not any(map(_has_functions, map(_inner, schedulers))):
                    built = shared['groups_as_built'], shared['schedulers_as_built']
                    old = self._run_forward(*built, position, counts)
        new = self._run_forward(self._groups_as_built, self._schedulers_as_built, position, counts)
        for scheduler, state in zip(
            schedulers, shared['schedulers'] * has_same_kinds, strict=False
        ):
            if _goes_by_metrics(scheduler):
                scheduler.load_state_dict({**scheduler.state_dict(), **state})
        built_then = shared.get('groups_as_built') or [_likely_as_built(g) for g in before]
        after = copy.deepcopy(before)
        for number, (then, now) in enumerate(zip(built_then, self._groups_as_built, strict=False)):
            moved = _changed_keys(now, new[number]) | _changed_keys(then, (old or new)[number])
            for key in (_changed_keys(then, now) | moved | {'lr'}) & new[number].keys():
                planned = old[number].get(key) if old else None
                after[number][key] = _carried(before[number].get(key), planned, new[number][key])
            if not (schedulers or shared['scheduler_kinds']):
                _follow_under_a_hook(before[number], after[number], then, now)
        for was, added in list(zip(before, after, strict=True))[len(self._groups_as_built) :]:
            added.update(_like_the_first(was, before[0], after[0]))
        self._refuse_what_their_state_cannot_take(before, after)
        self._set(after)
        before[:], differences = after, _differences(before, after)  # for a deferred optimizer too
        self.changes = differences or ['the schedule']
        what = '; '.join(differences) or 'the rate is the same at this step'
        self._logger.info(f"The optimizer follows the config's settings and schedule: {what}.")

    def _run_forward(
        self, groups: Groups, states: list[State], position: Position, counts: list[int | None]
    ) -> Groups:
        """`counts` are how often each scheduler has stepped, where that is known."""
        self._set(groups)
        self._load(states)
        steps, epochs = position.iter, position.epoch
        length = max(1, (steps - position.batch) // epochs) if epochs else steps + 1
        per_update = max(map(optim.accumulation, self._train_module.wrappers))
        left = {
            scheduler: math.inf if count is None else count
            for scheduler, count in zip(self._train_module.schedulers, counts, strict=True)
            if not _goes_by_metrics(scheduler)
        }
        with warnings.catch_warnings():  # that the optimizer takes no step in between
            warnings.simplefilter('ignore')
            for step in range(1, steps + 1) if left else ():
                ends_epoch = step % length == 0 and step // length <= epochs
                for scheduler in left:
                    every = per_update if isinstance(scheduler, TorchSchedule) else 1
                    if left[scheduler] and (ends_epoch if scheduler.by_epoch else not step % every):
                        _step(scheduler)
                        left[scheduler] -= 1
            for scheduler, count in left.items():  # epochs may have differed in length
                for _ in range(int(count) if math.isfinite(count) else 0):
                    _step(scheduler)
        return _settings_of(self._groups())

    def _refuse_what_their_state_cannot_take(self, before: Groups, after: Groups) -> None:
        wrappers = self._train_module.wrappers
        owners = [wrapper.optimizer for wrapper in wrappers for _ in wrapper.param_groups]
        for optimizer, old, new in zip(owners, before, after, strict=False):
            keys = [key for key in _changed_keys(old, new) if key != 'lr' and not old.get(key)]
            if keys and not _can_go_on(optimizer, old, new, self._train_module.device):
                raise ConfigError(
                    f"optim_wrapper: the checkpoint's {type(optimizer).__name__} has no state for "
                    f'{keys[0]}={new[keys[0]]!r}. Set {keys[0]}={old.get(keys[0])!r} to resume, or '
                    'take the weights alone with load_from.'
                )

    # Around `before_train`

    def show_first_rates(self) -> None:
        """Hooks that note the rate there, or build a scheduler, then do as they did at first."""
        if self._first_rates_before:
            self._restored = _settings_of(self._groups())
            self._set([{'lr': group['lr']} for group in self._groups_as_built if 'lr' in group])

    def begin(self) -> list[ResumeWarning]:
        restored, self._restored, rates = self._restored, None, _rates(self._groups())
        expected, self._first_rates_before = self._first_rates_before, []
        if self._first_rates is None or restored:
            self._first_rates = rates
        if restored is None:
            return []
        if any(_are_close(rates, before) for before in expected):
            self._set(restored)
        else:
            self._logger.info(f'A hook has set the rate to {rates[0]:.4g} in before_train.')
        return []


def _inner(scheduler: Scheduler) -> Any:
    return scheduler.scheduler if isinstance(scheduler, TorchSchedule) else scheduler


def _step(scheduler: Scheduler) -> None:
    _inner(scheduler).step()


def _goes_by_metrics(scheduler: Scheduler) -> bool:
    return bool(getattr(scheduler, 'need_val_args', False))


def _has_functions(scheduler: Any) -> bool:
    inside = optim.schedulers_inside(scheduler)
    return hasattr(scheduler, 'lr_lambdas') or any(map(_has_functions, inside))


def _settings_of(groups: Groups) -> Groups:
    return copy.deepcopy(
        [{k: v for k, v in group.items() if k != 'params' and is_plain(v)} for group in groups]
    )


def _likely_as_built(group: dict[str, Any]) -> dict[str, Any]:
    return {**group, 'lr': group.get('initial_lr', group.get('lr'))}


def _changed_keys(then: dict[str, Any], now: dict[str, Any]) -> set[str]:
    """Another release of torch has other keys, which is no change."""
    both = then.keys() & now.keys()
    return {key for key in both if not is_same(_flat(then[key]), _flat(now[key]))}


def _flat(value: Any) -> Any:
    """As a file gives it back."""
    if isinstance(value, list | tuple):
        return list(map(_flat, value))
    is_number = isinstance(value, int | float) or getattr(value, 'shape', None) == ()
    return float(value) if is_number else value


def _carried(saved: Any, planned: Any, new: Any) -> Any:
    saved, planned = _flat(saved), _flat(planned)
    if (
        not (isinstance(saved, float) and isinstance(planned, float) and planned)
        or saved == planned
    ):
        return new
    return saved if _flat(new) == planned else new * (saved / planned)


def _follow_under_a_hook(before: State, after: State, then: State, now: State) -> None:
    """A hook's own schedule counts from `initial_lr`, and may have begun at a rate of 0."""
    old, new = (float(built.get('initial_lr', built.get('lr')) or 0) for built in (then, now))
    for key in before.keys() & {'lr', 'initial_lr'} if old and ('initial_lr' in before) else ():
        after[key] = new if before[key] == old else before[key] * (new / old)


def _like_the_first(added: State, before: State, after: State) -> State:
    """For a group that training has added: the changes to the first, where it was alike."""
    changed = _changed_keys(before, after) & added.keys()
    rates = {key for key in changed if key in ('lr', 'initial_lr')}
    alike = {key: after[key] for key in changed - _changed_keys(before, added)}
    return {**{key: _carried(added[key], before[key], after[key]) for key in rates}, **alike}


def _differences(before: Groups, after: Groups) -> list[str]:
    found = {
        key: f'{key} is {new[key]}, and was {old[key]}'
        for old, new in reversed(list(zip(before, after, strict=True)))
        for key in sorted(_changed_keys(old, new))
        if not key.startswith('initial_')
    }
    return list(found.values())


def _can_go_on(optimizer: Optimizer, old: State, new: State, device: torch.device) -> bool:
    """By a trial: `amsgrad`, say, needs state that the first steps have not made."""
    weight = torch.nn.Parameter(torch.ones(2, 2, device=device))
    weight.grad, has_begun = torch.ones_like(weight), False
    with suppress(Exception):
        trial = type(optimizer)([{**old, 'params': [weight]}])  # type: ignore[call-arg]
        trial.step()
        has_begun = True
        trial.param_groups[0].update(new)
        trial.step()
        return True
    return not has_begun


def _rates(groups: Groups) -> list[float | None]:
    return [None if group.get('lr') is None else float(group['lr']) for group in groups]


def _are_close(rates: list[float | None], others: list[float | None]) -> bool:
    pairs = zip(rates, others, strict=False)
    return bool(others) and all(math.isclose(a or 0, b or 0, rel_tol=1e-9) for a, b in pairs)


def _states(schedulers: list[Scheduler]) -> list[State]:
    """Functions are left out: the config makes them again."""
    return [{k: v for k, v in s.state_dict().items() if not callable(v)} for s in schedulers]


def _has_moved(value: State, built: State) -> bool:
    return not callable(value) and not is_same(_flat(value), _flat(built))
