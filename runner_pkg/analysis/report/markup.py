"""HTML in which a plain string is always escaped, so that a name can never become a tag."""

import html
from collections.abc import Iterable, Sequence
from pathlib import Path

from runner_pkg.analysis.traces.text import printable


class Html(str):
    """Text that is markup already."""


_META = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">"
)


def join(parts: Iterable[str]) -> Html:
    return Html(''.join(p if isinstance(p, Html) else html.escape(printable(p)) for p in parts))


def tag(name: str, *children: str, **attributes: object) -> Html:
    """`class_` stands for `class`, and `aria_label` for `aria-label`."""
    pairs = ''.join(
        f' {key.rstrip("_").replace("_", "-")}="{join([str(value)])}"'
        for key, value in attributes.items()
    )
    return Html(f'<{name}{pairs}>{join(children)}</{name}>')


def beginning() -> bytes:
    """Of every page of ours."""
    return f'<!doctype html><html lang="en"><head>{_META}'.partition('content="default')[0].encode()


def document(title: str, *parts: str) -> str:
    style = Html(Path(__file__).with_name('style.css').read_text(encoding='utf-8'))
    head = tag('head', _META, tag('title', title), tag('style', style))
    return f'<!doctype html>\n{tag("html", head, tag("body", tag("main", *parts)), lang="en")}\n'


def note(text: str) -> Html:
    return tag('p', text, class_='note')


def section(title: str, *children: str) -> Html:
    return tag('section', tag('h2', title), *children, id=title.lower().replace(' ', '-'))


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    head = tag('tr', *(tag('th', title) for title in titles))
    body = (tag('tr', *(tag('td', cell) for cell in row)) for row in rows)
    return tag('div', tag('table', tag('thead', head), tag('tbody', *body)), class_='scroll')


def bar(*parts: tuple[float, str, str]) -> Html:
    """Pieces side by side: the share of the full width, the colour's class and a tooltip."""
    pieces = (
        tag('i', class_=colour, title=title, style=f'width:{min(share, 1):.2%}')
        for share, colour, title in parts
        if share > 0
    )
    return tag('div', *pieces, class_='bar')


def duration(seconds: float) -> str:
    for unit, size, least in (('h', 3600, 3600), ('min', 60, 120), ('s', 1, 0.9995)):
        if seconds >= least:
            return f'{seconds / size:,.{2 if seconds < 10 * size else 1}f} {unit}'
    return f'{seconds * 1e3:.3g} ms' if seconds >= 0.9995e-3 else f'{seconds * 1e6:.3g} µs'


def percent(share: float) -> str:
    return '<0.1%' if 0 < share < 0.001 else f'{share:.1%}'
