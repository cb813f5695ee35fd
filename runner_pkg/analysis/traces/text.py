"""Names, times and sizes as they are shown in a terminal."""

from collections.abc import Sequence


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


def format_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Ruled lines, with the first column aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        rest = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
        return '  '.join([cells[0].ljust(widths[0]), *rest])

    rule = line(['-' * width for width in widths])
    return [rule, line(titles), rule, *map(line, rows), rule]
