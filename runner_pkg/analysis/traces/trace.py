"""A trace in memory: one array for each field, with one entry for each timed event."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from runner_pkg.analysis.traces.kinds import Kind

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

STEP_PREFIX = 'ProfilerStep#'
LAYER_PREFIXES = ('module: ', 'nn.Module: ')  # ours, and those of torch's `with_stack`
LOADER_PREFIX = 'enumerate(DataLoader)#'
PAGE_FAULTS, FAULT_TIME = 'page faults', 'CPU time so far (us)'  # a counter of ours
LOAD_BATCH = 'load_batch'
CPU = -1  # in place of a device's number


@dataclass(frozen=True)
class Memory:
    """The `[memory]` events in order of time. A release has a negative size.

    `allocated_bytes` and `address` are 0 in traces that do not have them.
    """

    time_ns: Ints
    size_bytes: Ints
    allocated_bytes: Ints
    device: Ints
    address: Ints
    thread: Ints

    @property
    def on_device(self) -> Mask:
        result: Mask = self.device != CPU
        return result


@dataclass
class NamedTensor:
    """A block of memory that ProfilerHook has found in the model, an optimizer or a batch.

    Times are on the trace's clock. `freed_ns` is None if it outlived the trace.
    """

    role: str
    name: str
    device: int
    address: int
    size_bytes: int
    seen_ns: int
    freed_ns: int | None


@dataclass(frozen=True)
class Census:
    """The arguments of the metadata event `CENSUS`."""

    tensors: list[NamedTensor]
    format: Literal[1] = 1


CENSUS = 'named tensors'


@dataclass(frozen=True)
class Trace:
    """Times are whole nanoseconds, because floats cannot tell which of two close events is first.

    `name`, `shape` and `line` are positions in `names`, `shapes` and `lines`. `link` ties a kernel
    to the operator that launched it, and `launch` to the runtime call. `sequence` is above 0 for
    an operator of forward, and the negative of that for its node in backward. `read_trace` fills
    these and `memory` only when asked.
    """

    path: Path
    rank: int | None
    world_size: int | None
    notes: tuple[str, ...]
    names: list[str]
    shapes: list[str]
    name: Ints
    kind: Ints
    thread: Ints
    start_ns: Ints
    end_ns: Ints
    link: Ints
    shape: Ints
    launch: Ints
    sequence: Ints
    line: Ints
    lines: list[str]
    memory: Memory
    tensors: list[NamedTensor]
    faults: Ints  # two rows: moments, and the time in page faults until each
    base_ns: int  # the Unix time at which the trace's clock is 0
    had_device: bool = False  # by the file's header, or by events of an unknown kind

    @cached_property
    def hides_device(self) -> bool:
        """Whether a device seems to have worked and no kernel of it is here."""
        launches = self.named(lambda name: 'Launch' in name) & self.of_kind(Kind.RUNTIME)
        seen = self.had_device or launches.any() or self.ranges('to_device').any()
        return bool(seen and not self.of_kind(Kind.COMPUTE).any())

    def of_kind(self, *kinds: Kind) -> Mask:
        wanted = np.zeros(len(Kind), dtype=bool)
        wanted[list(kinds)] = True
        return wanted[self.kind]

    def named(self, test: Callable[[str], bool]) -> Mask:
        return np.array([test(name) for name in self.names], dtype=bool)[self.name]

    def ranges(self, *prefixes: str) -> Mask:
        """Host events by the start of their name. Some formats file ranges under operators."""
        named = self.named(lambda name: name.startswith(prefixes))
        return named & self.of_kind(Kind.OPERATOR, Kind.RANGE)

    @cached_property
    def steps(self) -> Ints:
        """The positions of the steps' ranges, in order of time."""
        at = np.flatnonzero(self.ranges(STEP_PREFIX))
        return at[np.argsort(self.start_ns[at], kind='stable')]

    def name_of(self, event: int) -> str:
        return self.names[int(self.name[event])]

    def in_faults_ns(self, start_ns: Ints, end_ns: Ints) -> Ints:
        """The CPU time of all threads in page faults between each start and its end."""
        if not self.faults.size:
            return start_ns * 0
        before, after = (np.interp(time_ns, *self.faults) for time_ns in (start_ns, end_ns))
        result: Ints = (after - before).astype(np.int64)
        return result
