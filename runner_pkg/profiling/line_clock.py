"""Which line of the model's code was running at each moment.

torch's `with_stack` names the functions, but not the lines in them. A torch mode would see each
call, but it changes what some of them compute. Python's own tracing changes nothing.
"""

import sys
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from time import time_ns
from types import FrameType
from typing import Any

from runner_pkg.logs.stored import encodable
from runner_pkg.profiling.stacks import is_model_code, is_tool
from runner_pkg.profiling.trace_file import Export


class LineClock:
    """It follows the user's code and that of model libraries, and torch's if neither is running."""

    def __init__(self) -> None:
        self._times_ns, self._lines = array('q', [0]), array('i', [0])
        self._numbers: dict[tuple[str, int] | None, int] = {None: 0}
        self._stack: list[int] = []  # the current line of each frame that is followed

    @contextmanager
    def running(self) -> Iterator[None]:
        if sys.gettrace() is not None:  # a debugger's, or that of a coverage tool
            yield
            return
        on_call = self._on_call
        sys.settrace(on_call)
        try:
            yield
        finally:
            if sys.gettrace() is on_call:
                sys.settrace(None)
            self._stack.clear()
            self._note(0)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if is_model_code(frame) or (not self._stack and is_tool(frame)):
            self._stack.append(0)
            return self._on_line
        return None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._stack:
            return None
        if event == 'line':
            place = frame.f_code.co_filename, frame.f_lineno
            self._stack[-1] = self._numbers.setdefault(place, len(self._numbers))
            self._note(self._stack[-1])
        elif event == 'return':
            self._stack.pop()
            self._note(self._stack[-1] if self._stack else 0)
        return self._on_line

    def _note(self, line: int) -> None:
        self._times_ns.append(time_ns())
        self._lines.append(line)

    def mark_operators(self, export: Export) -> None:
        """Give each operator of the steps' thread its `Line`.

        The middle of an operator is far enough from other lines for the two clocks to agree.
        """
        names = [place and _short(*place) for place in self._numbers]
        thread = export.steps[0]['tid']
        for event in export.events:
            if event.get('cat') == 'cpu_op' and event['tid'] == thread:
                middle_ns = sum(export.span_ns(event)) // 2
                if name := names[self._lines[bisect_right(self._times_ns, middle_ns) - 1]]:
                    event.setdefault('args', {})['Line'] = name


def _short(path: str, line: int) -> str:
    return encodable(f'{PurePath(*PurePath(path).parts[-2:])}:{line}')
