"""`runner-pkg init`"""

import argparse
import shlex
from importlib import resources
from pathlib import Path

from runner_pkg import files
from runner_pkg.errors import InputError

NAMES = ('config.py', 'project.py')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('folder', type=Path, help='where to write config.py and project.py')


def run(args: argparse.Namespace) -> int:
    files.check_writable(args.folder, 'init')
    for name in NAMES:
        if (args.folder / name).exists():
            raise InputError(f'{args.folder / name} exists already, so nothing was written.')
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in NAMES:
        template = resources.files('runner_pkg.cli') / 'starter' / f'{name}.txt'
        (args.folder / name).write_bytes(template.read_bytes())
    config = shlex.quote(str(args.folder / 'config.py'))
    print(f'Wrote {" and ".join(NAMES)} in {args.folder}. Train it:\n  runner-pkg train {config}')
    return 0
