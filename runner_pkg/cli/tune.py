"""`runner-pkg tune`"""

import argparse
from functools import partial
from pathlib import Path

from runner_pkg import files
from runner_pkg.cli import options
from runner_pkg.errors import InputError

NUMERICS = 'the batch size, AMP, TF32, channels-last and compile'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument('--budget', default='3m', help="time to spend, as '90s' (default: 3m)")
    parser.add_argument('--numerics', action='store_true', help=f'also try {NUMERICS}')
    parser.add_argument(
        '-o', '--output', type=Path, help='the config to write (default: NAME_tuned.py)'
    )


def run(args: argparse.Namespace) -> int:
    from runner_pkg.analysis.traces.text import align_columns
    from runner_pkg.cli.trials.tuning import HEADER, Tuner, tuned_config
    from runner_pkg.config.values import seconds

    config = Path(args.config)
    output = args.output or config.with_name(f'{config.stem}_tuned.py')
    if output.suffix != '.py':
        raise InputError(f'{output}: the name must end in .py.')
    if output.exists() and (
        output.resolve() == config.resolve() or not output.read_bytes().startswith(HEADER.encode())
    ):
        raise InputError(f'{output} exists and is yours. Choose another name with --output.')
    files.check_writable(output.parent, '--output')
    tuner = Tuner(
        args.config, args.cfg_options, seconds('--budget', args.budget), partial(print, flush=True)
    )
    changes = tuner.run(args.numerics)
    rows = [('Predicted', 'Measured', 'Result', 'Change')]
    for change in changes:
        predicted = f'{change.predicted:.2f}x' if change.predicted else '-'
        measured = f'{change.measured:.2f}x' if change.measured else '-'
        measured += '' if change.noise is None else f' +-{change.noise:.0%}'
        remark = '   (changes the mathematics)' if change.changes_results else ''
        rows.append((predicted, measured, change.verdict, change.text + remark))
    if changes:
        print('', *align_columns(rows, '<<<<'), sep='\n')
    if not tuner.kept:
        more = '' if args.numerics else f' --numerics also tries {NUMERICS}.'
        print(
            f'{"No change won" if changes else "There is no safe change to try"}, '
            f'so nothing is written.{more}'
        )
        return 0
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(tuned_config(args.config, args.cfg_options, tuner.kept, output), 'utf-8')
    print(f'Wrote {output}')
    return 0
