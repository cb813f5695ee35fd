"""What a batch's loss is a mean over. Batches are weighed by that, in training and validation."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from runner_pkg.models.accumulation import Weight

IGNORED_LABEL = -100


def _setting(loss: object, name: str, default: Any) -> Any:
    return (
        loss.keywords.get(name, default)
        if isinstance(loss, partial)
        else getattr(loss, name, default)
    )


def is_summed(loss: object) -> bool:
    return bool(_setting(loss, 'reduction', None) == 'sum')


def weight_under(loss: object, target: object) -> Weight | None:
    """For one of torch's losses. None means that the number of samples is the best there is."""
    if not isinstance(target, torch.Tensor) or _setting(loss, 'reduction', None) == 'batchmean':
        return None
    inner = list(loss.children()) if isinstance(loss, nn.Module) else []
    if len(inner) == 1 and isinstance(inner[0], nn.CrossEntropyLoss | nn.NLLLoss):
        loss = inner[0]  # a wrapper that reshapes for it
    function = loss.func if isinstance(loss, partial) else loss
    over_classes = hasattr(loss, 'ignore_index') or function in (
        functional.cross_entropy,
        functional.nll_loss,
    )
    if over_classes and not target.is_floating_point():
        ignored = _setting(loss, 'ignore_index', IGNORED_LABEL)
        counted = target != (IGNORED_LABEL if ignored is None else ignored)
        classes = _setting(loss, 'weight', None)
        if isinstance(classes, torch.Tensor):  # torch then divides by the sum of their weights
            return (classes[(target * counted).long()] * counted).sum()
        return counted.sum()
    origins = {kind.__module__ for kind in type(loss).__mro__} | {
        getattr(function, '__module__', '')
    }
    is_torchs = origins & {nn.MSELoss.__module__, functional.__name__}
    return target.numel() if is_torchs and not isinstance(loss, nn.CTCLoss) else None


def predicts_next_token(model: nn.Module) -> bool:
    """Whether it holds one of transformers' causal models, which never predict the first label.

    The decoder of a model such as BART, which has `decoder_layers`, takes its labels unshifted.
    """
    return any(
        kind.__name__.endswith(('ForCausalLM', 'LMHeadModel'))
        and not hasattr(getattr(module, 'config', None), 'decoder_layers')
        for module in model.modules()
        for kind in type(module).__mro__
    )


def weight_of_labels(batch: object, *, next_token: bool) -> Weight | None:
    """By transformers' convention: `labels` are class numbers, and -100 is padding."""
    labels = batch.get('labels') if isinstance(batch, Mapping) else None
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
        return None
    return ((labels[..., 1:] if next_token else labels) != IGNORED_LABEL).sum()
