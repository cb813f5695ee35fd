"""From sampled stacks to hotspots: the function, loop or line that a user would change."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from runner_pkg.analysis.timeline import Call, Frame, Loop, Site, Stack

# A transform, dataset, layer or loss. What it calls is reported as part of it.
_UNITS = ('transform', '__call__', 'forward', '__getitem__', '__getitems__', '__iter__', '__next__')
LEAST_SAMPLES = 4


def place_of(frame: Frame) -> str:
    file = f'{os.path.basename(frame.file)}:{frame.line}'
    return file if frame.function in ('', '<module>') else f'{frame.function} ({file})'


class LoopAt(NamedTuple):
    file: str
    loop: Loop


@dataclass(frozen=True)
class Hotspot:
    """`unit` is None where no code of the user's or of a model's runs, only torch's or a tool's."""

    unit: Frame | None
    stacks: list[Stack]

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.stacks)

    @property
    def is_sure(self) -> bool:
        """Whether there is enough to judge by: many samples, or a few long calls."""
        return sum(each.samples for each in self.stacks) >= LEAST_SAMPLES or self.seconds > 0.3

    @property
    def by_line(self) -> list[list[Stack]]:
        """Costliest first."""
        lines: defaultdict[tuple[str, int], list[Stack]] = defaultdict(list)
        for stack in self.stacks:
            frame = line_of(stack.site)
            lines[(frame.file, frame.line) if frame else ('', 0)].append(stack)
        return sorted(lines.values(), key=lambda stacks: -sum(stack.seconds for stack in stacks))

    @property
    def site(self) -> Site:
        """Its costliest line, in its costliest call."""
        return max(self.by_line[0], key=lambda stack: stack.seconds).site

    @property
    def where(self) -> str:
        site = self.site
        line = line_of(site)
        if line is None:
            return site.call or 'the loop'
        unit = _same_function(self.unit, site.frames)
        if unit is None or (unit.file, unit.function) == (line.file, line.function):
            return place_of(line)
        return f'{place_of(unit)}, in {place_of(line)}'

    @property
    def is_random(self) -> bool:
        """Whether its result seems to depend on random numbers."""
        for stack in self.stacks:
            frames = stack.site.frames
            unit = _same_function(self.unit, frames)
            if any(each.random for each in frames[frames.index(unit) if unit else -1 :]):
                return True
        return False


def _same_function(unit: Frame | None, frames: Sequence[Frame]) -> Frame | None:
    same = (f for f in frames if unit and (f.file, f.function) == (unit.file, unit.function))
    return next(same, None)


def _is_unit(frame: Frame) -> bool:
    return frame.function.rpartition('.')[2] in _UNITS


def line_of(site: Site) -> Frame | None:
    """The user's deepest line, unless that only calls a library's transform, dataset or layer."""
    frames = site.frames
    if not frames:
        return None
    own = [each for each in frames if each.own]
    below = [each for each in frames if not each.own]
    return frames[-1] if not own or any(map(_is_unit, below)) else own[-1]


def is_on(site: Site, lines: Collection[tuple[str, int]]) -> bool:
    return any((frame.file, frame.line) in lines for frame in site.frames[-1:])


def depth_of(at: LoopAt, site: Site) -> int:
    """The number of its frames down to the one with that loop, or 0."""
    inside = (f.file == at.file and at.loop.first <= f.line <= at.loop.last for f in site.frames)
    return max((depth for depth, is_inside in enumerate(inside, 1) if is_inside), default=0)


def call_of(site: Site) -> str:
    """The function that runs below `line_of(site)`."""
    line = line_of(site)
    return (
        site.frames[-1].function if line is not None and line is not site.frames[-1] else site.call
    )


class Lines:
    """Groups the stacks of one run. The functions that lead to backward are its training loop, and
    in those each inner loop or line is a hotspot of its own."""

    def __init__(self, stacks: Iterable[Stack]) -> None:
        self._driving: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
        for stack in stacks:
            if stack.phase == 'backward' and 'backward' in stack.site.call:
                for frame in stack.site.frames:
                    self._driving[frame.file, frame.function].add(frame.line)

    def _drives(self, frame: Frame) -> bool:
        return (frame.file, frame.function) in self._driving or frame.function == '<module>'

    def inner_loop(self, frame: Frame) -> tuple[int, int] | None:
        """The loop around this line, unless that is the training loop."""
        loop, driving = frame.loop, self._driving.get((frame.file, frame.function), ())
        return None if not loop or any(loop[0] <= line <= loop[1] for line in driving) else loop

    def loops_of(self, site: Site) -> list[LoopAt]:
        """All but the training loop, from the inside out."""
        found = []
        for frame in reversed(site.frames):
            driving = self._driving.get((frame.file, frame.function), ())
            for loop in frame.loops or ([Loop(*frame.loop, None)] if frame.loop else []):
                if not any(loop.first <= line <= loop.last for line in driving):
                    found.append(LoopAt(frame.file, loop))
        return list(dict.fromkeys(found))  # a comprehension may have a frame of its own

    def unit_of(self, site: Site) -> Frame | None:
        frames = site.frames
        units = [each for each in frames if _is_unit(each)]
        called = [each for each in frames if each.own and not self._drives(each)]
        own = [each for each in frames if each.own]
        return next(iter([*units[-1:], *called[:1], *own[-1:], *frames[:1]]), None)

    def is_random(self, hotspot: Hotspot) -> bool:
        """The function of the training loop does many things, so there only the line counts."""
        if hotspot.unit and self._drives(hotspot.unit):
            return any('rand' in line.code for s in hotspot.stacks if (line := line_of(s.site)))
        return hotspot.is_random

    def key_of(self, site: Site) -> tuple[object, ...]:
        unit = self.unit_of(site)
        if unit is None:
            return (site.call,)
        if self._drives(unit):
            return unit.file, self.inner_loop(unit) or unit.line
        return unit.file, unit.function

    def hotspots(self, stacks: Iterable[Stack]) -> list[Hotspot]:
        """Costliest first."""
        groups: defaultdict[tuple[object, ...], list[Stack]] = defaultdict(list)
        for stack in stacks:
            if stack.site.frames or stack.site.call:
                groups[self.key_of(stack.site)].append(stack)
        found = [Hotspot(self.unit_of(each[0].site), each) for each in groups.values()]
        return sorted(found, key=lambda hotspot: -hotspot.seconds)


def outside_the_model(site: Site) -> Site:
    """The site, cut off where the user's code calls a module."""
    return Site([*takewhile(lambda f: f.own and 'forward' not in f.function, site.frames)], '', [])


def as_stack(call: Call, seconds: float) -> Stack:
    return Stack(call.phase, replace(call.site, call=call.site.call or call.op), seconds, 1)


def scaled_to(seconds: float, stacks: Sequence[Stack]) -> list[Stack]:
    """Samples give shares, and the timeline the exact total."""
    factor = seconds / (sum(each.seconds for each in stacks) or 1)
    return [replace(each, seconds=each.seconds * factor) for each in stacks]


def passes_through(site: Site, *prefixes: str) -> bool:
    return any(module.startswith(prefixes) for module in site.modules)


def is_in_a_forward(site: Site) -> bool:
    """In backward, that is a layer which activation checkpointing runs again."""
    return any(each.function.endswith('.forward') for each in site.frames) or site.call.endswith(
        '.forward'
    )
