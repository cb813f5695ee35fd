"""What a loop may ask of the runner. mmengine's loops take a `runner`, so ours do too."""

from collections.abc import Sequence
from typing import Any, Protocol

from mmengine.hooks import Hook

from runner_pkg.loops.steps import Step
from runner_pkg.timeline.recorder import Timeline


class StopRequests(Protocol):
    """The part of engine/stopping.py's `Stopper` that lets a stop cut an evaluation short."""

    @property
    def is_wanted(self) -> bool: ...

    def agree(self) -> None: ...


class LoopHost(Protocol):
    seed: int
    step: Step
    timeline: Timeline

    @property
    def stopper(self) -> StopRequests: ...

    @property
    def hooks(self) -> Sequence[Hook]: ...

    @property
    def val_loop(self) -> object: ...

    @property
    def in_hook(self) -> bool: ...

    def call_hook(self, fn_name: str, **kwargs: Any) -> None: ...

    def keep_alive(self) -> None: ...
