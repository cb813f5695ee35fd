"""A process's parameters and buffers by name, and which of another process's they are."""

import gc
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import nn

from runner_pkg.cli.harness.tape import host_copy
from runner_pkg.profiling.scripts.search import all_models_and_optimizers, parameters_of


class Entry(NamedTuple):
    """How a tensor was when it was first seen. A trained one is in an optimizer."""

    shape: tuple[int, ...]
    checksum: int
    is_trained: bool


def _checksum_of(tensor: torch.Tensor) -> int:
    flat = host_copy(tensor).to_dense().flatten().contiguous()
    return zlib.crc32(flat.view(torch.uint8).numpy().data if len(flat) else b'')


def _state_of(model: nn.Module, prefix: str) -> dict[str, torch.Tensor]:
    """Less buffers that are not saved, which are caches."""
    saved = nn.Module.state_dict(model, keep_vars=True).items()
    found = {**dict(saved), **dict(nn.Module.named_parameters(model))}
    return {
        prefix + name.replace('_orig_mod.', ''): tensor
        for name, tensor in found.items()
        if isinstance(tensor, torch.Tensor) and not (nn.parameter.is_lazy(tensor) or tensor.is_meta)
    }


class Weights:
    """All models count, since a teacher or an average is part of what a training gives."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self._models: dict[str, nn.Module] = {}  # by the prefix of their names
        self._loose: dict[str, torch.Tensor] = {}  # trained, and in no model

    def now(self) -> dict[str, torch.Tensor]:
        """A tied one has its first name alone."""
        found = dict(self._loose)
        for prefix, model in self._models.items():
            found.update(_state_of(model, prefix))
        first_names = {id(tensor): name for name, tensor in reversed(found.items())}
        return {name: tensor for name, tensor in found.items() if first_names[id(tensor)] == name}

    def take_in(self, trained: Sequence[torch.Tensor]) -> dict[str, Entry]:
        """Find the models, if one of these is in none so far. Returns the new entries."""
        if not {*map(id, trained)} <= {*map(id, self.now().values())}:
            gc.collect()
            models, optimizers = all_models_and_optimizers()
            self._name_models(models, {*map(id, trained)})
            known = {*map(id, self.now().values())}
            for tensor in (each for each in trained if id(each) not in known):
                self._loose[f'parameter {len(self._loose)}'] = tensor
            trained = [*trained, *(p for each in optimizers for p in parameters_of(each))]
        held = {*map(id, trained)}
        new = {
            name: Entry(tuple(tensor.shape), _checksum_of(tensor), id(tensor) in held)
            for name, tensor in self.now().items()
            if name not in self.entries
        }
        self.entries.update(new)
        return new

    def _name_models(self, models: list[nn.Module], trained: Collection[int]) -> None:
        """The order in which they are found means nothing, so their content tells them apart."""
        states = {m: state for m in models if (state := [*_state_of(m, '').values()])}
        known = {*map(id, self.now().values())}
        # One that only holds the tensors of a larger one is a view of it, such as a list of heads.
        for model in sorted(states, key=lambda each: -len(states[each])):
            if {*map(id, states[model])} <= known:
                del states[model]
            else:
                known.update(map(id, states[model]))
        training = [model for model in states if any(id(t) in trained for t in states[model])]
        if len(training) == 1 and not self._models:
            self._models[''] = training[0]
            del states[training[0]]
        kinds = Counter(type(model).__name__ for model in (*states, *self._models.values()))
        named: dict[str, list[nn.Module]] = {}
        for model in states:
            kind = type(model).__name__
            if kinds[kind] > 1:
                parameters = (x for x in states[model] if isinstance(x, nn.Parameter))
                content = zlib.crc32(repr([*map(_checksum_of, parameters)]).encode())
                kind += f'#{content % 2**16:04x}' + ('' if model in training else '-copy')
            named.setdefault(f'{kind}.', []).append(model)
        # Of two with the same content, nothing says which is which.
        self._models = {**{k: v[0] for k, v in named.items() if len(v) == 1}, **self._models}
        self._models = dict(sorted(self._models.items()))


def correspond(mine: dict[str, Entry], theirs: dict[str, Entry]) -> dict[str, str]:
    """Their name for each of mine that they have. A change may have renamed or moved layers."""
    if list(mine.values()) == list(theirs.values()):
        return dict(zip(mine, theirs, strict=True))
    names: dict[str, str] = {}

    def match(key: Callable[[str, Entry], object], *, trained_only: bool) -> None:
        taken, free = set(names.values()), dict[object, list[str]]()
        for name, entry in theirs.items():
            if name not in taken and (entry.is_trained or not trained_only):
                free.setdefault(key(name, entry), []).append(name)
        for name, entry in mine.items():
            is_wanted = name not in names and (entry.is_trained or not trained_only)
            if is_wanted and free.get(key(name, entry)):
                names[name] = free[key(name, entry)].pop(0)

    def rest(entries: dict[str, Entry], matched: Collection[str]) -> list[Entry]:
        return [
            entry for name, entry in entries.items() if entry.is_trained and name not in matched
        ]

    if rest(mine, ()) != rest(theirs, ()):
        match(lambda name, entry: (name, entry), trained_only=True)
    match(lambda _, entry: entry, trained_only=True)
    # A buffer goes where its layer's parameters have gone.
    layers = {own.rpartition('.')[0]: other.rpartition('.')[0] for own, other in names.items()}
    taken = set(names.values())
    for name, entry in mine.items():
        layer, _, attribute = name.rpartition('.')
        other = '.'.join(filter(None, [layers.get(layer, layer), attribute]))
        if name not in names and other in theirs.keys() - taken and theirs[other][0] == entry.shape:
            names[name] = other
    own, others = rest(mine, names), rest(theirs, set(names.values()))
    if [entry.shape for entry in own] == [entry.shape for entry in others]:
        match(lambda _, entry: entry.shape, trained_only=True)
    return names
