"""`timeline/rank<N>.json`: all that the diagnosis knows of one rank. It needs no torch."""

from dataclasses import dataclass, field
from typing import NamedTuple

FORMAT = 1
# Seconds for each phase, by its name.
Totals = dict[str, float]


class Sample(NamedTuple):
    """One moment of a run. `steps` and the seconds are running sums, less the first step."""

    iter: int
    steps: int
    step_s: float
    data_s: float
    memory_mb: float
    device_memory_mb: float


@dataclass(frozen=True)
class HookFacts:
    """`path` is where the config names the hook."""

    path: str | None = None
    interval: int | None = None
    by_epoch: bool = False


@dataclass(frozen=True)
class Facts:
    """How the run was set up. `hooks` are by class name, and `checkpoint_hook` is one of those."""

    cores: int = 1
    local_ranks: int = 1
    threads: int = 1
    workers: int = 0
    persistent: bool = False
    loader_in_config: bool = False
    iterable: bool = False
    dataset: str = ''
    by_epoch: bool = True
    max_iters: int = 0
    max_epochs: int | None = None
    val_interval: int | None = None
    accumulation: int = 1
    sharded: bool = False
    gc_freeze: bool = False
    hooks: dict[str, HookFacts] = field(default_factory=dict)
    checkpoint_hook: str = 'CheckpointHook'


@dataclass(frozen=True)
class Usage:
    """Processor time since the first step. `queued_s` was spent waiting for a free core."""

    wall_s: float = 0.0
    process_cpu_s: float = 0.0
    thread_cpu_s: float = 0.0
    queued_s: float = 0.0


class Place(NamedTuple):
    """A transform, dataset or collate function, and the helper that it called, or ''."""

    function: str
    helper: str
    seconds: float


@dataclass(frozen=True)
class BatchCosts:
    """Sums over the `batches` that were timed, and over the `traced` ones that give `places`."""

    batches: int = 0
    wall_s: float = 0.0
    cpu_s: float = 0.0
    queued_s: float = 0.0
    traced: int = 0
    traced_s: float = 0.0
    places: list[Place] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class RankTimeline:
    format: int = FORMAT
    rank: int
    world_size: int = 1
    state: str
    host: str = ''
    pid: int = 0
    saved_at: float = 0.0
    device: str = 'cpu'
    clock: str = 'host'
    first_iter: int = 0
    steps: int  # less those that a profiler slowed
    profiled_steps: int = 0
    profiled_s: float = 0.0
    totals: Totals  # since the Runner was made, on the host's clock
    train: Totals  # since `before_train`, on `clock`, less profiled steps
    steady: Totals  # the same, less the first step
    one_off: Totals = field(default_factory=dict)  # what hooks spent in `after_train`
    garbage_by_line: Totals = field(default_factory=dict)  # by the phase that set it off
    longest_collection_s: float = 0.0
    usage: Usage = Usage()
    validations: int = 0
    saves: int = 0
    writer_cpu_s: float = 0.0
    passes: int | None = None  # over the training data
    first_steps_s: float | None = None  # of the passes that started workers again
    facts: Facts
    data: BatchCosts | None = None
    layers: dict[str, float] = field(default_factory=dict)  # each one's own seconds in a step
    unseen: list[str] = field(default_factory=list)  # what could not be measured
    series: list[Sample]
