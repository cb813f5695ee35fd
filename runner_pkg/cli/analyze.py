"""`runner-pkg analyze`: say where the time went in profiler traces."""

import argparse
import json

from runner_pkg.analysis.report.console import say
from runner_pkg.analysis.traces.analyze import analyze
from runner_pkg.analysis.traces.render import render


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('path', metavar='PATH', help='a trace (plain or gzip) or a folder of them')
    parser.add_argument('--json', action='store_true', help='print the result as JSON')


def run(args: argparse.Namespace) -> int:
    analysis = analyze(args.path)
    if args.json:
        # Unlike orjson, json escapes every control character, and all that is not ASCII.
        print(json.dumps(analysis.to_json(), indent=2))
    else:
        say(render(analysis).split('\n'))
    return 0
