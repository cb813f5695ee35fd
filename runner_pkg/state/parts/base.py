"""What a part with state does."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from runner_pkg.distributed import comm
from runner_pkg.errors import ResumeWarning
from runner_pkg.state.layout import Checkpoint, RankState, SharedState, State
from runner_pkg.state.saving import SaveRequest


@runtime_checkable
class Stateful(Protocol):
    """What `Runner.register_state` takes."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State, /) -> object: ...


@dataclass(frozen=True)
class Saved:
    """A checkpoint, with its sidecar applied. `shared` is empty in one of mmengine's, and `ranks`
    also in one with no optimizer, such as a best model's. `changes` has the path, the old and the
    new text of each setting that the config has changed since."""

    path: Path
    content: Checkpoint
    shared: SharedState
    ranks: list[RankState]
    changes: Sequence[tuple[str, str | None, str | None]] = ()

    @property
    def mine(self) -> RankState:
        """A rank that the saved run did not have takes another's."""
        return self.ranks[comm.rank() % len(self.ranks)] if self.ranks else {}

    @property
    def same_ranks(self) -> bool:
        return len(self.ranks) == self.shared.get('world_size') == comm.world_size()


class Part:
    """One entry of `RunState.parts`. It overrides the methods for the places where it has keys."""

    def file_entries(self, request: SaveRequest) -> Checkpoint:
        return {}

    def shared_entries(self) -> SharedState:
        return {}

    def rank_entries(self) -> RankState:
        return {}

    def reset(self) -> None:
        """Before a `restore` into parts that have trained: undo what that would leave as it is."""

    def restore(self, saved: Saved) -> list[ResumeWarning]:
        """Returns the reasons, if any, why the run will differ from one that never stopped."""
        raise NotImplementedError

    def begin(self) -> list[ResumeWarning]:
        """After `before_train`, in a new run too. Returns more such reasons."""
        return []
