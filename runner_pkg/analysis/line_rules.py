"""Findings about costly lines in the step, the loop around it, validation and start-up.

In a healthy run the costliest lines are layers. So only the time outside their arithmetic counts.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from runner_pkg.analysis.advice import Work, joined_by_work
from runner_pkg.analysis.evidence import Evidence, about
from runner_pkg.analysis.finding import Finding, counted
from runner_pkg.analysis.lines import Hotspot, as_stack, is_in_a_forward, passes_through
from runner_pkg.analysis.rules import rule
from runner_pkg.analysis.timeline import COMPILING, LOOP_CODE, Call, Site, Stack

# The least shares of the time. Tensor arithmetic may well be what the model is meant to do.
PYTHON_SHARE, OWN_TENSOR_SHARE, LIBRARY_TENSOR_SHARE = 0.12, 0.25, 0.4
STARTUP_SHARE, STARTUP_S = 0.35, 1.0
LEAST_REPEATS = 8
# What a loop's work takes once it is done in one call. One core of a laptop does about this.
FLOPS_PER_S, ELEMENT_S = 6e10, 2e-9
CALL_S = 2e-5  # the most that a call with next to no work takes
# Compiled code is the model's arithmetic, and other rules have compiling and anomaly detection.
_NOT_TO_BLAME = (COMPILING, 'torch._functorch', 'torch._inductor', 'torch.fx', 'importlib')
_LAYER_CALL = re.compile(r'conv|linear|matmul|mm$|einsum|attention|softmax|backward|synchronize')
_LOADS_WEIGHTS = re.compile(
    r'from_pretrained|create_model|load_state_dict|torch\.load|download|init_w'
)


def _is_torchs_own(site: Site) -> bool:
    """Inside one of torch's layers or optimizers, or its backward."""
    return site.call.startswith('torch.') and passes_through(
        site, 'torch.nn', 'torch.optim', 'torch.autograd', 'torch._tensor', 'torch.amp'
    )


def _is_suspect(run: Evidence, site: Site) -> bool:
    is_layer = _is_torchs_own(site) and not re.search(r'clip_grad|__iter__|__format__', site.call)
    return not (is_layer or run.waits_for_device(site) or passes_through(site, *_NOT_TO_BLAME))


def _loops_over_calls(run: Evidence, call: Call) -> bool:
    return call.repeats >= LEAST_REPEATS and any(map(run.lines.inner_loop, call.site.frames))


def _looping_unit(site: Site, loops: set[tuple[str, object]]) -> Site:
    """Cut off below the outermost frame that is in one of `loops`, which is then its unit."""
    for index, frame in enumerate(site.frames):
        if (frame.file, frame.loop) in loops:
            call = site.frames[index + 1].function if site.frames[index + 1 :] else site.call
            return replace(site, frames=site.frames[: index + 1], call=call)
    return site


def _busy_loops(run: Evidence, calls: list[Call]) -> set[tuple[str, object]]:
    """The loops in which one layer calls torch many times, and not those that run over layers."""
    loops: set[tuple[str, object]] = set()
    for call in calls:
        if _loops_over_calls(run, call):
            # Below a layer that is called many times, a loop may be one over its own layers.
            frame = [each for each in call.site.frames if run.lines.inner_loop(each)][-1]
            loops.add((frame.file, frame.loop))
    return loops


def _work_s(call: Call) -> float:
    """Of a call with no gradient the sizes are not known, so its own time stands in."""
    if not call.elements:
        return max(0.0, call.forward_s - call.calls * CALL_S)
    return call.flops / FLOPS_PER_S + call.elements * ELEMENT_S


@rule
def python_loops(run: Evidence) -> Iterator[Finding]:
    """A loop that makes many small calls into torch, forward and backward."""
    step = run.inside.step
    calls = [each for each in step.calls if each.phase == 'forward'] if step else []
    loops = _busy_loops(run, calls)

    def cut(stack: Stack) -> Stack:
        return replace(stack, site=_looping_unit(stack.site, loops))

    for hotspot in run.lines.hotspots(map(cut, run.stacks('forward'))):
        key = run.lines.key_of(hotspot.stacks[0].site)
        own = [c for c in calls if run.lines.key_of(_looping_unit(c.site, loops)) == key]
        inside = [each for each in hotspot.stacks if _is_in_loops(each.site, loops)]
        own = [each for each in own if _is_in_loops(each.site, loops)]
        if not (own and inside and hotspot.is_sure):
            continue
        hotspot = Hotspot(hotspot.unit, inside)
        spent_s = run.with_the_first(run.exposed_s(hotspot.seconds + run.backward_s(own)))
        needed_s = sum(map(_work_s, own))
        saving_s = 0.97 * spent_s - (needed_s * run.steps / run.facts.threads if run.on_cpu else 0)
        if saving_s < PYTHON_SHARE * run.train_s:
            continue
        repeats = max(each.repeats for each in own)
        over = ' over the samples' if repeats % (run.batch_size or repeats + 1) == 0 else ''
        yield from run.finding(
            'python_loop',
            hotspot.where,
            spent_s,
            (0.7 * saving_s, saving_s, spent_s),
            f'goes to a Python loop{over} in {hotspot.where}, which runs {repeats:,} '
            'times in a step.',
            'Vectorise it: work on the whole batch at once, with tensor operations.',
            at=hotspot.site,
        )


def _is_in_loops(site: Site, loops: set[tuple[str, object]]) -> bool:
    return any((frame.file, frame.loop) in loops for frame in site.frames)


def fix_for(run: Evidence, hotspot: Hotspot, work: Work | None, *, in_loader: bool = False) -> str:
    if work:
        return work.fix
    frames = hotspot.site.frames
    if any(run.lines.inner_loop(each) for each in frames[-2:] if each.own) and not in_loader:
        return 'It is in a Python loop. Vectorise that, with tensor or numpy operations.'
    if hotspot.stacks[0].phase == LOOP_CODE:
        return 'Do it less often, such as once in 50 steps, or make it cheaper.'
    if run.lines.is_random(hotspot):
        where = ', or run it on whole batches' if in_loader else ''
        return f'It draws random numbers, so do not cache it. Vectorise it{where}.'
    return (
        'Vectorise it or do less of it. If its input and its result are the same each time, '
        'compute it once, ahead, and cache it.'
    )


def _finding(
    run: Evidence, hotspot: Hotspot, work: Work | None, spent_s: float, during: str
) -> list[Finding]:
    spent_s = run.with_the_first(spent_s)
    saving_s = spent_s * (1 - (work.left if work else 0.05))
    return run.finding(
        (work.cause if work else '') or 'slow_line',
        hotspot.where,
        spent_s,
        (0.7 * saving_s, saving_s, spent_s),
        f'goes to {hotspot.where}{f", which {work.what}," if work else ","} {during}.',
        fix_for(run, hotspot, work),
        at=hotspot.site,
    )


@rule
def forward_lines(run: Evidence) -> Iterator[Finding]:
    step, lines = run.inside.step, run.lines
    calls = [each for each in step.calls if each.phase == 'forward'] if step else []
    loops = _busy_loops(run, calls)
    stacks = [
        s
        for s in run.stacks('forward')
        if _is_suspect(run, s.site) and not _is_in_loops(s.site, loops)
    ]
    if not step:  # the step was not watched, so layers are known by their names alone
        stacks = [each for each in stacks if not _LAYER_CALL.search(each.site.call)]
    for hotspot, work in joined_by_work(lines.hotspots(stacks), in_loader=False):
        keys = {lines.key_of(each.site) for each in hotspot.stacks}
        own = [c for c in calls if lines.key_of(c.site) in keys and _is_suspect(run, c.site)]
        layers_s = run.forward_s([each for each in own if each.is_layer])
        others = [each for each in own if not each.is_layer]
        tensors_s = run.forward_s(others)
        python_s = (
            max(0.0, hotspot.seconds - layers_s - tensors_s) if run.on_cpu else hotspot.seconds
        )
        if run.on_cpu:
            tensors_s = min(tensors_s, max(0.0, hotspot.seconds - layers_s))
        tensors_s += run.backward_s(others)
        python_s = run.exposed_s(python_s)
        is_own = hotspot.unit is not None and hotspot.unit.own
        least = OWN_TENSOR_SHARE if is_own else LIBRARY_TENSOR_SHARE
        if work or (step and python_s > tensors_s + layers_s):
            least = PYTHON_SHARE
        if hotspot.is_sure and python_s + tensors_s >= least * run.train_s:
            if tensors_s > python_s and not work:
                hotspot = Hotspot(
                    hotspot.unit,
                    [as_stack(each, each.forward_s + each.backward_s) for each in others],
                )
            yield from _finding(run, hotspot, work, python_s + tensors_s, 'in the step')


@rule
def other_lines(run: Evidence) -> Iterator[Finding]:
    """Code of the user's that runs in backward, in the optimizer, or between a script's steps."""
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
                yield from _finding(run, hotspot, work, spent_s, during)


@rule
def validation_lines(run: Evidence) -> Iterator[Finding]:
    def is_the_model(site: Site) -> bool:
        unit = run.lines.unit_of(site)
        return bool(unit and unit.function.endswith('forward')) or not _is_suspect(run, site)

    stacks = [each for each in run.stacks('validation') if not is_the_model(each.site)]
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
    """Only for a run that went to its end, since a short trial is mostly start-up."""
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
            fix = 'Vectorise it, or do it once, ahead, and cache the result in a file.'
            fix = f'{work.fix} Or: {fix}' if work else fix
            if hotspot.unit and hotspot.unit.function.endswith('__getitem__'):
                fix = (
                    'Something loads every sample, as for their lengths or labels. Keep what it '
                    'needs in a file of its own, and pass it that.'
                )
            yield from run.finding(
                'startup',
                hotspot.where,
                hotspot.seconds,
                about(0.97 * hotspot.seconds),
                f'since the imports goes to {hotspot.where}'
                f'{f", which {work.what}," if work else ","} '
                'before the first step.',
                fix,
                at=hotspot.site,
                whole_s=whole_s,
            )
