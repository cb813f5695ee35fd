"""Findings about costly lines in the step, the loop around it, validation and start-up.

In a healthy run the costliest lines are layers. So only the time outside their arithmetic counts.
"""

import re
from collections.abc import Callable, Iterator, Sequence

from runner_pkg.analysis.advice import Work, joined_by_work
from runner_pkg.analysis.evidence import Evidence, about
from runner_pkg.analysis.finding import Finding, counted
from runner_pkg.analysis.flow_rules import (
    ABSOLUTE_DISTANCES,
    BROADCAST,
    DISTANCES,
    INDEX,
    Remedy,
    explained_lines,
)
from runner_pkg.analysis.lines import (
    Hotspot,
    as_stack,
    call_of,
    is_in_a_forward,
    is_on,
    line_of,
    passes_through,
)
from runner_pkg.analysis.loop_rules import explained_by_loops
from runner_pkg.analysis.rules import rule
from runner_pkg.analysis.timeline import COMPILING, LOOP_CODE, Call, Site

# The least shares of the time. Tensor arithmetic may well be what the model is meant to do.
PYTHON_SHARE, OWN_TENSOR_SHARE, LIBRARY_TENSOR_SHARE = 0.12, 0.25, 0.4
STARTUP_SHARE, STARTUP_S = 0.35, 1.0
UNKNOWN_LEFT = 0.1  # of a line's time, once it is mended in a way that we cannot name
_COPYING = {'repeat', 'repeat_interleave', 'tile'}
# Compiled code is the model's arithmetic, and other rules have compiling and anomaly detection.
_NOT_TO_BLAME = (COMPILING, 'torch._functorch', 'torch._inductor', 'torch.fx', 'importlib')
_LAYER_CALL = re.compile(r'conv|linear|matmul|mm$|einsum|attention|softmax|backward|synchronize')
_LOADS_WEIGHTS = re.compile(
    r'from_pretrained|create_model|load_state_dict|torch\.load|download|init_w'
)


def _is_torchs_own(site: Site) -> bool:
    """Inside one of torch's layers or optimizers, or its backward."""
    modules = 'torch.nn', 'torch.optim', 'torch.autograd', 'torch.amp'
    is_inside = passes_through(site, *modules) or site.call.endswith('.backward')
    return site.call.startswith('torch.') and is_inside


def _is_suspect(run: Evidence, site: Site) -> bool:
    is_layer = _is_torchs_own(site) and not re.search(r'clip_grad|__iter__|__format__', site.call)
    return not (is_layer or run.waits_for_device(site) or passes_through(site, *_NOT_TO_BLAME))


def _remedy_of(calls: Sequence[Call]) -> Remedy | None:
    """By what ran. It is for calls with no gradient, whose data cannot be followed."""
    calls = [call for call in calls if not call.elements]
    total_s, ran = sum(call.forward_s for call in calls), {call.op for call in calls}
    costly = {call.op for call in calls if call.forward_s >= 0.15 * total_s}
    if 'one_hot' in costly:
        return INDEX
    adds_an_axis = ran & {'__getitem__', 'unsqueeze', 'expand', 'view', *_COPYING}
    if 'sub' in costly and adds_an_axis and ran & {'sum', 'mean', 'norm', 'linalg_norm'}:
        return ABSOLUTE_DISTANCES if 'abs' in ran else DISTANCES
    return BROADCAST if costly & _COPYING and 'dropout' not in ran else None


def _breakdown(run: Evidence, hotspot: Hotspot) -> str:
    """What is left to say where nothing is known of the work: its lines, and what they call."""
    parts = []
    for stacks in hotspot.by_line[:3]:
        share = sum(stack.seconds for stack in stacks) / (hotspot.seconds or 1)
        by_time = sorted(stacks, key=lambda stack: -stack.seconds)
        called = filter(None, (call_of(stack.site) for stack in by_time))
        names = list({name.rpartition('.')[2]: name for name in called}.values())  # np is numpy
        if (line := line_of(stacks[0].site)) and share >= 0.05:
            ran = run.inside.step.calls if run.inside.step else []
            calls = [c for c in ran if is_on(c.site, {(line.file, line.line)}) and c.op]
            counts = list(dict.fromkeys(map(_calls_text, calls)))[:2] or names[:2]
            parts.append(f'{share:.0%} of that is seen at line {line.line}')
            parts[-1] += f', in {" and ".join(counts)}' if counts else ''
    return f'{"; ".join(parts)}.' if parts else 'No line of yours was seen in it.'


def _calls_text(call: Call) -> str:
    if not call.shape:  # then only its slower calls may have been counted
        return call.op
    return f'{counted(call.calls, "call")} a step of {call.op} on {call.shape}'


def _has_gradients(run: Evidence, hotspot: Hotspot) -> bool:
    lines = {(line.file, line.line) for line in [line_of(hotspot.site)] if line}
    calls = run.inside.step.calls if run.inside.step else []
    return any(call.backward_s and is_on(call.site, lines) for call in calls)


def fix_for(run: Evidence, hotspot: Hotspot, work: Work | None, *, in_loader: bool = False) -> str:
    if work:
        return work.fix
    parts = [_breakdown(run, hotspot)]
    own = [frame for frame in hotspot.site.frames[-2:] if frame.own]
    for at in run.lines.loops_of(Site(own, '', []))[:1]:
        inside = f'The costliest is in the loop on line {at.loop.first}, in which'
        if carried := run.carried_by(at):
            parts.append(
                f'{inside} each turn needs the one before, through {carried}. Move out what does '
                'not, or compile the loop: with torch.compile for tensors, or numba for numpy.'
            )
        elif carried is not None:
            parts.append(
                f'{inside} no turn needs the one before. Vectorise it: do all turns in one numpy '
                'or tensor operation.'
            )
    if hotspot.stacks[0].phase == LOOP_CODE:
        parts.append('If it is only for the log, do it less often, such as once in 50 steps.')
    elif run.lines.is_random(hotspot):
        frames = hotspot.site.frames
        if in_loader and frames[1:] and not frames[-1].random and frames[-1].own:
            parts.append(
                'Its caller draws random numbers, so do not cache it, unless '
                f'{frames[-1].function} itself gets the same arguments again.'
            )
        else:
            parts.append('Its function draws random numbers, so do not cache it.')
    elif in_loader:
        parts.append('If a sample always gives the same result, compute it ahead and cache it.')
    elif hotspot.stacks[0].phase == 'forward' and not _has_gradients(run, hotspot):
        parts.append('If its result is the same in every step, compute it once and keep it.')
    return ' '.join(parts)


def _finding(
    run: Evidence,
    hotspot: Hotspot,
    work: Work | None,
    spent_s: float,
    during: str,
    remedy: Remedy | None = None,
) -> list[Finding]:
    fix, left = fix_for(run, hotspot, work), work.left if work else UNKNOWN_LEFT
    if remedy and not work:
        fix, left = f'{_breakdown(run, hotspot)} {remedy.fix}', remedy.left
    return run.finding(
        (work.cause if work else '') or 'slow_line',
        hotspot.where,
        spent_s,
        run.if_mended(spent_s, left),
        f'goes to {hotspot.where}{f", which {work.what}," if work else ","} {during}.',
        fix,
        at=hotspot.site,
    )


def _unexplained(run: Evidence) -> Callable[[Site], bool]:
    """Outside layers, and outside what the rules on loops and on the flow of data account for."""
    is_in_a_loop, lines = explained_by_loops(run), explained_lines(run)
    return lambda site: _is_suspect(run, site) and not (is_on(site, lines) or is_in_a_loop(site))


@rule
def forward_lines(run: Evidence) -> Iterator[Finding]:
    """`slow_line`: a line of Python or a library call in forward takes 12% of the time. Tensor
    arithmetic outside layers must take 25%, or 40% in a library's model.
    """
    step, lines, is_unexplained = run.inside.step, run.lines, _unexplained(run)
    calls = [each for each in step.calls if each.phase == 'forward'] if step else []
    calls = [call for call in calls if is_unexplained(call.site)]
    stacks = [stack for stack in run.stacks('forward') if is_unexplained(stack.site)]
    validating = [stack for stack in run.stacks('validation') if is_unexplained(stack.site)]
    if not step:  # the step was not watched, so layers are known by their names alone
        stacks = [each for each in stacks if not _LAYER_CALL.search(each.site.call)]
    for hotspot, work in joined_by_work(lines.hotspots(stacks), in_loader=False):
        keys = {lines.key_of(each.site) for each in hotspot.stacks}
        own = [call for call in calls if lines.key_of(call.site) in keys]
        layers_s = run.forward_s([each for each in own if each.is_layer])
        others = [each for each in own if not each.is_layer]
        tensors_s, python_s, in_validation_s = run.forward_s(others), hotspot.seconds, 0.0
        if run.on_cpu:
            python_s = max(0.0, hotspot.seconds - layers_s - tensors_s)
            tensors_s = min(tensors_s, max(0.0, hotspot.seconds - layers_s))
            in_validation_s = sum(s.seconds for s in validating if lines.key_of(s.site) in keys)
            in_validation_s *= (python_s + tensors_s) / (hotspot.seconds or 1)
        tensors_s += run.backward_s(others)
        python_s = run.exposed_s(python_s)
        is_own = hotspot.unit is not None and hotspot.unit.own
        least = OWN_TENSOR_SHARE if is_own else LIBRARY_TENSOR_SHARE
        is_without_gradient = 2 * run.forward_s(c for c in others if not c.elements) > tensors_s
        remedy = _remedy_of(others) if is_without_gradient and 3 * tensors_s > python_s else None
        if work or remedy or (step and python_s > tensors_s + layers_s):
            least = PYTHON_SHARE
        spent_s = run.with_the_first(python_s + tensors_s) + in_validation_s
        is_sure = hotspot.is_sure or in_validation_s > hotspot.seconds
        if is_sure and spent_s >= least * run.train_s:
            if tensors_s > python_s and not work:
                hotspot = Hotspot(
                    hotspot.unit,
                    [as_stack(each, each.forward_s + each.backward_s) for each in others],
                )
            during = 'in the step' + (' and in validation' * (in_validation_s > 0.1 * spent_s))
            yield from _finding(run, hotspot, work, spent_s, during, remedy)


@rule
def other_lines(run: Evidence) -> Iterator[Finding]:
    """`slow_line`: the same, for your code in backward, in the optimizer or between a script's
    steps.
    """
    for phase, during in (
        ('backward', 'in backward'),
        ('optimizer', "in the optimizer's step"),
        (LOOP_CODE, 'between steps'),
    ):
        stacks = run.stacks(phase)
        if phase != LOOP_CODE:
            stacks = [each for each in stacks if _is_suspect(run, each.site) and each.site.frames]
        if phase == 'backward':
            stacks = [each for each in stacks if not is_in_a_forward(each.site)]
        stacks = [each for each in stacks if not passes_through(each.site, *_NOT_TO_BLAME)]
        for hotspot, work in joined_by_work(run.lines.hotspots(stacks), in_loader=False):
            waits = run.waits_for_device(hotspot.site)
            spent_s = run.exposed_s(hotspot.seconds)
            least = PYTHON_SHARE if work or phase == LOOP_CODE else OWN_TENSOR_SHARE
            if hotspot.is_sure and not waits and spent_s >= least * run.train_s:
                yield from _finding(run, hotspot, work, run.with_the_first(spent_s), during)


@rule
def validation_lines(run: Evidence) -> Iterator[Finding]:
    """`slow_line`: the same, in validation. A line that also runs in a step is counted there."""
    phases = ('forward', 'data_wait')
    in_steps = {run.lines.key_of(stack.site) for phase in phases for stack in run.stacks(phase)}

    def is_the_model(site: Site) -> bool:
        unit = run.lines.unit_of(site)
        return bool(unit and unit.function.endswith('forward') and _LAYER_CALL.search(site.call))

    is_unexplained = _unexplained(run)
    stacks = [
        stack
        for stack in run.stacks('validation')
        if is_unexplained(stack.site)
        and not (is_the_model(stack.site) or run.lines.key_of(stack.site) in in_steps)
    ]
    loading = [each for each in stacks if passes_through(each.site, 'torch.utils')]
    rest = [each for each in stacks if each not in loading]
    for part, in_loader in ((loading, True), (rest, False)):
        for hotspot, work in joined_by_work(run.lines.hotspots(part), in_loader=in_loader):
            if not (hotspot.is_sure and hotspot.seconds >= PYTHON_SHARE * run.train_s):
                continue
            if passes_through(hotspot.site, 'multiprocessing', 'selectors'):
                yield from _validation_workers(run, hotspot)
            elif run.on_cpu or in_loader:  # on a device the line may only be waiting for it
                yield from _finding(run, hotspot, work, hotspot.seconds, 'in validation')


def _validation_workers(run: Evidence, hotspot: Hotspot) -> list[Finding]:
    if not run.inside.validation_restarts_workers:
        return run.finding(
            'data_loading',
            'val_dataloader',
            hotspot.seconds,
            (0.0, 0.5 * hotspot.seconds, hotspot.seconds),
            "goes to waiting for the validation loader's workers.",
            'Give it more workers if its samples are costly, and none if they are in memory.',
        )
    return run.finding(
        'loader_startup',
        'val_dataloader',
        hotspot.seconds,
        about(0.8 * hotspot.seconds, 0.5),
        f"goes to starting and waiting for the validation loader's workers, in "
        f'{counted(run.first.validations, "validation")}.',
        'Keep those workers between validations.',
        {'val_dataloader.persistent_workers': True},
    )


@rule
def startup(run: Evidence) -> Iterator[Finding]:
    """`startup`: one function, other than imports and loading weights, takes 1 s and 35% of a run.
    The run must have finished, since a short trial is mostly start-up.
    """
    startup_s = run.first.totals.get('startup', 0.0)

    def is_needed(site: Site) -> bool:
        names = ' '.join([site.call, *(f'{each.function} {each.code}' for each in site.frames)])
        return bool(_LOADS_WEIGHTS.search(names)) or passes_through(
            site, *_NOT_TO_BLAME, 'torch.nn', 'multiprocessing'
        )

    stacks = run.stacks('startup') if run.first.state == 'finished' else []
    importing_s = sum(each.seconds for each in stacks if passes_through(each.site, 'importlib'))
    whole_s = run.train_s + startup_s - importing_s
    stacks = [each for each in stacks if each.site.frames and not is_needed(each.site)]
    for hotspot, work in joined_by_work(run.lines.hotspots(stacks), in_loader=False)[:1]:
        if hotspot.seconds >= max(STARTUP_S, STARTUP_SHARE * whole_s):
            fix = f'{fix_for(run, hotspot, work)} It could also be done once, ahead, and cached.'
            if hotspot.unit and hotspot.unit.function.endswith('__getitem__'):
                fix = (
                    'Something loads every sample, as for their lengths or labels. Keep what it '
                    'needs in a file of its own, and pass it that.'
                )
            yield from run.finding(
                'startup',
                hotspot.where,
                hotspot.seconds,
                (0.5 * hotspot.seconds, 0.97 * hotspot.seconds, 1.02 * hotspot.seconds),
                f'since the imports goes to {hotspot.where}'
                f'{f", which {work.what}," if work else ","} '
                'before the first step.',
                fix,
                at=hotspot.site,
                whole_s=whole_s,
            )
