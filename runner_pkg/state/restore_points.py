"""The earlier states of a run, and going back to one in the middle of it."""

import math
import sys
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from runner_pkg.distributed import comm
from runner_pkg.distributed.fsdp import is_sharded
from runner_pkg.errors import CheckpointError, RunError
from runner_pkg.files import PRIVATE_DIR
from runner_pkg.loops.side_pass import is_lazy
from runner_pkg.snapshot.snapshot import Snapshot
from runner_pkg.state import replaced, store
from runner_pkg.state.catalog import POINTER, Catalog, Found, point_to
from runner_pkg.state.checkpointer import Checkpointer
from runner_pkg.state.layout import Checkpoint
from runner_pkg.state.loading import CheckpointLoader
from runner_pkg.state.locating import locate
from runner_pkg.state.plain import Flattener

MOST_IN_MEMORY_BYTES = 1 << 29


@dataclass(frozen=True)
class _Point:
    """The state after `step`, in a file; or with no `source`, in memory."""

    step: int
    source: str | None = None


class RestorePoints:
    """The run's checkpoints on this disk, and the snapshots that hooks take here.

    Every rank must make each call, between steps, unless it says otherwise.
    """

    def __init__(self, checkpointer: Checkpointer, loader: CheckpointLoader) -> None:
        self.catalog: Catalog | None = None  # in place of the run's own checkpoints
        self.rewinds = 0
        self.rewound_to = 0  # the step that the last rewind was asked for
        self._checkpointer, self._loader, self._state = checkpointer, loader, checkpointer.state
        self._path = checkpointer.context.folder.work_dir / PRIVATE_DIR / 'restore_point.pth'
        self._has_written = self._has_abandoned = False
        self._in_memory: tuple[int, Checkpoint, Snapshot] | None = None

    def snapshot(self) -> bool:
        """Keep the state in a file, in place of the last. False if there are no weights yet."""
        self._require_stage('snapshot', 'between_steps', 'before_steps')
        if is_lazy(self._state.train_module.module):
            return False
        self._checkpointer.prepare_to_go_back()
        self._checkpointer.save_restore_point(str(self._path))
        self._has_written = True
        if comm.rank() == 0:
            oldest = min(self._checkpointer.loops.iter, self._oldest_checkpoint())
            replaced.remove(self._catalog().folders, before=oldest)
        return True

    def _oldest_checkpoint(self) -> float:
        catalog, steps = self._catalog(), [math.inf]
        for family in catalog.families():
            with suppress(CheckpointError):  # the writer may just have removed it
                steps.append(catalog.open(family[-1], peek=True).progress[0])
        return min(steps)

    def snapshot_in_memory(self) -> None:
        """It does nothing for a model that is large, sharded or lazy."""
        self._require_stage('snapshot_in_memory', 'between_steps', 'before_steps')
        train_module, checkpointer = self._state.train_module, self._checkpointer
        if is_sharded(train_module.model) or is_lazy(train_module.module):
            return
        tensors: list[torch.Tensor] = [
            *train_module.module.parameters(),
            *train_module.module.buffers(),
        ]
        if (
            sum(tensor.numel() * tensor.element_size() for tensor in tensors)
            <= MOST_IN_MEMORY_BYTES
        ):
            snapshot = self._state.snapshot_for_going_back(with_arrays=True)
            self._in_memory = checkpointer.loops.iter, checkpointer.copy_in_memory(), snapshot

    def free_memory(self) -> None:
        """Drop the snapshot in memory. A rank may call this alone."""
        self._in_memory = None

    def close(self, *, is_finished: bool = False) -> None:
        """The snapshot in a file stays for a resume, until training `is_finished`.

        A rank may call this alone.
        """
        self._in_memory = self._checkpointer.snapshots = self._checkpointer.first_snapshot = None
        if is_finished and comm.rank() == 0:
            with suppress(OSError):
                store.remove(self._path)
        self._has_written &= not is_finished

    def _snapshot_step(self) -> int | None:
        """Of the file, if this run wrote it, or the run that it has resumed did before that."""
        with suppress(CheckpointError):
            found = self._catalog().open(self._path, peek=True)
            step, writer = found.progress[0], found.content['runner_pkg']['shared']['folders'][-1]
            resumed, folder = self._checkpointer.resumed, self._checkpointer.context.folder
            if self._has_written or (
                resumed and step <= resumed.step and writer in folder.continues
            ):
                return step
        return None

    def newest(self, step: int) -> int | None:
        """The step after which the newest state was kept, of those no later than `step`."""
        point = self._newest(step)
        return point.step if point else None

    def rewind(self, step: int) -> None:
        """Go back to the newest state that is no later than `step`, and call `after_going_back`."""
        self._require_stage(
            'rewind',
            'on_bad_step',
            'after_failure',
            advice=" To get there, call runner.stopper.fail(step, 'why').",
        )
        context, point = self._checkpointer.context, self._newest(step)
        if point is None:
            raise RunError(f'No checkpoint or snapshot is of step {step} or an earlier one.')
        context.timeline.switch(context.timeline.checkpoint)
        is_for_good = not self._checkpointer.is_paused  # and not for a replay
        if is_for_good:  # first, so that a kill from here on leads to no later state
            self.abandon_files(after=(point.step, sys.maxsize))
        if point.source is None:
            assert self._in_memory is not None
            _, content, snapshot = self._in_memory
            snapshot.restore()
            self._loader.go_back(Found(self._path, Flattener()(content)), tell_hooks=False)
        else:
            found = locate(self._catalog(), point.source, lambda message: None)
            assert found is not None
            of_file = (self._checkpointer.snapshots or {}).get(found.content['runner_pkg']['id'])
            first = self._checkpointer.first_snapshot or (self._in_memory and self._in_memory[2])
            for kept in filter(None, (first, of_file)):
                kept.restore()
            self._loader.go_back(found, tell_hooks=True)
        self.rewinds, self.rewound_to = self.rewinds + 1, step
        self._checkpointer.stopper.go_back(self._checkpointer.loops.iter)
        context.timeline.switch(context.timeline.other)
        if is_for_good:
            self._undo_the_validation_here()
        context.call_hook('after_going_back')
        has_none_left = self._has_abandoned and not self._checkpointer.catalog().families()
        if is_for_good and comm.broadcast(has_none_left):
            self._checkpointer.save_here()

    def _undo_the_validation_here(self) -> None:
        """The files of a validation at the very step that the run has gone back to."""
        loops = self._checkpointer.loops
        here = loops.position(None)
        validates_again = here.val_due or (loops.by_epoch and here.batch > 0)
        if comm.rank() == 0 and validates_again:
            replaced.bring_back(self._catalog().folders, since=here.iter)
        self.abandon_files(after=(here.iter, here.epoch))

    def abandon_files(self, *, after: tuple[int, int]) -> None:
        """Set aside the files further on than that step and epoch, so that no resume takes one."""
        checkpointer, context = self._checkpointer, self._checkpointer.context
        checkpointer.saver.wait()
        catalog, moved = checkpointer.catalog(), []
        if comm.rank() == 0:
            name = f'abandoned_{context.folder.timestamp}_{self.rewinds}'
            replaced.bring_back(catalog.folders, since=after[0] + 1)
            moved = catalog.set_aside(name, after=after)
            if (self._snapshot_step() or 0) > after[0]:
                store.remove(self._path)
        if moved:
            (context.folder.work_dir / POINTER).unlink(missing_ok=True)
            newest = catalog.newest(lambda message: None, peek=True)
            if newest or self._snapshot_step() is not None:
                point_to(context.folder.work_dir, newest.source if newest else str(self._path))
            context.logger.info(f'Files from after step {after[0]} are now in {moved[0].parent}.')
        self._has_abandoned |= comm.broadcast(bool(moved))

    def _require_stage(self, method: str, *stages: str, advice: str = '') -> None:
        """In any other, a step or a pass over the data is under way."""
        if (stage := self._checkpointer.stage) not in (None, *stages):
            raise RunError(
                f"restore_points.{method}() was called in a hook's {stage}. Call it in "
                f'{stages[0]}.{advice}'
            )

    def _catalog(self) -> Catalog:
        return self.catalog or replace(self._checkpointer.catalog(), remotes=())

    def _newest(self, step: int) -> _Point | None:
        self._checkpointer.saver.writer.wait()
        points = comm.broadcast(self._files_up_to(step) if comm.rank() == 0 else [])
        all_have_one = all(comm.all_gather(self._in_memory is not None))
        if all_have_one and self._in_memory and self._in_memory[0] <= step:
            points.append(_Point(self._in_memory[0]))
        return max(points, key=lambda point: point.step, default=None)

    def _lacks_what_has_thawed(self, found: Found) -> bool:
        left_out = found.content.get('runner_pkg', {}).get('left_out')
        named = self._state.train_module.module.named_parameters() if left_out else ()
        return any(left_out and p.requires_grad and n in left_out['fingerprints'] for n, p in named)

    def _files_up_to(self, step: int) -> list[_Point]:
        catalog = self._catalog()
        families = catalog.families()
        # First, so that it wins a tie: it comes with a snapshot of attributes.
        if self._snapshot_step() is not None:
            families.insert(0, [self._path])
        points = []
        for family in families:
            for place in family:
                with suppress(CheckpointError):
                    found = catalog.open(place, peek=True)
                    ours = found.content.get('runner_pkg', {})
                    is_whole = len(ours.get('ranks', ())) == comm.world_size()
                    is_whole &= not self._lacks_what_has_thawed(found)
                    if is_whole and 'saved_inside' not in ours and found.progress[0] <= step:
                        points.append(_Point(found.progress[0], found.source))
                        break
        return points
