"""Running a script in this process as `python` would, and stepping in as it imports torch."""

import builtins
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from runner_pkg.errors import InputError


class EnoughSteps(SystemExit):
    """Raised inside the script's loop. `except Exception` lets it pass, and the status is 0."""


def check_script(path: str) -> None:
    if not os.path.isfile(path):
        hint = ' Give the script itself, without python.' if 'python' in path else ''
        raise InputError(f'{path}: no such file.{hint}')


def run_as_python_would(words: Sequence[str]) -> None:
    """`words` are a script or `-m` and a module, and then its arguments."""
    script = os.path.abspath(words[0])
    try:
        if words[0] == '-m':
            sys.argv, sys.path[:1] = list(words[1:]), [os.getcwd()]
            runpy.run_module(words[1], run_name='__main__', alter_sys=True)
        else:
            sys.argv, sys.path[:1] = list(words), [os.path.dirname(os.path.realpath(script))]
            _run_as_main(script)
    except Exception as error:
        _print_as_python_would(error, script)
        raise SystemExit(1) from None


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
    trace = trace if os.path.isfile(script) else error.__traceback__
    sys.excepthook(type(error), error.with_traceback(trace), trace)


@contextmanager
def after_import(name: str, then: Callable[[], None]) -> Iterator[None]:
    """Call `then` once that module is whole, which may be at once.

    A script may set OMP_NUM_THREADS or CUDA_VISIBLE_DEVICES before it imports torch or numpy.
    """
    if name in sys.modules:
        then()
        yield
        return
    sys.meta_path.insert(0, finder := _Finder(name, then))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder:
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then, self._asking = name, then, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._asking:
            return None
        self._asking = True
        try:
            spec = find_spec(name)
        finally:
            self._asking = False
        loader: Any = spec.loader if spec else None
        if loader is not None:
            execute = loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self._then()

            loader.exec_module = execute_and_tell
        return spec
