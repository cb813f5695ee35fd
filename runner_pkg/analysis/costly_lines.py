"""The costliest lines of each phase, whether or not anything is wrong with them."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from runner_pkg.analysis.evidence import Evidence
from runner_pkg.analysis.lines import as_stack, call_of, line_of, scaled_to
from runner_pkg.analysis.timeline import Stack

MOST_IN_A_PHASE = 5
LEAST_SHARE = 0.005
MOST_PRINTED, LEAST_SHARE_PRINTED = 3, 0.02


@dataclass(frozen=True)
class CostlyLine:
    """`share` is of `train_s`. With no `file`, only torch's or a tool's code ran."""

    phase: str
    file: str | None
    line: int | None
    function: str | None
    code: str | None
    call: str
    seconds: float
    share: float

    @property
    def is_only_a_way_in(self) -> bool:
        """As `loss.backward()` is, where no watched step tells what lies behind it."""
        return self.phase == 'backward' and 'backward' in self.call


def _stacks_by_phase(run: Evidence) -> Iterator[tuple[str, list[Stack]]]:
    """Backward, and all that a device does, go by the forward line that made the work."""
    step, data = run.inside.step, run.first.data
    for phase in ('startup', *sorted(run.steady, key=lambda name: -run.steady[name])):
        stacks = run.stacks(phase)
        if phase == 'data_wait' and data and data.stacks:
            stacks = scaled_to(run.seconds(phase), data.stacks)
        elif step and (phase == 'backward' or (phase == 'forward' and not run.on_cpu)):
            seconds_of = run.backward_s if phase == 'backward' else run.forward_s
            stacks = [as_stack(each, seconds_of([each])) for each in step.calls]
        yield phase, stacks


def costly_lines(run: Evidence) -> list[CostlyLine]:
    found = []
    for phase, stacks in _stacks_by_phase(run):
        by_line: defaultdict[tuple[object, ...], list[Stack]] = defaultdict(list)
        for stack in stacks:
            line = line_of(stack.site)
            if line or stack.site.call:
                by_line[(line.file, line.line) if line else (stack.site.call,)].append(stack)
        rows = [_row(phase, each, run.train_s) for each in by_line.values()]
        rows.sort(key=lambda row: -row.seconds)
        found += [row for row in rows[:MOST_IN_A_PHASE] if row.share >= LEAST_SHARE]
    return found


def _row(phase: str, stacks: list[Stack], train_s: float) -> CostlyLine:
    site, seconds = max(stacks, key=lambda s: s.seconds).site, sum(s.seconds for s in stacks)
    share = seconds / (train_s or 1)
    if (at := line_of(site)) is None:
        return CostlyLine(phase, None, None, None, None, site.call, seconds, share)
    return CostlyLine(phase, at.file, at.line, at.function, at.code, call_of(site), seconds, share)


def summary_of(lines: list[CostlyLine]) -> list[str]:
    """The costliest of the user's and the model's lines, in all phases of training together."""
    by_place: defaultdict[tuple[str, int], list[CostlyLine]] = defaultdict(list)
    for row in lines:
        if row.file and row.line and row.phase != 'startup' and not row.is_only_a_way_in:
            by_place[row.file, row.line].append(row)
    shares = {place: sum(row.share for row in rows) for place, rows in by_place.items()}
    text = [
        f'    {shares[file, line]:4.0%}  {os.path.basename(file)}:{line}  '
        f'{by_place[file, line][0].code or ""}'.rstrip()
        for file, line in sorted(shares, key=lambda place: -shares[place])[:MOST_PRINTED]
        if shares[file, line] >= LEAST_SHARE_PRINTED
    ]
    return ['  The costliest lines, forward and backward:', *text] if text else []
