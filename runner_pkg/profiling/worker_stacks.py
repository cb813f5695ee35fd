"""Which functions a loader worker spends a batch in, from a thread that looks at its stack.

The diagnosis samples by a signal on the CPU's clock, which is cheap enough to run all the time. But
that clock ticks only every few milliseconds, and Python handles the signal after an operator has
returned. So a short transform would be billed to the next one.
"""

import sys
import threading
from collections import Counter
from time import perf_counter_ns
from types import CodeType, FrameType

from runner_pkg.logs.stored import encodable
from runner_pkg.profiling.source import function_of
from runner_pkg.profiling.stacks import is_model_code, is_tool

Function = tuple[str, str]  # its name, and where it is defined

GAP_S = 0.0005
MAX_DEPTH = 8
# A thread that wants the interpreter lock gets it this soon. By default it would wait 5 ms, and so
# see only the calls that give the lock up.
_SWITCH_INTERVAL_S = 2e-5


class StackSampler:
    """Within a `with` block, it adds up `times_ns` by the functions that `top` has called."""

    def __init__(self, top: CodeType) -> None:
        self.times_ns: Counter[tuple[Function, ...]] = Counter()
        self._top, self._stop = top, threading.Event()
        self._thread = threading.Thread(target=self._watch, args=[threading.get_ident()])

    def __enter__(self) -> None:
        self._usual_interval_s = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        sys.setswitchinterval(self._usual_interval_s)

    def _watch(self, thread: int) -> None:
        before_ns = perf_counter_ns()
        while not self._stop.wait(GAP_S):
            functions, now_ns = (
                self._functions(sys._current_frames().get(thread)),
                perf_counter_ns(),
            )
            self.times_ns[functions] += now_ns - before_ns
            before_ns = now_ns

    def _functions(self, frame: FrameType | None) -> tuple[Function, ...]:
        """The user's and those of libraries, outermost first; then the call into torch or numpy.

        Of the methods of one object, such as a transform, only the first that was called is kept.
        """
        frames = []
        while frame is not None and frame.f_code is not self._top:
            frames.append(frame)
            frame = frame.f_back
        found: list[Function] = []
        owners: set[int] = set()
        call: list[Function] = []
        for frame in reversed(frames):
            code, module = frame.f_code, str(frame.f_globals.get('__name__'))
            if module == __name__:  # the batch is just beginning or ending
                return ()
            if module.startswith('runner_pkg.profiling'):
                return (("the diagnosis's own probes", ''),)
            if is_model_code(frame):
                call, name = [], function_of(code)
                if code.co_varnames[:1] == ('self',):
                    owner = frame.f_locals.get('self')
                    name = '' if id(owner) in owners else f'{type(owner).__name__}.{code.co_name}'
                    owners.add(id(owner))
                if name and not code.co_name.endswith(('comp>', 'expr>')):
                    found.append((name, encodable(f'{code.co_filename}:{code.co_firstlineno}')))
            elif is_tool(frame) and not call:
                call = [(f'{module.partition(".")[0]}.{function_of(code)}', '')]
        return (*found, *call)[:MAX_DEPTH]
