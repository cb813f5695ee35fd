"""What the loader's workers did, from the tracks that ProfilerHook gives them."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from runner_pkg.analysis.traces.intervals import Intervals
from runner_pkg.analysis.traces.kinds import Kind
from runner_pkg.analysis.traces.trace import LOAD_BATCH, Trace

TOP_COUNT = 10


@dataclass(frozen=True)
class Function:
    name: str
    share: float  # of the time in batches, with all that it calls


@dataclass(frozen=True)
class Workers:
    """`busy_workers` is how many of them were making a batch, on average over the steps."""

    batches: int
    batch_us: float
    busy_workers: float
    functions: list[Function]


def workers_in(trace: Trace, window: Intervals) -> Workers | None:
    in_workers = trace.of_kind(Kind.WORKER)
    if not in_workers.any():
        return None
    is_batch = in_workers & trace.named(LOAD_BATCH.__eq__)
    is_begun = in_workers & trace.named(lambda name: name.startswith(LOAD_BATCH))
    length_ns = trace.end_ns - trace.start_ns
    total_ns = int(length_ns[is_batch].sum())
    if not total_ns:
        return None
    times_ns: Counter[str] = Counter()
    for event in np.flatnonzero(in_workers & ~is_begun).tolist():
        times_ns[trace.name_of(event)] += int(length_ns[event])
    busy_ns = window.within_ns(trace.start_ns[is_begun], trace.end_ns[is_begun]).sum()
    return Workers(
        batches=int(is_batch.sum()),
        batch_us=total_ns / 1000 / int(is_batch.sum()),
        busy_workers=float(busy_ns / 1000 / (window.total_us or 1)),
        functions=[Function(name, ns / total_ns) for name, ns in times_ns.most_common(TOP_COUNT)],
    )
