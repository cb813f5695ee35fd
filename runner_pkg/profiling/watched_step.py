"""What the step probe saw of one step: when each call ran, and what went into it."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple

import torch

from runner_pkg.analysis.timeline import Padding
from runner_pkg.distributed.device import Device, Event
from runner_pkg.distributed.transfer import Download
from runner_pkg.profiling import calls
from runner_pkg.profiling.padding import padding_of
from runner_pkg.profiling.stacks import Path

ALL = -1  # every optimizer's bit
_MANY_CLASSES = 256
_LEAST_STAMP_S = 2e-4  # of Python's own time, which gets an event on a device
_LEAST_VOCABULARY = 16  # a smaller table is one of segments or the like


class Key(NamedTuple):
    """With no `path`, it is the layer's own Python code."""

    layer: str
    phase: str
    path: Path | None
    op: str


class Account(NamedTuple):
    key: Key
    backward: bool


class Input(NamedTuple):
    """`maker` is the number of the operation that gave it, or -1 for a leaf."""

    maker: int
    shape: tuple[int, ...]
    is_weight: bool


class Operation(NamedTuple):
    """A node of the autograd graph. `call` is the same for all that one call has made.

    `inputs` are those that need a gradient, and with `has_data` there are others.
    """

    number: int
    call: int
    key: Key
    name: str
    shape: tuple[int, ...]
    inputs: list[Input]
    has_data: bool


class Lookup(NamedTuple):
    """In an embedding with a dense gradient."""

    table_id: int
    rows: int
    width: int
    looked_up: int


class Labels(NamedTuple):
    """Of a loss over many classes, which passes over those that equal `ignored`."""

    key: Key
    values: torch.Tensor
    ignored: int
    classes: int


@dataclass
class Tally:
    """Of the calls with one key. `needless_s` is what trains nothing of their backward.

    `feeds` has a bit for each optimizer whose parameters their gradient reaches.
    """

    calls: int = 0
    flops: int = 0
    elements: int = 0
    width: int = 0  # of the result's last dimension
    shape: tuple[int, ...] = ()  # the largest that was seen
    dtype: str = ''
    wait: str = ''
    slow_path: str = ''
    updates_state: bool = False
    feeds: int = ALL
    has_untrained: bool = False
    has_weights: bool = False
    needless_s: float = 0.0
    table: Lookup | None = None
    forward_s: float = 0.0
    backward_s: float = 0.0
    host_s: float = 0.0

    def add_result(self, shape: torch.Size, dtype: torch.dtype) -> None:
        self.dtype = str(dtype).removeprefix('torch.')
        self.elements += shape.numel()
        self.width = shape[-1] if shape else 0
        self.note_shape(shape)

    def note_shape(self, shape: torch.Size) -> None:
        if shape.numel() > math.prod(self.shape):
            self.shape = tuple(shape)


class _Stamp(NamedTuple):
    """The end of a stretch of time. `host_s` is how much of it was the account's, if not all."""

    account: Account | None
    at: float
    event: Event | None
    host_s: float | None
    if_waited: str  # the kind of wait that it was, if the device's times show one


class WatchedStep:
    def __init__(self, device: Device) -> None:
        self.tallies: defaultdict[Key, Tally] = defaultdict(Tally)
        self.uses: Counter[int] = Counter()  # of each parameter that needs a gradient, in forward
        self.calls = self.events = self.steps = self.batch_size = 0
        self.busy_s = 0.0
        self.anomaly = False
        self.labels: Labels | None = None
        self.operations: list[Operation] = []
        # For each backward pass: its first stamp, and the optimizers that stepped after it.
        self._passes: list[list[int]] = []
        self._make_event = device.event_maker()
        self._stamps: list[_Stamp] = []
        self._in_backward: Account | None = None
        self._first_passed_at: float | None = None
        self._download = Download()
        self._ids: torch.Tensor | None = None
        self._stamp(None)

    def _stamp(
        self, account: Account | None, host_s: float | None = None, if_waited: str = ''
    ) -> None:
        event: Event | None = None
        if self._make_event:
            event = self._make_event()
            event.record()
            if self._first_passed_at is None and self._stamps and _has_passed(self._stamps[0]):
                self._first_passed_at = self._stamps[-1].at
        self._stamps.append(_Stamp(account, perf_counter(), event, host_s, if_waited))

    def has_drained(self) -> bool:
        """Whether the device has done all that was queued before the call in hand."""
        return self._make_event is not None and _has_passed(self._stamps[-1])

    def add_call(self, key: Key, seconds: float, count: int, if_waited: str) -> None:
        self.calls += 1
        self.tallies[key].calls += count
        self.reach(None)
        self._stamp(Account(key, backward=False), seconds, if_waited)

    def add_python(self, layer: str, seconds: float) -> None:
        if seconds >= _LEAST_STAMP_S or not self._make_event:
            self.reach(None)
            account = Account(Key(layer, '', None, ''), backward=False)
            self._stamp(account if layer else None, seconds)

    def reach(self, account: Account | None, gradients: object = None) -> None:
        """Backward has come to the nodes of `account`; or with None, to its end."""
        if account or self._in_backward:
            self._stamp(self._in_backward)
        self._in_backward = account

    def begin_phase(self, *, is_backward: bool) -> None:
        self._stamp(self._in_backward)
        self._in_backward = None
        if is_backward:
            self._passes.append([len(self._stamps) - 1, 0])

    def note_update(self, bits: int | None) -> None:
        """Of the optimizer with these bits, or of an unknown one."""
        if self._passes:
            self._passes[-1][1] |= ALL if bits is None else bits

    def describe(self, key: Key, arguments: Mapping[str, Any], outputs: list[torch.Tensor]) -> bool:
        """From a call whose arguments are seen. Returns whether the graph has no more to add."""
        if not outputs or outputs[0].is_nested:
            return False
        tally, output, given = self.tallies[key], outputs[0], arguments.get('input')
        flops = calls.flops_of(key.op, arguments, output)
        tally.slow_path = calls.slow_path_of(key.op, arguments, output)
        tally.updates_state |= calls.updates_state(key.op, arguments)
        tally.has_weights |= flops > 0
        if given is not None and calls.is_plain(given):
            if not given.is_nested:
                tally.note_shape(given.shape)
            if not self.batch_size and given.ndim and calls.is_layer(key.op):
                self.batch_size = len(given)
            if key.op in ('embedding', 'embedding_bag'):
                self._note_lookup(tally, given, arguments['weight'], bool(arguments['sparse']))
            if key.op in ('cross_entropy', 'nll_loss') and self.labels is None:
                self._note_labels(key, given, arguments['target'], arguments['ignore_index'])
        if output.requires_grad and not flops:
            return False
        tally.add_result(output.shape, output.dtype)
        tally.flops += flops * (1 + output.requires_grad * calls.gradients_of(arguments))
        return True

    def forget_what_was_needless(self) -> None:
        self._passes = []
        for tally in self.tallies.values():
            tally.feeds, tally.has_untrained, tally.needless_s = ALL, False, 0.0

    def _needless_part(self, tally: Tally, stamp: int) -> float:
        """If no optimizer stepped after a pass, it is part of an accumulation."""
        stepped = next((bits for first, bits in reversed(self._passes) if first <= stamp), 0)
        if not tally.feeds & (stepped or ALL):
            return 1.0
        return 0.5 if tally.has_untrained else 0.0  # the gradient of its input is still needed

    def _note_lookup(
        self, tally: Tally, ids: torch.Tensor, table: torch.Tensor, sparse: bool
    ) -> None:
        if not calls.is_plain(table):
            return
        if table.requires_grad and table.is_leaf and not sparse:
            tally.table = Lookup(id(table), len(table), table.shape[-1], ids.numel())
        if self._ids is None and ids.ndim == 2 and len(table) >= _LEAST_VOCABULARY:
            self._ids = self._download.copy(ids)
            self._download.close()

    def _note_labels(
        self, key: Key, scores: torch.Tensor, labels: torch.Tensor, ignored: int
    ) -> None:
        is_plain = type(labels) is torch.Tensor and not labels.is_floating_point()
        if is_plain and labels.numel() and scores.ndim > 1 and scores.shape[1] >= _MANY_CLASSES:
            self.labels = Labels(key, self._download.copy(labels), ignored, scores.shape[1])
            self._download.close()

    @property
    def is_done(self) -> bool:
        """Whether the device has come to its end."""
        return _has_passed(self._stamps[-1]) and self._download.is_done

    def settle(self) -> None:
        """Bill the times, once `is_done`.

        The time between two events includes what the device stood idle. It does so for as long as
        the host took beyond the work that was still queued, which is `lag_s`.
        """
        lag_s = (self._first_passed_at or self._stamps[-1].at) - self._stamps[0].at
        for number, (first, stamp) in enumerate(pairwise(self._stamps)):
            account, wall_s = stamp.account, stamp.at - first.at
            seconds = host_s = wall_s if stamp.host_s is None else stamp.host_s
            if first.event is not None:
                device_s = first.event.elapsed_time(stamp.event) / 1000
                seconds = max(0.0, device_s - max(0.0, wall_s - lag_s))
                lag_s = max(0.0, lag_s + device_s - wall_s)
                self.busy_s += seconds
                # The call has ended just as the device came to it.
                if account and stamp.if_waited and device_s < host_s / 4:
                    self.tallies[account.key].wait = stamp.if_waited
            if account and account.backward:
                tally = self.tallies[account.key]
                tally.backward_s += seconds
                tally.needless_s += seconds * self._needless_part(tally, number)
            elif account:
                self.tallies[account.key].forward_s += seconds
                self.tallies[account.key].host_s += host_s
        self._stamps = []

    def padding(self) -> Padding | None:
        """Of the first ids that were looked up."""
        return None if self._ids is None else padding_of(self._ids)


def _has_passed(stamp: _Stamp) -> bool:
    return stamp.event is None or stamp.event.query()
