"""What `report` and `compare` share: refusing a damaged run, and printing names from users."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from runner_pkg.analysis.traces.text import printable
from runner_pkg.errors import InputError


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A timeline can be valid JSON and still hold the wrong things, at any depth."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f'{path}: {error.strerror}.') from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = printable(f'{type(error).__name__}: {error}')
        raise InputError(f'{path}: the files of the run are damaged ({cause:.120}).') from None


def say(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or 'utf-8'
    text = '\n'.join(map(printable, lines))
    print(text.encode(encoding, errors='backslashreplace').decode(encoding))
