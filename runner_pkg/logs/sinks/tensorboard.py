"""Log records as TensorBoard curves."""

from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from runner_pkg.logs.sinks.base import Media, Record, Sink, SinkContext

if TYPE_CHECKING:
    from runner_pkg.logs.sinks.event_files import EventFiles


class TensorboardState(TypedDict):
    run_name: str | None


class TensorboardSink(Sink):
    """Each run writes to a folder of its own in `log_dir`, and goes on there when it is resumed."""

    def __init__(self, log_dir: Path) -> None:
        self.files: EventFiles | None = None
        self._log_dir = log_dir
        self._run_name: str | None = None

    def state_dict(self) -> TensorboardState:
        return {'run_name': self._run_name}

    def load_state_dict(self, state: TensorboardState) -> None:
        self._run_name = state['run_name']

    def open(self, context: SinkContext) -> None:
        self._root, self._timestamp = context.work_dir / self._log_dir, context.log_dir.name
        if not context.training:
            self._open_files(resume_at=None)

    def rewind(self, step: int) -> None:
        self.close()
        self._open_files(resume_at=step)

    def _open_files(self, resume_at: int | None) -> None:
        from runner_pkg.logs.sinks.event_files import EventFiles  # tensorboard is slow to import

        self._run_name = self._run_name or _run_name(self._root, self._timestamp, bool(resume_at))
        self.files = EventFiles(self._root / self._run_name, resume_at)

    def write(self, record: Record) -> None:
        if self.files:
            self.files.scalars(record.curves(), record.iter)

    write_number = write

    def write_media(self, media: Media) -> None:
        if self.files:
            self.files.media(media)

    def flush(self) -> None:
        if self.files:
            self.files.writer.flush()

    def close(self) -> None:
        files, self.files = self.files, None
        if files:
            files.writer.close()


def _run_name(root: Path, timestamp: str, resumed: bool) -> str:
    """mmengine's Runner keeps no hook state, so a run that it resumes takes the newest folder."""
    earlier = sorted(path.parent.name for path in root.glob('*/events.out.tfevents.*'))
    if resumed and earlier:
        return earlier[-1]
    return timestamp if timestamp not in earlier else f'{timestamp}_{len(earlier)}'
