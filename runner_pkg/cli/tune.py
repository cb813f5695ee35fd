"""`runner-pkg tune`"""

import argparse
import ast
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from runner_pkg import files
from runner_pkg.analysis.traces.text import align_columns
from runner_pkg.cli import options
from runner_pkg.cli.harness.runs import ScriptJob, open_harness
from runner_pkg.config.values import seconds
from runner_pkg.errors import InputError

if TYPE_CHECKING:
    from runner_pkg.cli.trials.tuning import Change

NUMERICS = 'the batch size, AMP, TF32, channels-last and compile'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser, 'a config; or a script with its arguments, as "train.py --lr 1"')
    parser.add_argument('--script', action='store_true', help='take it for a script')
    parser.add_argument('--budget', default='3m', help="time to spend, as '90s' (default: 3m)")
    parser.add_argument('--numerics', action='store_true', help=f'also try {NUMERICS}')
    parser.add_argument(
        '-o', '--output', type=Path, help='the config to write (default: NAME_tuned.py)'
    )


def _at_top_level(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.ClassDef | ast.Lambda):
            yield child
            yield from _at_top_level(child)


def _is_a_script(given: str) -> bool:
    """A config for training sets `train_cfg` or inherits, and trains nothing itself."""
    path = Path(given)
    if not path.is_file():
        return ' ' in given
    is_python = path.suffix.lower() == '.py'
    try:
        nodes = list(_at_top_level(ast.parse(path.read_bytes()))) if is_python else []
    except (SyntaxError, ValueError):
        return False  # reading it as a config says where
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    names |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    called = {getattr(node.func, 'attr', '') for node in nodes if isinstance(node, ast.Call)}
    trains = '__name__' in names or bool(called & {'backward', 'train', 'fit'})
    return bool(nodes) and (trains or not names & {'train_cfg', '_base_', 'read_base', '*'})


def _output_for(args: argparse.Namespace) -> Path:
    from runner_pkg.cli.trials.tuned import HEADER

    config = Path(args.config)
    output: Path = args.output or config.with_name(f'{config.stem}_tuned.py')
    if output.suffix != '.py':
        raise InputError(f'{output}: the name must end in .py.')
    if output.exists() and (
        output.resolve() == config.resolve() or not output.read_bytes().startswith(HEADER.encode())
    ):
        raise InputError(f'{output} exists and is yours. Choose another name with --output.')
    files.check_writable(output.parent, '--output')
    return output


def _table(changes: list['Change']) -> list[str]:
    rows, reasons = [('Predicted', 'Measured', 'Result', 'Verdict', 'Change')], []
    for change in changes:
        speedup, noise, verdict = change.timing.speedup, change.timing.noise, change.verdict
        predicted = f'{change.predicted:.2f}x' if change.predicted else '-'
        measured = f'{speedup:.2f}x' if speedup else '-'
        measured += '' if noise is None else f' +-{noise:.0%}'
        remark = '   (changes the mathematics)' if change.changes_results else ''
        word = verdict.verdict if verdict else '-'
        rows.append((predicted, measured, change.result, word, change.text + remark))
        if verdict and not verdict.is_the_same and change.result == 'kept':
            reasons.append(f'With {change.text}: {verdict.reason}')
    return ['', *align_columns(rows, '<<<<<'), *reasons] if changes else []


def run(args: argparse.Namespace) -> int:
    from runner_pkg.cli.trials.tuned import lines_to_change, tuned_config
    from runner_pkg.cli.trials.tuning import ConfigJob, Tuner

    job: ConfigJob | ScriptJob = ConfigJob(args.config, args.cfg_options)
    output, budget_s = None, seconds('--budget', args.budget)
    if not (args.script or _is_a_script(args.config)):
        output = _output_for(args)
    elif args.cfg_options or args.output or args.numerics:
        raise InputError(
            f'{args.config} is a script, and --cfg-options, --output and --numerics need a config.'
        )
    else:
        job = ScriptJob.of(args.config)
    with open_harness() as harness:
        tuner = Tuner(harness, job, budget_s, partial(print, flush=True))
        changes = tuner.run(args.numerics)
    lines, job = _table(changes), tuner.job
    if not job.options:
        more = '' if args.numerics or not output else f' --numerics also tries {NUMERICS}.'
        lines.append(
            f'{"No change won" if changes else "There is no safe change to try"}, '
            f'so nothing is written.{more}'
        )
    elif isinstance(job, ScriptJob):
        lines += ['To change:', *(f'  {x}' for x in lines_to_change(job.options, job.places))]
    print(*lines, sep='\n')
    if job.options and output:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(tuned_config(args.config, args.cfg_options, job.options, output), 'utf-8')
        print(f'Wrote {output}')
    return 0
