"""A folder of TensorBoard event files in which no tag has a step twice."""

import html
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import SummaryWriter

from runner_pkg.logs.sinks.base import Media


class EventFiles:
    """With `resume_at`, what the folder holds after that step is dropped: it will be redone."""

    def __init__(self, folder: Path, resume_at: int | None) -> None:
        self.has_graph = False
        self._last_steps: dict[str, int] = {}
        for path in sorted(folder.glob('events.out.tfevents.*')):
            if self._read(path, resume_at):
                _cut(path, resume_at or 0)
        # The marker is for a TensorBoard that is running, and has read the dropped steps.
        purge_step = resume_at + 1 if resume_at else None
        writer: Any = SummaryWriter
        self.writer = writer(str(folder), purge_step=purge_step, flush_secs=10)

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        for tag, value in values.items():
            if self._is_new(tag, step):
                self.writer.add_scalar(tag, value, step)

    def histogram(self, tag: str, tensor: torch.Tensor, step: int) -> None:
        tensor = tensor.detach()
        if hasattr(tensor, 'to_local'):  # the whole of a sharded tensor would need every rank
            tensor = tensor.to_local()
        values = (tensor.coalesce().values() if tensor.is_sparse else tensor).float().cpu()
        values = values[torch.isfinite(values)]
        if values.numel() and self._is_new(tag, step):  # add_histogram raises on no values
            self.writer.add_histogram(tag, values, step)

    def media(self, media: Media) -> None:
        """TensorBoard reads text as Markdown, which leaves alone what is inside these tags."""
        repeat = media.path.stem.split('_')[2:]  # of several in one step
        tag = '/'.join([media.name, *repeat])
        if media.kind == 'image':
            if self._is_new(tag, media.iter):
                with Image.open(media.path) as image:
                    pixels = np.atleast_3d(np.array(image))
                self.writer.add_image(tag, pixels, media.iter, dataformats='HWC')
        elif self._is_new(f'{tag}/text_summary', media.iter):
            if media.kind == 'text':
                markup = f'<pre>{html.escape(media.text())}</pre>'
            else:
                table = media.table()
                rows = [_row('th', table.columns), *(_row('td', row) for row in table.rows)]
                markup = f'<table>{"".join(rows)}</table>'
            self.writer.add_text(tag, markup, media.iter)

    def _is_new(self, tag: str, step: int) -> bool:
        """A validation can run again at the very step of the checkpoint."""
        if step <= self._last_steps.get(tag, -1):
            return False
        self._last_steps[tag] = step
        return True

    def _read(self, path: Path, resume_at: int | None) -> bool:
        """Note what the file holds up to `resume_at`, and say whether it holds more."""
        has_more = False
        for _, event in _events(path):
            if resume_at is not None and event.step > resume_at:
                has_more = True
                continue
            self.has_graph |= event.HasField('graph_def')
            self._last_steps.update({value.tag: event.step for value in event.summary.value})
        return has_more


def _row(name: str, cells: list[Any]) -> str:
    return f'<tr>{"".join(f"<{name}>{html.escape(str(cell))}</{name}>" for cell in cells)}</tr>'


def _events(path: Path) -> Iterator[tuple[bytes, Any]]:
    """The loader stops quietly at the half-written record that a killed run leaves."""
    for record in RawEventFileLoader(str(path)).Load():
        yield record, Event.FromString(record)


def _cut(path: Path, last_step: int) -> None:
    aside = path.with_name('rewrite.part')
    with aside.open('wb') as file:
        writer = RecordWriter(file)
        for record, event in _events(path):
            if event.step <= last_step:
                writer.write(record)
    os.replace(aside, path)
