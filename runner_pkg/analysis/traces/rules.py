"""Findings from the breakdowns of one or more traces."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import mean, median, stdev
from typing import Any

from runner_pkg.analysis.device_use import WAIT_SHARE, words_for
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
    timed = [trace for trace in traces if trace.stalls.window_us > 0 and not trace.hides_device]
    findings: list[Finding] = []
    by_rank: dict[int | str, list[Breakdown]] = defaultdict(list)
    for trace in timed:
        by_rank[trace.file if trace.rank is None else trace.rank].append(trace)
    for own in by_rank.values():
        rank, windows = own[0].rank, [trace.stalls for trace in own]
        of_rank = f' of rank {rank}' if len(traces) > 1 and rank is not None else ''
        findings += [_data_loading(stalls, of_rank) for stalls in windows]
        findings += _hooks(windows, of_rank)
        findings += [finding for trace in own for finding in _waits(trace, of_rank)]
    for job in _jobs(timed):
        findings += [_communication(job), *_straggler(job), *_moving_straggler(job)]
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


def _hooks(windows: list[Stalls], of_rank: str) -> Iterator[Finding]:
    """A hook may act only now and then, so its share is of all of a rank's windows."""
    for name in dict.fromkeys(name for each in windows for name in each.hook_us):
        time_us = sum(each.hook_us.get(name, 0) for each in windows)
        share = time_us / sum(each.window_us for each in windows)
        yield Finding(
            cause='hook',
            where=name,
            summary=f'{share:.0%} of the time{of_rank} goes to the hook {name}.',
            fix=f'Remove {name}, run it less often, or make it cheaper.',
            **_gain(share, _ALL_OF_IT),
        )


def _waits(trace: Breakdown, of_rank: str) -> Iterator[Finding]:
    """At most the idle time that no other stall explains."""
    use, stalls = trace.use, trace.stalls
    if not use.waits or use.busy is None:
        return
    explained_us = stalls.data_us + sum(stalls.hook_us.values()) + (stalls.communication_us or 0)
    waited_us = sum(wait.step_s for wait in use.waits) * 1e6 * max(1, len(trace.steps))
    share = min(waited_us / stalls.window_us, 1 - use.busy - explained_us / stalls.window_us)
    if share >= WAIT_SHARE:
        cause, summary, fix = words_for(use.waits)
        summary = f'{share:.0%} of the time{of_rank} {summary}'
        yield Finding(
            cause, use.waits[0].where, summary=summary, fix=fix, **_gain(share, _MOST_OF_IT)
        )


def _jobs(traces: Sequence[Breakdown]) -> list[list[Breakdown]]:
    """Groups of one trace a rank, all of the same steps: a folder may hold several windows."""
    jobs: dict[object, dict[int | None, Breakdown]] = defaultdict(dict)
    for trace in traces:
        if trace.stalls.communication_us is not None:
            steps = tuple(step.name for step in trace.steps)
            job = trace.file if trace.rank is None else (trace.world_size, steps)
            jobs[job][trace.rank] = trace
    # In a window that lacks a rank which others have, the wait for it would look like traffic.
    groups = [list(ranks.values()) for ranks in jobs.values()]
    return [
        group
        for group in groups
        if not any(_ranks_of(group) < _ranks_of(other) for other in groups)
    ]


def _ranks_of(job: list[Breakdown]) -> set[tuple[int | None, int | None]]:
    return {(trace.rank, trace.world_size) for trace in job}


def _exchange_share(trace: Breakdown) -> float:
    return (trace.stalls.communication_us or 0) / trace.stalls.window_us


def _communication(job: list[Breakdown]) -> Finding:
    # The last rank to arrive waits for nobody, so its time is the cost of the exchange itself.
    share = min(map(_exchange_share, job)) - _moving_share(job)
    fix = 'Exchange less often (accumulate gradients), or overlap the exchange with compute.'
    if len(job) == 1:
        fix += " It may be a wait for a slower rank: analyse all ranks' traces together."
    return Finding(
        cause='communication',
        where='collectives',
        summary=f'{share:.0%} of the time goes to communication that no compute overlaps.',
        fix=fix,
        **_gain(share, _SOME_OF_IT),
    )


def _straggler(job: list[Breakdown]) -> Iterator[Finding]:
    last, *others = sorted(job, key=_exchange_share)
    if not others or _is_jitter(last, others):
        return
    share = median(map(_exchange_share, others)) - _exchange_share(last)
    yield Finding(
        cause='straggler',
        where=f'rank {last.rank}',
        summary=f"{share:.0%} of the other ranks' time goes to waiting for rank {last.rank}.",
        fix=f'Even out the work: check the data, hooks and machine of rank {last.rank}.',
        **_gain(share, _MOST_OF_IT),
    )


def _moving_share(job: list[Breakdown]) -> float:
    """What even the rank that waits least loses to whichever rank is last in each step."""
    by_step = zip(*([step.communication_us for step in each.steps] for each in job), strict=True)
    least = min(job, key=_exchange_share)
    moving_us = sum(step.communication_us for step in least.steps) - sum(map(min, by_step))
    share = moving_us / least.stalls.window_us
    return share if len(least.steps) >= 4 and share >= WAIT_SHARE else 0.0


def _moving_straggler(job: list[Breakdown]) -> Iterator[Finding]:
    if share := _moving_share(job):
        yield Finding(
            cause='straggler',
            where='another rank in each step',
            summary=f'{share:.0%} of the time goes to waiting for another rank in each step.',
            fix='Give the ranks batches of like length in each step: bucket by length, or pack.',
            **_gain(share, _MOST_OF_IT),
        )


def _is_jitter(last: Breakdown, others: list[Breakdown]) -> bool:
    """Equal ranks take turns at being late, so the lag must exceed twice its standard error."""
    lags_us = [
        median(other.steps[n].communication_us for other in others) - step.communication_us
        for n, step in enumerate(last.steps)
    ]
    return len(lags_us) > 1 and mean(lags_us) < 2 * stdev(lags_us) / math.sqrt(len(lags_us))
