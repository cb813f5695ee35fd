"""Log records as text: a line for each, or the rows of a table."""

import logging
from collections.abc import Sequence
from datetime import timedelta

from runner_pkg.errors import suggest
from runner_pkg.logs.history import scalars_of
from runner_pkg.logs.names import is_rate
from runner_pkg.logs.sinks.base import Record, Sink

_ROWS_PER_HEADER = 20


class LineSink(Sink):
    def __init__(self, logger: logging.Logger, digits: int) -> None:
        self._logger, self._digits = logger, digits

    def write(self, record: Record) -> None:
        if record.duration_s is None:
            parts = self._of_training(record)
        else:
            numbers = {k: f'{v:.{self._digits}f}' for k, v in scalars_of(record.values).items()}
            parts = [f'{key}: {value}' for key, value in {**record.values, **numbers}.items()]
            parts.append(f'({record.duration_s:.1f} s)')
        self._logger.info('  '.join([record.title, *parts]))

    def _of_training(self, record: Record) -> list[str]:
        parts = [f'{key}: {self._number(key, value)}' for key, value in record.values.items()]
        if record.samples_per_s:
            parts.append(f'samples/s: {record.samples_per_s:.0f}')
        parts.append(f'memory: {record.memory_mb:.0f} MB')
        if record.eta_s is not None:
            parts.append(f'eta: {timedelta(seconds=int(record.eta_s))}')
        return parts

    def _number(self, name: str, value: float) -> str:
        """A rate of the user's own, such as `head_lr`, would otherwise show as 0.0000."""
        small = 0 < abs(value) < 10**-self._digits and not name.endswith('time')
        return f'{value:.3e}' if small or is_rate(name) else f'{value:.{self._digits}f}'


class TableSink(Sink):
    """A `row` waits for `flush`, so that the `metrics` of the validation after it can join it."""

    def __init__(self, entries: Sequence[str]) -> None:
        self.row: dict[str, float] = {}
        self.metrics: dict[str, float] = {}
        self._entries, self._rows_below_header, self._has_checked_names = entries, 0, False

    def attach(self, logger: logging.Logger, *, validates: bool) -> None:
        self._logger, self._validates = logger, validates
        logger.addFilter(self._note_line)

    def _note_line(self, record: logging.LogRecord) -> bool:
        """Another log line parts the next row from its header, so the header comes again."""
        if record.levelno >= logging.INFO:
            self._rows_below_header = 0
        return True

    def write(self, record: Record) -> None:
        values = {f'{record.kind}/{key}': value for key, value in record.values.items()}
        if record.kind == 'train':
            self.row = {**values, 'epoch': record.epoch, 'iter': record.iter}
        else:
            self.metrics = values

    def flush(self) -> None:
        if not self.row:
            return
        known, is_complete = {**self.row, **self.metrics}, bool(self.metrics) or not self._validates
        self.row, self.metrics = {}, {}
        cells, missing = [], []
        for entry in self._entries:
            keys = [key for key in (entry, f'train/{entry}', f'val/{entry}') if key in known]
            value = known[keys[0]] if keys else '-'
            cells.append(f'{value:.5g}' if isinstance(value, float) else str(value))
            missing += [] if keys else [entry]
        rows = self._rows_below_header % _ROWS_PER_HEADER
        if rows == 0:
            self._log(self._entries)
        self._log(cells)
        self._rows_below_header = rows + 1
        if is_complete and not self._has_checked_names:
            self._has_checked_names = True
            for entry in missing:
                hint = suggest(entry, known)
                self._logger.warning(f'PrintReportHook: the run reports no {entry!r}.{hint}')

    def _log(self, cells: Sequence[str]) -> None:
        """The widths are fixed, since later rows are not known yet."""
        pairs = zip(cells, self._entries, strict=True)
        self._logger.info('  '.join(cell.rjust(max(len(entry), 10)) for cell, entry in pairs))

    def close(self) -> None:
        self.flush()
        self._logger.removeFilter(self._note_line)
