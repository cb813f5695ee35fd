"""Counts the multiply-adds and activations of one forward pass, layer by layer."""

import math
import re
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import flop_registry

from runner_pkg.compat.modules import TorchDispatchMode


@dataclass(frozen=True)
class Layer:
    """A module, with all that it holds. Its path is empty for the whole model."""

    path: str
    parameters: int
    multiply_adds: int
    activations: int


@dataclass(frozen=True)
class Complexity:
    """The counts for a whole batch, the model itself first, and the operators left out."""

    layers: list[Layer]
    not_counted: list[str]


def _attention(query: Any, key: Any, value: Any, *_: Any) -> int:
    return int(math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))


def _recurrent(inputs: Any, weights: Any, *_: Any) -> int:
    """Every weight matrix is applied once to every position."""
    return int(math.prod(inputs.shape[:-1]) * sum(w.numel() for w in weights if w.ndim == 2))


# Multiply-adds of the operators for which torch has no formula.
_FORMULAS: dict[str, Callable[..., int]] = {
    'aten._scaled_dot_product_flash_attention_for_cpu': _attention,
    'aten._scaled_dot_product_attention_math_for_mps': _attention,
    'aten.mkldnn_rnn_layer': lambda inputs, ih, hh, *_: _recurrent(inputs, (ih, hh)),
    'aten._cudnn_rnn': _recurrent,
    'aten.miopen_rnn': _recurrent,
    'aten.mv': lambda matrix, *_: matrix.numel(),
    'aten.addmv': lambda bias, matrix, *_: matrix.numel(),
    'aten.dot': lambda vector, *_: vector.numel(),
}
# An operator with no formula is named if it may be costly, or comes from another library.
_MAYBE_COSTLY = re.compile(
    r'^(?!aten\.|prim\.|profiler\.|fsdp\.|_?c10d)|attention|transformer|rnn|lstm|gru|conv(?!ert)'
    r'|trilinear|matmul|mm(_|$)|fft|linalg_(?!vector_norm)|cdist|euclidean'
)


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.running = ['']
        self.multiply_adds: Counter[str] = Counter()
        self.activations: Counter[str] = Counter()
        self.not_counted: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        operator = func.overloadpacket
        name = str(operator)
        if name in _FORMULAS:
            self._add(_FORMULAS[name](*args), output)
        elif operator in flop_registry:
            self._add(flop_registry[operator](*args, **kwargs, out_val=output) // 2, output)
        elif _MAYBE_COSTLY.search(name):
            self.not_counted.add(name)
        return output

    def _add(self, multiply_adds: int, output: Any) -> None:
        # By path and not by call, so that a ModuleList, which is never called, gets its share.
        parts = self.running[-1].split('.')
        for path in {'.'.join(parts[:length]) for length in range(len(parts) + 1)}:
            self.multiply_adds[path] += multiply_adds
            self.activations[path] += (output[0] if isinstance(output, tuple) else output).numel()

    def follow(self, path: str, module: nn.Module, cleanup: ExitStack) -> None:
        def leave(*_: Any) -> None:
            self.running.pop()

        cleanup.enter_context(
            module.register_forward_pre_hook(lambda *_: self.running.append(path))
        )
        cleanup.enter_context(module.register_forward_hook(leave, always_call=True))


def measure(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Complexity:
    counter = _Counter()
    with ExitStack() as cleanup:
        # The fast path runs a whole transformer layer as one opaque operator.
        mha = torch.backends.mha
        cleanup.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                counter.follow(path, module, cleanup)
        with counter:
            model(*args, **kwargs)
    layers = [
        Layer(
            path,
            sum(weight.numel() for weight in module.parameters()),
            counter.multiply_adds[path],
            counter.activations[path],
        )
        for path, module in model.named_modules()
    ]
    return Complexity(layers, sorted(counter.not_counted))
