"""Time by layer, forward and backward, over single steps. It changes no result."""

from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from runner_pkg.timeline.recorder import Line, Timeline

COST_PER_MODULE_S = 20e-6


def layer_names(model: nn.Module) -> dict[int, str]:
    """Attribute paths by module id; none for a compiled model, which hooks would recompile."""
    modules = list(model.named_modules())
    if any(hasattr(m, '_orig_mod') or getattr(m, '_compiled_call_impl', None) for _, m in modules):
        return {}
    return {id(module): name or type(model).__name__ for name, module in modules}


def _grad_fn(output: Any) -> Any:
    if isinstance(output, dict):
        output = tuple(output.values())
    if isinstance(output, tuple | list):
        return next(filter(None, map(_grad_fn, output)), None)
    return output.grad_fn if isinstance(output, torch.Tensor) else None


class LayerProbe:
    def __init__(
        self, model: nn.Module, timeline: Timeline, make_event: Callable[[], Any] | None
    ) -> None:
        self.names = layer_names(model)
        self.steps = 0
        self._timeline = timeline
        self._make_event = make_event
        self._samples: defaultdict[str, list[float]] = defaultdict(list)
        self._unread: list[list[tuple[str, Any]]] = []
        self._stamps: list[tuple[str, Any]] = []
        self._stack: list[str] = []
        self._marked: set[Any] = set()
        self._handles: list[Any] = []

    def run(self, step: Callable[[Any], Any], batch: Any) -> Any:
        """`step(batch)`, with a stamp wherever it passes from one layer to another."""
        self._stamps, self._stack, self._marked = [], [''], set()
        self._handles = [
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ]
        self._timeline.taps.append(self._outside)
        try:
            return step(batch)
        finally:
            self._timeline.taps.remove(self._outside)
            for handle in self._handles:
                handle.remove()
            self._stamp('')
            self._marked = set()
            self._unread.append(self._stamps)
            self.steps += 1

    def _stamp(self, name: str) -> None:
        if self._make_event is None:
            self._stamps.append((name, perf_counter()))
        else:
            self._stamps.append((name, self._make_event()))
            self._stamps[-1][1].record()

    def _outside(self, line: Line) -> None:
        self._stamp('')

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

    def _mark(self, node: Any, name: str) -> None:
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
