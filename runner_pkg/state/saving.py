"""Getting a checkpoint's content onto the disk: copy it, write it, and only then prune."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from runner_pkg.distributed import comm
from runner_pkg.distributed.transfer import Download
from runner_pkg.errors import CheckpointError, NonFiniteError
from runner_pkg.state import catalog, store
from runner_pkg.state.layout import Checkpoint, Sidecar
from runner_pkg.state.plain import Flattener
from runner_pkg.state.remote import Remote
from runner_pkg.state.uploads import Upload, Uploads, new_place
from runner_pkg.state.writer import Buffers, Writer, write_checkpoint
from runner_pkg.timer import Timeline


@dataclass(frozen=True)
class SaveRequest:
    """A checkpoint that a hook asks for, with `Runner.request_save`.

    Args:
        path: The file or URL to write.
        latest: Whether `last_checkpoint` points to it afterwards.
        optimizer, schedulers: Whether it holds those states.
        background: Whether training goes on while it is written.
        remove: Files to delete once the new one is safe.
        meta: Further entries for the checkpoint's `meta`.
        backend_args: Options of the file system, for a URL.
        keep_removed_in: Local files of `remove` move to a folder of this name beside them.
        leaves_out_frozen: Whether `save_frozen=False` applies to it.
    """

    path: str
    latest: bool = True
    optimizer: bool = True
    schedulers: bool = True
    background: bool = True
    remove: Sequence[str] = ()
    meta: dict[str, Any] = field(default_factory=dict)
    backend_args: dict[str, Any] | None = None
    keep_removed_in: str = ''
    leaves_out_frozen: bool = True  # with `save_frozen=False`


class Saver:
    """A file is refused if one of `checks` names something in it that is not finite. `on_refusal`
    then hears its step and a message, in the writer's thread."""

    def __init__(
        self,
        work_dir: Path,
        timeline: Timeline,
        warn: Callable[[str], None],
        on_refusal: Callable[[int, str], None],
    ) -> None:
        self.writer = Writer(timeline)
        self.finished = 0  # checkpoints that are safe
        self.checks: list[Callable[[Checkpoint], list[str]]] = []
        self._work_dir, self._timeline, self._warn = work_dir, timeline, warn
        self._on_refusal = on_refusal
        self._buffers, self._uploads = Buffers(), Uploads()

    def wait(self) -> None:
        """Until every file is safe. Uploads time out by themselves, so the watchdog is kept off."""
        try:
            self.writer.wait()
        finally:
            self._uploads.wait(lambda: self._timeline.switch(self._timeline.current))

    def check(self) -> None:
        """Raise the error of a write or an upload that has failed, without waiting."""
        self.writer.check()
        self._uploads.check()

    def _place(self, path: str, backend_args: dict[str, Any] | None) -> store.Place:
        return Remote(path, backend_args, self._warn) if store.is_remote(path) else Path(path)

    def reserve(self, tensors: list[torch.Tensor]) -> None:
        """Get the memory for a copy of these ready, in the background if they are on the host.
        To pin memory in another thread would break a graph that this one may be capturing."""
        if all(tensor.is_cpu for tensor in tensors):
            self.writer.submit(partial(self._buffers.reserve, tensors))
        elif self.writer.is_idle:
            self._buffers.reserve(tensors)

    def save(self, request: SaveRequest, content: Checkpoint) -> None:
        """Copy `content` now, and write the copy in the background. The writer must be idle."""
        self._buffers.recycle()
        copy = self.plain_copy(content, Flattener(self._buffers))
        self.writer.submit(self._buffers.close().wait)
        self.writer.submit(partial(self._write, request, copy))

    def save_sharded(self, request: SaveRequest, content: Checkpoint) -> None:
        """Every rank calls this, and each writes its own shards."""
        from runner_pkg.state import sharded  # torch.distributed.checkpoint is slow to import

        bad = sum(comm.all_gather(self._bad_weights(content)), [])
        if bad:
            raise NonFiniteError(_refusal(bad, request, content), content['meta']['iter'])
        self._buffers.recycle()
        shards, group = sharded.Shards(self._buffers), comm.side_group('saving')
        index = self.plain_copy(content, Flattener(shards))
        self.writer.submit(self._buffers.close().wait)

        place = self._place(request.path, request.backend_args)

        def write() -> None:
            with comm.over(group):  # the training thread goes on using the usual one
                sharded.write(place, index, shards, self._work_dir)
            if comm.rank() == 0:
                self._tidy(request)

        self.writer.submit(write)

    def save_sidecar(
        self, checkpoint: str, sidecar: Sidecar, backend_args: dict[str, Any] | None
    ) -> None:
        place = self._place(checkpoint, backend_args)
        if isinstance(place, Path):
            self.writer.submit(partial(write_checkpoint, sidecar, store.sidecar_path(place)))
        elif place.client.is_ours:
            self.writer.submit(
                lambda: self._uploads.add(self._staged(sidecar, store.sidecar_path(place)))
            )

    def _staged(self, content: object, target: Remote) -> Upload:
        """On the local disk first, from where it is sent in parts and can be sent again."""
        write_checkpoint(content, source := new_place(self._work_dir, target))
        return Upload(source, target)

    def copy_now(self, content: object) -> Any:
        """A plain copy on the host. It waits for the device once, however many tensors it has."""
        download = Download()
        plain = self.plain_copy(content, Flattener(download.copy))
        download.close()
        download.wait()
        return plain

    def plain_copy(self, content: object, flatten: Flattener) -> Any:
        plain = flatten(content)
        if flatten.dropped:
            self._warn(
                'Checkpoints hold only tensors and plain values, and leave out: '
                + ', '.join(flatten.dropped[:5])
            )
        return plain

    def _bad_weights(self, content: Checkpoint) -> list[str]:
        return [name for check in self.checks for name in check(content)]

    def _write(self, request: SaveRequest, content: Checkpoint) -> None:
        if bad := self._bad_weights(content):
            self._on_refusal(content['meta']['iter'], _refusal(bad, request, content))
            return
        place = self._place(request.path, request.backend_args)
        if isinstance(place, Path):
            write_checkpoint(content, place)
            self._tidy(request)
            return
        upload = self._staged(content, place)
        upload.then = partial(self._tidy, replace(request, remove=()))
        upload.remove = [self._place(each, request.backend_args) for each in request.remove]
        self._uploads.add(upload)

    def _tidy(self, request: SaveRequest) -> None:
        try:
            point_and_prune(request, self._work_dir)
            self.finished += 1
        except OSError as error:
            raise CheckpointError(f'After writing {request.path}: {error}') from error


def point_and_prune(request: SaveRequest, work_dir: Path) -> None:
    """What follows once the file of `request` is safe."""
    if request.latest:
        catalog.point_to(work_dir, request.path)
    for path in request.remove:
        if path == request.path:
            continue
        place = store.place_of(path, request.backend_args)
        if request.keep_removed_in and isinstance(place, Path) and place.exists():
            store.move(place, request.keep_removed_in)
        else:
            store.remove(place)


def _refusal(bad: list[str], request: SaveRequest, content: Checkpoint) -> str:
    return (
        f'{bad[0]} is NaN or infinite after step {content["meta"]["iter"]}, so '
        f'{os.path.basename(request.path)} was not written.'
    )
