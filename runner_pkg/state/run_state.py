"""All the state of a run, as one list. A save and a resume both go through it."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mmengine.hooks import Hook

from runner_pkg.data.stream import Stream
from runner_pkg.devices import rng
from runner_pkg.errors import RunError
from runner_pkg.logs.message_hub import RunHub
from runner_pkg.logs.run_folder import RunFolder
from runner_pkg.models.learner import Learner
from runner_pkg.state.layout import Checkpoint, RankState, SharedState
from runner_pkg.state.parts.base import Part, Saved
from runner_pkg.state.parts.buffers import RankBuffers
from runner_pkg.state.parts.objects import HookStates, Registered
from runner_pkg.state.parts.progress import Generators, Log, Streams
from runner_pkg.state.parts.schedule import Schedule
from runner_pkg.state.parts.tensors import (
    Gradients,
    LossWeights,
    ModelWeights,
    Optimizers,
)
from runner_pkg.state.plain import Flattener, revive
from runner_pkg.state.saving import SaveRequest


class RunState:
    def __init__(
        self,
        learner: Learner,
        hooks: list[Hook],
        streams: Callable[[], dict[str, Stream]],
        hub: RunHub,
        folder: RunFolder,
        logger: logging.Logger,
    ) -> None:
        self.learner, self.hooks = learner, hooks
        self.schedule = Schedule(learner)
        self.generators = Generators(learner.device)
        self.registered = Registered()
        self._hooks = HookStates(hooks)
        self.buffers = RankBuffers(learner)
        # In the order in which they are restored.
        self.parts: list[Part] = [
            ModelWeights(learner),
            Optimizers(learner, logger),
            LossWeights(learner),
            self.generators,
            self.schedule,
            Log(hub, folder),
            Streams(streams),
            self._hooks,
            self.registered,
            self.buffers,
            Gradients(learner),
        ]

    def file_entries(self, request: SaveRequest) -> Checkpoint:
        entries: Checkpoint = {}
        for part in self.parts:
            entries.update(part.file_entries(request))
        return entries

    def shared_entries(self) -> SharedState:
        entries: SharedState = {}
        for part in self.parts:
            entries.update(part.shared_entries())
        return entries

    def rank_entries(self) -> RankState:
        """Less the buffers, whose entries depend on where they are stored."""
        entries: RankState = {}
        for part in self.parts:
            entries.update(part.rank_entries())
        return entries

    def restore(self, saved: Saved) -> list[str]:
        """Returns the reasons, if any, why the run will differ from one that never stopped."""
        return [reason for part in self.parts for reason in part.restore(saved)]

    def _of_objects(self) -> RankState:
        return {**self._hooks.rank_entries(), **self.registered.rank_entries()}

    def refuse_what_cannot_be_saved(self) -> None:
        flatten, states = Flattener(), self._of_objects()
        flatten({**states['hooks'], **states['registered']})
        if flatten.dropped:
            raise RunError(
                f'state_dict() must give tensors and plain values, not {flatten.dropped[0]}.'
            )

    def bookmark(self) -> Callable[[], None]:
        """A function that puts back the generators, the rates, and the state of hooks and of
        registered objects, as they are now."""
        generators = rng.capture(self.learner.device)
        # The copy is on the host, where it takes none of the device's memory.
        plain = Flattener()(self._of_objects())
        groups = copy.deepcopy(self.schedule.group_settings())

        def go_back() -> None:
            states = revive(plain)
            rng.restore(generators, self.learner.device)
            self._hooks.load(states['hooks'])
            self.registered.load(states['registered'])
            self.schedule.set_group_settings(groups)

        return go_back

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Around a stage that ran before the checkpoint, and runs again for what it sets up."""
        go_back = self.bookmark()
        yield
        go_back()
