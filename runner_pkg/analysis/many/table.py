"""Rows of runs as a table for a terminal or a page, as CSV and as JSON."""

import csv
import io
import math
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len

from runner_pkg.analysis.many.rows import Row, Score, metric_names
from runner_pkg.analysis.traces.text import format_table, printable, shorten
from runner_pkg.config.diff import value_of
from runner_pkg.logs.names import is_loss
from runner_pkg.logs.stored import encodable

FORMAT = 1
_MOST_SETTINGS = 8
_MOST_METRICS = 5
_FORMULA_STARTS = ('=', '+', '-', '@')


def number(score: float | None) -> str:
    return 'not finite' if score is None else f'{score:.5g}'


def _short_names(paths: Sequence[str]) -> list[str]:
    """The shortest end of each dotted path that says something, and that no other path has."""
    names = []
    for path in paths:
        parts = path.split('.')
        ends = ('.'.join(parts[-n:]) for n in range(1, len(parts)))
        alone = (
            end
            for end in ends
            if end != 'type'
            and not end[0].isdigit()
            and sum(f'.{other}'.endswith(f'.{end}') for other in paths) == 1
        )
        names.append(next(alone, path))
    return names


def _tail(name: str, width: int) -> str:
    """The end of a path tells runs apart."""
    shown = printable(name)
    return shown if len(shown) <= width else f'...{shown[3 - width :]}'


def _width_of(columns: Sequence[Sequence[str]]) -> int:
    return sum(max(map(cell_len, column)) + 2 for column in columns) - 2


def _as_text_in_a_spreadsheet(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = encodable(value).replace('\0', r'\0')
    is_formula = text.lstrip().startswith(_FORMULA_STARTS) or text[:1] in ('\t', '\r')
    return f"'{text}" if is_formula else text


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    sorted_by: str | None = None

    def _settings(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row.settings or ()))

    def _has_best(self, name: str) -> bool:
        return any(row.metrics[name].rule for row in self.rows if name in row.metrics)

    def shown(self) -> tuple[list[str], list[list[str]], list[str]]:
        """The titles, the cells, and notes on what was left out to keep it narrow."""
        every = metric_names(self.rows)
        names = [name for name in every if not name.startswith('train/')][: _MOST_METRICS - 1]
        losses = [name for name in every if name.startswith('train/') and is_loss(name)]
        names += ['train/loss'] if 'train/loss' in losses else losses[:2]
        if self.sorted_by in every:
            names = list(dict.fromkeys([self.sorted_by, *names]))
        settings = self._settings()
        keys, with_best = settings[:_MOST_SETTINGS], set(filter(self._has_best, names))
        titles = ['Run', *_short_names(keys)]
        for name in names:
            titles += [f'best {name}', 'last'] if name in with_best else [name]
        cells = []
        columns = [_setting_texts(self.rows, key) for key in keys]
        for place, row in enumerate(self.rows):
            line = [row.name, *(column[place] for column in columns)]
            for name in names:
                score = row.metrics.get(name)
                if name in with_best:
                    line.append(number(score.best) if score and score.rule else '')
                line.append(number(score.last) if score else '')
            speed = f'{row.samples_per_s:,.1f}' if row.samples_per_s else ''
            step_ms = f'{row.step_s * 1e3:,.1f}' if row.step_s else ''
            cells.append([*line, speed, step_ms, f'{row.steps:,}', row.state])
        left_out = {
            'settings that differ': len(settings) - len(keys),
            'values': len(every) - len(names),
        }
        more = ' and '.join(f'{count} more {what}' for what, count in left_out.items() if count)
        notes = [f'`runs --csv` and `--json` have {more}.'] if more else []
        notes += [f'{row.name} failed: {row.failure}' for row in self.rows if row.failure]
        return [*titles, 'samples/s', 'ms/step', 'Steps', 'State'], cells, notes

    def lines(self) -> list[str]:
        """As wide as the terminal. Columns that do not fit follow in a table of their own."""
        width = shutil.get_terminal_size((100, 24)).columns
        titles, cells, notes = self.shown()
        rows = [[_tail(line[0], width // 2), *(shorten(c, 28) for c in line[1:])] for line in cells]
        names, *rest = zip([shorten(title, 48) for title in titles], *rows, strict=True)
        blocks = [[names]]
        for column in rest:
            if len(blocks[-1]) > 1 and _width_of([*blocks[-1], column]) > width:
                blocks.append([names])
            blocks[-1].append(column)
        lines = []
        for block in blocks:
            lines += format_table(
                [column[0] for column in block], list(zip(*block, strict=True))[1:]
            )
        return lines + [line for note in notes for line in textwrap.wrap(note, width)]

    def to_json(self) -> dict[str, Any]:
        runs = [
            {
                **vars(row),
                'metrics': {name: vars(score) for name, score in row.metrics.items()},
                'settings': row.settings and {k: value_of(v) for k, v in row.settings.items()},
            }
            for row in self.rows
        ]
        return {'format': FORMAT, 'sorted_by': self.sorted_by, 'runs': runs}

    def to_csv(self) -> str:
        """A value that was not finite is `nan`, and one that a run lacks is empty."""
        keys, names = self._settings(), metric_names(self.rows)
        facts = ('state', 'steps', 'samples_per_s', 'step_s', 'failure', 'folder')
        with_best = set(filter(self._has_best, names))
        titles = ['run', *keys]
        for name in names:
            titles += [name, f'best {name}'] if name in with_best else [name]
        lines: list[Sequence[object]] = [[*titles, *facts]]
        for row in self.rows:
            settings = row.settings or {}
            line: list[object] = [row.name]
            line += [_setting_cell(settings[key]) if key in settings else '' for key in keys]
            for name in names:
                score = row.metrics.get(name)
                line.append(score and (math.nan if score.last is None else score.last))
                line += [(score or Score(None)).best] if name in with_best else []
            lines.append([*line, *(getattr(row, fact) for fact in facts)])
        text = io.StringIO()
        csv.writer(text).writerows(map(_as_text_in_a_spreadsheet, line) for line in lines)
        return text.getvalue()


def _setting(row: Row, key: str) -> object:
    if row.settings is None:
        return 'not known'
    return value_of(row.settings[key]) if key in row.settings else 'unset'


def _setting_texts(rows: Sequence[Row], key: str) -> list[str]:
    """Long numbers, such as a sweep draws, are rounded unless two would then look equal."""
    values = [_setting(row, key) for row in rows]
    whole = [str(each) for each in values]
    rounded = [str(float(number(each)) if isinstance(each, float) else each) for each in values]
    return rounded if len(set(rounded)) == len(set(whole)) else whole


def _setting_cell(source: str) -> object:
    """An empty cell would say that it is unset."""
    value = value_of(source)
    return 'None' if value is None else value
