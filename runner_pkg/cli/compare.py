"""`runner-pkg compare`: what changed between two runs, also as a gate for CI."""

import argparse
import json
import re
from pathlib import Path

from runner_pkg.analysis.compare import Pace, compare
from runner_pkg.analysis.report.console import reading, say
from runner_pkg.analysis.run import Run
from runner_pkg.errors import InputError


def _share(text: str) -> float:
    # A bare 0.05 could mean 5% or 0.05%.
    if not re.fullmatch(r'\d+(\.\d+)?%', text):
        raise argparse.ArgumentTypeError(f'{text!r} is no percentage. Write it as 5%.')
    return float(text[:-1]) / 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('a', metavar='A', type=Path, help='the baseline: a work_dir or run folder')
    parser.add_argument('b', metavar='B', type=Path, help='the run to judge')
    parser.add_argument(
        '--fail-slower',
        type=_share,
        metavar='PERCENT',
        help='exit with 1 if B is slower by more than this, as in 5%%, and beyond the noise',
    )
    parser.add_argument('--json', action='store_true', help='print the result as JSON')


def _pace(path: Path) -> Pace:
    with reading(path):
        return Pace.of(Run.at(path.expanduser()))


def run(args: argparse.Namespace) -> int:
    result = compare(_pace(args.a), _pace(args.b))
    limit, total = args.fail_slower, result.total
    over = limit is not None and (total.change or 0) > limit
    if over and total.beyond_noise is None:
        raise InputError(
            f'B is {total.change:.1%} slower, but a run is too short to tell that from noise. '
            'Train for more steps.'
        )
    failed = over and bool(total.beyond_noise)
    if args.json:
        print(json.dumps({**result.to_json(), 'limit': limit, 'failed': failed}, indent=2))
    else:
        say(result.lines())
        if failed:
            say([f'Failed: B is {total.change:.1%} slower, and the limit is {limit * 100:g}%.'])
    return int(failed)
