"""The keys of a config that hold a dict of options. Each is typed, checked and read here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any, TypeVar

from runner_pkg.config.signatures import located, mistake
from runner_pkg.config.values import whole_number
from runner_pkg.errors import ConfigError, suggest

Section = TypeVar('Section')


def read_section(kind: type[Section], given: Any, path: str = '', source: str = '') -> Section:
    """`given` as the dataclass `kind`. A value that is not a dict, such as True, sets nothing."""
    known, values = {option.name: option.type for option in fields(kind)}, {}  # type: ignore[arg-type]
    for key, value in given.items() if isinstance(given, Mapping) else ():
        if key not in known:
            raise mistake(source, path, f"there is no '{key}'.{suggest(key, known)}")
        if known[key] in (bool, bool | None) and isinstance(value, str):  # 'false' would be on
            problem = f'must be True or False, not the text {value!r}.'
            raise mistake(source, f'{path}.{key}', problem)
        if isinstance(inner := known[key], type) and is_dataclass(inner):
            value = read_section(inner, value, f'{path}.{key}', source)
        if value is not None:
            values[key] = value
    with located(source, path):
        return kind(**values)


@dataclass(frozen=True)
class WorkerConfig:
    mp_start_method: str | None = None
    opencv_num_threads: int | None = None


@dataclass(frozen=True)
class EnvConfig:
    """`env_cfg`. None leaves a setting of the process as it is."""

    cudnn_benchmark: bool = False
    tf32: bool | None = None
    mp_cfg: WorkerConfig = WorkerConfig()
    dist_cfg: Mapping[str, Any] = field(default_factory=dict)
    resource_limit: int = 4096  # open files, while a run lasts
    num_threads: int | None = None
    keep_freed_memory: bool = False
    gc_freeze: bool = False
    gc_threshold: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.tf32, bool | None):
            raise ConfigError(f'tf32 must be True or False, not {self.tf32!r}.')
        for key in ('num_threads', 'gc_threshold', 'resource_limit'):
            if getattr(self, key) is not None:
                whole_number(key, getattr(self, key))


@dataclass(frozen=True)
class RandomnessConfig:
    seed: int | None = None
    diff_rank_seed: bool = False
    deterministic: bool = False

    def __post_init__(self) -> None:
        seed: object = self.seed
        if seed is not None and not (isinstance(seed, Integral) and 0 <= int(seed) < 2**32):
            raise ConfigError(f'randomness.seed: {seed!r} is not from 0 to 2**32 - 1.')


@dataclass(frozen=True)
class AutoScaleConfig:
    enable: bool = False
    base_batch_size: int = 0

    def __post_init__(self) -> None:
        if self.enable:
            whole_number('base_batch_size', self.base_batch_size or None)


@dataclass(frozen=True)
class FsdpConfig:
    layers: str | Sequence[str] | None = None
    reshard_after_forward: bool | None = None
    mp_policy: Any = None
    shard_gradients: bool = False
    defer: bool = True

    @property
    def shards_gradients(self) -> bool:
        """Whether they are reduced in every step of an accumulation. Under a policy they must be,
        since torch would keep them where no checkpoint finds them."""
        return bool(self.shard_gradients or self.mp_policy)


@dataclass(frozen=True)
class ImportsConfig:
    imports: str | Sequence[str] = ()
    allow_failed_imports: bool = False


@dataclass(frozen=True)
class LoadKeys:
    """`rename` maps beginnings of the file's keys to the model's. `skip` stays as it is built."""

    rename: Mapping[str, str] = field(default_factory=dict)
    skip: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.rename, Mapping):
            raise ConfigError("rename must be a dict, as in {'encoder.': 'backbone.'}.")

    def renamed(self, key: str) -> str:
        old = next((old for old in self.rename if key.startswith(old)), None)
        return key if old is None else self.rename[old] + key.removeprefix(old)

    def skips(self, key: str) -> bool:
        patterns = [self.skip] if isinstance(self.skip, str) else self.skip
        return any(fnmatchcase(key, p) or fnmatchcase(key, f'{p}.*') for p in patterns)


SECTIONS: dict[str, type] = {
    'env_cfg': EnvConfig,
    'randomness': RandomnessConfig,
    'auto_scale_lr': AutoScaleConfig,
    'fsdp': FsdpConfig,
    'custom_imports': ImportsConfig,
    'load_keys': LoadKeys,
}
