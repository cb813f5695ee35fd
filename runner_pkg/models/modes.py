"""Training and eval mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def evaluating(model: object) -> Iterator[None]:
    """Eval mode for a while. Afterwards each layer is in the mode that it was in."""
    if not isinstance(model, nn.Module):
        yield
        return
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        # A model's own train() may do more than set flags, such as freeze a stage.
        model.train(modes[0][1])
        for module, training in modes:
            module.training = training
