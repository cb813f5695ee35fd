"""`runner-pkg time`"""

import argparse
import json
import sys
from contextlib import redirect_stdout

from runner_pkg.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument(
        '--steps', type=options.positive, default=30, help='the steps to time (default: 30)'
    )
    parser.add_argument(
        '--warmup', type=options.positive, default=5, help='the steps before those (default: 5)'
    )
    parser.add_argument('--json', action='store_true', help='print JSON, in seconds')


def run(args: argparse.Namespace) -> int:
    from runner_pkg.analysis.traces.text import align_columns
    from runner_pkg.cli.trials.timing import NAMES, measure
    from runner_pkg.config.load import load_config

    with redirect_stdout(sys.stderr):  # whatever the user's code prints must not spoil the JSON
        result = measure(load_config(args.config, args.cfg_options), args.warmup, args.steps)
    if args.json:
        print(json.dumps(result, indent=2))
        return 0
    print(f'{result["steps"]} steps on {result["device"]}: mean and standard deviation')
    rows = []
    for name in NAMES:
        step, spread, epoch = result[name], result['spread'][name], result['per_epoch'][name]
        step_text, epoch_text = 'not measured', ''
        if step is not None:
            step_text = f'{step * 1e3:.3f} +- {spread * 1e3:.3f} ms a step'
        if epoch is not None:
            epoch_text = f'{epoch:.2f} s an epoch'
        rows.append((name, step_text, epoch_text))
    print(*align_columns(rows, '<>>'), sep='\n')
    print(f'Loader overhead: {result["loader_overhead"]:.0%} of forward and backward')
    return 0
