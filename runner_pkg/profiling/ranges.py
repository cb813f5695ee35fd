"""Named ranges in a trace. They exist only while a profiler records, so they cost nothing else."""

import re
from typing import Any

from torch import nn
from torch.autograd.profiler import record_function
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from runner_pkg.compat.modules import is_compiled
from runner_pkg.profiling.step_facts import names_in
from runner_pkg.timer import Phase, Timeline


def _open(name: str) -> Any:
    # A quote in a name makes the exported JSON invalid, and a non-ASCII name becomes "unknown".
    safe = re.sub(r'[^ -~]|["\\]', lambda match: f'U+{ord(match[0]):04X}', name)
    return record_function(safe).__enter__()  # type: ignore[no-untyped-call]


class Ranges:
    """Mirrors the timeline's phases, and with `model` its layers, into the running profiler."""

    def __init__(self, timeline: Timeline | None, model: nn.Module | None) -> None:
        self._timeline = timeline
        self._range: Any = None
        self._last = ''
        self._layers: list[Any] = []
        self._names: dict[int, str] = {}
        if model is not None and not any(map(is_compiled, model.modules())):
            self._names = names_in([model])
        self._handles = []
        if self._names:
            self._handles = [
                register_module_forward_pre_hook(self._enter),
                register_module_forward_hook(self._leave, always_call=True),
            ]
        if timeline:
            timeline.add_listener(self._switch)

    def close(self) -> None:
        if self._timeline:
            self._switch(self._timeline.other)
            self._timeline.remove_listener(self._switch)
        for handle in self._handles:
            handle.remove()

    def _switch(self, phase: Phase) -> None:
        if self._range is not None:
            self._range.__exit__(None, None, None)
        # Steps begin and end inside the profiler hook, so a range around it would straddle two.
        skipped = phase.name in ('other', 'profiling', 'idle')
        # The step's own code goes on after each call of the optimizer wrapper.
        resumed = phase.name == 'forward' and self._last in (
            'backward',
            'optimizer',
            'waiting_for_ranks',
        )
        self._last = phase.name
        self._range = None if skipped else _open('rest of train_step' if resumed else phase.label)

    def _enter(self, module: nn.Module, args: Any) -> None:
        if id(module) in self._names:
            self._layers.append(_open(f'module: {self._names[id(module)]}'))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if id(module) in self._names and self._layers:
            self._layers.pop().__exit__(None, None, None)
