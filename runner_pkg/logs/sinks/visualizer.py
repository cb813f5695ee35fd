"""Log records for mmengine's Visualizer, whose users have scripts that read `vis_data/`."""

import json
import os
from pathlib import Path
from typing import Any

from runner_pkg.logs.history import scalars_of
from runner_pkg.logs.sinks.base import Record, Sink


class VisualizerSink(Sink):
    """With `metrics_by_epoch`, an evaluation's point stands at its epoch, and not at its step."""

    def __init__(self, runner: Any, owners: dict[str, str], *, metrics_by_epoch: bool) -> None:
        self._runner, self._metrics_by_epoch = runner, metrics_by_epoch
        self._owners = owners  # the phase that has each bare name

    def write(self, record: Record) -> None:
        values, step = scalars_of(record.values), record.iter
        if record.kind == 'epoch':
            return
        named: dict[str, float] = {self._name(record.kind, key): values[key] for key in values}
        if record.kind == 'train':
            named.update(epoch=record.epoch, iter=step)
        elif self._metrics_by_epoch:
            step = record.epoch
        file_path = f'{self._runner.timestamp}.json'
        self._runner.visualizer.add_scalars(named, step=step, file_path=file_path)

    def rewind(self, step: int) -> None:
        """Only the files on this disk can be cut."""
        for name in ('scalars.json', f'{self._runner.timestamp}.json'):
            path, size_bytes = Path(self._runner.log_dir, 'vis_data', name), 0
            for line in path.read_bytes().splitlines(keepends=True) if path.exists() else ():
                if json.loads(line).get('iter', 0) > step:
                    os.truncate(path, size_bytes)
                    break
                size_bytes += len(line)

    def _name(self, phase: str, name: str) -> str:
        """`loss`, or `val/loss` if another phase has `loss`."""
        if name in ('epoch', 'iter'):
            return name
        is_trained = name == 'loss' or f'train/{name}' in self._runner.message_hub.log_scalars
        owner = self._owners.setdefault(name, 'train' if is_trained else phase)
        is_bare = phase in (owner, 'train') and not self._runner.log_processor.log_with_hierarchy
        return name if is_bare else f'{phase}/{name}'
