"""The newest images, text and tables that a run has logged."""

import base64
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from runner_pkg.analysis.report.markup import Html, note, section, table, tag
from runner_pkg.errors import InputError
from runner_pkg.logs.sinks.base import Media

MOST_NAMES, MOST_IMAGES, MOST_ROWS = 16, 4, 20
_MOST_BYTES, _MOST_CHARACTERS = 1 << 20, 4000


def samples(logged: Iterable[Media]) -> Html:
    series: dict[tuple[str, str], list[Media]] = defaultdict(list)
    for item in logged:
        series[item.name, item.kind].append(item)
    parts = []
    for (name, kind), items in list(series.items())[:MOST_NAMES]:
        shown = items[-1:]
        if kind == 'image':  # spread over the run
            count = min(MOST_IMAGES, len(items))
            shown = [items[(len(items) - 1) * n // max(1, count - 1)] for n in range(count)]
        figures = (
            tag('figure', _content(item), tag('figcaption', f'Step {item.iter:,}'))
            for item in shown
        )
        parts += [tag('h3', name), tag('div', *figures, class_=f'samples {kind}')]
    if len(series) > MOST_NAMES:
        parts.append(note(f"{len(series) - MOST_NAMES} more are in the run folder's media/."))
    return section('Samples', *parts) if parts else Html('')


def _content(item: Media) -> Html:
    with suppress(OSError, InputError):
        if item.kind == 'text':
            return tag('pre', item.text()[:_MOST_CHARACTERS])
        if item.kind == 'table':
            found = item.table()
            rows = ([str(cell)[:_MOST_CHARACTERS] for cell in r] for r in found.rows[:MOST_ROWS])
            more = len(found.rows) - MOST_ROWS
            return tag(
                'div', table(found.columns, rows), note(f'{more:,} more rows') if more > 0 else ''
            )
        if item.path.stat().st_size <= _MOST_BYTES:
            data = base64.b64encode(item.path.read_bytes()).decode()
            image = tag('img', src=f'data:image/png;base64,{data}', alt=item.name)
            return Html(image.removesuffix('</img>'))
    return note(f'Not shown: {item.path.name} is large, damaged or gone.')
