"""`timeline/rank<N>.json`: all that the diagnosis knows of one rank. It needs no torch."""

from dataclasses import dataclass, field
from typing import NamedTuple

from runner_pkg.timer import Totals as Totals

FORMAT = 1
# Seconds for each phase, by its name.
LOOP_CODE = 'loop_code'  # the phase of a script's own loop, outside the step and the loader
COMPILING = 'torch.compile'  # among a site's modules, while the compiler itself runs
IMPORTING = 'importlib._bootstrap'  # the same, during an import
FIRST_STEP = 'first_step'  # stands for the phase in the stacks sampled during the first step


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
class RunSetup:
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
    script: bool = False  # there is no config, so advice must be for code
    has_config_file: bool = True  # for which `--cfg-options` can be given
    takes_workers: bool = True  # the loader is a DataLoader
    batch_size: int | None = None
    pinned: bool | None = None
    optimizer_in_config: bool = False
    frozen: list[str] = field(default_factory=list)  # the config's `freeze`
    compile: bool = False  # by the config
    recomputes: bool = False  # by the config's `activation_checkpointing`
    frees_memory: bool = False  # glibc gives it back to the system, as it does by default


@dataclass(frozen=True)
class Usage:
    """Processor time since the first step. `queued_s` was spent waiting for a free core."""

    wall_s: float = 0.0
    process_cpu_s: float = 0.0
    thread_cpu_s: float = 0.0
    queued_s: float = 0.0
    page_faults: float = 0.0
    system_s: float = 0.0  # the part of `process_cpu_s` in the kernel


class Loop(NamedTuple):
    """By its lines. `carried` names a variable that a turn takes from the one before; it is '' if
    there is none, and None if that is not known."""

    first: int
    last: int
    carried: str | None


@dataclass(frozen=True)
class Frame:
    """`own` is the user's code, and not a library's. `loop` has the first and last line of the
    innermost loop around it, and `loops` are all those whose source was read, from the inside out.

    `random` says that its function seems to draw random numbers, and `regrows` that the line joins
    something to a variable's old value.
    """

    function: str
    file: str
    line: int
    code: str
    own: bool
    loop: tuple[int, int] | None = None
    random: bool = False
    loops: tuple[Loop, ...] = ()
    regrows: bool = False
    keeps: str = ''  # a variable that its function takes from its last call
    is_invariant: bool = False  # the line reads nothing that its loop changes


@dataclass(frozen=True)
class Site:
    """`frames` go from the outermost in. `call` is the library call below the last of them, and
    `modules` are those that it went through."""

    frames: list[Frame]
    call: str
    modules: list[str]


@dataclass(frozen=True)
class Stack:
    phase: str
    site: Site
    seconds: float
    samples: int


@dataclass(frozen=True, kw_only=True)
class Call:
    """One line's calls of one torch function, in a step. `repeats` is the most in any one layer.

    On a device the seconds are the device's, and `host_s` is how long the host was in the calls.
    """

    phase: str
    site: Site
    op: str
    is_layer: bool
    calls: int
    repeats: int
    elements: int
    flops: int
    forward_s: float
    backward_s: float
    host_s: float
    wait: str  # 'sync', 'copy' or ''
    slow_path: str = ''  # the argument that keeps it from a fast kernel
    shape: tuple[int, ...] = ()  # of the largest tensor that it was seen to take or give
    is_carried: bool = False  # it needs a result of the turn before
    updates_state: bool = False  # such as running statistics


@dataclass(frozen=True, kw_only=True)
class Inflation:
    """A tensor far larger than its `inputs`, from the line that makes it to where it has `shrunk`.

    `source`, `operations` and `end` have autograd's names, and `calls` those in the code. A copy's
    source is 'Repeat', a lookup's 'Index', and that of a product of weights 'Weights'. The end is
    'Layer' if a layer is given the same rows many times. The seconds are a step's, in all `lines`.
    """

    site: Site
    inputs: list[tuple[int, ...]]
    shape: tuple[int, ...]
    shrunk: tuple[int, ...]
    source: str
    operations: list[str]
    calls: list[str]
    end: str
    ends: list[str]  # all that read it
    source_s: float  # of making it alone
    lines: list[tuple[str, int]]
    forward_s: float
    backward_s: float


class Growth(NamedTuple):
    """A join that takes its own last result. It `is_read` if other calls take each result too."""

    site: Site
    first: tuple[int, ...]
    last: tuple[int, ...]
    joins: int
    is_read: bool
    forward_s: float
    backward_s: float


class Table(NamedTuple):
    """An embedding with a dense gradient."""

    name: str
    rows: int
    width: int
    looked_up: int
    backward_s: float


class Padding(NamedTuple):
    """Means over batches of tokens: the width, and the longest and the mean sequence in it."""

    width: float
    longest: float
    mean: float


class Scores(NamedTuple):
    """What a loss over many classes was given. `ignored` is the share of labels that it passes
    over, and `seconds` what making the scores and the loss takes of a step, with backward."""

    site: Site
    classes: int
    ignored: float
    seconds: float


@dataclass(frozen=True, kw_only=True)
class StepFacts:
    """Of one step, as the `watched` ones were. `busy_s` is the time for which the device worked.

    `untrained` parameters are in no optimizer. `needless_s` goes to their gradients, and to those
    of an optimizer that does not step after that backward; most of it at `needless_at`.
    """

    watched: int
    batch_size: int = 0
    flops: int = 0
    forward_s: float
    backward_s: float
    busy_s: float = 0.0
    calls: list[Call] = field(default_factory=list)
    by_dtype: Totals = field(default_factory=dict)
    first_float64: Site | None = None
    anomaly: bool = False
    anomaly_line: Frame | None = None
    untrained: list[str] = field(default_factory=list)
    trained: list[str] = field(default_factory=list)
    needless_s: float = 0.0
    needless_at: Site | None = None
    table: Table | None = None
    padding: Padding | None = None
    scores: Scores | None = None
    inflations: list[Inflation] = field(default_factory=list)
    growths: list[Growth] = field(default_factory=list)
    recurrences: list[tuple[str, int]] = field(default_factory=list)  # a loop's file and first line


class OptimizerFacts(NamedTuple):
    name: str
    parameters: int
    tensors: int
    can_fuse: bool
    float64: bool


class Recompiled(NamedTuple):
    function: Frame
    times: int
    reason: str


class DeviceFacts(NamedTuple):
    """`tf32` is None if the device has none."""

    free_mb: float | None
    peak_mb: float | None
    tf32: bool | None


class Holder(NamedTuple):
    """`kind` is 'items', 'graphs' for tensors with their graphs, 'graph' or 'tensor'."""

    name: str
    kind: str
    items: int
    size_mb: float


@dataclass(frozen=True)
class ProbeResults:
    """What the probes saw. `classes` are those of the busiest layers."""

    stacks: list[Stack] = field(default_factory=list)
    step: StepFacts | None = None
    classes: dict[str, str] = field(default_factory=dict)
    optimizer: OptimizerFacts | None = None
    recompiled: list[Recompiled] = field(default_factory=list)
    device: DeviceFacts | None = None
    holders: list[Holder] = field(default_factory=list)
    copied_by_workers: Holder | None = None
    validation_padding: Padding | None = None
    validation_restarts_workers: bool = False


class Place(NamedTuple):
    """In files with no stacks: a transform, dataset or collate function, and its helper or ''."""

    function: str
    helper: str
    seconds: float


@dataclass(frozen=True)
class BatchCosts:
    """Sums over the `batches` that were timed, with the `stacks` of those that workers made.

    `worker_memory` is a worker's private MB by its count of batches. `sizes` are the numbers in
    each of the first batches. Older files have `places`, from `traced` batches.
    """

    batches: int = 0
    wall_s: float = 0.0
    cpu_s: float = 0.0
    queued_s: float = 0.0
    page_faults: int = 0
    traced: int = 0
    traced_s: float = 0.0
    places: list[Place] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    worker_memory: list[tuple[int, float]] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)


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
    facts: RunSetup
    data: BatchCosts | None = None
    layers: dict[str, float] = field(default_factory=dict)  # each one's own seconds in a step
    inside: ProbeResults = ProbeResults()
    unseen: list[str] = field(default_factory=list)  # what could not be measured
    series: list[Sample]
