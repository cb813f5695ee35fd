"""Findings about a Python loop that makes many small calls into torch."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from runner_pkg.analysis.evidence import Evidence
from runner_pkg.analysis.finding import Finding
from runner_pkg.analysis.flow_rules import explained_lines
from runner_pkg.analysis.lines import Hotspot, LoopAt, depth_of, is_on, place_of
from runner_pkg.analysis.rules import rule
from runner_pkg.analysis.timeline import Call, Frame, Site

LEAST_SHARE = 0.12
LEAST_REPEATS = 8
# What a loop's work takes once it is done in one call. One core of a laptop does about this.
FLOPS_PER_S, ELEMENT_S = 6e10, 2e-9
CALL_S = 2e-5  # the most that a call with next to no work takes
# In backward each of these fills a gradient of the whole tensor, in every turn.
_INDEXING = ('__getitem__', '__setitem__', 'select', 'narrow')
_RANDOM = re.compile(r'rand|drop|normal_?\b|uniform|bernoulli|multinomial|gumbel|sample')
_CELLS = {'lstm_cell': 'nn.LSTM', 'gru_cell': 'nn.GRU', 'rnn_cell': 'nn.RNN'}
_LINEAR = {'add', 'sub', 'mul', 'div', 'neg', 'cat', 'stack', 'unsqueeze', 'clone', *_INDEXING}


# The calls of the busy loops that one change would mend, by the innermost loop of each.
_Nest = dict[LoopAt, list[Call]]


def _busy_loops(run: Evidence) -> set[LoopAt]:
    """The loops in which one layer calls torch many times, and not those that run over layers."""
    calls = run.inside.step.calls if run.inside.step else []
    busy = (c for c in calls if c.phase == 'forward' and c.repeats >= LEAST_REPEATS)
    return {loop for call in busy for loop in run.lines.loops_of(call.site)[:1]}


def _nests(run: Evidence) -> dict[LoopAt, _Nest]:
    """By the outermost busy loop whose turns could be one. A recurrence in none stands alone."""
    busy, explained = _busy_loops(run), explained_lines(run)
    nests: defaultdict[LoopAt, _Nest] = defaultdict(dict)
    for call in run.inside.step.calls if run.inside.step else ():
        loops = [loop for loop in run.lines.loops_of(call.site) if loop in busy]
        if loops and call.phase == 'forward' and not is_on(call.site, explained):
            free = [loop for loop in loops if not run.carried_by(loop)]
            nests[free[-1] if free else loops[0]].setdefault(loops[0], []).append(call)
    return nests


def _work_s(call: Call) -> float:
    """Of a call with no gradient the sizes are not known, so its own time stands in."""
    if call.op in _INDEXING:
        return 0.0
    if not call.elements:
        return max(0.0, call.forward_s - call.calls * CALL_S)
    return call.flops / FLOPS_PER_S + call.elements * ELEMENT_S


def _seconds(calls: list[Call]) -> float:
    return sum(call.forward_s + call.backward_s for call in calls)


@rule
def python_loops(run: Evidence) -> list[Finding]:
    """`python_loop`: a loop whose turns do not need each other makes the same call 8 times or more
    in a step, and one call would save 12% of the time.

    `recurrence`: its turns do need each other, and 12% could be saved all the same: by moving calls
    out, by `unbind`, by a scan or by `nn.LSTM`.
    """
    return [finding for finding, _ in _findings(run)]


@rule
def loop_invariants(run: Evidence) -> Iterator[Finding]:
    """`loop_invariant`: 12% of the time goes to an assignment in a loop that reads nothing which
    the loop changes, and draws no random numbers.
    """
    by_line: defaultdict[Frame, list[Call]] = defaultdict(list)
    for call in run.inside.step.calls if run.inside.step else ():
        lines = (f for f in call.site.frames if f.is_invariant and run.lines.inner_loop(f))
        if (line := next(lines, None)) and call.phase == 'forward':
            by_line[line].append(call)
    for line, calls in by_line.items():
        below = [f for c in calls for f in c.site.frames[c.site.frames.index(line) + 1 :]]
        names = [line.code, *(call.op for call in calls)]
        varies = any(f.random or f.keeps for f in below) or any(map(_RANDOM.search, names))
        varies = varies or any(call.updates_state for call in calls)
        turns = min(call.calls for call in calls if call.shape or call is calls[0])
        spent_s = run.with_the_first(run.forward_s(calls) + run.backward_s(calls))
        if not varies and (1 - 1 / turns) * spent_s >= LEAST_SHARE * run.train_s:
            yield from run.finding(
                'loop_invariant',
                place_of(line),
                spent_s,
                run.if_mended(spent_s, 1 / turns),
                f'goes to {place_of(line)}, which computes the same result {turns:,} times in a '
                'step: it reads nothing that its loop changes.',
                'Compute it once, before the loop.',
                at=Site([line], '', []),
            )


def explained_by_loops(run: Evidence) -> Callable[[Site], bool]:
    """Whether a finding from here accounts for a site."""
    tests = [covers for _, covers in _findings(run)]
    return lambda site: any(covers(site) for covers in tests)


def _findings(run: Evidence) -> Iterator[tuple[Finding, Callable[[Site], bool]]]:
    busy, explained = _busy_loops(run), explained_lines(run)

    def is_inside(nest: _Nest, site: Site) -> bool:
        loops = [loop for loop in run.lines.loops_of(site) if loop in busy]
        return bool(loops) and loops[0] in nest and not is_on(site, explained)

    for outermost, nest in _nests(run).items():
        calls = [call for inner in nest.values() for call in inner]
        costliest = max(nest.values(), key=_seconds)
        if run.carried_by(outermost):
            # Its other work, such as a simulator's, is a matter for the rules on lines.
            lines = {(frame.file, frame.line) for call in calls for frame in call.site.frames[-1:]}
            named, cause, covers = outermost, 'recurrence', partial(is_on, lines=lines)
            fix, gained = _for_a_recurrence(outermost, run.carried_by(outermost), calls)
        else:
            around = [at for at in run.lines.loops_of(costliest[0].site) if at in busy]
            named = next(at for at in around if not run.carried_by(at))
            cause, covers = 'python_loop', partial(is_inside, nest)
            fix, gained = _for_free_turns(run, named, outermost, costliest), 1.0
        spent_s, wasted = _cost_of(run, calls, covers)
        if gained * wasted * spent_s < LEAST_SHARE * run.train_s:
            continue
        site = _cut_at(named, max(costliest, key=lambda call: _seconds([call])).site)
        # A quick operator with no gradient is not counted each time.
        counts = [call.repeats for call in nest.get(named) or costliest if call.shape]
        repeats = f'{max(counts):,}' if counts else 'many'
        where = place_of(site.frames[-1])
        summary = (
            f'goes to a Python loop in {where}, which begins on line {named.loop.first} and runs '
            f'{repeats} times in a step.'
        )
        saving_s = run.if_mended(spent_s, 1 - gained * wasted)
        changes = cause == 'python_loop' and any(call.updates_state for call in calls)
        if changes:
            fix += ' A norm in it would then take its statistics once, over all turns.'
        for finding in run.finding(
            cause, where, spent_s, saving_s, summary, fix, at=site, changes_results=changes
        ):
            yield finding, covers


def _cost_of(
    run: Evidence, calls: list[Call], covers: Callable[[Site], bool]
) -> tuple[float, float]:
    """Its seconds, and the part of them that one call for all turns would not take."""
    sampled = Hotspot(None, [stack for stack in run.stacks('forward') if covers(stack.site)])
    if not (sampled.is_sure or run.backward_s(calls) > 2 * sampled.seconds):
        return 0.0, 0.0
    in_steps_s = run.with_the_first(run.exposed_s(sampled.seconds + run.backward_s(calls)))
    needed_s = validating_s = 0.0
    if run.on_cpu:
        needed_s = sum(map(_work_s, calls)) * run.steps / run.facts.threads
        validating_s = sum(s.seconds for s in run.stacks('validation') if covers(s.site))
    return in_steps_s + validating_s, max(0.0, 0.97 - needed_s / (in_steps_s or 1))


def _cut_at(at: LoopAt, site: Site) -> Site:
    """So that its last frame is the one with that loop."""
    end = depth_of(at, site)
    call = site.frames[end].function if site.frames[end:] else site.call
    return replace(site, frames=site.frames[:end], call=call)


def _for_free_turns(run: Evidence, named: LoopAt, outermost: LoopAt, calls: list[Call]) -> str:
    fix = 'No turn needs the one before, so'
    if named.loop.carried is None:
        fix = 'If no turn needs the one before,'
    fix += ' vectorise it: give the tensors an axis for the turns, and make each call once for all.'
    if {call.op for call in calls} & {'__setitem__', 'item', '__bool__'}:
        fix += (
            ' An `if` becomes a mask or torch.where, an indexed read one gather, and an indexed '
            'sum index_add_.'
        )
    loops = run.lines.loops_of(calls[0].site)
    for at in loops[: loops.index(outermost) + 2]:
        side = 'inside' if loops.index(at) < loops.index(named) else 'around'
        if at != named and run.carried_by(at):
            fix += f' The loop {side} it, on line {at.loop.first}, is a recurrence and stays.'
        elif at != named and at == outermost:
            fix += f' The loop around it, on line {at.loop.first}, can go in the same way.'
    return fix


def _for_a_recurrence(at: LoopAt, through: str | None, calls: list[Call]) -> tuple[str, float]:
    """The advice, and the part of the loop's waste that it would save."""
    total_s, fixes = _seconds(calls) or 1, []
    carried = [call for call in calls if call.is_carried]
    indexing = [call for call in calls if call.op in _INDEXING]
    free = [c for c in calls if carried and c.elements and not (c.is_carried or c in indexing)]
    gained = (_seconds(free) + sum(call.backward_s for call in indexing)) / total_s
    if _seconds(free) >= 0.1 * total_s:
        numbers = sorted({_cut_at(at, call.site).frames[-1].line for call in free})
        fixes.append(
            f'{_seconds(free) / total_s:.0%} of its time goes to calls that do not, on line '
            f'{", ".join(map(str, numbers))}: make those once, before the loop.'
        )
    if sum(call.backward_s for call in indexing) >= 0.1 * total_s:
        fixes.append(
            'Indexing in each turn fills a whole gradient each time: unbind the inputs before the '
            'loop, and stack a list of the results after it.'
        )
    if cells := [_CELLS[call.op] for call in calls if call.op in _CELLS]:
        fixes.append(f"If the cell's inputs are known ahead, {cells[0]} runs all turns in a call.")
        gained = max(gained, 0.5)
    elif all(call.op in _LINEAR for call in carried or calls):
        fixes.append('It only adds and multiplies, which cumsum and cumprod or a scan can do.')
        gained = max(gained, 0.7)
    text = ' '.join([f'Each turn needs the one before, through {through}.', *fixes])
    return text, gained if fixes else 0.0
