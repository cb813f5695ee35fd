"""`runner-pkg drill`"""

import argparse
from functools import partial

from runner_pkg.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument(
        '--steps', type=options.positive, default=12, help='the steps of each run (default: 12)'
    )
    parser.add_argument(
        '--kills',
        type=options.positive,
        default=3,
        help='how often to kill the second run (default: 3)',
    )


def run(args: argparse.Namespace) -> int:
    from runner_pkg.cli.trials.drill import drill

    say = partial(print, flush=True)
    return 0 if drill(args.config, args.cfg_options, args.steps, args.kills, say) else 1
