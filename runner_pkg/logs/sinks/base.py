"""A log record, and what takes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from runner_pkg.files import read_json
from runner_pkg.logs.stored import parse_stored

Kind = Literal['train', 'epoch', 'val', 'test', 'log']
MediaKind = Literal['image', 'text', 'table']
TABLE_FORMAT = 1


@dataclass(frozen=True)
class Record:
    """`iter` counts finished steps. `values` are means over steps and ranks, or the metrics."""

    kind: Kind
    iter: int
    epoch: int
    values: Mapping[str, Any]
    # Of training:
    samples_per_s: float | None = None
    memory_mb: float | None = None
    eta_s: float | None = None
    phases_s: Mapping[str, float] = field(default_factory=dict)  # for one step
    # Of an evaluation:
    duration_s: float | None = None
    title: str = ''  # says where the run stands, in a line of the log

    def curves(self) -> dict[str, float]:
        """Its numbers, under names such as `train/loss` and `speed/samples_per_s`."""
        prefix = '' if self.kind == 'log' else f'{self.kind}/'
        named = {f'{prefix}{name}': value for name, value in self.values.items()}
        if self.kind == 'train' and self.values.get('time'):
            named['speed/steps_per_s'] = 1 / self.values['time']
        if self.samples_per_s:
            named['speed/samples_per_s'] = self.samples_per_s
        if self.memory_mb:
            named['memory/peak_mb'] = self.memory_mb
        return {**named, **{f'timeline/{name}': s for name, s in self.phases_s.items()}}


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[Any]]


@dataclass(frozen=True)
class Media:
    """A logged image (PNG), text (UTF-8) or table (JSON), as a file in the run's folder."""

    kind: MediaKind
    name: str
    iter: int
    epoch: int
    path: Path

    def text(self) -> str:
        return self.path.read_bytes().decode(errors='replace')

    def table(self) -> Table:
        return parse_stored(Table, read_json(self.path), self.path, TABLE_FORMAT)


@dataclass(frozen=True)
class SinkContext:
    """The run that a sink writes for. `training` is False in a lone `val()` or `test()`."""

    work_dir: Path
    log_dir: Path
    training: bool
    warn: Callable[[str], None]
    inform: Callable[[str], None] = print


class Sink:
    """Takes the log's records. Subclass it, and give it to `SinkHook`.

    Only rank 0's is opened. If it has `state_dict` and `load_state_dict`, its state is in each
    checkpoint.
    """

    def open(self, context: SinkContext) -> None:
        """Called before the first record, and again if the runner is used after `close`."""

    def rewind(self, step: int) -> None:
        """Training starts from `step`. Drop what is held of later steps, which will come again."""

    def write(self, record: Record) -> None:
        """Take a record, with its `kind`, `iter`, `epoch` and `values`. It is the only method that
        a subclass needs.
        """
        raise NotImplementedError

    def write_number(self, record: Record) -> None:
        """A number that `runner.log` was given outside a step. Its `kind` is 'log'."""

    def write_media(self, media: Media) -> None:
        """What `log_image`, `log_text` or `log_table` was given."""

    def take(self, item: Record | Media) -> None:
        if isinstance(item, Media):
            self.write_media(item)
        elif item.kind == 'log':
            self.write_number(item)
        else:
            self.write(item)

    def flush(self) -> None:
        """A checkpoint is being saved, so a kill must no longer lose what was written."""

    def close(self) -> None:
        """The run has ended, perhaps with an error."""
