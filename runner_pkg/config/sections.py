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
    """Settings of loader workers.

    Args:
        mp_start_method: The start method of `multiprocessing`, such as 'fork'.
        opencv_num_threads: OpenCV's threads.
    """

    mp_start_method: str | None = None
    opencv_num_threads: int | None = None


@dataclass(frozen=True)
class EnvConfig:
    """Settings of the process. None leaves one as it is.

    Args:
        cudnn_benchmark: cuDNN times its kernels for each new shape.
        tf32: Allows or forbids TF32 in products and convolutions.
        mp_cfg: `mp_start_method` and `opencv_num_threads`, as in mmengine.
        dist_cfg: The `backend`, the `timeout` in seconds and, under Slurm, the `port`.
        resource_limit: The soft limit on open files, while a run lasts.
        num_threads: torch's threads on the CPU.
        keep_freed_memory: glibc keeps what a step frees, so that the next takes no page faults.
        gc_freeze: Hides the objects from before training from Python's collector.
        gc_threshold: Allocations between runs of the collector.
    """

    cudnn_benchmark: bool = False
    tf32: bool | None = None
    mp_cfg: WorkerConfig = WorkerConfig()
    dist_cfg: Mapping[str, Any] = field(default_factory=dict)
    resource_limit: int = 4096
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
    """Seeding.

    Args:
        seed: Seeds torch, numpy and `random`. Without it, the seed follows from
            `torch.manual_seed`.
        diff_rank_seed: Adds the rank to the seed, as in mmengine.
        deterministic: Turns on torch's deterministic algorithms.
    """

    seed: int | None = None
    diff_rank_seed: bool = False
    deterministic: bool = False

    def __post_init__(self) -> None:
        seed: object = self.seed
        if seed is not None and not (isinstance(seed, Integral) and 0 <= int(seed) < 2**32):
            raise ConfigError(f'randomness.seed: {seed!r} is not from 0 to 2**32 - 1.')


@dataclass(frozen=True)
class AutoScaleConfig:
    """Scaling the learning rate with the batch size.

    Args:
        enable: Multiplies the rate by the batch size of all ranks over `base_batch_size`.
        base_batch_size: The batch size for which the config's rate is meant.
    """

    enable: bool = False
    base_batch_size: int = 0

    def __post_init__(self) -> None:
        if self.enable:
            whole_number('base_batch_size', self.base_batch_size or None)


@dataclass(frozen=True)
class FsdpConfig:
    """Sharding the model with FSDP2. `fsdp=True` takes the defaults.

    Args:
        layers: The class names of the blocks to shard. By default they are the repeated blocks.
        reshard_after_forward: As in torch's `fully_shard`.
        mp_policy: torch's policy or its arguments, such as `dict(param_dtype='bfloat16',
            reduce_dtype='float32')`. BatchNorm stays in float32. float16 needs `AmpOptimWrapper`
            for its scaler.
        shard_gradients: An accumulation exchanges gradients in every step, and so keeps them
            sharded. Otherwise each rank holds them whole in between. `mp_policy` implies it.
        defer: False has each rank build the whole model on the host.
    """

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
    """Modules to import first, so that their classes are registered.

    Args:
        imports: Their names. They are found in the working directory and beside the config.
        allow_failed_imports: Whether to go on without one that fails.
    """

    imports: str | Sequence[str] = ()
    allow_failed_imports: bool = False


@dataclass(frozen=True)
class LoadKeys:
    """Fitting the file of `load_from` to the model.

    Args:
        rename: Maps beginnings of the file's keys to those of the model.
        skip: Paths of parts that stay as they were built, with shell wildcards.
    """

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
