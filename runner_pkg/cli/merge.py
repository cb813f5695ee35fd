"""`runner-pkg merge`"""

import argparse
from pathlib import Path

from runner_pkg import files
from runner_pkg.cli import options
from runner_pkg.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('checkpoint', type=Path, help='the folder that an FSDP run saved')
    parser.add_argument('output', type=Path, help='the file to write')
    options.add_trust(parser)


def run(args: argparse.Namespace) -> int:
    from runner_pkg.state import reading, sharded, writer

    if not (args.checkpoint / reading.SHARDED_INDEX).is_file():
        raise InputError(f'{args.checkpoint} is not the folder of a sharded checkpoint.')
    if args.output.exists():
        raise InputError(f'{args.output} exists already. Choose another name.')
    files.check_writable(args.output.parent, 'merge')
    index = reading.read(args.checkpoint, trust=args.trust_checkpoint)
    writer.write_checkpoint(sharded.fill(args.checkpoint, index), args.output)
    print(f'Wrote {args.output}')
    return 0
