"""What is done to a model between its construction and its first step."""

from collections.abc import Mapping
from typing import Any

from mmengine.model import BaseModule
from mmengine.model.efficient_conv_bn_eval import turn_on_efficient_conv_bn_eval
from mmengine.runner.activation_checkpointing import turn_on_activation_checkpointing
from torch import nn

from runner_pkg.compat.modules import uncompiled


def initialise(model: nn.Module) -> bool:
    """Call `init_weights` on a model of mmengine's, and say whether it was one.

    timm, transformers and peft have a method of that name too, which wipes pretrained weights.
    """
    original = uncompiled(model)
    if not isinstance(original, BaseModule):
        return False
    original.init_weights()
    return True


def apply_memory_options(model: nn.Module, settings: Mapping[str, Any]) -> None:
    if settings.get('activation_checkpointing'):
        turn_on_activation_checkpointing(model, settings['activation_checkpointing'])
    if settings.get('efficient_conv_bn_eval'):
        turn_on_efficient_conv_bn_eval(model, settings['efficient_conv_bn_eval'])
