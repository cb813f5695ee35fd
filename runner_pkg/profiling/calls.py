"""What can be said of one call into torch, from its name and its arguments."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import nn

# These only look at a tensor, and are too many to record.
TRIVIAL = frozenset(
    ('__len__', '__hash__', 'size', 'dim', 'numel', 'stride', 'is_complex', 'is_floating_point')
    + ('is_contiguous', 'is_pinned', 'register_hook', 'element_size', 'data_ptr', 'is_tensor')
)
LEAST_WAIT_S = 1e-4
_OF_FUNCTIONS = ('torch.nn.functional', 'torch.functional', 'torch._tensor')
# All that these layers do is one product, whose size they can say with or without a graph.
_OF_PRODUCTS = ('torch.nn.modules.linear', 'torch.nn.modules.conv', 'torch.nn.modules.rnn')
_OF_BUILTINS = ('_nn', '_linalg', '_fft', '_special', '_sparse', '_nested')
_LAYER = re.compile(
    r'linear|^conv|matmul|mm$|einsum|attention|lstm|gru|rnn|embedding|_norm|pool|softmax|dropout'
    r'|elu|silu|swish|mish|sigmoid|tanh|entropy|_loss|interpolate|grid_sample'
)
_READS = frozenset(
    ('item', 'tolist', 'numpy', '__bool__', '__int__', '__float__', '__index__', '__format__')
    + ('__repr__', '__contains__', 'cpu', 'equal', 'allclose', 'is_nonzero')
    # The shape of these results depends on the values.
    + ('nonzero', 'argwhere', 'masked_select', 'unique', 'unique_consecutive', 'bincount')
)
_COPIES = frozenset(('to', 'cuda', 'npu', 'xpu', 'sim', 'copy_', 'type_as', 'type'))
_FROM_PYTHON = frozenset(('tensor', 'as_tensor', 'new_tensor'))


@cache
def is_layer(op: str) -> bool:
    """Whether it is the arithmetic of a layer, which is what training is for."""
    return bool(_LAYER.search(op))


def is_product(op: str) -> bool:
    """These count as a layer only with weights or inside the model: a loss may blur with a conv."""
    return op.startswith(('conv', 'einsum', 'bmm'))


def is_one_call(code: CodeType, module: str) -> bool:
    """Of a function in Python: whether it is one of torch's, and calls no layer."""
    if module in _OF_PRODUCTS:
        return code.co_name == 'forward'
    return module in _OF_FUNCTIONS and code.co_name != 'backward'


def op_of_builtin(function: Any) -> str:
    """Of a function in C: its name if it is torch's and works on tensors, and else ''."""
    owner, module, name = function.__self__, function.__module__ or '', function.__name__
    if isinstance(owner, ModuleType):
        is_op = module.startswith('torch._C.') and module.endswith(_OF_BUILTINS)
    else:
        is_op = module == 'torch' or module.startswith('torch._ops') or torch.is_tensor(owner)
    return str(name) if is_op and name not in TRIVIAL else ''


def op_of_layer(layer: object) -> str:
    """Of one of torch's products, as in 'conv_transpose2d'."""
    kind = next(k for k in type(layer).__mro__ if k.__module__ in _OF_PRODUCTS)
    return re.sub(r'(?<=[a-zM-U])(?=Transpose|Cell)', '_', kind.__name__).lower()


def is_plain(value: object) -> bool:
    """A subclass would run code of its own when it is looked at."""
    return type(value) in (torch.Tensor, nn.Parameter)


def owner_of(method: Any) -> torch.Tensor | None:
    return method.__self__ if is_plain(method.__self__) else None


def tensors_in(values: Any) -> list[torch.Tensor]:
    """Of a tensor, or of a list that may hold lists. Long ones are not read to their end."""
    found = []
    for value in values[:64] if isinstance(values, list | tuple) else (values,):
        parts = value[:64] if isinstance(value, list | tuple) else (value,)
        found += [each for each in parts if is_plain(each)]
    return found


def flops_of(op: str, arguments: Mapping[str, Any], output: torch.Tensor) -> int:
    """Of the forward pass of a function in Python, two for each multiply-add in a product.

    No weight of a layer is read by its name, which may compute it.
    """
    layer = arguments.get('self')
    if isinstance(layer, nn.Linear):
        return 2 * output.numel() * layer.in_features
    if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        weights = sum(weight.numel() for weight in layer.parameters() if weight.ndim == 2)
        return 2 * math.prod(output.shape[:-1]) * weights
    if isinstance(layer, nn.Module) and op.startswith('conv'):
        sizes: Any = layer
        each = math.prod(sizes.kernel_size) * sizes.in_channels // sizes.groups
        return int(
            2 * output.numel() * each // (math.prod(sizes.stride) if sizes.transposed else 1)
        )
    if op == 'multi_head_attention_forward' and is_plain(keys := arguments['key']):
        queries = output.numel()
        return int(4 * output.shape[-1] * (queries + keys.numel()) + 4 * queries * len(keys))
    return 0


def gradients_of(arguments: Mapping[str, Any]) -> int:
    """Backward repeats a layer's product for each of its input and weight that needs it."""
    layer, given = arguments.get('self'), arguments.get('input')
    if not isinstance(layer, nn.Module) or isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        return 2
    trains = any(weight.requires_grad and weight.ndim > 1 for weight in layer.parameters())
    return trains + bool(getattr(given, 'requires_grad', False))


def flops_of_node(name: str, inputs: Sequence[torch.Size | None], output: torch.Size) -> int:
    """The same from a node of the graph, which has the shapes of inputs that need a gradient."""
    if name.startswith(('Mm', 'Bmm', 'Addmm', 'Baddbmm')):
        left, right = inputs[-2:]
        return 2 * output.numel() * (left[-1] if left else right[-2] if right else 0)
    if name.startswith('Convolution') and (weight := inputs[1]):
        return 2 * output.numel() * math.prod(weight[1:])
    if name.startswith('ScaledDotProduct'):
        return 4 * output.numel() * (inputs[1] or inputs[2] or output)[-2]
    return 0


def is_a_read(op: str, owner: torch.Tensor | None) -> bool:
    """Whether the host is sure to need the device's result."""
    return op in _READS and owner is not None and not owner.is_cpu


def may_upload(op: str, owner: torch.Tensor | None) -> bool:
    """From ordinary memory, which blocks."""
    if op in _FROM_PYTHON:
        return True
    return op in _COPIES and owner is not None and owner.is_cpu and not owner.is_pinned()


def kind_of_wait(op: str, owner: torch.Tensor | None) -> str:
    """If the call turns out to have waited."""
    is_upload = op in _COPIES and (op == 'copy_' or owner is None or owner.is_cpu)
    return 'copy' if is_upload or op in _FROM_PYTHON else 'sync'


def updates_state(op: str, arguments: Mapping[str, Any]) -> bool:
    """As BatchNorm does in training, and spectral_norm's iteration through `out`."""
    return (
        bool(op == 'batch_norm' and arguments.get('training')) or arguments.get('out') is not None
    )


def slow_path_of(op: str, arguments: Mapping[str, Any], output: torch.Tensor) -> str:
    """The argument, if any, that keeps a layer from its fast kernel."""
    if op == 'multi_head_attention_forward' and arguments.get('need_weights'):
        return 'need_weights'
    is_packed = op in ('lstm', 'gru') and arguments.get('batch_sizes') is not None
    return 'PackedSequence' if is_packed and output.is_cpu else ''
