"""Training and eval mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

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


@dataclass(frozen=True)
class Modes:
    """What becomes of the parts of a model that were in eval mode before training, by their paths.

    A part with nothing to train, such as a teacher, and a layer with running statistics are `kept`
    so. Any other is switched to training mode; it is `doubtful`, unless it is of transformers,
    whose models arrive in eval mode.
    """

    kept: list[str] = field(default_factory=list)
    doubtful: list[str] = field(default_factory=list)


# An evaluation leaves a whole model in eval mode, and a later Runner must still know its parts.
_seen: WeakKeyDictionary[nn.Module, Modes] = WeakKeyDictionary()


def modes_of(model: nn.Module) -> Modes:
    if model.training:
        _seen[model] = Modes()
        _sort_parts(model, '', _seen[model])
    return _seen.get(model, Modes())


def _sort_parts(model: nn.Module, path: str, modes: Modes) -> None:
    if _is_of(model, 'peft'):  # its frozen base arrives in eval mode
        return
    for name, child in model.named_children():
        if child.training:
            _sort_parts(child, f'{path}{name}.', modes)
        elif 'train' not in vars(child):  # else `freeze` sees to it
            learns = any(each.requires_grad for each in child.parameters())
            if not learns or getattr(child, 'track_running_stats', False):
                modes.kept.append(path + name)
            elif not _is_of(child, 'transformers', 'peft'):
                modes.doubtful.append(path + name)


def _is_of(module: nn.Module, *packages: str) -> bool:
    return any(kind.__module__.partition('.')[0] in packages for kind in type(module).__mro__)
