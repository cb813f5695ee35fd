"""`runner-pkg predict`"""

import argparse

from runner_pkg.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument('checkpoint', help='a checkpoint, or anything else that load_from takes')
    parser.add_argument('--output', help="a new file (default: the run's predictions.jsonl)")
    options.add_run_options(parser)


def run(args: argparse.Namespace) -> int:
    cfg = options.configured(args)
    cfg.load_from, cfg.resume, cfg.fsdp = args.checkpoint, False, False
    options.build_runner(cfg).predict(output=args.output)
    return 0
