"""Findings about the loader, and about the cores that it shares with the model."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from runner_pkg.analysis.advice import Work, joined_by_work
from runner_pkg.analysis.evidence import COMPUTE, SHARED, Evidence, about
from runner_pkg.analysis.finding import MIN_SPEEDUP, Finding, counted
from runner_pkg.analysis.line_rules import UNKNOWN_LEFT, fix_for
from runner_pkg.analysis.lines import LEAST_SAMPLES, Hotspot, passes_through, scaled_to
from runner_pkg.analysis.rules import rule

HEAVY_SHARE = 0.15  # below this, making a batch is a normal part of a step
HANDOVER_S = 0.0006  # what passing one batch from a worker costs, on each side
WORKER_START_S = 0.025
MAX_WORKERS = 16
USEFUL_PART = 0.7  # of the CPU time of too many threads; the rest is spin-waiting
CROWDING = 0.25  # what is lost while the model and the workers take turns on a core
LOADING = ('data_wait', 'loader_start')


@dataclass(frozen=True)
class Batch:
    """What making one batch takes: computing, and waiting on a disk, a network or a lock."""

    cpu_s: float
    blocked_s: float

    @property
    def total_s(self) -> float:
        return self.cpu_s + self.blocked_s

    @property
    def is_cpu_bound(self) -> bool:
        return self.cpu_s >= self.blocked_s


def batch_cost(run: Evidence) -> Batch:
    data, wait_s = run.first.data, run.seconds('data_wait') / run.steps
    if not data or not data.batches:
        return Batch(wait_s * max(1, run.facts.workers), 0.0)
    cpu_s = data.cpu_s / data.batches
    blocked_s = max(0.0, (data.wall_s - data.queued_s) / data.batches - cpu_s)
    if run.facts.workers:
        return Batch(cpu_s, blocked_s)
    # The timeline has every batch, the rare slow ones too. The probes only split the cost.
    if cpu_s + blocked_s <= wait_s / 2:
        usage = run.first.usage  # time spent queueing for a core is no wait on a disk
        cpu_s += (wait_s - cpu_s) * min(1, usage.queued_s / (usage.wall_s or 1))
        return Batch(cpu_s, wait_s - cpu_s)
    part = cpu_s / (cpu_s + blocked_s)
    return Batch(wait_s * part, wait_s * (1 - part))


def costliest(run: Evidence) -> tuple[Hotspot | None, Work | None]:
    """The hotspot that takes most of a batch. Its seconds are its part of the batch."""
    stacks = run.first.data.stacks if run.first.data else []
    if not run.facts.workers:
        stacks = [s for s in run.inside.stacks if s.phase in LOADING]
    stacks = scaled_to(1.0, [each for each in stacks if not passes_through(each.site, 'importlib')])
    if sum(each.samples for each in stacks) < LEAST_SAMPLES:
        return None, None
    return next(iter(joined_by_work(run.lines.hotspots(stacks), in_loader=True)), (None, None))


def culprit(run: Evidence, batch: Batch, hotspot: Hotspot | None) -> tuple[str, float]:
    """The function that takes most of a batch, and its part of the batch.

    `hotspot` is that of `costliest`. An older timeline has no stacks to find one in, but `places`.
    """
    if hotspot:
        return hotspot.where, hotspot.seconds
    data = run.first.data
    if not data or not data.places:
        return run.facts.dataset, 1.0
    if data.traced_s / data.traced < batch.total_s / 3:
        return f'{run.facts.dataset}, in rare slow batches', 1.0
    units: defaultdict[str, float] = defaultdict(float)
    for unit, _, seconds in data.places:
        units[unit] += seconds
    unit, seconds = max(units.items(), key=lambda item: item[1])
    helpers = [h for u, h, s in data.places if u == unit and h and s > seconds / 2]
    return unit + ''.join(f', in {helper}' for helper in helpers), seconds / data.traced_s


def _rest_of_step_s(run: Evidence) -> float:
    skipped = (*LOADING, *SHARED)
    return sum(s for name, s in run.steady.items() if name not in skipped) / run.steps


def _threads_with(run: Evidence, batch: Batch, workers: int, rest_s: float) -> int:
    """How many threads the model can keep once the workers have the cores that they need."""
    busy = batch.cpu_s / max(rest_s, batch.total_s / workers)
    return int(max(1, min(run.facts.threads, math.floor(run.cores - busy + 0.1))))


def _step_with(run: Evidence, batch: Batch, workers: int, efficiency: float) -> float:
    """A step's time with `workers`: the slowest of the model, the workers and the cores.

    `efficiency` is how much of a linear speed-up the model's threads give it, which one run cannot
    show. The range of a prediction comes from that.
    """
    rest_s, threads = _rest_of_step_s(run), run.facts.threads if run.on_cpu else 1
    kept = min(threads, _threads_with(run, batch, workers, rest_s))
    compute_s = run.seconds(*COMPUTE) / run.steps
    slower = (1 + efficiency * (threads - 1)) / (1 + efficiency * (kept - 1))
    model_s = rest_s + compute_s * (slower - 1) + HANDOVER_S
    usage = run.first.usage
    # A model that waits, on a device or in a hook, leaves its core to the workers.
    in_main_s = 0.0 if run.facts.workers else batch.cpu_s
    thread_s = usage.thread_cpu_s / run.steps if usage.wall_s else math.inf
    busy_s = min(rest_s, max(0.0, thread_s - in_main_s))
    model_cpu_s = (busy_s + model_s - rest_s) * kept
    all_cpu_s = model_cpu_s + batch.cpu_s + CROWDING * min(model_cpu_s, batch.cpu_s) + HANDOVER_S
    return max(model_s, (batch.total_s + HANDOVER_S) / workers, all_cpu_s / run.cores)


def _saving_with(run: Evidence, batch: Batch, workers: int, efficiency: float) -> float:
    passes = run.first.passes or 1
    step_s = _step_with(run, batch, workers, efficiency)
    now_s = _rest_of_step_s(run) * run.steps + _waiting_s(run, batch)
    # Nothing overlaps the first batch of a pass, and the first pass's was one-off already.
    fills_s = (passes - 1) * batch.total_s * (1 - 1 / (workers + 1))
    starts_s = (workers - run.facts.workers) * WORKER_START_S
    if run.facts.workers and not run.facts.persistent:
        starts_s *= passes
    return float(now_s - step_s * run.steps - fills_s - starts_s)


@rule
def data_loading(run: Evidence) -> list[Finding]:
    """`data_loading`: one function of the loader takes 15% of the time, or workers would gain 1.1x.
    It suggests `num_workers` and `num_threads`, or no workers if passing a batch from one costs
    more than making it.
    """
    facts, batch = run.facts, batch_cost(run)
    spent_s = _waiting_s(run, batch)
    if spent_s < run.train_s * (1 - 1 / MIN_SPEEDUP):
        return []
    data = run.first.data  # on a crowded machine a worker also waits for a core
    making_s = batch.total_s + (data.queued_s / data.batches if data and data.batches else 0.0)
    if facts.workers and run.seconds('data_wait') / run.steps > 1.5 * making_s:
        return _handover(run, batch, spent_s)
    if batch.total_s < 2 * HANDOVER_S and spent_s < 2 * HEAVY_SHARE * run.train_s:
        return []
    hotspot, work = costliest(run)
    where, part = culprit(run, batch, hotspot)
    summary = f'goes to waiting for data, {"most" if part > 0.5 else "much"} of it in {where}'
    if data and data.batches:
        doing = 'computes' if batch.is_cpu_bound else 'waits on something outside the CPU'
        summary += f', which {work.what if work else doing}'
    summary += '.'
    is_worth_a_worker = batch.total_s >= 2 * HANDOVER_S
    by_workers = _more_workers(run, batch, where, spent_s, summary) if is_worth_a_worker else []
    if (spent_s * part if by_workers else spent_s) < HEAVY_SHARE * run.train_s:
        return by_workers
    if by_workers and not hotspot:
        return by_workers
    fix = (
        fix_for(run, hotspot, work, in_loader=True)
        if hotspot
        else f'Make {where.split(" (")[0]} cheap.'
    )
    if facts.takes_workers and facts.iterable:
        fix += ' More workers help only if the dataset divides itself among them.'
    elif facts.takes_workers and not by_workers and batch.is_cpu_bound and is_worth_a_worker:
        fix += ' No core is free, so more workers will not help.'
    left = (work.left if work else UNKNOWN_LEFT) if hotspot else 0.0
    keys = {run.lines.key_of(stack.site) for stack in hotspot.stacks} if hotspot else set()
    validating = (s.seconds for s in run.stacks('validation') if run.lines.key_of(s.site) in keys)
    mended_s = _saving_if_cheaper(run, batch, part * (1 - left)) + (1 - left) * sum(validating)
    # The change may well take the rest of the batch's cost with it.
    high_s = max(mended_s, _saving_if_cheaper(run, batch, (1 + part) / 2))
    savings = 0.5 * mended_s, mended_s, run.if_mended(high_s, 0)[2]
    site = hotspot.site if hotspot else None
    cheaper = run.finding('data_loading', where, spent_s, savings, summary, fix, at=site)
    return [*cheaper, *by_workers]


def _saving_if_cheaper(run: Evidence, batch: Batch, part: float) -> float:
    """If `part` of a batch's cost went. Workers would then also leave their cores to the model."""
    waiting_s, workers = _waiting_s(run, batch), run.facts.workers
    if not workers:
        by_phase = run.first.garbage_by_line  # collections that loading sets off would go too
        set_off = sum(by_phase.get(name, 0.0) for name in LOADING) / (sum(by_phase.values()) or 1)
        return part * (run.with_the_first(waiting_s) + set_off * run.seconds('garbage_collection'))
    first_s = sum(run.first.train.get(name, 0.0) - run.seconds(name) for name in LOADING)
    first_s = max(0.0, min(first_s, batch.total_s))
    rest_s = _rest_of_step_s(run) * run.steps
    crowded_s = min(run.queued_s, 0.7 * rest_s) if run.on_cpu else 0
    making_s = (1 - part) * max(waiting_s + rest_s, batch.cpu_s * run.steps / workers)
    # The model and what is left of the workers' work still share the cores.
    sharing_s = (run.first.usage.process_cpu_s + (1 - part) * batch.cpu_s * run.steps) / run.cores
    after_s = max(rest_s - part * crowded_s, making_s, min(sharing_s, waiting_s + rest_s))
    return part * first_s + waiting_s + rest_s - after_s


def _more_workers(
    run: Evidence, batch: Batch, where: str, spent_s: float, summary: str
) -> list[Finding]:
    facts = run.facts
    most = min(max(1, int(run.cores)), max(MAX_WORKERS, 2 * facts.workers))
    if not (facts.takes_workers and (choices := range(facts.workers + 1, most + 1))):
        return []
    savings = {workers: _saving_with(run, batch, workers, 0.5) for workers in choices}
    top_s = max(savings.values())
    workers = next(w for w, s in savings.items() if s >= top_s - 0.04 * (run.train_s - top_s))
    worst_s, best_s = (_saving_with(run, batch, workers, each) for each in (0.9, 0.1))
    # Workers that fill the cores can still be slower than foreseen, if other programs run too.
    full = facts.workers * batch.cpu_s / batch.total_s > run.cores - 0.25
    sure = not full and (worst_s > 0 or savings[workers] > spent_s / 3)
    if sure and not facts.iterable and run.train_s / (run.train_s - savings[workers]) >= 1.1:
        options: dict[str, Any] = {'train_dataloader.num_workers': workers}
        if (run.first.passes or 2) > 1 and not facts.workers:
            options['train_dataloader.persistent_workers'] = True
        fix = f'Use {counted(workers, "loader worker")}'
        threads = _threads_with(run, batch, workers, _rest_of_step_s(run))
        if run.on_cpu and threads < facts.threads:
            options['env_cfg.num_threads'] = threads
            fix += f', and leave the model {counted(threads, "thread")}'
        saving = (0.85 * worst_s, savings[workers], max(best_s, savings[workers]))
        shown = options if facts.loader_in_config else None
        return run.finding('data_loading', where, spent_s, saving, summary, f'{fix}.', shown)
    return []


def _handover(run: Evidence, batch: Batch, spent_s: float) -> list[Finding]:
    """The loop waits longer for a batch than a worker takes to make it."""
    if spent_s < HEAVY_SHARE * run.train_s:
        return []
    return run.finding(
        'data_loading',
        'passing batches from the workers',
        spent_s,
        about(spent_s - batch.total_s * run.steps, 0.2),
        'goes to waiting for batches that take longer to pass from a worker than to make.',
        'Load without workers, or stack each field into one tensor in collate_fn.',
        {'train_dataloader.num_workers': 0} if run.facts.loader_in_config else None,
    )


def _waiting_s(run: Evidence, batch: Batch) -> float:
    return run.seconds(*LOADING) - _restart_s(run, batch)


def _restart_s(run: Evidence, batch: Batch) -> float:
    """Starting and stopping workers, less the first batch of each pass, which any loader makes."""
    if not run.facts.workers or run.facts.persistent:
        return 0.0
    fills_s = ((run.first.passes or 1) - 1) * batch.total_s
    return max(0.0, run.seconds('loader_start') - fills_s)


@rule
def loader_startup(run: Evidence) -> list[Finding]:
    """`loader_startup`: workers start again for each epoch or validation. The slower step after
    each start counts too. It suggests `persistent_workers`.
    """
    restarts = (run.first.passes or 1) - 1
    spent_s = _restart_s(run, batch_cost(run)) if restarts else 0.0
    if not spent_s:
        return []
    if run.on_cpu:  # each start also slows the step that follows it
        usual_s = run.seconds(*COMPUTE) / run.steps
        spent_s += max(0.0, (run.first.first_steps_s or 0) - restarts * usual_s)
    options = {'train_dataloader.persistent_workers': True}
    return run.finding(
        'loader_startup',
        'train_dataloader',
        spent_s,
        (0.85 * spent_s, 0.98 * spent_s, 1.1 * spent_s),
        f'goes to starting loader workers again, {restarts} times.',
        'Keep the workers between epochs.',
        options if run.facts.loader_in_config else None,
    )


@rule
def thread_contention(run: Evidence) -> list[Finding]:
    """`thread_contention`: threads and workers outnumber the cores, and the main thread is seen to
    wait for one. A spinning thread looks like a working one, so the gain can be far above the
    estimate. It suggests `num_threads`.
    """
    facts, usage = run.facts, run.first.usage
    if not run.on_cpu or facts.threads == 1 or not usage.wall_s:
        return []
    data = run.first.data
    per_batch_s = data.cpu_s / data.batches if facts.workers and data and data.batches else 0
    busy_workers = per_batch_s * run.steps / usage.wall_s
    threads = int(max(1, math.floor(run.cores - busy_workers + 0.25)))
    if threads >= facts.threads:
        return []
    compute_s = run.seconds(*COMPUTE, 'validation')
    elsewhere_s = usage.wall_s - compute_s
    idle_s = min(compute_s, usage.wall_s - usage.thread_cpu_s)
    if not compute_s or usage.queued_s < 0.05 * compute_s:
        return []
    # The cores were busy throughout, so what counts is how much of their work was useful.
    work_s = max(0.0, usage.process_cpu_s - min(elsewhere_s, usage.thread_cpu_s))
    # Backward is about twice the work of forward. Far beyond that, its threads are spinning.
    spin_s = max(0.0, run.seconds('backward') - 2.5 * run.seconds('forward'))
    ideal_s = min(compute_s, work_s / threads) * (1 - spin_s / compute_s)
    saving_s = compute_s - USEFUL_PART * ideal_s
    # Spinning looks like work. At best, what is left is the main thread's own.
    least_s = min(USEFUL_PART / 2 * ideal_s, max(0.0, usage.thread_cpu_s - elsewhere_s))
    sharers = f'{facts.threads} threads' + (f' and {facts.workers} workers' if per_batch_s else '')
    return run.finding(
        'thread_contention',
        f'{sharers} on {run.cores:g} cores',
        max(saving_s, min(idle_s, usage.queued_s)),
        (compute_s - ideal_s, saving_s, compute_s - least_s),
        f'is lost because {sharers} compete for {run.cores:g} cores.',
        f'Give the model {counted(threads, "thread")}.',
        {'env_cfg.num_threads': threads},
    )
