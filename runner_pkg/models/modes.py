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


def layers_left_in_eval(
    model: nn.Module, frozen_later: set[nn.Parameter], path: str = ''
) -> dict[str, nn.Module]:
    """The parts of a model in training mode that the user means to stay in eval mode.

    Those are a part with nothing to train, such as a teacher, and a layer with running statistics.
    Any other is taken to have arrived so, as a model from `from_pretrained` does.
    """
    if type(model).__module__.startswith('peft.'):  # its frozen base arrives in eval mode
        return {}
    found = {}
    for name, child in model.named_children():
        if child.training:
            found.update(layers_left_in_eval(child, frozen_later, f'{path}{name}.'))
        elif 'train' not in vars(child):  # else `freeze` sees to it
            learns = any(each.requires_grad or each in frozen_later for each in child.parameters())
            if not learns or getattr(child, 'track_running_stats', False):
                found[path + name] = child
    return found
