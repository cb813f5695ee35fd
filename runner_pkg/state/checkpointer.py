"""When a save happens and what goes into it. state/saving.py then takes it to the disk."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import cast

import mmengine
import torch

from runner_pkg import __version__
from runner_pkg.compat.optim import changes_to, count_from
from runner_pkg.distributed import comm
from runner_pkg.distributed.fsdp import is_sharded
from runner_pkg.errors import NonFiniteError, ResumeWarning
from runner_pkg.loops.built import Loops
from runner_pkg.loops.dispatch import Dispatcher
from runner_pkg.loops.stopping import Stopper
from runner_pkg.loops.train import Position
from runner_pkg.snapshot.arrays import digests_of, has_readable_bytes
from runner_pkg.snapshot.snapshot import Snapshot
from runner_pkg.state import replaced
from runner_pkg.state.catalog import Catalog
from runner_pkg.state.clients import Arguments
from runner_pkg.state.context import RunContext
from runner_pkg.state.first_step import FirstStep
from runner_pkg.state.frozen import FrozenWeights
from runner_pkg.state.interruptions import Interruptions
from runner_pkg.state.layout import FORMAT, Checkpoint, Meta, RankState, SharedState, Sidecar
from runner_pkg.state.plain import Flattener, without_arrays
from runner_pkg.state.policy import CheckpointPolicy, catalog_of, policies_of
from runner_pkg.state.rolling import Rolling
from runner_pkg.state.run_state import RunState
from runner_pkg.state.saving import Saver, SaveRequest
from runner_pkg.state.undoing import (
    has_hooks_on_validation,
    hook_layers_again,
)

# When the hooks of one of these stages have run, the state is whole and can be saved.
BOUNDARIES = frozenset(
    ('before_train', 'after_train_iter', 'after_train_epoch', 'after_train', 'after_run')
    + ('before_steps', 'between_steps', 'on_tick')
    + ('after_val_epoch', 'after_val', 'after_test_epoch', 'after_test')
)

# In these, a step or a validation is half done.
_UNDER_WAY = ('before_train_iter', 'before_val_iter', 'after_val_iter')


@dataclass
class Latest:
    """The checkpoint that a resume would start from, and the position that it stands for.

    `versions` tell whether the parameters have changed since the save.
    """

    path: str
    id: str
    position: Position
    versions: list[object]
    sidecar: Sidecar
    backend_args: Arguments = None


@dataclass(frozen=True)
class Resumed:
    """Of the checkpoint `id` at `path`, which the run folder `writer` wrote after `step`."""

    path: Path
    source: str  # its URL, if `path` is a copy
    id: str
    writer: str
    step: int
    config_changed: bool


class Checkpointer:
    """Makes the saves that hooks and stops ask for, and keeps the sidecar beside the latest one.

    state/loading.py sets `resumed`, if this call of `train()` goes on from a checkpoint.
    """

    def __init__(
        self,
        context: RunContext,
        state: RunState,
        loops: Loops,
        dispatcher: Dispatcher,
        stopper: Stopper,
    ) -> None:
        self.requests: list[SaveRequest] = []
        self.latest: Latest | None = None
        self.resumed: Resumed | None = None
        # Why the run will differ from one that never stopped, for a hook to take and report.
        self.resume_warnings: list[ResumeWarning] = []
        self.has_deferred = False
        self.first_step, self.interruptions = FirstStep(self), Interruptions(self)
        self.rolling = Rolling(context.hub, lambda: context.timeline.clock())
        self.frozen = FrozenWeights(saved=context.settings.get('save_frozen', True))
        self.saver = Saver(
            context.folder.work_dir, context.timeline, context.logger.warning, self._refuse
        )
        self.context, self.state, self.loops, self.stopper = context, state, loops, stopper
        self._dispatcher, dispatcher.follow_up = dispatcher, state.attributes.follow_up
        # For going back to one of the last two files, by its id. None unless the run may go back.
        self.snapshots: dict[str, Snapshot] | None = None
        self.first_snapshot: Snapshot | None = None  # with the arrays that later files lack
        self._knows_initial_state = self._has_reserved_memory = False
        self._is_training = self.is_paused = False
        self._saved_at = -1  # the step of the last save that is more than a best model

    @property
    def stage(self) -> str | None:
        """The stage whose hooks are running."""
        return self._dispatcher.stage

    @property
    def has_unsaved_steps(self) -> bool:
        saved_at = max(0, self._saved_at, self.latest.position.iter if self.latest else 0)
        return self.loops.iter > saved_at

    def policies(self) -> list[CheckpointPolicy]:
        return policies_of(self._dispatcher.hooks, self.context.folder.work_dir)

    def catalog(self) -> Catalog:
        trust = bool(self.context.settings.get('trust_checkpoint'))
        return catalog_of(self.policies(), self.context.folder.work_dir, trust=trust)

    def note_initial_state(self) -> None:
        """Before the first step, save or restore. Later calls do nothing."""
        if not self._knows_initial_state:
            self._knows_initial_state = True
            self.state.note_as_built()

    # The course of one call of `train()`

    def finish_load(self) -> None:
        """After `before_train`: set the attributes and generators that its hooks might undo."""
        self.resume_warnings += self.state.begin()
        if self.latest and self.state.model.loads_again:  # the weights are the file's once more
            self.latest.versions = self.versions()
        with self.paused(), self.context.timeline.during(self.context.timeline.startup):
            hook_layers_again(self.state, self.loops, self._dispatcher)
        self.has_deferred = self.first_step.is_due = self._is_training = True
        self.rolling.restart_clock()
        if self._dispatcher.is_used('on_bad_step'):
            self.prepare_to_go_back()

    def prepare_to_go_back(self) -> None:
        if self.snapshots is None:
            self.snapshots, self.state.attributes.tracker.keeps_all = {}, True
            self.first_snapshot = self.state.snapshot_for_going_back(with_arrays=True)

    def load_deferred(self, *, optimizers: bool = True) -> None:
        """Restore the layers and optimizers that training had changed, unless hooks have."""
        self.resume_warnings += self.state.load_deferred(optimizers=optimizers)
        if optimizers:
            self.has_deferred = False

    def count_updates_from_here(self) -> None:
        for wrapper in self.state.train_module.wrappers:
            count_from(wrapper, self.loops.iter, self.loops.max_iters)

    def save_if_overdue(self) -> None:
        """Between steps, once the ranks have met."""
        if self.rolling.is_agreed and self.loops.iter != self._saved_at:
            self.save(self.rolling.request(self.policies()[0], self.loops.iter), None)
        self.rolling.is_agreed = False

    def on_sync(self) -> None:
        if self._is_training and self.policies():
            self.rolling.is_agreed = comm.any_rank([self.rolling.is_due])[0]

    def save_at_the_end(self) -> None:
        """So that hooks find every file whole in `after_train`."""
        self.stopper.close()
        self.load_deferred()
        self.refuse_if_failed(together=True)
        if not self.stopper.halted:
            if self.loops.by_epoch:
                self.update_sidecar()
            self._save_last()
        self.finish_saves()
        self.refuse_if_failed(together=True)  # the writer may have found a NaN
        if comm.rank() == 0 and not self.stopper.halted:
            replaced.remove(self.catalog().folders)
        self._is_training = False

    def finish_training(self) -> None:
        """After `after_run`. A resume of a run that was not stopped then has nothing to do."""
        self.finish_saves()
        if not self.stopper.halted and self.latest and self.latest.position.iter == self.loops.iter:
            self._write_sidecar(self.latest, {'finished': True})
            self.finish_saves()

    def wait_after_failure(self) -> None:
        self._is_training = False
        try:
            self.saver.wait()
        except RuntimeError as also:  # the device's own error, too
            self.context.logger.error(str(also))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Nothing is written for a while."""
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def on_tick(self) -> None:
        """A few times a second."""
        self.saver.check()
        self.context.logbook.hand_over(wait=False)
        if self.rolling.is_due and not self.is_paused and self.policies():
            self.stopper.request_sync()
        # A step has made the optimizer's state by now.
        if not (self._has_reserved_memory or self.is_paused or self.has_deferred):
            self._has_reserved_memory = True
            self._reserve_memory()

    def _reserve_memory(self) -> None:
        """For the first background save."""
        train_module = self.state.train_module
        wanted = any(policy.background for policy in self.policies())
        if wanted and comm.rank() == 0 and not is_sharded(train_module.model):
            skipped = self.frozen.fingerprints
            values = [
                v for key, v in train_module.module.state_dict().items() if key not in skipped
            ]
            for wrapper in train_module.wrappers:
                for state in wrapper.optimizer.state.values():
                    values += state.values() if isinstance(state, dict) else ()
            self.saver.reserve([each for each in values if type(each) is torch.Tensor])

    # Saving

    def request(self, request: SaveRequest) -> None:
        self.requests.append(request)
        if self._dispatcher.stage is None:
            self.save_requested(None)

    def save_requested(self, after_stage: str | None) -> None:
        """Make the saves that hooks have asked for, if the state is whole after this stage."""
        if after_stage is not None and after_stage not in BOUNDARIES:
            return
        # After an evaluation inside a hook, a file of weights alone, such as its best model, is
        # saved as it was evaluated. One that can be resumed from waits for that hook's stage.
        outer = self._dispatcher.stage
        due: list[SaveRequest] = []
        later: list[SaveRequest] = []
        for request in self.requests:
            resumable = request.latest or request.optimizer
            (later if outer and resumable else due).append(request)
        self.requests = later
        for request in due:
            self.save(request, outer or after_stage)

    def save(self, request: SaveRequest, stage: str | None, *, together: bool = True) -> None:
        """`together` says that every rank makes this call, so that each can add its own state."""
        timeline = self.context.timeline
        if self.is_paused or (not together and self._has_failed_alone()):
            return
        with timeline.during(timeline.checkpoint):
            timeline.saves += 1
            self.note_initial_state()
            self.load_deferred(optimizers=request.optimizer)
            request = self._sparing_what_others_keep(request)
            if request.remove and not (request.latest or request.optimizer) and self._may_go_back:
                request = replace(request, keep_removed_in=replaced.folder_for(self.loops.iter))
            if request.optimizer:
                request = self.rolling.replaced_by(request, self.policies())
            position, identity = self._write(request, stage, together)
            if request.latest:
                self.latest = Latest(
                    request.path, identity, position, self.versions(), {}, request.backend_args
                )
            if request.latest or request.optimizer:
                self._saved_at = position.iter
            if not request.background:
                self.saver.wait()

    @property
    def _may_go_back(self) -> bool:
        is_asked_for = self.snapshots is not None or self._dispatcher.is_used('on_bad_step')
        return self._is_training and is_asked_for

    def _has_failed_alone(self) -> bool:
        """Whether this rank has a NaN that the others have not heard of. Its save is then dropped
        with no error, since all ranks must raise together, between steps."""
        self.context.hub.read_all()
        return self._is_training and comm.world_size() > 1 and self.stopper.failure is not None

    def _refuse(self, step: int, message: str) -> None:
        """In the writer's thread. While they train, all ranks must raise together."""
        if not self._is_training:
            raise NonFiniteError(message, step)
        self.stopper.fail(step, message, NonFiniteError)

    def _write(
        self, request: SaveRequest, stage: str | None, together: bool
    ) -> tuple[Position, str]:
        self.saver.writer.wait()  # which frees the one copy of the state
        self.refuse_if_failed(together=together)
        self.context.logbook.hand_over()
        position, identity = self.loops.position(stage), uuid.uuid4().hex
        ranks = self._ranks_for_file(request, together)
        if is_sharded(self.state.train_module.model):
            self.saver.save_sharded(request, self._content(request, position, ranks, identity))
        elif comm.rank() == 0:
            self.saver.save(request, self._content(request, position, ranks, identity))
        if self.snapshots is not None and request.optimizer and together:
            identity = comm.broadcast(identity)
            self.snapshots = {
                **dict(list(self.snapshots.items())[-1:]),
                identity: self.state.snapshot_for_going_back(with_arrays=False),
            }
        return position, identity

    def save_restore_point(self, path: str) -> None:
        """Between steps. No list of checkpoints, and no resume, knows of the file."""
        with self.context.timeline.during(self.context.timeline.checkpoint):
            self.load_deferred()
            self._write(
                SaveRequest(path, latest=False, leaves_out_frozen=False), None, together=True
            )

    def copy_in_memory(self) -> Checkpoint:
        """This rank's state between steps, as a checkpoint. No hook is called."""
        content = self.state.file_entries(SaveRequest(''))
        shared, mine = self._shared(self.loops.position(None)), self.state.rank_entries()
        plain: Checkpoint = Flattener()(
            {**content, 'runner_pkg': {'shared': shared, 'ranks': [mine]}}
        )
        plain['runner_pkg']['ranks'] *= comm.world_size()
        return plain

    def forget_saves_of(self, step: int) -> None:
        """The weights have changed with no further step, so the run must be saved again."""
        self._saved_at = -1
        if self.latest and self.latest.position.iter == step:
            self.latest = None

    def go_back_to(self, step: int) -> None:
        """Files of later steps were refused, or will be written again."""
        self.requests.clear()
        self.context.logbook.go_back_to(step)
        self._saved_at = self._saved_at if self._saved_at <= step else -1
        if self.latest and self.latest.position.iter > step:
            self.latest = None
        elif self.latest:
            self.latest.versions = self.versions()

    def _sparing_what_others_keep(self, request: SaveRequest) -> SaveRequest:
        """Two hooks can ask for a file of the same name. It stays until both have given it up."""
        hub, policies = self.context.hub, self.policies()
        direct = hub.get_info('direct_ckpts', [])
        is_direct = request.optimizer and not request.latest
        if is_direct and any(each.keep > 0 for each in policies):
            hub.update_info('direct_ckpts', [*direct, os.path.basename(request.path)])
        kept = {path for policy in policies for path in policy.kept(hub)}
        kept |= {path for key, path in hub.runtime_info.items() if key.startswith('best_ckpt')}
        remove = [p for p in request.remove if p not in kept and os.path.basename(p) not in direct]
        return replace(request, remove=remove)

    def refuse_if_failed(self, *, together: bool) -> None:
        self.context.hub.read_all()  # a NaN may still be waiting on the device
        self.stopper.refuse_if_failed(together=together)

    def _ranks_for_file(self, request: SaveRequest, together: bool) -> list[RankState]:
        """Each rank's own state. A file of weights alone has none."""
        if request.latest and not request.optimizer:
            self.state.buffers.forget_file()
            self.state.attributes.forget_file()
        if not request.optimizer:
            return []
        buffers = self.state.buffers.for_file(latest=request.latest, together=together)
        return self._ranks(buffers, together=together, latest=request.latest)

    def _ranks(
        self, buffers: RankState, *, together: bool, latest: bool = False, is_sidecar: bool = False
    ) -> list[RankState]:
        self.context.logbook.hand_over()  # the place in the log's file is a part of the state
        mine: RankState = {**self.state.rank_entries(), **buffers}
        if not together:
            return [self.saver.copy_now(mine)]
        attributes = self.state.attributes
        mine['attributes'] = attributes.less_repeats(
            mine['attributes'], is_sidecar=is_sidecar, latest=latest
        )
        return comm.gather(self.saver.copy_now(mine))

    def _shared(self, position: Position) -> SharedState:
        place: SharedState = {'position': asdict(position), 'limit': self.loops.limit}
        return {**place, 'objects': self.context.arguments, **self.state.shared_entries()}

    def _content(
        self, request: SaveRequest, position: Position, ranks: list[RankState], identity: str
    ) -> Checkpoint:
        context = self.context
        meta: Meta = {
            'epoch': position.epoch,
            'iter': position.iter,
            **cast(Meta, request.meta),
            'cfg': context.cfg.redacted_text,
            'seed': context.seed,
            'experiment_name': context.folder.experiment_name,
            'time': time.strftime('%Y%m%d_%H%M%S'),
            'mmengine_version': mmengine.__version__,
        }
        if (dataset_meta := context.hub.get_info('dataset_meta')) is not None:
            meta['dataset_meta'] = without_arrays(dataset_meta)
        content: Checkpoint = {'meta': meta, **self.state.file_entries(request)}
        content['runner_pkg'] = {'format': FORMAT, 'version': __version__, 'id': identity}
        if self.loops.train is not None and self.state.train_module.optim_wrapper is not None:
            content['runner_pkg'].update({'shared': self._shared(position), 'ranks': ranks})
        if self._dispatcher.stage in _UNDER_WAY:
            content['runner_pkg']['saved_inside'] = self._dispatcher.stage
        context.call_hook('before_save_checkpoint', checkpoint=content)
        if request.leaves_out_frozen:
            self.frozen.leave_out_of(content)
        return content

    def save_here(self) -> str:
        """Make sure that a whole checkpoint stands for this very position, and return its path."""
        self.save_requested(None)
        self.update_sidecar()
        here, latest = self.loops.position(None), self.latest
        if not latest or replace(latest.position, stopped=here.stopped) != here:
            policies = self.policies() or [CheckpointPolicy(str(self.context.folder.work_dir))]
            self.save(policies[0].request(f'iter_{here.iter}.pth', self.context.hub), None)
        self.saver.wait()
        self.refuse_if_failed(together=True)  # the writer may have found a NaN
        assert self.latest is not None
        return self.latest.path

    def _save_last(self) -> None:
        """At the end of a run. A hook's interval may have missed it, as when it ended early."""
        self.save_requested(None)
        step, latest = self.loops.iter, self.latest
        is_saved = self._saved_at == step or (latest is not None and latest.position.iter == step)
        is_missing = step > 0 and not is_saved
        wanted = any(policy.save_last for policy in self.policies())
        # Rank 0 decides, since mmengine's hook saves on that rank alone.
        if wanted and comm.broadcast(is_missing or self.loops.position(None).stopped):
            self.save_here()

    def finish_saves(self) -> None:
        """Make every save that was asked for, and wait until it is on the disk."""
        self.save_requested(None)
        with self.context.timeline.during(self.context.timeline.checkpoint):
            self.saver.wait()

    # The sidecar beside the latest checkpoint

    def versions(self) -> list[object]:
        """torch does not count a change through `.data`, which a validation's hook may make."""
        weights = self.state.train_module.parameters()
        readable = (
            filter(has_readable_bytes, weights) if has_hooks_on_validation(self.state) else ()
        )
        return [*map(changes_to, weights), *digests_of(list(readable))]

    def update_sidecar(self, *, validated: bool = False) -> None:
        """Note what has happened since the latest checkpoint, if no step was taken since.

        A resume then need not validate again, and the weights need not be written twice.
        """
        latest, position = self.latest, self.loops.position(None)
        if self.is_paused or latest is None or latest.position.iter != position.iter:
            return
        # A hook may have stopped the run on one rank, so the ranks' positions can differ.
        if not (validated or comm.any_rank([latest.position != position])[0]):
            return
        with self.context.timeline.during(self.context.timeline.checkpoint):
            if not comm.any_rank([latest.versions != self.versions()])[0]:
                ranks = self._ranks(
                    self.state.buffers.for_sidecar(), together=True, is_sidecar=True
                )
                latest.position = position
                self._write_sidecar(
                    latest, {'shared': Flattener()(self._shared(position)), 'ranks': ranks}
                )

    def _write_sidecar(self, latest: Latest, sidecar: Sidecar) -> None:
        if comm.rank() == 0:
            header: Sidecar = {'id': latest.id, 'runner_pkg': {'format': FORMAT}}
            earlier = {} if 'ranks' in sidecar else latest.sidecar  # it keeps its own format
            latest.sidecar = {**header, **earlier, **sidecar}
            self.saver.save_sidecar(latest.path, latest.sidecar, latest.backend_args)
