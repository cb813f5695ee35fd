"""Saving. A hook only asks; the save happens at the next step boundary."""

import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import mmengine
import torch

from runner_pkg import __version__
from runner_pkg.compat import wrappers_of
from runner_pkg.distributed import comm, wrappers
from runner_pkg.distributed.wrappers import unwrap
from runner_pkg.errors import CheckpointError, NonFiniteError
from runner_pkg.state import snapshot, store
from runner_pkg.state.finite import ADVICE, WeightGuard
from runner_pkg.state.plain import Flattener
from runner_pkg.state.position import Position
from runner_pkg.state.reading import FORMAT, OURS
from runner_pkg.state.writer import Buffers, Writer, write_checkpoint


@dataclass(frozen=True)
class SaveRequest:
    """`remove` is deleted once the new file is safe. A resume starts from a `latest` one."""

    path: str
    latest: bool = True
    optimizer: bool = True
    schedulers: bool = True
    background: bool = True
    remove: Sequence[str] = ()
    meta: dict[str, Any] = field(default_factory=dict)
    backend_args: Any = None


@dataclass
class Latest:
    """The checkpoint that a resume would start from, and the position that it stands for."""

    path: str
    id: str
    position: Position
    versions: list[int]
    notes: dict[str, Any] = field(default_factory=dict)


class Saver:
    def __init__(self, runner: Any, check_finite: bool) -> None:
        self.snapshots = snapshot.Snapshots(runner)
        self.writer = Writer()
        self.latest: Latest | None = None
        self.saves = 0
        self._runner = runner
        self._buffers = Buffers()
        self._guard = WeightGuard(unwrap(runner.model)) if check_finite else None

    def versions(self) -> list[int]:
        """Counters that move whenever a parameter is changed in place."""
        return [parameter._version for parameter in self._runner.model.parameters()]

    def prepare(self) -> None:
        """Get the memory of the first save ready, once a step has made the optimizer's state."""
        runner = self._runner
        if comm.rank() == 0 and not wrappers.is_sharded(runner.model):
            tensors = list(unwrap(runner.model).state_dict().values())
            for wrapper in wrappers_of(runner.optim_wrapper):
                for state in wrapper.optimizer.state.values():
                    tensors += state.values() if isinstance(state, dict) else ()
            tensors = [t for t in tensors if type(t) is torch.Tensor and t.layout == torch.strided]
            self.writer.submit(partial(self._buffers.reserve, tensors))

    def save(self, request: SaveRequest, *, together: bool = True) -> None:
        """`together` says that every rank makes this call, so that each can add its own state."""
        runner = self._runner
        with runner.timeline.billing(runner.timeline.checkpoint):
            self.saves += 1
            runner.message_hub.history('train/loss').settle()
            runner.stopper.refuse_if_failed(together=together)
            self.writer.wait()  # which frees the one copy
            position = runner.position()
            ranks = (
                self._ranks(together, buffers=comm.world_size() > 1) if request.optimizer else []
            )
            identity = uuid.uuid4().hex
            if wrappers.is_sharded(runner.model):
                self._save_sharded(request, self._content(request, position, ranks, identity))
            elif comm.rank() == 0:
                self._buffers.recycle()
                content = self._flatten(
                    self._content(request, position, ranks, identity), self._buffers
                )
                self._buffers.forget_sources()
                self.writer.submit(partial(self._write, request, content))
            if request.latest:
                self.latest = Latest(request.path, identity, position, self.versions())
            if not request.background:
                self.writer.wait()

    def amend(self) -> None:
        """Note what has happened since the latest checkpoint, if no step was taken since.

        A resume then need not validate again, and the weights need not be written twice.
        """
        runner, latest = self._runner, self.latest
        position = runner.position()
        if latest is None or latest.position.iter != position.iter or latest.position == position:
            return
        with runner.timeline.billing(runner.timeline.checkpoint):
            if not comm.any_rank([latest.versions != self.versions()])[0]:
                ranks = self._ranks(together=True, buffers=True)
                latest.position = position
                self._note(shared=Flattener()(self.snapshots.shared(position)), ranks=ranks)

    def mark_finished(self) -> None:
        if self.latest and self.latest.position.iter == self._runner.iter:
            self._note(finished=True)

    def _note(self, **notes: Any) -> None:
        latest = self.latest
        if latest and comm.rank() == 0 and not store.is_remote(latest.path):
            latest.notes = {**latest.notes, **notes, 'id': latest.id, OURS: {'format': FORMAT}}
            path = str(store.notes_path(Path(latest.path)))
            self.writer.submit(partial(write_checkpoint, latest.notes, path))

    def _ranks(self, together: bool, buffers: bool) -> list[Any]:
        mine = self._flatten(self.snapshots.of_rank(buffers=buffers))
        return comm.gather(mine) if together else [mine]

    def _content(
        self, request: SaveRequest, position: Position, ranks: list[Any], identity: str
    ) -> dict[str, Any]:
        runner = self._runner
        meta = {
            'epoch': position.epoch,
            'iter': position.iter,
            **request.meta,
            'cfg': runner.cfg.redacted_text,
            'seed': runner.seed,
            'experiment_name': runner.experiment_name,
            'time': time.strftime('%Y%m%d_%H%M%S'),
            'mmengine_version': mmengine.__version__,
        }
        info = runner.message_hub.saved_info()
        if 'dataset_meta' in info:
            meta['dataset_meta'] = info['dataset_meta']
        content = {
            'meta': meta,
            'state_dict': unwrap(runner.model).state_dict(),
            # This much lets mmengine's own Runner resume from the file.
            'message_hub': {'log_scalars': {}, 'runtime_info': info, 'resumed_keys': {}},
            OURS: {'format': FORMAT, 'version': __version__, 'id': identity},
        }
        if request.optimizer:
            content['optimizer'] = runner.optim_wrapper.state_dict()
        if request.schedulers and runner.param_schedulers:
            content['param_schedulers'] = snapshot.scheduler_states(runner)
        if runner._train_loop is not None and runner.optim_wrapper is not None:
            content[OURS].update(shared=self.snapshots.shared(position), ranks=ranks)
        runner.call_hook('before_save_checkpoint', checkpoint=content)
        return content

    def _flatten(self, content: Any, *copy: Any) -> Any:
        flatten = Flattener(*copy)
        plain = flatten(content)
        if flatten.dropped:
            self._runner.logger.warning(
                'Checkpoints hold only tensors and plain values, and leave out: '
                + ', '.join(flatten.dropped[:5])
            )
        return plain

    def _refuse_non_finite(self, bad: list[str], request: SaveRequest, step: int) -> None:
        if bad:
            raise NonFiniteError(
                f'{bad[0]} is NaN or infinite after step {step}, so '
                f'{os.path.basename(request.path)} was not written. {ADVICE}'
            )

    def _write(self, request: SaveRequest, content: dict[str, Any]) -> None:
        if self._guard:
            bad = self._guard.bad_keys(content.get('state_dict', {}))
            self._refuse_non_finite(bad, request, content['meta']['iter'])
        write_checkpoint(content, request.path, request.backend_args)
        self._tidy(request)

    def _save_sharded(self, request: SaveRequest, content: dict[str, Any]) -> None:
        from runner_pkg.state import sharded  # torch.distributed.checkpoint is slow to import

        bad = self._guard.bad_keys(content['state_dict']) if self._guard else []
        self._refuse_non_finite(sum(comm.all_gather(bad), []), request, content['meta']['iter'])
        shards = sharded.Shards()
        sharded.write(Path(request.path), self._flatten(content, shards), shards)
        if comm.rank() == 0:
            self._tidy(request)

    def _tidy(self, request: SaveRequest) -> None:
        try:
            if request.latest:
                store.point_to(Path(self._runner.work_dir), request.path)
            for path in request.remove:
                if path != request.path:
                    store.remove(path)
        except OSError as error:
            raise CheckpointError(f'After writing {request.path}: {error}') from error
