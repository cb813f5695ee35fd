"""The arguments that the commands which take a config share."""

import argparse
from typing import TYPE_CHECKING, Any

from runner_pkg.config.values import type_name

if TYPE_CHECKING:
    from runner_pkg.config.text import RunConfig


def add_config(
    parser: argparse.ArgumentParser, what: str = 'a Python, JSON or YAML config'
) -> None:
    parser.add_argument('config', help=what)
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help='override settings, as in train_cfg.max_epochs=5; may be repeated',
    )


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', help='for logs and checkpoints (default: work_dirs/NAME)')
    parser.add_argument(
        '--launcher',
        choices=('none', 'pytorch', 'slurm'),
        help='how the ranks were started (torchrun is detected)',
    )
    parser.add_argument('--progress', action='store_true', help='show a progress bar')
    add_trust(parser)
    # torch.distributed.launch passes this; the rank is read from the environment.
    parser.add_argument('--local-rank', '--local_rank', type=int, help=argparse.SUPPRESS)


def add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--trust-checkpoint', action='store_true', help='open checkpoints that can run code'
    )


def configured(args: argparse.Namespace) -> 'RunConfig':
    """The config, with the options of `add_config` and `add_run_options` applied."""
    from runner_pkg.config.load import load_config

    cfg = load_config(args.config, args.cfg_options)
    for key in ('work_dir', 'launcher', 'trust_checkpoint'):
        if getattr(args, key):
            cfg[key] = getattr(args, key)
    if args.progress:
        _add_hook(cfg, type='runner_pkg.ProgressBarHook')
    return cfg


def _add_hook(cfg: 'RunConfig', **hook: object) -> None:
    hooks = cfg.get('custom_hooks') or []
    if isinstance(hooks, list | tuple):  # anything else is left for the config check to name
        others = [each for each in hooks if type_name(each) != type_name(hook)]
        cfg.custom_hooks = [*others, hook]


def build_runner(cfg: 'RunConfig') -> Any:
    """Our Runner, or the subclass of it that `runner_type` names."""
    from runner_pkg.builders.services import runner_class

    return runner_class(cfg).from_cfg(cfg)


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'{text!r} is no whole number from 1 up')
    return int(text)
