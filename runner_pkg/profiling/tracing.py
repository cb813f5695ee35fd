"""Seeing a step's calls into torch from the interpreter, as a debugger would.

torch cannot tell that it is being watched. Under a function or dispatch mode it can: it then takes
other paths, with other results.
"""

import dis
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import lru_cache
from time import perf_counter
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType
from typing import Any, Protocol

import torch

from runner_pkg.compat import entry_points
from runner_pkg.compat.autograd import last_node_number
from runner_pkg.profiling import calls
from runner_pkg.profiling.stacks import is_model_code

COMPILED = 'which are compiled'
_DEBUGGED = 'since a debugger or a profiler is on'
MAX_EVENTS = 200_000
# An operator on Python's own numbers takes far less, and one on tensors about this at the least.
HEAVY_S = 3e-6
_NOTICEABLE_S = 2e-4
_OPERATORS = {'+': 'add', '-': 'sub', '*': 'mul', '/': 'div', '**': 'pow', '@': 'matmul'}
_OPERATORS['[]'] = '__getitem__'
_INSTRUCTIONS = {
    **dict.fromkeys(('BINARY_SUBSCR', 'BINARY_SLICE'), '__getitem__'),
    **dict.fromkeys(('STORE_SUBSCR', 'STORE_SLICE'), '__setitem__'),
    'COMPARE_OP': 'compare',
    'UNARY_NEGATIVE': 'neg',
    'UNARY_INVERT': 'invert',
    **dict.fromkeys(('TO_BOOL', 'UNARY_NOT'), '__bool__'),
}


@dataclass(slots=True)
class SeenCall:
    """It is valid only until the listener returns, since it holds the step's tensors.

    `offset` is that of its instruction in `frame`, if the frame has moved on. With no `op` it is an
    instruction that has made `nodes` of the graph, or has taken long. Only a function that is
    written in Python shows its `arguments` and its `result`.
    """

    frame: FrameType
    offset: int | None
    op: str
    seconds: float
    first_node: int
    nodes: int
    owner: torch.Tensor | None = None  # of a method
    arguments: Mapping[str, Any] | None = None
    result: Any = None


class Listener(Protocol):
    def on_python(self, seconds: float) -> None:
        """Time that has gone to no call."""

    def on_layer(self, layer: object | None, first_node: int) -> None:
        """One begins; or with None, the innermost ends."""

    def before_call(self, op: str, owner: torch.Tensor | None) -> None: ...

    def on_call(self, call: SeenCall) -> None: ...

    def on_backward(self, roots: Any) -> None: ...

    def on_giving_up(self, reason: str) -> None: ...


class _Role(IntEnum):
    MODEL = auto()  # followed instruction by instruction
    OTHER = auto()
    FUNCTION = auto()  # one of torch's, which counts as one call
    OPAQUE = auto()
    LAYER = auto()
    BACKWARD = auto()
    COMPILED = auto()
    RESIZING = auto()
    DEBUGGER = auto()


_NOT_TO_BE_TRACED = {
    _Role.COMPILED: COMPILED,  # it would compile us too
    _Role.RESIZING: 'since it calls `resize`, which Python 3.11 cannot trace',
    _Role.DEBUGGER: _DEBUGGED,
}


def _may_count_references(code: CodeType) -> bool:
    """numpy's `resize` fails if its array has one more, as it has while Python 3.11 traces it."""
    if sys.version_info >= (3, 12) or 'resize' not in code.co_names:
        return False
    loads = (each for each in dis.get_instructions(code) if each.opname == 'LOAD_METHOD')
    return any(load.argval == 'resize' for load in loads)


def _role_of(frame: FrameType) -> _Role:
    code, module = frame.f_code, str(frame.f_globals.get('__name__'))
    if entry_points.runs_compiled_code(code, module):
        return _Role.COMPILED
    if module == 'bdb' and code.co_name == 'set_trace':
        return _Role.DEBUGGER
    if _may_count_references(code):
        return _Role.RESIZING
    if entry_points.calls_a_layer(code):
        return _Role.LAYER
    if entry_points.runs_backward(code):
        return _Role.BACKWARD
    if code.co_name.startswith('__torch_'):
        return _Role.OPAQUE
    if calls.is_one_call(code, module):
        return _Role.OPAQUE if code.co_name in calls.TRIVIAL else _Role.FUNCTION
    return _Role.MODEL if is_model_code(frame) else _Role.OTHER


@lru_cache(maxsize=512)
def _operators_in(code: CodeType) -> dict[int, str]:
    """By offset, the instructions that may work on tensors with no call that we hear of."""
    found = {}
    for instruction in dis.get_instructions(code):
        name, symbol = instruction.opname, instruction.argrepr.rstrip('=')
        if name == 'BINARY_OP':
            found[instruction.offset] = _OPERATORS.get(symbol, symbol)
        elif name.endswith(('_IF_TRUE', '_IF_FALSE')):
            found[instruction.offset] = '__bool__'
        elif name in _INSTRUCTIONS:
            found[instruction.offset] = _INSTRUCTIONS[name]
        elif name.startswith('CALL'):  # as of `float`, which shows as no call
            found[instruction.offset] = ''
    return found


def _is_an_operator_of_its_own(frame: FrameType) -> bool:
    """Of a frame that an operator has led to: it is a container's or the like, and no tensor's."""
    module = str(frame.f_globals.get('__name__'))
    is_torchs = module.startswith('torch.') and not module.startswith('torch.nn.')
    name = frame.f_code.co_name  # a finalizer may run inside any instruction
    return name.startswith('__') and name not in ('__call__', '__del__') and not is_torchs


def _stop_in_a_child() -> None:
    if isinstance(tracer := getattr(sys.getprofile(), '__self__', None), CallTracer):
        tracer.stop()


if sys.platform != 'win32':
    os.register_at_fork(after_in_child=_stop_in_a_child)


def obstacle() -> str:
    """Why no step can be traced now, or ''."""
    if sys.version_info < (3, 11):  # where tracing writes each frame's variables back
        return 'which needs Python 3.11'
    if sys.gettrace() or sys.getprofile():
        return _DEBUGGED
    return ''


class CallTracer:
    """Of the thread that starts it. It reads the variables of torch's frames alone."""

    def __init__(self, listener: Listener) -> None:
        self.events = 0
        self._listener = listener
        self._roles: dict[int, tuple[_Role, CodeType]] = {}  # the code keeps its id its own
        self._layers: list[int] = []  # the ids of their frames
        self._light: set[tuple[int, int | None]] = set()  # instructions on no tensor
        self._is_on = self._sees_calls = False
        # What runs now. While there is an `_inside`, all below that frame belongs to it.
        self._frame: FrameType | None = None
        self._offset: int | None = None
        self._inside: FrameType | None = None
        self._op = ''
        self._ends: tuple[str, ...] = ()  # the events with which it ends
        self._calls_a_builtin = False
        self._began = self._python_s = 0.0
        self._node = last_node_number()
        self._trace, self._profile = self._on_trace, self._on_profile

    def start(self) -> None:
        # With this frame in it, the list would keep all the callers' variables until a collection.
        stack = [frame for frame, _ in walk_stack(sys._getframe(1))]
        for role in _NOT_TO_BE_TRACED.keys() & map(self._role, stack):
            self._listener.on_giving_up(_NOT_TO_BE_TRACED[role])
            return
        self._is_on = self._sees_calls = True
        sys._getframe().f_trace_opcodes = True  # Python 3.12 wants one before `settrace`
        self._began = perf_counter()
        sys.settrace(self._trace)
        for frame in stack:
            if self._role(frame) is _Role.MODEL and frame.f_trace is None:
                self._follow(frame)
        sys.setprofile(self._profile)

    def stop(self) -> None:
        self.stop_seeing_calls()
        self._is_on = False

    def stop_seeing_calls(self) -> None:
        """A debugger that has come in meanwhile stays."""
        self._sees_calls, self._frame, self._inside = False, None, None
        if sys.getprofile() is self._profile:
            sys.setprofile(None)
        if sys.gettrace() is self._trace:
            sys.settrace(None)
        for frame, _ in walk_stack(sys._getframe()):
            if frame.f_trace is self._trace:
                self._leave_alone(frame)

    def expect_backward(self) -> None:
        """Even after `stop_seeing_calls`."""
        if self._is_on and sys.getprofile() is None:
            sys.setprofile(self._profile)

    def _follow(self, frame: FrameType) -> None:
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = self._trace, False, True

    def _leave_alone(self, frame: FrameType) -> None:
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = None, True, False

    def _role(self, frame: FrameType) -> _Role:
        code = frame.f_code
        if (known := self._roles.get(id(code))) is None:
            known = self._roles[id(code)] = _role_of(frame), code
        return known[0]

    # The interpreter's events

    def _on_trace(self, frame: FrameType, event: str, _: object) -> Any:
        if event == 'opcode':
            if self._inside is None and self._sees_calls:
                self._end_instruction(perf_counter())
                self._frame, self._offset = frame, frame.f_lasti
                self._began = perf_counter()
        elif event == 'call':
            if self._inside is None and self._role(frame) is _Role.MODEL:
                self._follow(frame)
        elif event == 'return':  # a generator's frame lives on
            self._leave_alone(frame)

    def _on_profile(self, frame: FrameType, event: str, argument: Any) -> None:
        now = perf_counter()
        if event == 'call' and (reason := _NOT_TO_BE_TRACED.get(self._role(frame))):
            self._listener.on_giving_up(reason)
        elif not self._sees_calls:
            if event == 'call' and self._role(frame) is _Role.BACKWARD:
                sys.setprofile(None)
                self._tell(self._listener.on_backward, entry_points.first_argument(frame))
        elif self._inside is not None:
            if frame is self._inside and event in self._ends:
                self._come_out(frame, event, argument, now)
        elif event == 'c_call':
            self._begin_builtin(frame, argument, now)
        elif event == 'call':
            self._begin_function(frame, now)
        elif event == 'return':
            self._end_function(frame, now)

    def _begin_builtin(self, frame: FrameType, function: Any, now: float) -> None:
        if not (op := calls.op_of_builtin(function)):
            self._calls_a_builtin = True
            return
        self._end_instruction(now, is_whole=False)
        self._tell(self._listener.before_call, op, calls.owner_of(function))
        self._go_inside(frame, op, ('c_return', 'c_exception'))
        self._began = perf_counter()

    def _begin_function(self, frame: FrameType, now: float) -> None:
        role, name = self._role(frame), frame.f_code.co_name
        if role is _Role.OPAQUE or (self._operator() and not _is_an_operator_of_its_own(frame)):
            self._go_inside(frame, '', ('return',))  # the instruction goes on
            return
        self._end_instruction(now, is_whole=False)
        self._frame, self._offset = frame, None
        if role is _Role.FUNCTION:
            self._go_inside(frame, name, ('return',))
        elif role is _Role.LAYER:
            self._layers.append(id(frame))
            self._change_layer(entry_points.first_argument(frame))
        elif role is _Role.BACKWARD:
            self._tell(self._listener.on_backward, entry_points.first_argument(frame))
            self._go_inside(frame, 'backward', ('return',))
        self._began = perf_counter()

    def _end_function(self, frame: FrameType, now: float) -> None:
        self._end_instruction(now, is_whole=False)
        if self._layers and self._layers[-1] == id(frame):
            self._layers.pop()
            self._change_layer(None)
        self._frame, self._offset, self._began = frame.f_back, None, perf_counter()

    def _go_inside(self, frame: FrameType, op: str, ends: tuple[str, ...]) -> None:
        if self._sees_calls:
            self._inside, self._op, self._ends = frame, op, ends

    def _come_out(self, frame: FrameType, event: str, argument: Any, now: float) -> None:
        self._inside = None
        if not self._op:
            return
        call = self._call(frame, None, self._op, now)
        if event == 'return':
            call.arguments, call.result = frame.f_locals, argument
        else:
            call.owner = calls.owner_of(argument)
        if call.op != 'backward':
            self._tell(self._listener.on_call, call)
        if self._sees_calls:
            self._frame = frame.f_back if event == 'return' else frame
        self._offset, self._began = None, perf_counter()

    # What has run

    def _operator(self) -> str:
        if self._frame is None or self._offset is None:
            return ''
        return _operators_in(self._frame.f_code).get(self._offset, '')

    def _end_instruction(self, now: float, *, is_whole: bool = True) -> None:
        """It is not whole if it has only led to another function."""
        frame, seconds = self._frame, now - self._began
        self.events += 1
        if frame is None:
            return
        place = id(frame.f_code), self._offset
        is_heavy = seconds >= HEAVY_S and is_whole and self._offset is not None
        if not is_heavy:
            self._light.add(place)
        op = self._operator() if is_heavy else ''
        may_have_waited = (
            is_heavy
            and seconds >= calls.LEAST_WAIT_S
            and self._offset in _operators_in(frame.f_code)
            and not self._calls_a_builtin
        )
        self._calls_a_builtin = False
        if last_node_number() != self._node:
            self._tell(
                self._listener.on_call, self._call(frame, self._offset, self._operator(), now)
            )
        elif op and (place not in self._light or may_have_waited):
            self._tell(self._listener.on_call, self._call(frame, self._offset, op, now))
        elif may_have_waited:
            self._tell(self._listener.on_call, self._call(frame, self._offset, '', now))
        else:
            self._python_s += seconds
            if self._python_s >= _NOTICEABLE_S:
                self._hand_over_python_time()
        if self.events > MAX_EVENTS:
            self.stop_seeing_calls()

    def _call(self, frame: FrameType, offset: int | None, op: str, now: float) -> SeenCall:
        before, self._node = self._node, last_node_number()
        return SeenCall(frame, offset, op, now - self._began, before + 1, self._node - before)

    def _change_layer(self, layer: object | None) -> None:
        self._hand_over_python_time()
        self._tell(self._listener.on_layer, layer, self._node + 1)

    def _hand_over_python_time(self) -> None:
        seconds, self._python_s = self._python_s, 0.0
        self._tell(self._listener.on_python, seconds)

    def _tell(self, method: Any, *arguments: object) -> None:
        try:
            with entry_points.unseen_by_modes():
                method(*arguments)
        except Exception as error:  # a kind of tensor that cannot say its shape, for one
            if any(is_model_code(frame) for frame, _ in walk_tb(error.__traceback__)):
                raise  # from a signal's handler, and meant for the step
            self._listener.on_giving_up(f'for a {type(error).__name__} in the probe')
