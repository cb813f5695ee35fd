"""What one run is asked to do, and what it reports. It needs no torch."""

from dataclasses import dataclass, field
from pathlib import Path

OBSERVED, GAPS, OUTPUT = 'observed.json', 'gaps.jsonl', 'output'
# Where a run of our own, under `runner-pkg train`, is to write instead of its `work_dir`.
SANDBOX_VARIABLE = 'RUNNER_PKG_SANDBOX'
FLOAT32_EPSILON = 2.0**-23


@dataclass(frozen=True)
class Plan:
    """A run that neither `records` nor `follows` is only timed.

    It ends after `steps`, or with none after about `seconds`. `jitter` is by how much of their
    size it moves the weights that it takes over. `options` are settings for a script to try.
    """

    folder: str
    steps: int | None = None
    seconds: float | None = None
    records: bool = False
    follows: str | None = None  # the folder of a run that recorded
    jitter: float = 0.0
    without_autocast: bool = False
    diagnoses: bool = False
    options: dict[str, int | bool] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)  # where those options apply

    @property
    def compares(self) -> bool:
        return self.records or self.follows is not None

    def path(self, name: str) -> Path:
        return Path(self.folder, name)


@dataclass
class Observed:
    """A step is an update. `began_s` has the clock's reading at each."""

    steps: int = 0
    began_s: list[float] = field(default_factory=list)
    was_stopped: bool = False
    passes: int = 0  # over the training loader
    precision: str = 'float32'  # the coarsest in its graph
    epsilon: float = FLOAT32_EPSILON
    mismatch: str = ''  # why it could not follow
    other_weights: list[str] = field(default_factory=list)  # those that began with other values
    samples_per_step: int = 1
    places: dict[str, str] = field(default_factory=dict)  # where its loader and optimizer are made

    @property
    def step_s(self) -> float | None:
        """Less the first steps, in which memory is got and kernels are chosen."""
        moments = self.began_s[min(2, len(self.began_s) // 4 + (len(self.began_s) > 2)) :]
        return (moments[-1] - moments[0]) / (len(moments) - 1) if moments[1:] else None


@dataclass(frozen=True)
class Gap:
    """Between a value and the recorded one. `error` and `size` are norms: of the difference, and
    of the recorded value or its change. `floor` is the last bit of the weight or of all gradients.

    `what` is 'batch', 'input' (of the model), 'loss', 'gradient', 'update', 'buffer' or 'random'.
    Where no difference can be taken, `error` is None and `note` says why.
    """

    step: int
    what: str
    name: str
    error: float | None
    size: float = 0.0
    floor: float = 0.0
    note: str = ''
