"""What a trace says of how well the device is used."""

import re
from collections import Counter, defaultdict

import numpy as np

from runner_pkg.analysis.device_use import DEVICE_IS_THE_LIMIT, DeviceUse, Wait
from runner_pkg.analysis.traces.intervals import Intervals, covered_by
from runner_pkg.analysis.traces.kinds import Kind
from runner_pkg.analysis.traces.trace import Ints, Mask, Trace

MAX_WAITS = 2000  # only the longest are traced to their operator and line
_SYNC = re.compile(r'(Stream|Device|Event|Ctx)Synchronize|^(cuda|hip)Memcpy(WithStream)?$')
_HALF = re.compile(r'(?i)fp16|bf16|f16|half|bfloat|hgemm|h\d{3,}gemm')
_HAS_TF32 = re.compile(r'ampere|(sm_?|cutlass_)(8|9|10|12)\d')
_PLAIN_FLOAT32 = re.compile(r'^(?!.*tf32).*(sgemm|gemm_f32f32)')
# As in `train.py(31): step`. torch shortens the paths of installed packages.
_PYTHON = re.compile(r'(?!torch/|runner_pkg/|mmengine/|<)(.+\.py)\((\d+)\): (.+)')


def blocking_calls(trace: Trace) -> tuple[Mask, Mask]:
    """The syncs, and the copies of pageable memory, which block even with no sync after them."""
    runtime = trace.of_kind(Kind.RUNTIME)
    pageable = trace.of_kind(Kind.TRANSFER) & trace.named(lambda name: 'Pageable' in name)
    copies = runtime & trace.named(lambda name: 'MemcpyAsync' in name)
    copies[copies] = np.isin(trace.launch[copies], trace.launch[pageable])
    return runtime & trace.named(lambda name: bool(_SYNC.search(name))), copies


def _holder(trace: Trace, at: int, among: Ints, *, outermost: bool = False) -> int | None:
    """The innermost event among those that holds event `at`, on its thread."""
    holds = (trace.start_ns[among] <= trace.start_ns[at]) & (
        trace.end_ns[among] >= trace.end_ns[at]
    )
    around = among[holds & (trace.thread[among] == trace.thread[at])]
    if not len(around):
        return None
    lengths_ns = trace.end_ns[around] - trace.start_ns[around]
    return int(around[np.argmax(lengths_ns if outermost else -lengths_ns)])


def _waits(trace: Trace, window: Intervals, steps: int, *, pageable: bool) -> tuple[Wait, ...]:
    """An operator that copies and then syncs has waited once."""
    syncs, copies = blocking_calls(trace)
    inside = window.within_ns(trace.start_ns, trace.end_ns) > 0
    found = np.flatnonzero((syncs | copies) & inside)
    found = found[np.argsort(trace.start_ns[found] - trace.end_ns[found])[:MAX_WAITS]]
    operators = np.flatnonzero(trace.ranges('aten::'))
    own = np.flatnonzero(trace.of_kind(Kind.PYTHON) & trace.named(lambda n: bool(_PYTHON.match(n))))
    times_ns: defaultdict[tuple[str, str, str], Counter[int]] = defaultdict(Counter)
    for at in found.tolist():
        caller, function = _holder(trace, at, operators, outermost=True), _holder(trace, at, own)
        operator = '' if caller is None else trace.name_of(caller)
        python = None if function is None else _PYTHON.match(trace.name_of(function))
        is_upload = pageable and operator in ('aten::to', 'aten::_to_copy')
        if (copies[at] and not is_upload) or not (operator or python):  # the profiler's own sync
            continue
        where = f'{python[3]} ({python[1]}:{python[2]})' if python else operator
        key = 'copy' if is_upload else 'sync', where, operator or trace.names[trace.name[at]]
        times_ns[key][at if caller is None else caller] += int(
            trace.end_ns[at] - trace.start_ns[at]
        )
    waits = (
        Wait(*key, -(-len(each) // steps), each.total() / 1e9 / steps)
        for key, each in times_ns.items()
    )
    return tuple(sorted(waits, key=lambda wait: -wait.step_s))


def device_use(trace: Trace, window: Intervals, steps: int) -> DeviceUse:
    """Collectives do not count as work, since they may only be waiting."""
    compute = trace.of_kind(Kind.COMPUTE)
    if not (compute.any() and window.total_us):
        return DeviceUse()
    kernels = [trace.names[each] for each in np.unique(trace.name[compute])]
    transfers = (trace.names[each] for each in np.unique(trace.name[trace.of_kind(Kind.TRANSFER)]))
    pageable = any('HtoD' in name and 'Pageable' in name for name in transfers)
    has_products = any(re.search('gemm|conv|cudnn', name) for name in kernels)
    in_float32 = has_products and not any(map(_HALF.search, kernels))
    unused = {
        'mixed precision': in_float32,
        'TF32': in_float32
        and any(_HAS_TF32.search(n) and _PLAIN_FLOAT32.search(n) for n in kernels),
        'pinned memory': pageable,
    }
    busy = (covered_by(trace, compute) & window).total_us / window.total_us
    with_exchanges = covered_by(trace, trace.of_kind(Kind.COMPUTE, Kind.COMMUNICATION)) & window
    is_full = with_exchanges.total_us >= DEVICE_IS_THE_LIMIT * window.total_us
    return DeviceUse(
        limit='device' if is_full else 'host',
        busy=busy,
        waits=_waits(trace, window, max(1, steps), pageable=pageable),
        unused=tuple(name for name, is_unused in unused.items() if is_unused),
    )
