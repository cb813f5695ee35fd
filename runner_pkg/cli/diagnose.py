"""`runner-pkg diagnose`"""

import argparse
import builtins
import os
import sys
from pathlib import Path
from types import ModuleType

from runner_pkg.errors import InputError
from runner_pkg.profiling.scripts.session import diagnose


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', type=Path, help='default: work_dirs/<script name>')
    parser.add_argument('--steps', type=int, metavar='N', help='end the script after N steps')
    parser.add_argument('script', help='a training script, as it would be given to python')
    parser.add_argument('args', nargs=argparse.REMAINDER, help="the script's own arguments")


def run(args: argparse.Namespace) -> int:
    script = os.path.abspath(args.script)
    if not os.path.isfile(script):
        hint = ' Give the script itself, without python.' if 'python' in args.script else ''
        raise InputError(f'{args.script}: no such file.{hint}')
    sys.argv = [args.script, *args.args]
    sys.path[:1] = [os.path.dirname(os.path.realpath(script))]
    with diagnose(args.work_dir or Path('work_dirs', Path(script).stem), steps=args.steps):
        try:
            _run_as_main(script)
        except Exception as error:
            _print_as_python_would(error, script)
            raise SystemExit(1) from None
    return 0


def _run_as_main(script: str) -> None:
    """runpy would change `sys.argv[0]`, and take the module away before the exit handlers run."""
    module = sys.modules['__main__'] = ModuleType('__main__')
    vars(module).update(__file__=script, __cached__=None, __builtins__=builtins)
    exec(compile(Path(script).read_bytes(), script, 'exec', dont_inherit=True), vars(module))


def _print_as_python_would(error: Exception, script: str) -> None:
    """From the script's first frame on."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename != script:
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)
