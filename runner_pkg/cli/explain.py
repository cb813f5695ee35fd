"""`runner-pkg explain`"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from runner_pkg.analysis.report.console import say
from runner_pkg.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('work_dir', type=Path, help='a work_dir, or one run folder in it')
    parser.add_argument('--json', action='store_true', help='print failure.json')
    options.add_trust(parser)


def run(args: argparse.Namespace) -> int:
    from runner_pkg.cli.trials.explain import explain

    failure = explain(args.work_dir.expanduser(), trust=args.trust_checkpoint)
    if failure and args.json:
        print(json.dumps(asdict(failure), indent=2))
    elif failure:
        say(failure.lines())
    return 0
