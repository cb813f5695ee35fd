"""What a trace says of how well the device is used."""

import re
from collections import defaultdict

import numpy as np

from runner_pkg.analysis.device_use import DEVICE_IS_THE_LIMIT, DeviceUse, Wait
from runner_pkg.analysis.traces.intervals import Intervals, covered_by
from runner_pkg.analysis.traces.kinds import Kind
from runner_pkg.analysis.traces.trace import Ints, Trace

MAX_WAITS = 2000  # only the longest are traced to their operator and line
SYNC = re.compile(r'(Stream|Device|Event|Ctx)Synchronize|^(cuda|hip)Memcpy(WithStream)?$')
_HALF = re.compile(r'(?i)fp16|bf16|f16|half|bfloat|hgemm|h\d{3,}gemm')
_HAS_TF32 = re.compile(r'ampere|(sm_?|cutlass_)(8|9|10|12)\d')
_PLAIN_FLOAT32 = re.compile(r'^(?!.*tf32).*(sgemm|gemm_f32f32)')
# As in `train.py(31): step`. torch shortens the paths of installed packages.
_PYTHON = re.compile(r'(?!torch/|runner_pkg/|mmengine/|<)(.+\.py)\((\d+)\): (.+)')


def _holder(trace: Trace, at: int, among: Ints, *, outermost: bool = False) -> str:
    """The name of the innermost event among those that holds event `at`, on its thread."""
    holds = (trace.start_ns[among] <= trace.start_ns[at]) & (
        trace.end_ns[among] >= trace.end_ns[at]
    )
    around = among[holds & (trace.thread[among] == trace.thread[at])]
    if not len(around):
        return ''
    lengths_ns = trace.end_ns[around] - trace.start_ns[around]
    chosen = around[np.argmax(lengths_ns if outermost else -lengths_ns)]
    return trace.names[int(trace.name[chosen])]


def _waits(trace: Trace, window: Intervals, steps: int, *, pageable: bool) -> tuple[Wait, ...]:
    """A copy from pageable memory blocks even where the trace has no sync after it."""
    runtime = trace.of_kind(Kind.RUNTIME)
    syncs = runtime & trace.named(lambda name: bool(SYNC.search(name)))
    copies = runtime & trace.named(lambda name: pageable and 'MemcpyAsync' in name)
    inside = window.within_ns(trace.start_ns, trace.end_ns) > 0
    found = np.flatnonzero((syncs | copies) & inside)
    found = found[np.argsort(trace.start_ns[found] - trace.end_ns[found])[:MAX_WAITS]]
    operators = np.flatnonzero(trace.ranges('aten::'))
    own = np.flatnonzero(trace.of_kind(Kind.PYTHON) & trace.named(lambda n: bool(_PYTHON.match(n))))
    times_ns: defaultdict[tuple[str, str, str], list[int]] = defaultdict(list)
    for at in found.tolist():
        operator = _holder(trace, at, operators, outermost=True)
        python = _PYTHON.match(_holder(trace, at, own))
        is_upload = pageable and operator in ('aten::to', 'aten::_to_copy')
        if (copies[at] and not is_upload) or not (operator or python):  # the profiler's own sync
            continue
        where = f'{python[3]} ({python[1]}:{python[2]})' if python else operator
        key = 'copy' if is_upload else 'sync', where, operator or trace.names[trace.name[at]]
        times_ns[key].append(int(trace.end_ns[at] - trace.start_ns[at]))
    waits = (
        Wait(*key, -(-len(each) // steps), sum(each) / 1e9 / steps)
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
