"""Which parameter stands under each of a model's names, and the order of its layers.

A state dict shows neither. But training may tie, untie, replace or move parameters, and insert
layers, and the optimizer and DDP know a parameter by its identity.
"""

from collections import Counter
from typing import TypedDict
from weakref import WeakValueDictionary

from torch import nn

from runner_pkg.compat.modules import order_layers, set_part

_NEW = '+'


class Rewiring(TypedDict):
    """All that is not as built."""

    # The name that each had as built; or for a new one, `_NEW` and the first name that it has now.
    parameters: dict[str, str]
    layers: dict[str, list[str]]  # the names inside each, in their order


def _parameters_in(model: nn.Module) -> dict[str, nn.Parameter]:
    return dict(model.named_parameters(remove_duplicate=False))


def _layers_in(model: nn.Module) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for path, _ in model.named_modules(remove_duplicate=False):
        parent, _, name = path.rpartition('.')
        if path:
            found.setdefault(parent, []).append(name)
    return found


class Wiring:
    """Of a model as it is built."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = WeakValueDictionary(dict(model.named_parameters()))
        self._origins, self._layers = self._origins_in(model), _layers_in(model)

    def _origins_in(self, model: nn.Module) -> dict[str, str]:
        known = {id(parameter): name for name, parameter in self._parameters.items()}
        parameters = _parameters_in(model).items()
        return {name: known.setdefault(id(each), _NEW + name) for name, each in parameters}

    def changes_in(self, model: nn.Module) -> Rewiring:
        now, built = self._origins_in(model), self._origins
        moved = {name for name in now if now[name] != built.get(name)}
        # What was tied to one of those has shared its memory in the load, and is loaded again.
        shared = {origin for origin, count in Counter(built.values()).items() if count > 1}
        untied = shared & set(map(built.get, moved))
        return {
            'parameters': {k: v for k, v in now.items() if k in moved or built[k] in untied},
            'layers': {
                path: names
                for path, names in _layers_in(model).items()
                if names != self._layers.get(path, names)
            },
        }

    def repeat(self, changes: Rewiring, model: nn.Module) -> None:
        """On a model that has those names by now. The values are left to be loaded."""
        for path, layer in model.named_modules():
            if path in changes['layers']:
                order_layers(layer, changes['layers'][path])
        present, chosen = _parameters_in(model), dict(self._parameters)
        taken = set(map(id, chosen.values()))
        for name, origin in changes['parameters'].items():
            if name not in present:
                continue
            if origin not in chosen:
                own = present[name]
                if id(own) in taken:
                    own = nn.Parameter(own.data.clone(), own.requires_grad)
                chosen[origin] = own
                taken.add(id(own))
            if chosen[origin] is not present[name]:
                path, _, key = name.rpartition('.')
                set_part(model.get_submodule(path), key, chosen[origin], remove=False)
