"""`runner-pkg verify`"""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from runner_pkg.analysis.report.console import say
from runner_pkg.cli import options
from runner_pkg.cli.harness.plan import Observed
from runner_pkg.cli.harness.runs import Job, ScriptJob, TrialFailed, open_harness
from runner_pkg.cli.harness.timing import Timing
from runner_pkg.cli.harness.verdict import Judge, Verdict

FORMAT = 1
SECONDS = 10.0  # of steps, where their number is not given
ROUNDS, ROUNDS_IF_CLEAR, CLEAR_GAIN = 5, 3, 1.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('a', metavar='A', help='what would follow python, as in "old.py --lr 1"')
    parser.add_argument('b', metavar='B', help='the same for the changed script')
    parser.add_argument(
        '--steps',
        type=options.positive,
        metavar='N',
        help=f'updates to compare and to time (default: those of about {SECONDS:.0f} s)',
    )
    parser.add_argument('--json', action='store_true', help='print JSON')


@dataclass
class Verification:
    verdict: Verdict = Verdict('unknown', '')
    observed: Observed = field(default_factory=Observed)  # of A
    timing: Timing = field(default_factory=Timing)
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        timing = self.timing
        return {
            'format': FORMAT,
            'speedup': timing.speedup,
            'speedup_range': timing.range,
            **asdict(self.verdict),
            'steps': self.observed.steps,
            'step_s': {'a': timing.before_s, 'b': timing.after_s},
            'notes': self.notes,
        }

    def lines(self) -> list[str]:
        lines = f'{self.verdict.verdict.capitalize()}. {self.verdict.reason}'.splitlines()
        if self.timing.range and (speedup := self.timing.speedup):
            low, high = self.timing.range
            claim = 'faster' if low > 1 else 'slower' if high < 1 else 'within the noise'
            lines.append(
                f'B is {claim}: {speedup:.2f}x the speed of A ({low:.2f} to {high:.2f}), in '
                f'{self.timing.rounds} rounds.'
            )
        return [*lines, *self.notes]


def verify(a: Job, b: Job, steps: int | None, tell: Callable[[str], None]) -> Verification:
    found = Verification()
    with open_harness() as harness:
        try:
            tell('Recording A.')
            judge = Judge(harness, a, steps, SECONDS)
            observed = judge.observed
            tell(f'Holding B against its {observed.steps:,} steps.')
            found.verdict, found.observed = judge.verdict_on(b), observed
            if steps and observed.steps < steps and observed.was_stopped:
                found.notes.append(
                    f'Only {observed.steps:,} steps fitted into the temporary folder.'
                )
            if found.verdict.is_the_same and observed.was_stopped and observed.passes == 1:
                found.notes.append(
                    'These steps are all in the first pass over the data, so a fault in what is '
                    'cached for later passes would not show. Give more --steps.'
                )
            while observed.steps > 1 and not _is_settled(found):
                tell(f'Timing, round {found.timing.rounds + 1}.')
                found.timing.add_round(harness, a, b, steps=observed.steps)
        except TrialFailed as error:
            found.verdict = Verdict('unknown', str(error))
    return found


def _is_settled(found: Verification) -> bool:
    timing = found.timing
    low, high = timing.range or (0.0, CLEAR_GAIN)
    is_clear = low > CLEAR_GAIN or high < 1 / CLEAR_GAIN or not found.verdict.is_the_same
    return timing.rounds >= (ROUNDS_IF_CLEAR if is_clear else ROUNDS)


def run(args: argparse.Namespace) -> int:
    jobs = ScriptJob.of(args.a), ScriptJob.of(args.b)
    found = verify(*jobs, args.steps, partial(print, file=sys.stderr, flush=True))
    if args.json:
        print(json.dumps(found.to_json(), indent=2))
    else:
        say(found.lines())
    return 0 if found.verdict.is_the_same else 1
