"""What differs between two traces, for each step."""

from collections import Counter, defaultdict
from dataclasses import astuple, dataclass

import numpy as np

from runner_pkg.analysis.traces.call_tree import layers_in
from runner_pkg.analysis.traces.kinds import DEVICE, Kind
from runner_pkg.analysis.traces.parts import Floats, Part, PartKind, parts_of, steps_of
from runner_pkg.analysis.traces.scanner import CUT_SHORT
from runner_pkg.analysis.traces.source import TraceError
from runner_pkg.analysis.traces.text import format_time
from runner_pkg.analysis.traces.trace import Trace

# A time has changed if it differs by this share of a step, and by one of the ratios below. The
# host's times move much more than a device's between two runs of the same code.
LEAST_SHARE = 0.02
HOST_RATIO, DEVICE_RATIO = 1.3, 1.05
# Up to this, a factor that the operators have in common may be the machine's and not the code's.
MOST_DRIFT = 1.6
NOTED_DRIFT = 1.15


@dataclass(frozen=True)
class Figures:
    """Of the median step, without page faults. A part of only some steps is spread over all."""

    own_us: float = 0.0
    total_us: float = 0.0
    calls: float = 0.0


@dataclass(frozen=True)
class Change:
    kind: PartKind
    name: str
    change_us: float  # of its own time
    old: Figures
    new: Figures
    rank: int | None


@dataclass(frozen=True)
class Pair:
    """`drift` is the factor by which the usual operator's time on the host has changed."""

    old_file: str
    new_file: str
    rank: int | None
    old_step_us: float
    new_step_us: float
    drift: float
    notes: list[str]


def compare(new: Trace, old: Trace) -> tuple[Pair, list[Change]]:
    """Of traces that were read with their origins."""
    for trace in (new, old):
        if CUT_SHORT in trace.notes:
            raise TraceError(
                trace.path, 'is cut short, so all that it lacks would show as changes.'
            )
    notes = _unlike(new, old)
    with_layers = _layer_style(new) == _layer_style(old)
    both = [parts_of(trace, with_layers=with_layers) for trace in (new, old)]
    if with_layers and _layer_style(new) == {Kind.PYTHON} and (classes := _renumbered(*both)):
        both = [_by_class(parts, classes) for parts in both]
        notes.append(
            f'The number of {", ".join(sorted(classes))} layers has changed. torch numbers layers '
            'in the order of their calls, so those of such a class are compared as one.'
        )
    news, olds = ({(part.kind, part.name): part for part in parts} for parts in both)
    new_us, old_us = (_median(steps_of(trace).duration_us) for trace in (new, old))
    drift = _drift(
        [(part, olds[key]) for key, part in news.items() if key in olds and key[0] == 'operator']
    )
    judge = _Judge(LEAST_SHARE * max(new_us, old_us), drift)
    if not 1 / NOTED_DRIFT < drift < NOTED_DRIFT:
        notes.append(
            f'The usual operator takes {drift:.2f} times as long on the host. '
            'The cause may be the machine, its load or the size of a batch.'
        )
    new_faults_us, old_faults_us = _in_faults_us(new), _in_faults_us(old)
    if new.faults.size and old.faults.size and abs(new_faults_us - old_faults_us) > judge.least_us:
        notes.append(
            f'Page faults take {format_time(old_faults_us)} -> {format_time(new_faults_us)} of CPU '
            'time in a step. They differ from run to run, and are left out of the parts.'
        )
    changes = []
    for kind, name in {**news, **olds}:
        after, before = news.get((kind, name)), olds.get((kind, name))
        if before and after:
            has_changed = judge.has_changed(after, before)
        else:
            only = after or before
            assert only is not None
            has_changed = not _is_rare(only)
            if not has_changed and only.own_us.mean() >= judge.least_us:
                side = 'new' if after else 'old'
                notes.append(f'The {kind} {name} is in just one step, of the {side} trace.')
        if has_changed:
            was, now = _figures(before), _figures(after)
            changes.append(Change(kind, name, now.own_us - was.own_us, was, now, new.rank))
    return Pair(str(old.path), str(new.path), new.rank, old_us, new_us, drift, notes), changes


def _class_of(layer: Part) -> str:
    return layer.name.rpartition('_')[0]


def _renumbered(news: list[Part], olds: list[Part]) -> set[str]:
    """The classes of which `Linear_1` may be another layer in each trace."""
    new, old = (Counter(_class_of(p) for p in parts if p.kind == 'layer') for parts in (news, olds))
    return {name for name in new.keys() & old.keys() if new[name] != old[name]}


def _by_class(parts: list[Part], classes: set[str]) -> list[Part]:
    kept, joined = [], defaultdict(list)
    for part in parts:
        if part.kind == 'layer' and _class_of(part) in classes:
            joined[_class_of(part)].append(astuple(part)[2:])
        else:
            kept.append(part)
    return kept + [Part('layer', f'{name}_*', *np.sum(rows, 0)) for name, rows in joined.items()]


def _in_faults_us(trace: Trace) -> float:
    steps = steps_of(trace)
    return _median(trace.in_faults_ns(steps.start_ns, steps.end_ns) / 1000)


def _layer_style(trace: Trace) -> set[int]:
    return set(trace.kind[layers_in(trace)].tolist())


def _unlike(new: Trace, old: Trace) -> list[str]:
    """Differences in how they were recorded, which show as changes or hide some."""
    notes = [f'{trace.path.name}: {note}' for trace in (new, old) for note in trace.notes]
    if _layer_style(new) != _layer_style(old):
        notes.append('Layers are not compared, since the two traces do not name them alike.')
    features = {
        'with_stack': lambda trace: trace.of_kind(Kind.PYTHON).any(),
        'profile_memory': lambda trace: len(trace.memory.time_ns) > 0,
        "the device's activity": lambda trace: trace.of_kind(*DEVICE).any(),
    }
    for feature, has in features.items():
        if has(new) != has(old):  # type: ignore[no-untyped-call]
            notes.append(f'Only one trace was recorded with {feature}, which itself takes time.')
    if min(len(steps_of(trace).start_ns) for trace in (new, old)) < 3:
        notes.append('A trace has fewer than 3 steps, so a chance delay may show as a change.')
    return notes


def _median(values: Floats) -> float:
    return float(np.median(values))


def _is_rare(part: Part) -> bool:
    """Like a log line or the first step's set-up, which one window has and the next lacks."""
    return len(part.calls) > 2 and np.count_nonzero(_is_active(part)) == 1


def _is_active(part: Part) -> Floats:
    return np.sign(part.calls + part.own_us)


def _active(part: Part, values: Floats) -> Floats:
    """Its values in the steps that it has a part in. The update's are few under accumulation."""
    return values[_is_active(part) > 0] if _is_active(part).any() else values


def _figures(part: Part | None) -> Figures:
    if part is None:
        return Figures()
    share = float(_is_active(part).mean())
    columns = (
        part.own_us - part.faults_us,
        (part.total_us - part.total_faults_us).clip(0),
        part.calls,
    )
    return Figures(*(share * _median(_active(part, column)) for column in columns))


def _drift(operators: list[tuple[Part, Part]]) -> float:
    """The median over operators, so that the few that have really changed do not move it."""
    ratios = [
        _median(new.host_us) / _median(old.host_us)
        for new, old in operators
        if _median(new.calls) == _median(old.calls)
        and min(_median(new.host_us), _median(old.host_us)) > 0
    ]
    return float(np.median(ratios)) if len(ratios) >= 5 else 1.0


def _are_apart(new: Floats, old: Floats) -> bool:
    """Whether nearly every step of one is above nearly every step of the other."""
    above = np.searchsorted(np.sort(old), new, side='left').sum() / (len(new) * len(old))
    below = np.searchsorted(np.sort(new), old, side='left').sum() / (len(new) * len(old))
    # One stray step in five is let through.
    return bool(max(above, below) >= 0.8)


@dataclass(frozen=True)
class _Judge:
    least_us: float
    drift: float

    def has_changed(self, new: Part, old: Part) -> bool:
        if _is_rare(new) and _is_rare(old):  # one sample of each says nothing of its time
            return bool(new.calls.sum() != old.calls.sum())
        # Two windows of one run may differ by one in how often a periodic part falls into them.
        expected = _is_active(old).mean() * len(new.calls)
        if abs(_is_active(new).sum() - expected) > max(1, len(new.calls) / len(old.calls)):
            return True
        if _is_rare(new) or _is_rare(old):
            return False
        for after, before in ((new.calls, old.calls), (new.operators, old.operators)):
            after, before = _active(new, after), _active(old, before)
            if _are_apart(after, before) and _median(after) != _median(before):
                return True
        drift = float(np.clip(self.drift, 1 / MOST_DRIFT, MOST_DRIFT))
        return self._is_slower(new, old, drift) or self._is_slower(old, new, 1 / drift)

    def _is_slower(self, part: Part, other: Part, drift: float) -> bool:
        """Even without its page faults, and both with and without the drift."""
        measures = [
            (part.host_us - part.faults_us, other.host_us, HOST_RATIO, max(drift, 1)),
            (part.device_us, other.device_us, DEVICE_RATIO, 1),
        ]
        if part.kind == 'phase':
            without_us = part.total_us - part.total_faults_us
            measures.append((without_us, other.total_us, HOST_RATIO, max(drift, 1)))
        for own_us, others_us, ratio, allowance in measures:
            own_us, others_us = _active(part, own_us), _active(other, others_us)
            expected_us = _median(others_us) * allowance
            bar_us = max(expected_us * ratio, expected_us + self.least_us)
            if _median(own_us) > bar_us and _are_apart(own_us, others_us):
                return True
        return False
