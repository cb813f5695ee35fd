"""One run of Weights & Biases."""

import html
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from runner_pkg.logs.sinks.base import Media
from runner_pkg.logs.trackers.client import Refused
from runner_pkg.logs.trackers.outbox import Entry, Target

AXIS = 'global_step'


class WandbRun:
    """W&B drops a row whose own step is lower than the last, as that of a test of an earlier
    checkpoint would be. So each row also holds `AXIS`, against which all charts are drawn."""

    def __init__(self, target: Target, work_dir: Path) -> None:
        options = {'dir': str(work_dir), **target.options}
        options['settings'] = {'console': 'off', 'silent': True, **options.get('settings', {})}
        self._run = wandb.init(**{**options, 'id': target.run_id, 'resume': 'allow'})
        self._run.define_metric(AXIS, hidden=True)
        self._run.define_metric('*', step_metric=AXIS)
        self.url = '' if self._run.offline else self._run.url or ''
        # What the server holds of an earlier start, perhaps one on another machine.
        self._held_up_to = self._run.summary.get(AXIS, -1) if self._run.resumed else -1
        self._is_shared = self._run.settings.mode == 'shared'  # the server then numbers the rows
        self._row, self._step_of_row = -1 if self._is_shared else self._run.step - 1, -1
        self._in_row: set[str] = set()
        self._exit_code = 0

    def may_lack(self, entry: Entry) -> bool:
        """Offline, all that was queued is in a file."""
        is_a_row = bool(entry.values or entry.media)
        return not self._run.offline and (not is_a_row or entry.step >= self._held_up_to)

    def records(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if entry.kind == 'train' and entry.step <= self._held_up_to:
                continue
            self._log(entry.numbers(), entry.step)

    def _log(self, values: Mapping[str, Any], step: int) -> None:
        if step != self._step_of_row or not self._in_row.isdisjoint(values):
            self._row, self._step_of_row, self._in_row = max(step, self._row + 1), step, set()
        self._in_row.update(values)
        self._run.log({**values, AXIS: step}, step=None if self._is_shared else self._row)

    def media(self, media: Media) -> None:
        if media.kind == 'image':
            value = wandb.Image(str(media.path))
        elif media.kind == 'text':
            value = wandb.Html(f'<pre>{html.escape(media.text())}</pre>')
        else:
            table = media.table()
            value = wandb.Table(table.columns, table.rows, allow_mixed_types=True)
        try:
            self._log({media.name: value}, media.iter)
        except ValueError as error:  # such as a name that it cannot make a file of
            raise Refused(str(error)) from None

    def settings(self, values: Mapping[str, Any]) -> None:
        self._run.config.update(dict(values), allow_val_change=True)

    def notes(self, texts: Mapping[str, str]) -> None:
        self._run.summary.update(dict(texts))

    def file(self, name: str, path: Path) -> None:
        if name.startswith('checkpoints/'):
            self._run.log_artifact(path, f'{Path(name).stem}-{self._run.id}', type='model')
            return
        copy = shutil.copyfile(path, Path(self._run.dir, name))
        self._run.save(copy, base_path=self._run.dir, policy='now')

    def state(self, state: str) -> None:
        self.notes({'state': state})
        self._exit_code = int(state in ('failed', 'killed'))

    def close(self) -> None:
        self._run.finish(self._exit_code)
