"""A loader's place in a checkpoint."""

from typing import Any, TypedDict

from runner_pkg.data.fingerprints import Fingerprint
from runner_pkg.data.loader_objects import ObjectsState
from runner_pkg.snapshot.records import Changes


class EpochStartState(TypedDict, total=False):
    """How things stood when a pass began, from which a loader draws its order."""

    rng: dict[str, Any]
    order: Changes
    seed_drawn: bool
    # Of a loader that is read again:
    content: Changes
    seeded_from: dict[str, int]  # see shared_rng.py
    first: Fingerprint


class SeekPoint(TypedDict):
    """A loader's own `state` after `batch` batches of a pass, and the batches that came next."""

    epoch: int
    batch: int
    state: Any
    rng: dict[str, Any]
    following: list[Fingerprint]


class StreamState(TypedDict):
    """Of a loader that is read again. `starts` has its first pass and its last two."""

    starts: dict[int, EpochStartState]
    seek_point: SeekPoint | None
    recent: tuple[int, int, Fingerprint] | None  # the pass, the batch's number, and the batch
    spans_passes: bool  # a pass goes on from what the one before has left, which no file holds
    shares_rng: bool  # as in a run that an older release began


class FirstBatch(TypedDict):
    """How to load the run's first batch again, and what it was."""

    indices: Any
    epoch: int
    rng: dict[str, Any] | None  # None in a worker, which is seeded for each batch
    content: Changes
    fingerprint: Fingerprint


class DataIdentity(TypedDict, total=False):
    """By which a resume notices other data."""

    subset: tuple[int, int]  # the size and a checksum of a Subset's indices
    classes: list[int]  # a checksum of each name
    rows: list[int]  # checksums of the first samples that were read
    first_batch: FirstBatch


class LoaderState(TypedDict, total=False):
    """`samples` are those of all ranks, in the unfinished pass."""

    seed: int
    sampler_seed: int | None
    passes: int
    batch: int
    stand_ins: int  # of those, the ones that this rank repeated after its own had ended
    samples: int
    samples_per_step: int
    dataset_size: int | None
    in_workers: bool
    seed_drawn: bool
    last_indices: int | None  # a checksum of those of the last batch
    opening: EpochStartState | None
    objects: ObjectsState
    before_hooks: tuple[dict[str, Any], Changes]  # generators and the dataset, as the epoch began
    kept: Any  # the state of a loader or dataset that keeps its own place
    stream: StreamState
    identity: DataIdentity
    replaced: bool  # whether a hook has put this loader in the place of the config's
