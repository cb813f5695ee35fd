"""`runner-pkg test`"""

import argparse

from runner_pkg.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument('checkpoint', help='a checkpoint, or anything else that load_from takes')
    options.add_run_options(parser)


def run(args: argparse.Namespace) -> int:
    cfg = options.configured(args)
    cfg.load_from, cfg.resume = args.checkpoint, False
    runner = options.build_runner(cfg)
    if cfg.get('test_dataloader') is None and cfg.get('val_dataloader') is not None:
        runner.logger.info('The config has no test_dataloader, so val_dataloader is used.')
        runner.val()
    else:
        runner.test()
    return 0
