"""The loss and metric curves, from the log's records."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from runner_pkg.analysis.report.charts import Point, chart
from runner_pkg.analysis.report.markup import Html, note, section, tag
from runner_pkg.logs.names import is_rate

MAX_CHARTS = 24
_KINDS = {'train': 'training', 'epoch': 'epoch mean', 'val': 'validation', 'test': 'test'}
_BOOKKEEPING = frozenset(
    {'format', 'kind', 'iter', 'epoch', 'time', 'data_time'}
    | {'samples_per_s', 'memory_mb', 'eta_s', 'duration_s'}
)
_DRAWABLE = 1e300  # beyond this, the sums and differences that a chart takes overflow


def curves(records: Iterable[Any]) -> Html:
    lines: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    not_finite: Counter[str] = Counter()
    for record in records:
        if not isinstance(record, dict) or not isinstance(record.get('iter'), int):
            continue
        kind = _KINDS.get(str(record.get('kind')))
        for name, value in record.items() if kind else ():
            if name in _BOOKKEEPING:
                continue
            if value is None:  # how JSON holds NaN and infinity
                not_finite[name] += 1
            elif type(value) in (int, float) and abs(value) < _DRAWABLE:
                lines[name][str(kind)].append((record['iter'], value))
    for by_kind in lines.values():
        if 'training' in by_kind:  # an epoch's mean only repeats these points
            by_kind.pop('epoch mean', None)
    names = sorted(lines, key=lambda n: (n != 'loss', 'validation' not in lines[n], is_rate(n)))
    notes = [f'{name} was not finite in {n:,} of its records.' for name, n in not_finite.items()]
    if len(names) > MAX_CHARTS:
        notes.append(f'{len(names) - MAX_CHARTS} more values are in metrics.jsonl.')
    if not names:
        notes.append('The run has logged no values to metrics.jsonl.')
    charts = (chart(name, lines[name]) for name in names[:MAX_CHARTS])
    return section('Loss and metrics', tag('div', *charts, class_='grid'), *map(note, notes))
