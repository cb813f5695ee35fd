"""`runner-pkg diagnose`"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import TextIO

from runner_pkg.profiling.scripts.running import check_script, run_as_python_would
from runner_pkg.profiling.scripts.session import diagnose


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', type=Path, help='default: work_dirs/<script name>')
    parser.add_argument('--steps', type=int, metavar='N', help='end the script after N steps')
    parser.add_argument(
        '--json', action='store_true', help='print the diagnosis as JSON, and all else to stderr'
    )
    parser.add_argument('script', help='a training script, as it would be given to python')
    parser.add_argument('args', nargs=argparse.REMAINDER, help="the script's own arguments")


def run(args: argparse.Namespace) -> int:
    check_script(args.script)
    work_dir = args.work_dir or Path('work_dirs', Path(args.script).stem)
    output = _take_standard_output() if args.json else None
    result, owner = None, os.getpid()
    try:
        with diagnose(work_dir, steps=args.steps) as result:
            run_as_python_would([args.script, *args.args])
    finally:
        if output and result and result.diagnosis and os.getpid() == owner:
            print(json.dumps(result.diagnosis.to_json(), indent=2), file=output, flush=True)
    return 0


def _take_standard_output() -> TextIO:
    """What the script prints, from C or at its exit too, then goes to standard error."""
    sys.stdout.flush()
    ours = os.fdopen(os.dup(1), 'w')
    os.dup2(2, 1)
    return ours
