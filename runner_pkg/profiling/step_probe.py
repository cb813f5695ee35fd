"""Watching single steps call by call, forward and backward. It changes no result."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from runner_pkg.analysis.timeline import LOOP_CODE
from runner_pkg.compat.entry_points import is_transforming
from runner_pkg.distributed.device import Device
from runner_pkg.profiling import calls, tracing
from runner_pkg.profiling.stacks import Path, is_model_code, path_of
from runner_pkg.profiling.tracing import CallTracer, SeenCall
from runner_pkg.profiling.watched_graph import WatchedGraph
from runner_pkg.profiling.watched_step import Key, WatchedStep
from runner_pkg.timer import Phase, Timeline

MAX_CALLS = 10_000
_IN_A_STEP = ('forward', 'to_device', 'backward', 'optimizer', 'waiting_for_ranks', 'other')


class StepProbe:
    """After `watch_next_step`, it adds that step to `watched`. `error` says why it has given up."""

    def __init__(self, timeline: Timeline, device: Device) -> None:
        self.watched: list[WatchedStep] = []
        self.error = ''
        self._timeline, self._device = timeline, device
        self._watch: _Watch | None = None
        self._names: dict[int, str] = {}
        self._trained: Mapping[int, int] = {}
        self._steps_before = 0

    @property
    def is_watching(self) -> bool:
        return self._watch is not None

    def watch_next_step(self, names: dict[int, str], trained: Mapping[int, int]) -> None:
        """`names` are those of modules and parameters, and `trained` has its optimizer's bit
        for each parameter in one. Both are by id."""
        if self._watch is None:
            self._names, self._trained = names, trained
            self._timeline.remove_listener(self._on_phase)
            self._timeline.add_listener(self._on_phase)

    def stop(self) -> None:
        self._timeline.remove_listener(self._on_phase)
        watch, self._watch = self._watch, None
        if watch:
            watch.stop()
            self.error = self.error or watch.error

    def _on_phase(self, phase: Phase) -> None:
        timeline, watch = self._timeline, self._watch
        if timeline.profilers:  # it would slow the step, and record us
            self.stop()
        elif watch is None:
            if phase is timeline.forward and not tracing.obstacle():
                self._steps_before = timeline.steps
                self._watch = _Watch(timeline, self._device, self._names, self._trained)
                self._watch.tracer.start()
        elif self._is_over(phase):
            self.stop()
            watch.step.begin_phase(is_backward=False)
            watch.step.steps = timeline.steps - self._steps_before
            if watch.step.steps and not watch.error:
                self.watched.append(watch.step)
        elif not watch.error:
            watch.step.begin_phase(is_backward=phase is timeline.backward)
            if phase is timeline.backward:
                watch.tracer.expect_backward()

    def _is_over(self, phase: Phase) -> bool:
        """The step's hooks are watched too, but nothing that may export, fork or compile."""
        if phase.name in ('forward', 'data_wait'):
            return self._timeline.steps > self._steps_before
        is_of_a_hook = phase.label.endswith(('_train_iter', '_update'))
        return not (phase.name in (*_IN_A_STEP, LOOP_CODE) or is_of_a_hook)

    def note_update(self, optimizer: Optimizer) -> None:
        """For a loop that may call backward for one optimizer and reach another's weights."""
        if self._watch is not None:
            for group in optimizer.param_groups:
                for parameter in group['params'][:1]:
                    self._watch.step.note_update(self._trained.get(id(parameter)))


class _Watch:
    """The tracer's listener for one step. It keeps no tensor and no node of the graph."""

    def __init__(
        self, timeline: Timeline, device: Device, names: dict[int, str], trained: Mapping[int, int]
    ) -> None:
        self.step, self.error = WatchedStep(device), ''
        self.tracer = CallTracer(self)
        self._graph = WatchedGraph(self.step, names, trained)
        self._timeline, self._device, self._names = timeline, device, names
        self._layers = ['']
        self._allocated_mb: float | None = None  # before a call that may upload

    def stop(self) -> None:
        self.tracer.stop()
        self.step.events = self.tracer.events
        self._graph.close()

    def on_giving_up(self, reason: str) -> None:
        self.error = self.error or reason
        self.stop()

    def on_python(self, seconds: float) -> None:
        if self._may_use_the_device():
            self.step.add_python(self._layers[-1], seconds)

    def _may_use_the_device(self) -> bool:
        if self._device.is_capturing:
            self.on_giving_up('which are captured as a graph')
        return not self.error

    def on_layer(self, layer: object | None, first_node: int) -> None:
        if layer is None:
            self._layers.pop()
        else:
            self._layers.append(self._names.get(id(layer), self._layers[-1]))
        self._graph.begin_stretch(first_node, Key(self._layers[-1], 'forward', None, ''))

    def before_call(self, op: str, owner: torch.Tensor | None) -> None:
        self._allocated_mb = None
        if not self._device.is_host and self._may_use_the_device() and calls.may_upload(op, owner):
            self._allocated_mb = self._device.allocated_mb()

    def on_call(self, call: SeenCall) -> None:
        step, op = self.step, call.op
        if not self._may_use_the_device():
            return
        may_have_waited = call.seconds >= calls.LEAST_WAIT_S and step.has_drained()
        if not (op or call.nodes or may_have_waited):
            step.add_python(self._layers[-1], call.seconds)
            return
        if op == 'forward' and call.arguments:
            op = calls.op_of_layer(call.arguments['self'])
        key = Key(self._layers[-1], self._timeline.current.name, _path_of(call), op)
        if_waited = calls.kind_of_wait(op, call.owner) if may_have_waited else ''
        step.add_call(key, call.seconds, 1 if op else max(1, call.nodes), if_waited)
        tally, is_described = step.tallies[key], False
        if not self._device.is_host:
            tally.wait = tally.wait or self._sure_wait(call)
        if key.phase != 'optimizer' and not is_transforming():
            if call.arguments is not None:
                is_described = step.describe(key, call.arguments, calls.tensors_in(call.result))
            elif call.owner is not None and not call.nodes:
                tally.dtype = str(call.owner.dtype).removeprefix('torch.')
                if not call.owner.is_nested:
                    tally.note_shape(call.owner.shape)
        if call.nodes:
            self._graph.begin_stretch(call.first_node, key, is_described=is_described)
            self._graph.last_seen = call.first_node + call.nodes - 1
        if step.calls >= MAX_CALLS:  # backward then begins with the calls that were not seen
            self.tracer.stop_seeing_calls()

    def _sure_wait(self, call: SeenCall) -> str:
        before_mb, self._allocated_mb = self._allocated_mb, None
        if before_mb is not None and (self._device.allocated_mb() or 0) > before_mb:
            return 'copy'
        return 'sync' if calls.is_a_read(call.op, call.owner) else ''

    def on_backward(self, roots: Any) -> None:
        if self._may_use_the_device():
            self._graph.read(calls.tensors_in(roots))


def _path_of(call: SeenCall) -> Path:
    path = path_of(call.frame)
    if call.offset is None or not (path.frames and is_model_code(call.frame)):
        return path
    code, _, is_own = path.frames[0]
    return path._replace(frames=((code, call.offset, is_own), *path.frames[1:]))
