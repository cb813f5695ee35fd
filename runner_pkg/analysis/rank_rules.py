"""Findings about waiting for other ranks."""

from statistics import median_low

from runner_pkg.analysis.data_rules import batch_cost, costliest, culprit
from runner_pkg.analysis.evidence import WAITING, Evidence, about, own_work
from runner_pkg.analysis.finding import Finding
from runner_pkg.analysis.rules import rule
from runner_pkg.analysis.timeline import RankTimeline

COMMUNICATION_SHARE = 0.2  # gradient traffic is wanted, up to this
STRAGGLER_SHARE = 0.1


def _busy_s(rank: RankTimeline) -> float:
    return sum(own_work(rank.steady).values())


@rule
def straggler(run: Evidence) -> list[Finding]:
    """`straggler`: one rank is 10% behind the typical one. `where` names it and the phase, as in
    `rank 1: forward`.
    """
    if len(run.ranks) < 2:
        return []
    slowest = max(run.ranks, key=_busy_s)
    excess_s = _busy_s(slowest) - median_low(map(_busy_s, run.ranks))
    if excess_s < STRAGGLER_SHARE * run.train_s:
        return []
    beyond = {
        name: seconds - run.steady[name] for name, seconds in own_work(slowest.steady).items()
    }
    phase = max(beyond, key=lambda name: beyond[name])
    activity = {'data_wait': 'data loading'}.get(phase, phase.replace(':', ' ').replace('_', ' '))
    if phase == 'data_wait':
        alone = Evidence([slowest])
        hotspot, _ = costliest(alone)
        where, _ = culprit(alone, batch_cost(alone), hotspot)
        activity += f', {where}'
    return run.finding(
        'straggler',
        f'rank {slowest.rank}: {activity}',
        excess_s,
        about(excess_s, 0.2),
        f'goes to waiting for rank {slowest.rank} (on {slowest.host}), which is slow in '
        f'{activity}.',
        'Even out the work, or check that machine.',
    )


def _uneven_s(run: Evidence) -> float:
    """What even the rank that waits least loses to batches of unlike size, in the same step."""
    sizes = [rank.data.sizes for rank in run.ranks if rank.data]
    steps = list(zip(*sizes, strict=False)) if len(sizes) == len(run.ranks) > 1 else []
    largest_mean = max((sum(each[: len(steps)]) for each in sizes), default=0)
    if not (steps and largest_mean):
        return 0.0
    foreseen_s = (sum(map(max, steps)) / largest_mean - 1) * run.seconds('forward', 'backward')
    return float(min(foreseen_s, *(rank.steady.get(WAITING, 0.0) for rank in run.ranks)))


@rule
def moving_straggler(run: Evidence) -> list[Finding]:
    """`straggler`: 10% of the time goes to waiting for whichever rank has the largest batch, so
    that no rank's total stands out.
    """
    seconds = _uneven_s(run)
    if seconds < STRAGGLER_SHARE * run.train_s:
        return []
    return run.finding(
        'straggler',
        'the rank with the longest batch',
        seconds,
        about(0.9 * seconds, 0.3),
        'goes to waiting for the rank with the longest batch, which is another in each step.',
        'Give the ranks batches of like length in each step: bucket by length, or pack sequences.',
    )


@rule
def communication(run: Evidence) -> list[Finding]:
    """`communication`: gradient traffic that no compute hides takes 20% of the time. It suggests
    `accumulative_counts`.

    The rank that waits least waits for no other, so its wait is the traffic itself.
    """
    if len(run.ranks) < 2:
        return []
    seconds = min(rank.steady.get(WAITING, 0.0) for rank in run.ranks) - _uneven_s(run)
    if seconds < COMMUNICATION_SHARE * run.train_s:
        return []
    factor = 4
    counts = run.facts.accumulation * factor
    saving_s = (seconds + run.seconds('optimizer')) * (1 - 1 / factor)
    return run.finding(
        'communication',
        'gradient all-reduce',
        seconds,
        about(saving_s, 0.2),
        'goes to gradient traffic that backward does not hide.',
        f'Accumulate {counts} steps for each update. This makes the batch {factor} times as large.',
        {'optim_wrapper.accumulative_counts': counts},
        changes_results=True,
    )
