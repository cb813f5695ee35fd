"""What the source says of one instruction: its line, the loop around it and what it calls."""

import ast
import dis
import linecache
import re
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from types import CodeType

from runner_pkg.analysis.timeline import Frame, Loop
from runner_pkg.logs.redact import redact_text
from runner_pkg.logs.stored import encodable
from runner_pkg.profiling import dependence

MAX_CODE_LENGTH = 160
_COMPREHENSIONS = ('<listcomp>', '<dictcomp>', '<setcomp>', '<genexpr>')
_STORE_ATTR = dis.opmap['STORE_ATTR']
_RANDOM = re.compile(
    r'(?i)rand|uniform|choice|shuffle|bernoulli|multinomial|permutation|jitter|augment|rng'
    r'|get_params|normal_?$'
)


def function_of(code: CodeType) -> str:
    """`Class.method` where Python says, and a comprehension as the function that holds it."""
    name: str = getattr(code, 'co_qualname', code.co_name)
    return re.sub(r'(\.<locals>\.<\w+(comp|expr)>)+$', '', name).replace('.<locals>', '')


def text_of(path: str, line: int) -> str:
    return encodable(redact_text(linecache.getline(path, line).strip())[:MAX_CODE_LENGTH])


def _line_at(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno


@lru_cache(maxsize=1024)
def _loops_in(code: CodeType) -> list[tuple[int, int]]:
    """The first and last line of each loop, shortest first."""
    lines, loops = list(code.co_lines()), dict[int, int]()
    jumps = [
        (each.argval, each.offset)
        for each in dis.get_instructions(code)
        if 'JUMP' in each.opname and each.argval < each.offset and 'NO_INTER' not in each.opname
    ]
    for target, offset in jumps:
        inside = [line for start, end, line in lines if line and target < end and start <= offset]
        if inside:
            loops[min(inside)] = max(loops.get(min(inside), 0), *inside)
    return sorted(loops.items(), key=lambda loop: loop[1] - loop[0])


@lru_cache(maxsize=4096)
def frame_at(code: CodeType, offset: int, own: bool) -> Frame:
    line, function = _line_at(code, offset), function_of(code)
    loop = next((each for each in _loops_in(code) if each[0] <= line <= each[1]), None)
    if code.co_name in _COMPREHENSIONS:
        loop = loop or (line, line)
    path = code.co_filename
    text = text_of(path, line)
    loops = dependence.loops_around(path, line, code.co_firstlineno) if loop else ()
    if 'sum(' in text and callee_at(code, offset) == 'sum':
        loop = line, line  # Python's own, which takes a tensor's items one by one
        loops = (Loop(line, line, ''), *loops)
    random = any(_RANDOM.search(name) for name in (function, *code.co_names))
    regrows = own and dependence.joins_to_itself(path, line)
    # Most of a library's files need not be parsed.
    may_keep = own or _STORE_ATTR in code.co_code[::2]
    kept = dependence.state_kept_by(path, code.co_firstlineno) if may_keep else ''
    is_invariant = bool(loops) and dependence.is_invariant(path, line, code.co_firstlineno)
    frame = Frame(function, encodable(path), line, text, own, loop, random, loops)
    return replace(frame, regrows=regrows, keeps=kept, is_invariant=is_invariant)


@lru_cache(maxsize=4096)
def callee_at(code: CodeType, offset: int) -> str:
    """A function written in C has no frame, so its name is read off the line. It needs 3.11."""
    if not hasattr(code, 'co_positions'):
        return ''
    first, last, start, end = next(islice(code.co_positions(), max(0, offset) // 2, None))
    if first is None or last is None or end is None or last - first > 20:
        return ''
    lines = [linecache.getline(code.co_filename, n).encode() for n in range(first, last + 1)]
    lines[-1] = lines[-1][:end]
    try:
        node = ast.parse(b'(%s)' % b''.join(lines)[start:], mode='eval').body
    except (SyntaxError, ValueError):
        return ''
    name = re.search(r'[\w.]+$', ast.unparse(node.func)) if isinstance(node, ast.Call) else None
    return name[0] if name else ''
