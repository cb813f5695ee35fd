"""Each moment of a step, given to one activity."""

from runner_pkg.analysis.traces.intervals import covered_by
from runner_pkg.analysis.traces.kinds import Kind
from runner_pkg.analysis.traces.parts import Floats, Steps
from runner_pkg.analysis.traces.trace import LOADER_PREFIX, STEP_PREFIX, Trace


def activities_us(trace: Trace, steps: Steps) -> dict[str, Floats]:
    """For each step, and adding up to it. Where several go on at once, the first one counts."""
    is_operator = trace.of_kind(Kind.OPERATOR) & ~trace.ranges(STEP_PREFIX, 'gloo:', 'nccl:')
    selections = {
        'compute kernels': trace.of_kind(Kind.COMPUTE),
        'copies and memsets': trace.of_kind(Kind.TRANSFER),
        'communication': trace.of_kind(Kind.COMMUNICATION),
        'data loading': trace.ranges(LOADER_PREFIX, 'data_wait'),
        'runtime calls': trace.of_kind(Kind.RUNTIME),
        'operators on the host': is_operator,
        'communication on the host': trace.ranges('gloo:'),
    }
    times_us, so_far, so_far_us = {}, trace.of_kind(), steps.duration_us * 0
    for name, selected in selections.items():
        so_far = so_far | selected
        with_it_us = covered_by(trace, so_far).within_ns(steps.start_ns, steps.end_ns) / 1000
        times_us[name], so_far_us = with_it_us - so_far_us, with_it_us
    times_us['Python and the rest'] = steps.duration_us - so_far_us
    return {name: own_us for name, own_us in times_us.items() if own_us.any()}
