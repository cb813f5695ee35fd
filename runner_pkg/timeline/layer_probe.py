"""Time by layer, forward and backward, over single steps. It changes no result."""

from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from runner_pkg.compat.modules import is_compiled
from runner_pkg.devices.device import Event
from runner_pkg.timeline.recorder import Phase, Timeline

COST_PER_MODULE_S = 20e-6
# The layer that runs from here on, or '' for none; and the host's time or a device's event.
_Stamp = tuple[str, Any]


def layer_names(model: nn.Module) -> dict[int, str]:
    """Attribute paths by module id; none for a compiled model, which hooks would recompile."""
    modules = list(model.named_modules())
    if any(is_compiled(module) for _, module in modules):
        return {}
    return {id(module): name or type(model).__name__ for name, module in modules}


def _grad_fn(output: object) -> Node | None:
    if isinstance(output, dict):
        output = tuple(output.values())
    if isinstance(output, tuple | list):
        return next(filter(None, map(_grad_fn, output)), None)
    return output.grad_fn if isinstance(output, torch.Tensor) else None


class LayerProbe:
    """After `watch_next_step`, it stamps each passage from one layer to another in that step."""

    def __init__(
        self, model: nn.Module, timeline: Timeline, make_event: Callable[[], Event] | None
    ) -> None:
        self.names = layer_names(model)
        self.steps = 0
        self._timeline = timeline
        self._make_event = make_event
        self._samples: defaultdict[str, list[float]] = defaultdict(list)
        self._unread: list[list[_Stamp]] = []
        self._stamps: list[_Stamp] = []
        self._stack: list[str] = []
        self._marked: set[Node] = set()
        self._handles: list[RemovableHandle] = []
        self._steps_before = 0

    def watch_next_step(self) -> None:
        self.stop()
        self._timeline.add_listener(self._on_phase)

    def stop(self) -> None:
        self._timeline.remove_listener(self._on_phase)
        while self._handles:
            self._handles.pop().remove()
        self._stamps, self._stack, self._marked = [], [''], set()

    def _on_phase(self, phase: Phase) -> None:
        timeline = self._timeline
        if self._handles:
            self._stamp('')
            if timeline.steps > self._steps_before:
                self._unread.append(self._stamps)
                self.steps += 1
                self.stop()
        elif timeline.profilers:  # which would slow the step, and record our hooks
            self.stop()
        elif phase is timeline.forward:
            self._steps_before = timeline.steps
            self._handles = [
                register_module_forward_pre_hook(self._enter),
                register_module_forward_hook(self._leave, always_call=True),
            ]

    def _stamp(self, name: str) -> None:
        if self._make_event is None:
            self._stamps.append((name, perf_counter()))
        else:
            self._stamps.append((name, self._make_event()))
            self._stamps[-1][1].record()

    def _enter(self, module: nn.Module, args: Any) -> None:
        name = self.names.get(id(module))
        if name is not None:
            # Backward leaves this layer for whatever made its input, if no other layer did.
            self._mark(_grad_fn(args), self._stack[-1])
            self._stack.append(name)
            self._stamp(name)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if id(module) in self.names and len(self._stack) > 1:
            name = self._stack.pop()
            self._stamp(self._stack[-1])
            self._mark(_grad_fn(output), name)

    def _mark(self, node: Node | None, name: str) -> None:
        """Backward reaches a layer at the node that made its output. The innermost claims it."""
        if node is not None and node not in self._marked:
            self._marked.add(node)
            self._handles.append(node.register_prehook(lambda _: self._stamp(name)))

    def seconds_per_step(self) -> dict[str, float]:
        """Each layer's own time in a step: the median over the probed steps."""
        while self._unread and (self._make_event is None or self._unread[0][-1][1].query()):
            stamps = self._unread.pop(0)
            step: defaultdict[str, float] = defaultdict(float)
            for (name, began), (_, ended) in zip(stamps, stamps[1:], strict=False):
                on_host = self._make_event is None
                step[name] += ended - began if on_host else began.elapsed_time(ended) / 1000
            step.pop('', None)
            for name, seconds in step.items():
                self._samples[name].append(seconds)
        return {name: sorted(each)[(len(each) - 1) // 2] for name, each in self._samples.items()}
