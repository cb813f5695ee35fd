"""One cause of slowness: how much, where, what to change and what that gains."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

MIN_SPEEDUP = 1.05


@dataclass(frozen=True)
class Finding:
    """One cause of slowness, with its place, its fix and the gain to expect."""

    cause: str
    where: str
    share: float
    speedup: float
    speedup_range: tuple[float, float]
    summary: str
    fix: str
    cfg_options: dict[str, Any] = field(default_factory=dict)
    rule: str = ''  # the function that found it
    file: str | None = None
    line: int | None = None
    code: str | None = None  # the text of that line
    call: str | None = None  # the library call below it
    changes_results: bool = False  # beyond the last bits and the stream of random numbers
    has_config_file: bool = True  # or else `cfg_options` are for the Runner's arguments

    def lines(self) -> list[str]:
        low, high = self.speedup_range
        gain = f'Expected: {self.speedup:.2f}x faster ({low:.2f} to {high:.2f})'
        head = [self.summary, *([f'    {self.source}'] if self.source else [])]
        if not self.cfg_options:
            return [*head, f'  {self.advice}   {gain}']
        return [*head, f'  {self.advice}', f'  Try {self.flags}   {gain}']

    @property
    def advice(self) -> str:
        return f'{self.fix} This changes the mathematics.' if self.changes_results else self.fix

    @property
    def source(self) -> str:
        return '   -> '.join(filter(None, [self.code, self.call])) if self.code else ''

    @property
    def flags(self) -> str:
        options = (f'{key}={value}' for key, value in self.cfg_options.items())
        if self.has_config_file:
            return shlex.join(['--cfg-options', *options])
        return f"{', '.join(options)} in the Runner's arguments"


def worth_listing(findings: Iterable[Finding]) -> list[Finding]:
    """The findings that gain enough to act on, largest gain first."""
    kept = [finding for finding in findings if finding.speedup >= MIN_SPEEDUP]
    return sorted(kept, key=lambda finding: -finding.speedup)


def counted(count: int, noun: str) -> str:
    return f'{count:,} {noun}' if count == 1 else f'{count:,} {noun}s'
