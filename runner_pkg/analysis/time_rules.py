"""Findings about hooks, validation, saves, garbage collection and ranks."""

import math
import re
from statistics import median_low

from runner_pkg.analysis.data_rules import (
    COMPUTE,
    batch_cost,
    culprit,
)
from runner_pkg.analysis.evidence import WAITING, Evidence, about, own_work
from runner_pkg.analysis.finding import Finding
from runner_pkg.analysis.rules import rule
from runner_pkg.timeline.record import HookFacts, RankTimeline

# Validation, checkpoints and gradient traffic are wanted. They are findings only above these
# shares.
VALIDATION_SHARE = 0.15
CHECKPOINT_SHARE = 0.08
COMMUNICATION_SHARE = 0.2
STRAGGLER_SHARE = 0.1
TARGET_SHARE = 0.04
# Below this, a hook that does its job is not worth a finding, however small the step.
HOOK_FLOOR_S = 100e-6


@rule
def hooks(run: Evidence) -> list[Finding]:
    findings = []
    for phase, seconds in run.steady.items():
        if not phase.startswith('hook:'):
            continue
        name = phase.removeprefix('hook:')
        seconds -= min(seconds, run.first.one_off.get(phase, 0.0))
        if seconds / run.steps < HOOK_FLOOR_S:
            continue
        path = run.facts.hooks.get(name, HookFacts()).path
        fix = f'Remove it{f" ({path})" if path else ""}, run it less often, or make it cheaper.'
        first_step_s = run.first.train.get(phase, 0.0) - run.first.steady.get(phase, 0.0)
        saving_s = seconds + min(first_step_s, seconds / run.steps)
        findings += run.finding('hook', name, seconds, about(saving_s), f'goes to {name}.', fix)
    return findings


def _thinned(
    run: Evidence, seconds: float, count: int, interval: int, limit: int
) -> tuple[int, float]:
    """A longer interval that brings the share near the target, and the seconds that it saves."""
    rest_s = run.train_s - seconds
    factor = math.ceil(seconds / max(rest_s * TARGET_SHARE, 1e-9))
    longer = max(interval, min(interval * factor, limit))
    left = math.ceil(count * interval / longer)
    return longer, seconds * (1 - left / count)


@rule
def validation(run: Evidence) -> list[Finding]:
    seconds, count, facts = run.seconds('validation'), run.first.validations, run.facts
    if count < 2 or seconds < VALIDATION_SHARE * run.train_s or not facts.val_interval:
        return []
    unit, limit = (
        ('epochs', facts.max_epochs or 1) if facts.by_epoch else ('steps', facts.max_iters)
    )
    longer, saving_s = _thinned(run, seconds, count, facts.val_interval, limit)
    return run.finding(
        'validation',
        'val_dataloader',
        seconds,
        about(saving_s),
        f'goes to {count} validations.',
        f'Validate every {longer} {unit}, or on fewer samples.',
        {'train_cfg.val_interval': longer},
    )


def _lost_to_the_writer_s(run: Evidence) -> float:
    """With no core free, a background write takes one from the model.

    Only the main thread is seen to queue. It also waits whenever another of the model's does.
    """
    threads = run.facts.threads if run.on_cpu else 1
    queued_s = run.first.usage.queued_s * (2 - 1 / threads)
    return float(min(queued_s, run.first.writer_cpu_s, run.seconds(*COMPUTE) * 0.6))


@rule
def checkpoint(run: Evidence) -> list[Finding]:
    seconds, count, facts = run.seconds('checkpoint'), run.first.saves, run.facts
    lost_s = _lost_to_the_writer_s(run)
    seconds += lost_s
    hook = facts.hooks.get(facts.checkpoint_hook)
    if count < 3 or seconds < CHECKPOINT_SHARE * run.train_s:
        return []
    writer = ', and to the core that writes them' if lost_s > 0.01 * run.train_s else ''
    summary = f'goes to {count} checkpoints{writer}.'
    if not hook or hook.interval is None or hook.interval < 1:
        fix = 'Save less often; the gain is for a quarter as many.'
        return run.finding(
            'checkpoint', 'save_checkpoint', seconds, about(0.75 * seconds), summary, fix
        )
    unit, limit = ('epochs', facts.max_epochs or 1) if hook.by_epoch else ('steps', facts.max_iters)
    # The interval has no say in saves of the best model.
    done = (run.first.passes or limit) if hook.by_epoch else run.first.steps
    regular = min(count, math.ceil(done / hook.interval))
    longer, saving_s = _thinned(run, seconds * regular / count, regular, hook.interval, limit)
    path = re.sub(r'\[(\d+)\]', r'.\1', hook.path or 'default_hooks.checkpoint')
    fix, options = f'Save every {longer} {unit}.', {f'{path}.interval': longer}
    return run.finding(
        'checkpoint', facts.checkpoint_hook, seconds, about(saving_s, 0.2), summary, fix, options
    )


@rule
def garbage_collection(run: Evidence) -> list[Finding]:
    seconds, by_phase = run.seconds('garbage_collection'), run.first.garbage_by_line
    # One full pass over what the imports left behind is start-up, and happens once.
    if not by_phase or seconds < 2.5 * run.first.longest_collection_s:
        return []
    phase = max(by_phase, key=lambda name: by_phase[name])
    where = phase.removeprefix('hook:')
    summary = f"goes to Python's garbage collector, set off mostly in {where.replace('_', ' ')}."
    if run.facts.gc_freeze:
        fix = 'Make fewer Python objects in each step, and do not call gc.collect() in it.'
        return run.finding('garbage_collection', where, seconds, about(seconds), summary, fix)
    options = {'env_cfg.gc_freeze': True, 'env_cfg.gc_threshold': 100_000}
    fix = 'Keep long-lived objects out of collections, and collect less often.'
    # Some collections may remain. Those that go also stop emptying the processor's caches.
    saving = (0.6 * seconds, seconds, 1.05 * seconds)
    return run.finding('garbage_collection', where, seconds, saving, summary, fix, options)


def _busy_s(rank: RankTimeline) -> float:
    return sum(own_work(rank.steady).values())


@rule
def straggler(run: Evidence) -> list[Finding]:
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
        activity += f', {culprit(alone, batch_cost(alone))[0]}'
    return run.finding(
        'straggler',
        f'rank {slowest.rank}: {activity}',
        excess_s,
        about(excess_s, 0.2),
        (
            f'goes to waiting for rank {slowest.rank} (on '
            f'{slowest.host}), which is slow in {activity}.'
        ),
        'Even out the work, or check that machine.',
    )


@rule
def communication(run: Evidence) -> list[Finding]:
    """The rank that waits least waits for no other, so its wait is the traffic itself."""
    if len(run.ranks) < 2:
        return []
    seconds = min(rank.steady.get(WAITING, 0.0) for rank in run.ranks)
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
    )
