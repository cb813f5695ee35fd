"""Where the time of one trace went."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from runner_pkg.analysis.device_use import DeviceUse
from runner_pkg.analysis.traces.device_use import device_use
from runner_pkg.analysis.traces.intervals import Intervals, covered_by
from runner_pkg.analysis.traces.kinds import DEVICE, HOST, Kind, is_known_to_compute
from runner_pkg.analysis.traces.memory import Peak, memory_usage
from runner_pkg.analysis.traces.operators import Operator, host_operators, kernels
from runner_pkg.analysis.traces.trace import LOADER_PREFIX, STEP_PREFIX, Trace
from runner_pkg.analysis.traces.workers import Workers, workers_in

TOP_COUNT = 10
LARGE_SHARE = 0.05  # of the device's time

_HOOK = 'hook: '
_NO_KERNELS = (
    'There is a device, but none of its kernels. Whoever first waits for it seems to take its '
    "time, so this trace gets no findings. Record the device's activity too."
)


@dataclass(frozen=True)
class Step:
    name: str
    duration_us: float
    communication_us: float


@dataclass(frozen=True)
class DeviceTime:
    span_us: float
    idle_us: float
    compute_us: float
    non_compute_us: float
    communication_us: float
    comm_overlap_pct: float | None


@dataclass(frozen=True)
class Total:
    name: str
    total_us: float
    calls: int


@dataclass(frozen=True)
class Stalls:
    """The time within the steps that each cause took while nothing was being computed."""

    window_us: float
    data_us: float
    loader_has_workers: bool | None
    hook_us: dict[str, float]
    communication_us: float | None


@dataclass(frozen=True)
class Breakdown:
    file: str
    rank: int | None
    world_size: int | None
    notes: tuple[str, ...]
    steps: list[Step]
    device: DeviceTime | None
    stalls: Stalls
    top_kernels: list[Total]
    top_operators: list[Total]
    hides_device: bool = False
    use: DeviceUse = DeviceUse()
    unknown_kernels: list[Total] = field(default_factory=list)
    memory: list[Peak] = field(default_factory=list)
    workers: Workers | None = None


def break_down(trace: Trace) -> Breakdown:
    is_step = trace.ranges(STEP_PREFIX)
    everything = covered_by(trace, trace.of_kind(*HOST, *DEVICE))
    window = covered_by(trace, is_step) if is_step.any() else everything.hull()
    stalls, exchange = _stalls(trace, window)
    operators = host_operators(trace, trace.of_kind(Kind.OPERATOR, Kind.RANGE) & ~is_step)
    top_kernels = _largest(kernels(trace), lambda row: row.device_us)
    return Breakdown(
        file=str(trace.path),
        rank=trace.rank,
        world_size=trace.world_size,
        notes=(*trace.notes, _NO_KERNELS) if trace.hides_device else trace.notes,
        hides_device=trace.hides_device,
        steps=_steps(trace, exchange),
        device=_device_time(trace),
        stalls=stalls,
        use=device_use(trace, window, int(is_step.sum())),
        top_kernels=top_kernels,
        unknown_kernels=_of_no_known_kind(trace, top_kernels),
        top_operators=_largest(operators, lambda row: row.self_cpu_us),
        memory=[usage.peak for usage in memory_usage(trace)],
        workers=workers_in(trace, window),
    )


def _steps(trace: Trace, exchange: Intervals) -> list[Step]:
    at = trace.steps
    start_ns, end_ns = trace.start_ns[at], trace.end_ns[at]
    exchange_ns = exchange.within_ns(start_ns, end_ns)
    columns = (trace.name[at].tolist(), (end_ns - start_ns).tolist(), exchange_ns.tolist())
    return [
        Step(trace.names[name], duration_ns / 1000, stall_ns / 1000)
        for name, duration_ns, stall_ns in zip(*columns, strict=True)
    ]


def _largest(rows: list[Operator], time_us: Callable[[Operator], float]) -> list[Total]:
    top = sorted(rows, key=lambda row: (-time_us(row), row.name))[:TOP_COUNT]
    return [Total(row.name, time_us(row), row.calls) for row in top]


def _of_no_known_kind(trace: Trace, largest: list[Total]) -> list[Total]:
    on_device, computes = trace.of_kind(*DEVICE), trace.of_kind(Kind.COMPUTE)
    least_us = LARGE_SHARE * (trace.end_ns - trace.start_ns)[on_device].sum() / 1000
    computing = {trace.names[name] for name in np.unique(trace.name[computes])}
    large = (each for each in largest if each.total_us >= least_us and each.name in computing)
    return [kernel for kernel in large if not is_known_to_compute(kernel.name)]


def _device_time(trace: Trace) -> DeviceTime | None:
    on_device = trace.of_kind(*DEVICE)
    if not on_device.any():
        return None
    busy = covered_by(trace, on_device)
    compute = covered_by(trace, trace.of_kind(Kind.COMPUTE))
    exchange = covered_by(trace, trace.of_kind(Kind.COMMUNICATION))
    overlap_us = (exchange & compute).total_us
    return DeviceTime(
        span_us=busy.hull().total_us,
        idle_us=(busy.hull() - busy).total_us,
        compute_us=compute.total_us,
        non_compute_us=(busy - compute).total_us,
        communication_us=exchange.total_us,
        comm_overlap_pct=100 * overlap_us / exchange.total_us if exchange.total_us else None,
    )


def _stalls(trace: Trace, window: Intervals) -> tuple[Stalls, Intervals]:
    """The stalls, and when those in communication took place."""
    # While the device works through its queue, a wait on the host costs nothing.
    exposed = window - covered_by(trace, trace.of_kind(Kind.COMPUTE))
    hooks = {name: covered_by(trace, trace.ranges(f'{_HOOK}{name}.')) for name in _hooks(trace)}
    in_hooks = covered_by(trace, trace.ranges(_HOOK))
    # A hook that reads a loader of its own is to blame for that time.
    data = covered_by(trace, trace.ranges(LOADER_PREFIX, 'data_wait')) - in_hooks

    on_device, on_host = trace.of_kind(Kind.COMMUNICATION), trace.ranges('gloo:')
    # gloo runs on threads of its own, and holds training up only when the others have no work.
    working = covered_by(trace, trace.ranges('aten::'))
    exchange = covered_by(trace, on_device) | (covered_by(trace, on_host) - working)
    exchange = (exchange & exposed) - data - in_hooks

    has_workers = None
    for loader, verdict in (('_SingleProcess', False), ('_MultiProcessing', True)):
        if trace.ranges(LOADER_PREFIX + loader).any():
            has_workers = verdict
    stalls = Stalls(
        window_us=window.total_us,
        data_us=(data & exposed).total_us,
        loader_has_workers=has_workers,
        hook_us={name: (spans & exposed).total_us for name, spans in hooks.items()},
        communication_us=exchange.total_us if (on_device | on_host).any() else None,
    )
    return stalls, exchange


def _hooks(trace: Trace) -> list[str]:
    ranges = (name.removeprefix(_HOOK) for name in trace.names if name.startswith(_HOOK))
    # The profiler's own work is there only because the steps are being traced.
    classes = {name.rpartition('.')[0] for name in ranges} - {'', 'ProfilerHook', 'NPUProfilerHook'}
    return sorted(classes)
