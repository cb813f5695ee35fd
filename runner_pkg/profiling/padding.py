"""How much of a batch of tokens is padding."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch

from runner_pkg.analysis.timeline import Padding

_LEAST_WIDTH = 8


def padding_of(ids: torch.Tensor) -> Padding | None:
    """Of token ids on the host. The commonest id is taken for padding, at a row's start or end."""
    if ids.shape[1] < _LEAST_WIDTH or not len(ids):
        return None
    real = ids != ids.flatten().mode().values
    after, before = (each.cumsum(1).eq(0).sum(1) for each in (real.flip(1), real))
    lengths = (ids.shape[1] - (after if after.sum() >= before.sum() else before)).float()
    if not lengths.any():
        return None
    return Padding(ids.shape[1], float(lengths.max()), float(lengths.mean()))


def padding_in(batch: Any) -> Padding | None:
    """Of a loader's batch, if it has transformers' `input_ids`."""
    ids = batch['input_ids'] if hasattr(batch, 'keys') and 'input_ids' in batch else None
    is_plain = type(ids) is torch.Tensor and ids.is_cpu and ids.ndim == 2
    return padding_of(ids) if is_plain and ids is not None else None


def mean_of(found: Sequence[Padding]) -> Padding | None:
    return Padding(*(fmean(column) for column in zip(*found, strict=True))) if found else None
