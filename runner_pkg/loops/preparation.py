"""What is done to a model between its construction and its first step."""

from collections.abc import Mapping
from functools import partial, update_wrapper
from operator import attrgetter
from typing import Any

from mmengine.model import BaseModule
from mmengine.model.efficient_conv_bn_eval import turn_on_efficient_conv_bn_eval
from torch import nn
from torch.utils.checkpoint import checkpoint

from runner_pkg.compat.modules import uncompiled
from runner_pkg.errors import ConfigError, suggest


def initialise(model: nn.Module) -> bool:
    """Call `init_weights` on a model of mmengine's, and say whether it was one.

    timm, transformers and peft have a method of that name too, which wipes pretrained weights.
    """
    original = uncompiled(model)
    if not isinstance(original, BaseModule):
        return False
    original.init_weights()
    return True


def _recompute_in_backward(module: Any) -> None:
    """mmengine's way takes no keywords, and gives no gradients if no input needs one."""
    recomputed = partial(checkpoint, use_reentrant=False)
    if any(kind.__name__ == 'GradientCheckpointingLayer' for kind in type(module).__mro__):
        # transformers' own switch, which also keeps the second pass out of the key-value cache.
        module.gradient_checkpointing, module._gradient_checkpointing_func = True, recomputed
    else:
        module.forward = update_wrapper(partial(recomputed, module.forward), module.forward)


def apply_memory_options(model: nn.Module, settings: Mapping[str, Any]) -> None:
    paths = settings.get('activation_checkpointing') or ()
    for path in [paths] if isinstance(paths, str) else paths:
        try:
            module = attrgetter(path)(model)
        except AttributeError:
            hint = suggest(path, dict(model.named_modules()))
            raise ConfigError(f"activation_checkpointing: there is no '{path}'.{hint}") from None
        _recompute_in_backward(module)
    if settings.get('efficient_conv_bn_eval'):
        turn_on_efficient_conv_bn_eval(model, settings['efficient_conv_bn_eval'])
