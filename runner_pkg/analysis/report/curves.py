"""The loss and metric curves, from the log's records."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from runner_pkg.analysis.report.charts import Point, chart
from runner_pkg.analysis.report.markup import Html, note, section, tag
from runner_pkg.logs.names import is_rate, own_keys

MAX_CHARTS = 24
_KINDS = {
    'train': 'training',
    'epoch': 'epoch mean',
    'val': 'validation',
    'test': 'test',
    'log': 'logged',
}
_DRAWABLE = 1e300  # beyond this, the sums and differences that a chart takes overflow


def series_of(
    records: Iterable[Mapping[str, Any]],
) -> tuple[dict[str, dict[str, list[Point]]], Counter[str]]:
    """The points of each value, by the kind of record; and how many were not finite."""
    lines: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    not_finite: Counter[str] = Counter()
    for record in records:
        kind = str(record.get('kind'))
        own = own_keys(kind)
        for name, value in record.items() if kind in _KINDS else ():
            if name in own:
                continue
            if value is None:  # how JSON holds NaN and infinity
                not_finite[name] += 1
            elif type(value) in (int, float) and abs(value) < _DRAWABLE:
                lines[name][kind].append((record['iter'], value))
    for by_kind in lines.values():
        if 'train' in by_kind:  # an epoch's mean only repeats these points
            by_kind.pop('epoch', None)
    return lines, not_finite


def curves(records: Iterable[Mapping[str, Any]]) -> Html:
    lines, not_finite = series_of(records)
    names = sorted(lines, key=lambda n: (n != 'loss', 'val' not in lines[n], is_rate(n)))
    notes = [f'{name} was not finite in {n:,} of its records.' for name, n in not_finite.items()]
    if len(names) > MAX_CHARTS:
        notes.append(f'{len(names) - MAX_CHARTS} more values are in metrics.jsonl.')
    if not names:
        notes.append('The run has logged no values to metrics.jsonl.')
    charts = (
        chart(name, {_KINDS[kind]: points for kind, points in lines[name].items()})
        for name in names[:MAX_CHARTS]
    )
    return section('Loss and metrics', tag('div', *charts, class_='grid'), *map(note, notes))
