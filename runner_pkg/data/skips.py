"""The samples and the steps that a run passes over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypedDict

from runner_pkg.config.values import whole_number
from runner_pkg.data.samples import number_of
from runner_pkg.errors import ConfigError, suggest


class SkipsState(TypedDict):
    samples: dict[int, int]
    steps: list[int]


@dataclass
class Skips:
    """`samples` has, for each index, the first step that goes without it. Steps count from 1."""

    samples: dict[int, int] = field(default_factory=dict)
    steps: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, cfg: Mapping[str, Any] | None) -> 'Skips':
        """Of the config's `skip`."""
        for key in (cfg or {}).keys() - {'samples', 'steps'}:
            raise ConfigError(f"there is no '{key}'.{suggest(key, ('samples', 'steps'))}")
        samples, steps = (_listed(key, (cfg or {}).get(key)) for key in ('samples', 'steps'))
        pairs = [each if isinstance(each, list | tuple) else (each, 1) for each in samples]
        if any(len(pair) != 2 for pair in pairs):
            raise ConfigError('each of samples must be an index, or a pair (index, first step).')
        return cls(
            {whole_number('samples', i, 0): whole_number('samples', step) for i, step in pairs},
            {whole_number('steps', step) for step in steps},
        )

    def __len__(self) -> int:
        return len(self.samples) + len(self.steps)

    def add(self, other: 'Skips') -> None:
        for index, step in other.samples.items():
            self.samples[index] = min(step, self.samples.get(index, step))
        self.steps |= other.steps

    def has_sample(self, index: Any, step: int) -> bool:
        number = number_of(index)
        return number is not None and self.samples.get(number, step + 1) <= step

    def as_config(self) -> dict[str, list[Any]]:
        return {'samples': sorted(self.samples.items()), 'steps': sorted(self.steps)}

    def as_options(self) -> str:
        """For `--cfg-options`, in a shell."""
        pairs = ','.join(f'({index},{step})' for index, step in sorted(self.samples.items()))
        steps = ','.join(map(str, sorted(self.steps)))
        options = {'samples': pairs, 'steps': steps}
        return ' '.join(f"'skip.{key}=[{text}]'" for key, text in options.items() if text)

    def state_dict(self) -> SkipsState:
        return {'samples': dict(self.samples), 'steps': sorted(self.steps)}


def _listed(key: str, value: object) -> Sequence[Any]:
    if value is None or isinstance(value, Integral):
        return [] if value is None else [value]
    if not isinstance(value, list | tuple | set | range):
        raise ConfigError(f'{key} must be a list of numbers, not {value!r:.40}.')
    return list(value)
