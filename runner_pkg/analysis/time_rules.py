"""Findings about hooks, validation, saves and garbage collection."""

import math
import re
from dataclasses import replace

from runner_pkg.analysis.advice import Work, joined_by_work
from runner_pkg.analysis.evidence import COMPUTE, Evidence, about
from runner_pkg.analysis.finding import Finding
from runner_pkg.analysis.flow_rules import growing_tensors, inflated_tensors
from runner_pkg.analysis.line_rules import forward_lines, validation_lines
from runner_pkg.analysis.lines import Hotspot, outside_the_model
from runner_pkg.analysis.loop_rules import python_loops
from runner_pkg.analysis.rules import rule
from runner_pkg.analysis.timeline import HookFacts
from runner_pkg.timer import HOOK

# Validation and checkpoints are wanted. They are findings only above these shares.
VALIDATION_SHARE = 0.15
CHECKPOINT_SHARE = 0.08
TARGET_SHARE = 0.04
# Below this, a hook that does its job is not worth a finding, however small the step.
HOOK_FLOOR_S = 100e-6
_ON_FEWER_SAMPLES = 'Validate on fewer samples; the gain is for half of them.'


def _costliest_in(run: Evidence, phase: str) -> tuple[Hotspot | None, Work | None]:
    """The hotspot of the user's that takes over half of that phase, if one does, and its work."""
    stacks = run.stacks(phase)
    for hotspot, work in joined_by_work(run.lines.hotspots(stacks), in_loader=False)[:1]:
        if (
            hotspot.unit
            and hotspot.is_sure
            and 2 * hotspot.seconds > sum(s.seconds for s in stacks)
        ):
            return hotspot, work
    return None, None


@rule
def hooks(run: Evidence) -> list[Finding]:
    """`hook`: a hook takes over 0.1 ms a step. The gain is that of a run without it."""
    findings = []
    for phase, seconds in run.steady.items():
        if not phase.startswith(HOOK):
            continue
        name = phase.removeprefix(HOOK)
        seconds -= min(seconds, run.first.one_off.get(phase, 0.0))
        if seconds / run.steps < HOOK_FLOOR_S:
            continue
        path = run.facts.hooks.get(name, HookFacts()).path
        fix = f'Run it{f" ({path})" if path else ""} less often, or make it cheaper.'
        first_step_s = run.first.train.get(phase, 0.0) - run.first.steady.get(phase, 0.0)
        saving_s = seconds + min(first_step_s, seconds / run.steps)
        hotspot, work = _costliest_in(run, phase)
        inside = f', most of it in {hotspot.where}' if hotspot else ''
        summary = f'goes to {name}{inside}{f", which {work.what}" if work else ""}.'
        fix, site = f'{work.fix} Or: {fix}' if work else fix, hotspot.site if hotspot else None
        saving = 0.5 * saving_s, saving_s, 1.03 * saving_s
        findings += run.finding('hook', name, seconds, saving, summary, fix, at=site)
    return findings


def _longer_interval(
    run: Evidence, seconds: float, count: int, interval: int, limit: int
) -> tuple[int, float]:
    """A longer interval that brings the share near the target, and the seconds that it saves.

    It still falls due twice in a run of `limit`.
    """
    rest_s = run.train_s - seconds
    factor = math.ceil(seconds / max(rest_s * TARGET_SHARE, 1e-9))
    longer = max(interval, min(interval * factor, limit // 2))
    left = math.ceil(count * interval / longer)
    return longer, seconds * (1 - left / count)


def _is_mostly_a_slow_line(run: Evidence) -> bool:
    """To validate less would then only hide that line."""
    rules = forward_lines, validation_lines, inflated_tensors, growing_tensors, python_loops
    found = [finding for each in rules for finding in each(run) if finding.file]
    lines = {(finding.file, finding.line) for finding in found}
    stacks = run.stacks('validation')
    blamed = {
        run.lines.key_of(stack.site)
        for stack in stacks
        if any((frame.file, frame.line) in lines for frame in stack.site.frames[-2:])
    }
    slow_s = sum(stack.seconds for stack in stacks if run.lines.key_of(stack.site) in blamed)
    return 2 * slow_s > run.seconds('validation')


@rule
def validation(run: Evidence) -> list[Finding]:
    """`validation`: two validations or more take 15% of the time, or 30% in a script, and not
    mostly in a line that has a finding. It suggests a `val_interval` that leaves two at least.
    """
    seconds, count, facts = run.seconds('validation'), run.first.validations, run.facts
    if count < 2 or seconds < VALIDATION_SHARE * run.train_s or _is_mostly_a_slow_line(run):
        return []
    if facts.script and seconds >= 2 * VALIDATION_SHARE * run.train_s:
        fewer = max(2, round(count * TARGET_SHARE * 2 * (run.train_s - seconds) / seconds))
        hotspots = run.lines.hotspots(
            replace(s, site=outside_the_model(s.site)) for s in run.stacks('validation')
        )
        sites = (each.site for each in run.stacks('validation'))
        generates = any('GenerationMixin' in f.function for site in sites for f in site.frames)
        more = ' It generates text: use one beam, or fewer tokens.' if generates else ''
        less_often = f'Validate less often, or on fewer samples; the gain is for {fewer:,} in all.'
        return run.finding(
            'validation',
            f'validation, in {hotspots[0].where}' if hotspots else 'validation',
            seconds,
            about(seconds * (1 - fewer / count if fewer < count else 0.5)),
            f'goes to {count:,} validations.',
            (less_often if fewer < count else _ON_FEWER_SAMPLES) + more,
        )
    if not facts.val_interval:
        return []
    unit, limit = (
        ('epochs', facts.max_epochs or 1) if facts.by_epoch else ('steps', facts.max_iters)
    )
    longer, saving_s = _longer_interval(run, seconds, count, facts.val_interval, limit)
    fix = f'Validate every {longer} {unit}, or on fewer samples.'
    options = {'train_cfg.val_interval': longer}
    if longer == facts.val_interval:
        if seconds < 2 * VALIDATION_SHARE * run.train_s:
            return []
        fix, options, saving_s = _ON_FEWER_SAMPLES, {}, seconds / 2
    summary = f'goes to {count} validations.'
    return run.finding(
        'validation', 'val_dataloader', seconds, about(saving_s), summary, fix, options
    )


def _lost_to_the_writer_s(run: Evidence) -> float:
    """With no core free, a background write takes one from the model."""
    return float(min(run.queued_s, run.first.writer_cpu_s, run.seconds(*COMPUTE) * 0.6))


@rule
def checkpoint(run: Evidence) -> list[Finding]:
    """`checkpoint`: three saves or more take 8% of the time, with the time for which their writer
    takes a core from the model. It suggests an `interval`, which leaves saves of the best model as
    they are.
    """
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
    longer, saving_s = _longer_interval(
        run, seconds * regular / count, regular, hook.interval, limit
    )
    path = re.sub(r'\[(\d+)\]', r'.\1', hook.path or 'default_hooks.checkpoint')
    fix, options = f'Save every {longer} {unit}.', {f'{path}.interval': longer}
    return run.finding(
        'checkpoint', facts.checkpoint_hook, seconds, about(saving_s, 0.2), summary, fix, options
    )


@rule
def garbage_collection(run: Evidence) -> list[Finding]:
    """`garbage_collection`: Python's collector takes over 2.5 times as long as its longest single
    run. It names the line that sets it off, and suggests `gc_freeze` or `gc_threshold`.
    """
    seconds, by_phase = run.seconds('garbage_collection'), run.first.garbage_by_line
    # One full pass over what the imports left behind is start-up, and happens once.
    if not by_phase or seconds < 2.5 * run.first.longest_collection_s:
        return []
    phase = max(by_phase, key=lambda name: by_phase[name])
    where = phase.removeprefix(HOOK)
    hotspot, work = _costliest_in(run, 'garbage_collection')
    if hotspot:
        where = (
            hotspot.where
            if where in hotspot.where or phase == where
            else f'{where}: {hotspot.where}'
        )
    origin = where if hotspot else where.replace('_', ' ')
    summary = f"goes to Python's garbage collector, set off mostly in {origin}."
    site, saving, options = hotspot.site if hotspot else None, about(seconds), None
    if work and work.cause == 'garbage_collection':
        fix = work.fix
    elif run.facts.gc_freeze:
        fix = 'Make fewer Python objects in each step, and do not call gc.collect() in it.'
    else:
        fix = (
            'Make fewer Python objects there; or keep old ones out of collections, and collect '
            'less.'
        )
        options = {'env_cfg.gc_freeze': True, 'env_cfg.gc_threshold': 100_000}
        # Some collections may remain. Those that go also stop emptying the processor's caches.
        saving = (0.6 * seconds, seconds, 1.05 * seconds)
    return run.finding('garbage_collection', where, seconds, saving, summary, fix, options, at=site)
