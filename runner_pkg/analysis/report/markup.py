"""HTML in which a plain string is always escaped, so that a name can never become a tag."""

import base64
import hashlib
import html
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from runner_pkg import files
from runner_pkg.analysis.traces.text import printable
from runner_pkg.errors import InputError


class Html(str):
    """Text that is markup already."""


class Number(Html):
    """A cell that a table is sorted by its `value`, and not by its text."""

    value = 0.0


def number(value: float, text: str) -> Number:
    cell = Number(join([text]))
    cell.value = value
    return cell


_META = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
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
    return f'<!doctype html><html lang="en"><head>{_META}'.encode()


def document(title: str, *parts: str) -> str:
    style = Html(Path(__file__).with_name('style.css').read_text(encoding='utf-8'))
    # The policy lets this one script run, and no other.
    script = Html(Path(__file__).with_name('sort.js').read_text(encoding='utf-8'))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    sorts = any('<table class="sortable">' in part for part in parts)
    if sorts:
        policy += f"; script-src 'sha256-{digest}'"
    meta = Html(f'{_META}content="{policy}">')
    head = tag('head', meta, tag('title', title), tag('style', style))
    body = tag('body', tag('main', *parts), tag('script', script) if sorts else '')
    return f'<!doctype html>\n{tag("html", head, body, lang="en")}\n'


def save(page: str, output: Path, flag: str) -> None:
    """`flag` is the option with which the user can choose another file."""
    if files.is_someone_elses(output, beginning()):
        raise InputError(f'{output} exists, and is no report. Choose another with {flag} FILE.')
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        if output.exists() and not output.is_file():  # a rename would replace a pipe or a device
            output.write_bytes(page.encode())
            return
        with files.replacing(output.resolve()) as file:
            file.write(page.encode())
    except OSError as error:
        raise InputError(f'cannot write {output}: {error.strerror}. Give {flag} FILE.') from None


def heading(figures: Mapping[str, str], *title: str) -> Html:
    tiles = (tag('div', tag('dt', key), tag('dd', value)) for key, value in figures.items())
    return tag('header', tag('h1', *title), tag('dl', *tiles))


def note(text: str) -> Html:
    return tag('p', text, class_='note')


def section(title: str, *children: str) -> Html:
    return tag('section', tag('h2', title), *children, id=title.lower().replace(' ', '-'))


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    head = tag('tr', *(tag('th', title) for title in titles))
    body = (tag('tr', *(tag('td', cell) for cell in row)) for row in rows)
    return tag('div', tag('table', tag('thead', head), tag('tbody', *body)), class_='scroll')


def sortable(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    """A click on a title sorts the rows. A long table scrolls within its box."""

    def cell(content: str) -> Html:
        if isinstance(content, Number):
            return tag('td', content, data_value=f'{content.value:.9g}')
        return tag('td', content)

    head = tag('tr', *(tag('th', tag('button', title) if title else '') for title in titles))
    body = tag('tbody', *(tag('tr', *map(cell, row)) for row in rows))
    return tag('div', tag('table', tag('thead', head), body, class_='sortable'), class_='scroll')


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
