"""The errors that are the user's to fix. The command line shows them with no traceback."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass


class InputError(ValueError):
    """A file, folder or argument cannot be used. The message names the cause and the place."""


class ConfigError(InputError, TypeError, RuntimeError):
    """A mistake in a config.

    It is a ValueError, a TypeError and a RuntimeError, because code written against mmengine
    catches each of them for such mistakes.
    """


class RunError(RuntimeError):
    """Training cannot go on, for a reason that the message states in full."""


class CheckpointError(RunError):
    """A checkpoint cannot be written or read."""


class StepError(RunError):
    """What a run has done from `step` on must not be kept. `rank` is where that was seen."""

    def __init__(self, message: str = '', step: int | None = None, rank: int | None = None) -> None:
        super().__init__(message)
        self.step, self.rank = step, rank


class NonFiniteError(StepError):
    """The loss or the weights became NaN or infinite."""


@dataclass(frozen=True)
class ResumeWarning:
    """Why a resume differs from a run that never stopped; or unless it is `certain`, why it may.

    With `if_random`, it becomes certain once the run is seen to draw random numbers.
    """

    text: str
    certain: bool = True
    if_random: bool = False


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that `word` most nearly spells, whatever the letter case."""
    by_lower = {str(choice).lower(): str(choice) for choice in choices}
    matches = difflib.get_close_matches(str(word).lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence to end an error with: the nearest choice, else all of them if they are few."""
    names = sorted(map(str, choices))
    match = nearest(word, names)
    if match:
        return f" Did you mean '{match}'?"
    return f' Choose from: {", ".join(names)}.' if 0 < len(names) <= 16 else ''


def a_few(names: list[str]) -> str:
    more = f' and {len(names) - 3} more' if len(names) > 3 else ''
    return ', '.join(names[:3]) + more
