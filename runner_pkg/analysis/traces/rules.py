"""Findings from the breakdowns of one or more traces."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import mean, median
from typing import Any

from runner_pkg.analysis.finding import Finding, worth_listing
from runner_pkg.analysis.traces.breakdown import Breakdown, Stalls

# A trace shows how long a stall is, but not what its fix would cost: workers compete with the
# training process, and some communication always remains. So each rule gives the least and the
# most of the stall that its fix may win back, and predicts the middle.
_MOST_OF_IT = (0.5, 1.0)
_ALL_OF_IT = (1.0, 1.0)
_SOME_OF_IT = (0.0, 1.0)
# Keeps the gain finite in a trace that holds nothing but the stall.
_MAX_SAVED_SHARE = 0.99
_MIN_WORKERS, _MAX_WORKERS = 2, 8


def find(traces: Sequence[Breakdown]) -> list[Finding]:
    """The worst case of each cause and place, largest gain first."""
    timed = [trace for trace in traces if trace.stalls.window_us > 0]
    findings: list[Finding] = []
    for trace in timed:
        of_rank = f' of rank {trace.rank}' if len(traces) > 1 and trace.rank is not None else ''
        findings += [_data_loading(trace.stalls, of_rank), *_hooks(trace.stalls, of_rank)]
    for shares in _communication_shares(timed):
        findings += [_communication(shares), *_straggler(shares)]
    worst: dict[tuple[str, str], Finding] = {}
    for finding in worth_listing(findings):
        worst.setdefault((finding.cause, finding.where), finding)
    return list(worst.values())


def _gain(share: float, won_back: tuple[float, float]) -> dict[str, Any]:
    def speedup(part: float) -> float:
        return 1 / (1 - min(share * part, _MAX_SAVED_SHARE))

    least, most = won_back
    return {
        'share': share,
        'speedup': speedup((least + most) / 2),
        'speedup_range': (speedup(least), speedup(most)),
    }


def _data_loading(stalls: Stalls, of_rank: str) -> Finding:
    share = stalls.data_us / stalls.window_us
    options = {}
    if stalls.loader_has_workers is False:
        # Enough of them to make a batch in the time that the rest of a step takes.
        needed = math.ceil(share / (1 - min(share, _MAX_SAVED_SHARE)))
        workers = min(max(needed + 1, _MIN_WORKERS), _MAX_WORKERS)
        options['train_dataloader.num_workers'] = workers
        fix = f'Use {workers} loader workers if cores are free, or make the transforms cheaper.'
    else:
        fix = 'Add loader workers if cores are free, or make the transforms cheaper.'
    return Finding(
        cause='data_loading',
        where='DataLoader',
        summary=f'{share:.0%} of the time{of_rank} goes to waiting for data.',
        fix=fix,
        cfg_options=options,
        **_gain(share, _MOST_OF_IT),
    )


def _hooks(stalls: Stalls, of_rank: str) -> Iterator[Finding]:
    for name, time_us in stalls.hook_us.items():
        share = time_us / stalls.window_us
        yield Finding(
            cause='hook',
            where=name,
            summary=f'{share:.0%} of the time{of_rank} goes to the hook {name}.',
            fix=f'Run {name} less often, or remove it.',
            **_gain(share, _ALL_OF_IT),
        )


def _communication_shares(traces: Sequence[Breakdown]) -> Iterator[dict[int | None, float]]:
    """For each job, the share of each rank's time that goes to collectives.

    Only traces of the same steps are compared, since a folder may hold several windows or jobs.
    """
    jobs: dict[object, dict[int | None, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trace in traces:
        if trace.stalls.communication_us is not None:
            steps = tuple(step.name for step in trace.steps)
            job = trace.file if trace.rank is None else (trace.world_size, steps)
            jobs[job][trace.rank].append(trace.stalls.communication_us / trace.stalls.window_us)
    for ranks in jobs.values():
        yield {rank: mean(shares) for rank, shares in ranks.items()}


def _communication(shares: dict[int | None, float]) -> Finding:
    # The last rank to arrive waits for nobody, so its time is the cost of the exchange itself.
    share = min(shares.values())
    fix = 'Exchange less often (accumulate gradients), or overlap the exchange with compute.'
    if len(shares) == 1:
        fix += " It may be a wait for a slower rank: analyse all ranks' traces together."
    return Finding(
        cause='communication',
        where='collectives',
        summary=f'{share:.0%} of the time goes to communication that no compute overlaps.',
        fix=fix,
        **_gain(share, _SOME_OF_IT),
    )


def _straggler(shares: dict[int | None, float]) -> Iterator[Finding]:
    if len(shares) < 2:
        return
    last = min(shares, key=shares.__getitem__)
    share = median(share for rank, share in shares.items() if rank != last) - shares[last]
    yield Finding(
        cause='straggler',
        where=f'rank {last}',
        summary=f"{share:.0%} of the other ranks' time goes to waiting for rank {last}.",
        fix=f'Even out the work: check the data, hooks and machine of rank {last}.',
        **_gain(share, _MOST_OF_IT),
    )
