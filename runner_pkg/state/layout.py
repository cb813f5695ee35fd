"""What a checkpoint holds. The records are dicts, since hooks edit them and torch.save stores them.

A key that `total=False` allows may be absent: a save can leave it out, and so can a migration.
"""

from typing import Any, TypedDict

import torch

from runner_pkg.data.loader_state import LoaderState
from runner_pkg.data.skips import SkipsState
from runner_pkg.logs.history import HistoryState
from runner_pkg.snapshot.records import Changes
from runner_pkg.state.wiring import Rewiring

FORMAT = 2
# Whatever a `state_dict()` gave. Only its owner knows what is in it.
State = Any
Tensors = dict[str, torch.Tensor]


class Meta(TypedDict, total=False):
    epoch: int
    iter: int
    cfg: str
    seed: int
    experiment_name: str
    time: str
    mmengine_version: str
    dataset_meta: dict[str, Any]


class SharedState(TypedDict, total=False):
    """What is the same on all ranks."""

    position: dict[str, Any]  # the fields of a Position
    limit: int  # max_epochs or max_iters
    world_size: int
    folders: list[str]
    groups: list[dict[str, Any]]  # the settings of the optimizer's groups
    schedulers: list[State]
    # Those two before training, and so as the config had them.
    groups_as_built: list[dict[str, Any]]
    schedulers_as_built: list[State]
    objects: dict[str, str]  # the settings of the objects in the config
    scheduler_kinds: list[str]
    first_rates: list[float | None] | None
    optimizer_kinds: list[str]
    scalars: dict[str, HistoryState]
    info: dict[str, Any]
    bucket_order: list[int]
    rewiring: Rewiring
    hooks_before_train: list[str]  # the classes of users' hooks that have that stage
    # For each scheduler of torch's, the number of the optimizer that it sets; None if that is gone.
    scheduled_optimizers: list[int | None]
    replaced_layers: dict[str, str]  # the classes that training has put in place, by path
    # Digests of the model's and the optimizers' layout before training, and the latter's now.
    model_as_built: str
    optimizers_as_built: str
    optimizer_groups: list[list[list[str]]] | None  # the names in them; None if they are as built
    machine: dict[str, Any]  # what decides the last bits


class RankState(TypedDict, total=False):
    """What each rank has of its own."""

    rng: dict[str, State]
    hooks: dict[str, State]
    registered: dict[str, State]
    streams: dict[str, LoaderState]
    gradients: Tensors
    loss_gradients: Tensors
    windows: dict[str, tuple[float | None, float | torch.Tensor | None]]  # unit and total
    buffers: Tensors
    loss_buffers: Tensors
    attributes: Changes
    needs_gradient: dict[str, bool]  # where training has changed that
    scalars: dict[str, HistoryState]  # where they are not rank 0's
    info: dict[str, Any]  # the same
    skipped: SkipsState
    too_large: int
    in_eval_mode: list[str] | None  # layers; None if the whole model is


class Sidecar(TypedDict, total=False):
    """The small file beside a checkpoint: what changed after it, with no step in between."""

    id: str
    runner_pkg: dict[str, int]
    shared: SharedState
    ranks: list[RankState]
    finished: bool


class LeftOut(TypedDict):
    """The frozen weights that a file lacks, and where its run had loaded weights from."""

    fingerprints: dict[str, str]
    load_from: str | None


class OurEntry(TypedDict, total=False):
    format: int
    version: str
    id: str
    shared: SharedState
    ranks: list[RankState]
    shards: dict[str, int]  # the checksum of each file of a sharded checkpoint
    saved_inside: str  # the stage, if it is one in which the state is not whole
    left_out: LeftOut
    sidecar: Sidecar  # added when the checkpoint is read


class Checkpoint(TypedDict, total=False):
    """All but the last three are as in mmengine."""

    meta: Meta
    state_dict: dict[str, State]
    optimizer: State
    param_schedulers: list[State] | dict[str, list[State]]
    message_hub: dict[str, dict[str, Any]]
    loss_state_dict: dict[str, State]
    sharded_gradients: Tensors  # of an accumulation that is under way
    runner_pkg: OurEntry
