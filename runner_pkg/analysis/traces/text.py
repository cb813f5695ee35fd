"""Names, times and sizes as they are shown in a terminal."""

from collections.abc import Sequence

from rich.cells import cell_len


def printable(text: object) -> str:
    """The text with control characters spelled out, so that a name cannot drive the terminal."""
    return ''.join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def shorten(name: str, width: int) -> str:
    shown = printable(name)
    return shown if len(shown) <= width else shown[: max(width - 3, 1)] + '...'


def format_time(time_us: float) -> str:
    if time_us >= 1e6:
        return f'{time_us / 1e6:.3f}s'
    return f'{time_us / 1e3:.3f}ms' if time_us >= 1e3 else f'{time_us:.3f}us'


def format_size(size_bytes: float) -> str:
    for unit, scale in (('GB', 1 << 30), ('MB', 1 << 20), ('KB', 1 << 10)):
        if abs(size_bytes) >= scale:
            return f'{size_bytes / scale:.2f} {unit}'
    return f'{size_bytes:.0f} B'


def align_columns(rows: Sequence[Sequence[str]], sides: str, indent: str = '') -> list[str]:
    """One line for each row. `sides` has a '<' or a '>' for each column, as in a format spec.

    Widths are in terminal cells, of which a Chinese character takes two. rich's own `Table` would
    take over a second for a thousand rows.
    """
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for text, side, width in zip(row, sides, widths, strict=True):
            padding = ' ' * (width - cell_len(text))
            if side == '<':
                cells.append(text + padding)
            else:
                cells.append(padding + text)
        lines.append(indent + '  '.join(cells).rstrip())
    return lines


def format_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Ruled lines, with the first column aligned left and the others right."""
    dashes = ['-' * max(map(cell_len, column)) for column in zip(titles, *rows, strict=True)]
    return align_columns([dashes, titles, dashes, *rows, dashes], '<' + '>' * (len(titles) - 1))
