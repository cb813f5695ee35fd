"""Objects that keep their own state: hooks, and whatever the user registers."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from mmengine.hooks import Hook

from runner_pkg.compat.hooks import hook_state, set_hook_state
from runner_pkg.errors import ConfigError, ResumeWarning
from runner_pkg.snapshot.snapshot import StateOf
from runner_pkg.state.layout import RankState, State
from runner_pkg.state.parts.base import Part, Saved, Stateful


@dataclass(frozen=True)
class HookStates(Part):
    hooks: list[Hook]  # the runner's own list, so that a hook added later is in it

    def _named(self) -> Iterator[tuple[str, Hook]]:
        """Keys go by class, so adding or removing another hook does not shift them."""
        seen: Counter[str] = Counter()
        for hook in self.hooks:
            name = type(hook).__name__
            yield f'{name}#{seen[name]}', hook
            seen[name] += 1

    def rank_entries(self) -> RankState:
        states = {key: hook_state(hook) for key, hook in self._named()}
        return {'hooks': {key: state for key, state in states.items() if state is not None}}

    def roots(self) -> dict[str, object]:
        """For a snapshot."""
        return {
            key: StateOf(partial(hook_state, hook), partial(set_hook_state, hook))
            for key, hook in self._named()
        }

    def restore(self, saved: Saved) -> list[ResumeWarning]:
        states = saved.mine.get('hooks', {})
        for key, hook in self._named():
            if key in states:
                set_hook_state(hook, states[key])
        return []


class Registered(Part):
    """What `Runner.register_state` was given, by name."""

    def __init__(self) -> None:
        self.objects: dict[str, Stateful] = {}
        # Restored states whose owner is not registered yet. They stay in later checkpoints.
        self._unclaimed: dict[str, State] = {}

    def add(self, name: str, part: object) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f'register_state: the name must be text, not {name!r:.40}.')
        if not isinstance(part, Stateful):
            raise ConfigError(
                f"register_state: '{name}' is a {type(part).__name__}, which needs both "
                'state_dict() and load_state_dict().'
            )
        if self.objects.setdefault(name, part) is not part:
            raise ConfigError(f"register_state: another object has the name '{name}' already.")
        if name in self._unclaimed:
            part.load_state_dict(self._unclaimed.pop(name))

    def rank_entries(self) -> RankState:
        states = {name: part.state_dict() for name, part in self.objects.items()}
        return {'registered': {**self._unclaimed, **states}}

    def roots(self) -> dict[str, object]:
        """For a snapshot."""
        parts = self.objects.items()
        return {f'{name}#': StateOf(part.state_dict, part.load_state_dict) for name, part in parts}

    def restore(self, saved: Saved) -> list[ResumeWarning]:
        states = saved.mine.get('registered', {})
        self._unclaimed = {name: each for name, each in states.items() if name not in self.objects}
        for name, part in self.objects.items():
            if name in states:
                part.load_state_dict(states[name])
        return [
            ResumeWarning(f"the file holds no state of '{name}'", certain=False)
            for name in self.objects
            if name not in states
        ]
