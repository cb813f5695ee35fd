"""`runner-pkg time`"""

import argparse
import json
import sys
from contextlib import redirect_stdout

from runner_pkg.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument('--steps', type=options.positive, default=30, help='to time (default: 30)')
    parser.add_argument('--warmup', type=options.positive, default=5, help='before (default: 5)')
    parser.add_argument('--json', action='store_true', help='print JSON, in seconds')


def run(args: argparse.Namespace) -> int:
    from runner_pkg.config.load import load_config
    from runner_pkg.trials.timing import NAMES, measure

    with redirect_stdout(sys.stderr):  # whatever the user's code prints must not spoil the JSON
        result = measure(load_config(args.config, args.cfg_options), args.warmup, args.steps)
    if args.json:
        print(json.dumps(result, indent=2))
        return 0
    print(f'{result["steps"]} steps on {result["device"]}: mean and standard deviation')
    for name in NAMES:
        step, spread, epoch = result[name], result['spread'][name], result['per_epoch'][name]
        text = (
            'not measured' if step is None else f'{step * 1e3:9.3f} +- {spread * 1e3:.3f} ms a step'
        )
        print(f'{name:18} {text:34}' + ('' if epoch is None else f'{epoch:10.2f} s an epoch'))
    print(f'Loader overhead: {result["loader_overhead"]:.0%} of forward and backward')
    return 0
