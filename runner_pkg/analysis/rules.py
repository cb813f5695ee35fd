"""The registry of rules, and running them so that none can harm a run."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from typing import TypeVar

import msgspec
import orjson

from runner_pkg.analysis.evidence import Evidence
from runner_pkg.analysis.finding import Finding
from runner_pkg.files import jsonable
from runner_pkg.logs.redact import redact_text

Rule = Callable[[Evidence], Iterable[Finding] | None]
R = TypeVar('R', bound=Rule)
RULES: dict[str, Rule] = {}


def rule(function: R) -> R:
    """Register a function from a run's evidence to findings. Every diagnosis then calls it."""
    RULES[f'{function.__module__}.{function.__name__}'] = function
    return function


def apply_rules(evidence: Evidence) -> tuple[list[Finding], list[str]]:
    """All findings, and a line for each rule that failed."""
    findings, failures = [], []
    for name, function in RULES.items():
        try:
            findings += [_checked(finding, name) for finding in function(evidence) or ()]
        except Exception as error:
            reason = f'{type(error).__name__}: {error}'.split('\n')[0]
            failures.append(redact_text(f'The diagnosis rule {name} failed: {reason}'))
    return findings, failures


def _checked(finding: object, name: str) -> Finding:
    """As it will be saved, so that a finding which cannot be saved fails its own rule alone."""
    if not isinstance(finding, Finding):
        raise TypeError(f'it gave a {type(finding).__name__}, not a Finding')
    content = orjson.dumps(asdict(replace(finding, rule=name)), jsonable)
    return msgspec.json.decode(content, type=Finding)
