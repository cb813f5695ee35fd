"""The insides of torch's modules, and the private helpers that looking into them takes."""

from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from runner_pkg.compat.machinery import is_instrument

__all__ = ['TorchDispatchMode', 'pytree']

BatchNorm = _BatchNorm
# What mmengine's `norm_decay_mult` applies to.
NORM_LAYERS = (_NormBase, nn.GroupNorm, nn.LayerNorm)


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper, or the model itself."""
    original: nn.Module = getattr(model, '_orig_mod', model)
    return original


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile` of it or of a function that it holds, or by `module.compile()`."""
    is_wrapped = hasattr(module, '_orig_mod') or bool(getattr(module, '_compiled_call_impl', None))
    functions = (each for each in vars(module).values() if type(each) is FunctionType)
    return is_wrapped or any(hasattr(each, '_torchdynamo_orig_callable') for each in functions)


def keeps_own_statistics(layer: nn.Module) -> bool:
    """Of the batches of this rank alone."""
    return isinstance(layer, _NormBase) and not isinstance(layer, nn.SyncBatchNorm)


def with_layer_versions(weights: Mapping[str, Any], original: object) -> OrderedDict[str, Any]:
    """Layers read the versions that `state_dict()` attached, to upgrade old keys."""
    state: Any = OrderedDict(weights)
    state._metadata = getattr(original, '_metadata', None)
    result: OrderedDict[str, Any] = state
    return result


FORWARD_HOOK = 'forward_hooks['
_OF_EVERY_MODULE = frozenset((*vars(nn.Module()), '_compiled_call_impl')) - {'training'}


def is_bookkeeping(name: str) -> bool:
    """Whether this attribute of a module is torch's own."""
    return name in _OF_EVERY_MODULE


def forward_hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    """The live tables."""
    return [module._forward_pre_hooks, module._forward_hooks]


def gradient_hooks_of(module: nn.Module) -> dict[str, object]:
    """Users' functions on the gradients of its layers and weights, by a path for each."""
    tables: dict[str, Any] = {}
    for name, layer in module.named_modules():
        tables[f'{name}.backward_hooks'] = layer._backward_hooks
        tables[f'{name}.backward_pre_hooks'] = layer._backward_pre_hooks
    for name, weight in module.named_parameters():
        tables[f'{name}.hooks'] = weight._backward_hooks
        tables[f'{name}.post_accumulate_hooks'] = weight._post_accumulate_grad_hooks
    return {
        f'{path}[{index}]': hook
        for path, table in tables.items()
        if table
        for index, hook in enumerate(hook for hook in table.values() if not is_instrument(hook))
    }


def loose_parts(module: nn.Module, attributes: dict[str, Any]) -> dict[str, Any]:
    """Its tensors, layers, forward hooks and other `attributes`, less torch's bookkeeping."""
    weights = module._parameters
    own = {name: value for name, value in attributes.items() if name not in _OF_EVERY_MODULE}
    if module._forward_pre_hooks or module._forward_hooks:
        for name in weights:  # pruning and weight_norm work `weight` out again before each call
            if name.endswith(('_orig', '_g')):
                own.pop(name.rpartition('_')[0], None)
        hooks = (hook for table in forward_hooks_of(module) for hook in table.values())
        users = (hook for hook in hooks if not is_instrument(hook))
        own.update({f'{FORWARD_HOOK}{index}]': hook for index, hook in enumerate(users)})
    return {**weights, **module._buffers, **module._modules, **own}


def _tables_of(module: nn.Module) -> dict[str, dict[str, Any]]:
    return {'parameter': module._parameters, 'buffer': module._buffers, 'layer': module._modules}


def layout_of_parts(module: nn.Module) -> dict[str, list[str]]:
    """Which of its attributes are registered, and as what."""
    layout = {role: list(table) for role, table in _tables_of(module).items()}
    return {**layout, 'unsaved': sorted(module._non_persistent_buffers_set)}


def declare_parts(module: nn.Module, layout: Mapping[str, list[str]]) -> None:
    """Those of that layout that it lacks, as None."""
    for role, table in _tables_of(module).items():
        table.update({name: None for name in layout[role] if name not in table})
    module._non_persistent_buffers_set.update(layout['unsaved'])


def set_part(module: nn.Module, name: str, value: Any, *, remove: bool) -> None:
    """Like `setattr`, with none of the module's own code."""
    tables, own = _tables_of(module), vars(module)
    place = next((table for table in tables.values() if name in table), own)
    if remove:
        place.pop(name, None)
        return
    if issubclass(type(value), nn.Parameter) and place is own:
        place = tables['parameter']
    elif issubclass(type(value), nn.Module) and place is own and own.get(name) is None:
        place = tables['layer']
    if place is not own:
        own.pop(name, None)
    place[name] = value


def order_layers(module: nn.Module, names: list[str]) -> None:
    """Its own. Those that are not named come first."""
    layers = module._modules
    for name in filter(layers.__contains__, names):
        layers[name] = layers.pop(name)


def restore_class(layer: nn.Module, kind: type[nn.Module]) -> None:
    """A lazy layer has turned into its real class for good."""
    if not issubclass(kind, nn.modules.lazy.LazyModuleMixin):
        layer.__class__ = kind


def declares_buffer(module: nn.Module, name: str) -> bool:
    """One that is None counts, though `named_buffers` leaves it out."""
    return name in module._buffers


def state_with_variables(module: nn.Module) -> dict[str, Any]:
    """A model's own `state_dict` may take no arguments."""
    try:
        return module.state_dict(keep_vars=True)
    except TypeError:
        return module.state_dict()


def _train_unless_frozen(module: nn.Module, block: nn.Module, mode: bool = True) -> nn.Module:
    weights = list(module.parameters()) or block.parameters()
    return type(module).train(module, mode and any(weight.requires_grad for weight in weights))


def keep_in_eval_mode(module: nn.Module, block: nn.Module) -> None:
    """For as long as its weights are frozen; if it has none, those of the `block` around it."""
    vars(module)['train'] = partial(_train_unless_frozen, module, block)
    module.eval()


def copy_own_train_method(source: nn.Module, target: nn.Module) -> None:
    own_train = vars(source).get('train')
    if isinstance(own_train, MethodType):
        vars(target)['train'] = MethodType(own_train.__func__, target)
    elif isinstance(own_train, partial) and own_train.func is _train_unless_frozen:
        keep_in_eval_mode(target, own_train.args[1])
