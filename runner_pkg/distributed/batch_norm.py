"""Turning BatchNorm into SyncBatchNorm and back, with each layer staying as it was set up."""

from collections.abc import Callable

from mmengine.model import convert_sync_batchnorm, revert_sync_batchnorm
from torch import nn

from runner_pkg.compat.modules import BatchNorm, copy_own_train_method
from runner_pkg.errors import ConfigError, a_few


def _converted(module: nn.Module, convert: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """`convert` makes a new layer, which would be in training mode, and no longer frozen."""
    if not (isinstance(module, BatchNorm) or _is_synchronised(module)):
        for name, child in module.named_children():
            if (new := _converted(child, convert)) is not child:
                setattr(module, name, new)
        return module
    new = convert(module)
    new.training = module.training
    copy_own_train_method(module, new)
    return new


def _is_synchronised(module: nn.Module) -> bool:
    return 'SyncBatchNorm' in type(module).__name__


def _is_timms(layer: nn.Module) -> bool:
    """They hold an activation, which mmengine's conversions would drop."""
    return type(layer).__module__.startswith('timm.')


def synchronised(model: nn.Module, implementation: str) -> nn.Module:
    left = []

    def convert(layer: nn.Module) -> nn.Module:
        new = layer
        if _is_timms(layer):
            from timm.layers import convert_sync_batchnorm as timms_conversion

            new = layer if _is_synchronised(layer) else timms_conversion(layer)
        elif type(layer).forward is BatchNorm.forward:
            new = convert_sync_batchnorm(layer, implementation)
        elif layer.training and not _is_synchronised(layer):
            left.append(type(layer).__name__)
        return new

    model = _converted(model, convert)
    if left:
        raise ConfigError(
            f'sync_bn cannot convert {a_few(sorted(set(left)))}, which has its own forward. '
            'Convert the layers when you build the model, and set sync_bn=False.'
        )
    return model


def unsynchronised(model: nn.Module) -> nn.Module:
    """For one process, or the CPU."""

    def convert(layer: nn.Module) -> nn.Module:
        new: nn.Module = layer if _is_timms(layer) else revert_sync_batchnorm(layer)
        return new

    return _converted(model, convert)
