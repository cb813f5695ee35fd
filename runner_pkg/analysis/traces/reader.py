"""Turn a trace file into columns."""

from collections.abc import Hashable, Iterable
from decimal import Decimal
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from runner_pkg.analysis.traces.kinds import NPU_TASK, classify, is_unknown
from runner_pkg.analysis.traces.scanner import Scanner
from runner_pkg.analysis.traces.source import NotATraceError
from runner_pkg.analysis.traces.trace import (
    CENSUS,
    CPU,
    FAULT_TIME,
    PAGE_FAULTS,
    Census,
    Ints,
    Memory,
    NamedTensor,
    Trace,
)
from runner_pkg.errors import a_few

Event = dict[str, Any]

# Within these, nanoseconds fit in 64 bits.
_MAX_TIME_US = 4 * 10**15
_MAX_DURATION_US = 10**12
_BAD_VALUE = (KeyError, TypeError, ValueError, ArithmeticError, AttributeError)
_HOST_MEMORY = (0, 2, 5)  # c10::DeviceType: CPU, MKLDNN and IDEEP.


def read_trace(
    path: Path, *, details: bool = False, shapes: bool = False, origins: bool = False
) -> Trace:
    """Read a file. Each option takes more time.

    `details` adds memory events and kernel links, and `shapes` input shapes. `origins` adds the
    details, and what ties an event to its layer and source line.
    """
    scanner = Scanner(path)
    columns = _Columns(details or origins, shapes, origins)
    for batch in scanner.batches():
        columns.add(batch)
    if scanner.is_merged():
        raise NotATraceError(path, "it holds merged ranks, for a viewer. Analyse the ranks' files")
    if not columns.blocks:
        cut = ', or is cut short before the first' if scanner.notes else ''
        raise NotATraceError(path, f'it has no timed events{cut}')
    dropped = scanner.dropped + columns.dropped
    if scanner.repaired or dropped:
        scanner.notes.append(f'Broken events: {scanner.repaired} repaired, {dropped} dropped.')
    return columns.finish(scanner)


class _Numbering(dict[Hashable, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return self[key]

    def numbers(self, keys: Iterable[Hashable]) -> Ints:
        return np.fromiter(map(self.__getitem__, keys), dtype=np.int64)


class _Columns:
    def __init__(self, details: bool, shapes: bool, origins: bool) -> None:
        self.blocks: list[tuple[Ints, ...]] = []
        self.dropped = 0
        self._with_details, self._with_shapes, self._with_origins = details, shapes, origins
        # A source is a name, a category and a process: all that decides an event's kind.
        self._sources, self._threads = _Numbering(), _Numbering()
        self._links, self._shapes = _Numbering({'None': 0}), _Numbering({'[]': 0})
        self._processes: dict[str, str] = {}
        self._launches, self._lines = _Numbering({'None': 0}), _Numbering({'': 0})
        self._memory: list[tuple[int, ...]] = []
        self._faults: list[tuple[int, int]] = []
        self._is_a_copy: list[bool] = []  # of each source
        self._tensors: list[NamedTensor] = []

    def add(self, batch: list[Any]) -> None:
        try:
            phases = list(map(itemgetter('ph'), batch))
        except (KeyError, TypeError):
            kept = [event for event in batch if isinstance(event, dict) and 'ph' in event]
            self.dropped += len(batch) - len(kept)
            batch, phases = kept, [event['ph'] for event in kept]
        if 'M' in phases:
            for event in batch:
                if event.get('name') == 'process_name':
                    self._processes[str(event.get('pid'))] = str(_args(event).get('name')).strip()
                elif event.get('name') == CENSUS:
                    self._add_census(event)
        if self._with_details and 'i' in phases:
            self._add_memory(event for event in batch if event.get('name') == '[memory]')
        if self._with_origins and 'C' in phases:
            self._add_faults(event for event in batch if event.get('name') == PAGE_FAULTS)
        spans = [event for event, phase in zip(batch, phases, strict=True) if phase == 'X']
        if spans:
            try:
                self._add_spans(spans, _column_ns(spans, 'ts'), _column_ns(spans, 'dur'))
            except _BAD_VALUE:
                self._add_unusual_spans(spans)

    def _add_spans(self, spans: list[Event], start_ns: Ints, duration_ns: Ints) -> None:
        if duration_ns.min() < 0 or duration_ns.max() > _MAX_DURATION_US * 1000:
            raise ValueError('a duration is out of range')
        source = self._sources.numbers(map(itemgetter('name', 'cat', 'pid'), spans))
        thread = self._threads.numbers(map(itemgetter('pid', 'tid'), spans))
        link = shape = launch = sequence = line = np.broadcast_to(np.int64(0), len(spans))
        if self._with_details:
            ids = (args.get('External id') or args.get('external id') for args in map(_args, spans))
            link = self._links.numbers(map(str, ids))
        if self._with_shapes:
            shape = self._shapes.numbers(map(_input_shapes, spans))
        if self._with_origins:
            arguments = list(map(_args, spans))
            launch = self._launches.numbers(map(_launch_id, arguments))
            sequence = np.fromiter(map(_sequence, arguments), dtype=np.int64)
            line = self._lines.numbers(str(args.get('Line', '')) for args in arguments)
        else:
            launch = self._launches_of_copies(spans, source)
        end_ns = start_ns + duration_ns
        self.blocks.append((source, thread, start_ns, end_ns, link, shape, launch, sequence, line))

    def _launches_of_copies(self, spans: list[Event], source: Ints) -> Ints:
        """Copies are few, and a wait for one is known by its kind, so they always get theirs."""
        new: Iterable[Any] = islice(self._sources, len(self._is_a_copy), None)
        self._is_a_copy += ['Memcpy' in str(name) for name, _, _ in new]
        copies = np.flatnonzero(np.array(self._is_a_copy)[source])
        launch = np.zeros(len(spans), dtype=np.int64)
        ids = (_launch_id(_args(spans[at])) for at in copies.tolist())
        launch[copies] = self._launches.numbers(ids)
        return launch

    def _add_unusual_spans(self, spans: list[Event]) -> None:
        """The slow way, for missing fields, times written as strings and values that are wrong."""
        kept, times = [], []
        for span in spans:
            try:
                start_ns, duration_ns = exact_ns(span['ts']), exact_ns(span['dur'])
            except _BAD_VALUE:
                continue
            if 0 <= duration_ns <= _MAX_DURATION_US * 1000:
                for key in ('name', 'cat', 'pid', 'tid'):
                    if not isinstance(span.get(key), str | int):
                        span[key] = ''
                if not span['cat'] and 'Task Type' in _args(span):
                    span['cat'] = NPU_TASK
                kept.append(span)
                times.append((start_ns, duration_ns))
        self.dropped += len(spans) - len(kept)
        if kept:
            self._add_spans(kept, *np.array(times, dtype=np.int64).T)

    def _add_memory(self, events: Iterable[Event]) -> None:
        for event in events:
            args = _args(event)
            try:
                size, allocated = int(args['Bytes']), int(args.get('Total Allocated', 0))
                address, device = int(args.get('Addr', 0)), CPU
                if args.get('Device Type', 0) not in _HOST_MEMORY:
                    device = max(int(args.get('Device Id', 0)), 0)
                if max(abs(size), abs(allocated), device) >= 1 << 53:
                    raise ValueError('a size is out of range')
                thread = self._threads[event.get('pid'), event.get('tid')]
                row = exact_ns(event['ts']), size, allocated, device, address % (1 << 63), thread
                self._memory.append(row)
            except _BAD_VALUE:
                self.dropped += 1

    def _add_faults(self, events: Iterable[Event]) -> None:
        for event in events:
            try:
                self._faults.append((exact_ns(event['ts']), exact_ns(_args(event)[FAULT_TIME])))
            except _BAD_VALUE:
                self.dropped += 1

    def _add_census(self, event: Event) -> None:
        try:
            self._tensors += msgspec.convert(_args(event), Census).tensors
        except msgspec.ValidationError:
            self.dropped += 1

    def finish(self, scanner: Scanner) -> Trace:
        source, thread, start_ns, end_ns, link, shape, launch, sequence, line = map(
            np.concatenate, zip(*self.blocks, strict=True)
        )
        names, kinds, unknown = _Numbering(), [], set()
        sources: list[Any] = list(self._sources)
        for name, category, pid in sources:
            process = self._processes.get(str(pid), str(pid))
            kinds.append(classify(str(name), str(category or ''), process))
            if is_unknown(str(category or ''), process):
                unknown.add(f'{category!s:.40}'.encode('unicode_escape').decode())
        if unknown:
            scanner.notes.append(
                'Left out: events that may be the work of a device that is not known here, of the '
                f'category {a_few(sorted(unknown))}.'
            )
        name = names.numbers(str(source[0]) for source in sources)[source]
        # One thread can be written as 7 in one event and as "7" in another.
        threads: list[Any] = list(self._threads)
        same_thread = _Numbering().numbers((str(pid), str(tid)) for pid, tid in threads)
        self._memory.sort(key=itemgetter(0))
        memory = np.array(self._memory, dtype=np.int64).reshape(-1, 6).T
        memory[5] = same_thread[memory[5]]
        info = scanner.distributed_info()
        return Trace(
            path=scanner.path,
            rank=_count(info.get('rank')),
            world_size=_count(info.get('world_size')),
            notes=tuple(scanner.notes),
            had_device=bool(unknown) or scanner.lists_a_device(),
            names=list(map(str, names)),
            shapes=list(map(str, self._shapes)),
            name=name,
            kind=np.array(kinds, dtype=np.int64)[source],
            thread=same_thread[thread],
            start_ns=start_ns,
            end_ns=end_ns,
            link=link,
            shape=shape,
            launch=launch,
            sequence=sequence,
            line=line,
            lines=list(map(str, self._lines)),
            memory=Memory(*memory),
            tensors=self._tensors,
            faults=np.array(sorted(self._faults), dtype=np.int64).reshape(-1, 2).T,
            base_ns=scanner.base_ns(),
        )


def _args(event: Event) -> Event:
    args = event.get('args')
    return args if isinstance(args, dict) else {}


def _launch_id(args: Event) -> str:
    return str(args.get('correlation')).removesuffix('.0')


def _sequence(args: Event) -> int:
    number = _count(args.get('Sequence number')) if 'Sequence number' in args else None
    if number is None:
        return 0
    if _count(args.get('Fwd thread id')):
        return -number - 1
    return number + 1


def _input_shapes(span: Event) -> str:
    """As in torch's table, a list of tensors has no shape."""
    dims = _args(span).get('Input Dims')
    if not isinstance(dims, list):
        return '[]'
    return str([[] if isinstance(dim, list) and list in map(type, dim) else dim for dim in dims])


def _count(value: object) -> int | None:
    text = str(value).removesuffix('.0')
    return int(text) if text.isdecimal() and len(text) < 18 else None


def _column_ns(spans: list[Event], key: str) -> Ints:
    values = list(map(itemgetter(key), spans))
    if not set(map(type, values)) <= {int, float}:
        raise TypeError('a time is not a number')
    time_us = np.array(values, dtype=np.float64)
    if not np.abs(time_us).max() < _MAX_TIME_US:
        raise ValueError('a time is out of range')
    # Scaling the fraction apart keeps the nanoseconds that a large offset would round away.
    whole = np.floor(time_us)
    result: Ints = whole.astype(np.int64) * 1000 + np.rint((time_us - whole) * 1e3).astype(np.int64)
    return result


def exact_ns(time_us: Any) -> int:
    value = Decimal(time_us) if isinstance(time_us, str) else time_us
    if not abs(value) < _MAX_TIME_US:
        raise ValueError('a time is out of range')
    whole = int(value)
    return whole * 1000 + int(round((value - whole) * 1000))
