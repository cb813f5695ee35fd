"""`runner-pkg train`"""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from runner_pkg.cli import options
from runner_pkg.cli.harness.plan import SANDBOX_VARIABLE
from runner_pkg.config.values import type_name
from runner_pkg.errors import ConfigError

if TYPE_CHECKING:
    from runner_pkg.config.text import RunConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    options.add_run_options(parser)
    parser.add_argument(
        '--amp', action='store_true', help='train in mixed precision: bfloat16 if the device has it'
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='PATH',
        help='go on from PATH, or from the newest good checkpoint in the work_dir',
    )
    mode.add_argument(
        '--profile',
        action='store_true',
        help='profile a few steady steps, print a summary and stop',
    )
    mode.add_argument(
        '--smoke',
        action='store_true',
        help='rehearse a few steps, a validation, a save and a resume',
    )


def use_amp(cfg: 'RunConfig') -> None:
    from runner_pkg.builders.optim import has_several_optimizers

    given = cfg.get('optim_wrapper')
    for wrapper in given.values() if has_several_optimizers(given) else [given]:
        name = type_name({'type': 'OptimWrapper', **wrapper}) if isinstance(wrapper, dict) else None
        if name == 'OptimWrapper':
            wrapper.update(type='AmpOptimWrapper', dtype='auto')
        elif name != 'AmpOptimWrapper':
            raise ConfigError(
                f'{cfg.filename}: --amp needs optim_wrapper to be an OptimWrapper, not {name}.'
            )


def run(args: argparse.Namespace) -> int:
    cfg = options.configured(args)
    if args.amp:
        use_amp(cfg)
    if args.resume == '':  # an unset variable in a script must not start the run afresh
        raise ConfigError('--resume: the path is empty. Give --resume alone for the newest.')
    if args.resume:
        cfg.resume = args.resume
    if args.smoke:
        from runner_pkg.cli.trials.smoke import smoke

        smoke(cfg)
    elif args.profile:
        from runner_pkg.cli.trials.quick_profile import quick_profile

        quick_profile(cfg)
    elif folder := os.environ.get(SANDBOX_VARIABLE):
        from runner_pkg.cli.trials.sandbox import PROFILERS, sandboxed, trial_runner

        trial_runner(sandboxed(cfg, Path(folder), (*PROFILERS, 'ExportHook'))).train()
    else:
        options.build_runner(cfg).train()
    return 0
