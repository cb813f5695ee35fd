"""Some objects as they are at one moment, and going back to that in the same process."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import is_
from typing import Any

import torch
from torch import nn

from runner_pkg.compat.machinery import is_instrument
from runner_pkg.compat.modules import FORWARD_HOOK, forward_hooks_of, restore_class
from runner_pkg.distributed import rng
from runner_pkg.snapshot import arrays, contents, generators, states
from runner_pkg.snapshot.contents import ABSENT, Content, Place
from runner_pkg.snapshot.kinds import Kind
from runner_pkg.snapshot.tables import Table
from runner_pkg.snapshot.walk import Mode, Scope, Walker


@dataclass(frozen=True)
class StateOf:
    """A root for state that two functions give and take."""

    get: Callable[[], Any]
    set: Callable[[Any], object]

    def state_dict(self) -> Any:
        return self.get()

    def load_state_dict(self, state: Any) -> None:
        self.set(state)


class Snapshot:
    """It holds every object itself, so all stay the objects that they were. Copies are on the host.

    Args:
        walkers: Of the objects.
        device: If given, the global generators are kept too, with this device's.
        with_arrays: False leaves out the content of tensors and arrays.
    """

    def __init__(
        self, *walkers: Walker, device: torch.device | None = None, with_arrays: bool = True
    ) -> None:
        self._walkers = walkers
        self._device, self._rng = device, device and rng.capture(device)
        self._holders: list[tuple[Any, Content]] = []
        self._hooks: list[tuple[nn.Module, dict[int, Any], dict[int, Any]]] = []
        self._classes: list[tuple[nn.Module, type]] = []  # a parametrization gives a layer another
        self._tables: list[Table] = []
        self._flags: list[tuple[torch.Tensor, bool]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._states: list[tuple[Any, Any]] = []
        self._generators: list[tuple[Any, Any]] = []
        for walker in walkers:
            graph = walker.walk()
            self._tables += graph.tables.values()
            for node in graph.nodes.values():
                value = node.value
                if node.kind is Kind.HOLDER and node.mode is not Mode.GENERATORS and node.content:
                    self._holders.append((value, node.content))
                    if issubclass(type(value), nn.Module):
                        self._classes.append((value, type(value)))
                        self._hooks += [(value, t, _users(t)) for t in forward_hooks_of(value)]
                elif node.kind is Kind.GENERATOR:
                    self._generators.append((value, generators.state_of(value)))
                elif node.kind is Kind.STATEFUL:
                    self._states.append((value, states.host_copy(node.state)))
                elif node.kind is Kind.ARRAY:
                    if isinstance(value, nn.Parameter):
                        self._flags.append((value, value.requires_grad))
                    if with_arrays and id(value) not in graph.weights:
                        self._arrays.append((value, arrays.host_copy(value)))

    def restore(self, *, keep_set_up: Collection[Place] | None = None) -> None:
        """What has not changed is not written to.

        With `keep_set_up`, those places stay as they are now, and so do layers with new forward
        hooks, and any attribute that holds a file, an iterator or the like.
        """
        handles: set[int] = set()
        for walker in self._walkers if keep_set_up is not None else ():
            nodes = walker.walk().nodes.items()
            handles |= {key for key, node in nodes if node.kind in (Kind.HANDLE, Kind.ITERATOR)}
        for large in self._tables:
            large.restore()
        hooked: set[int] = set()
        for layer, table, hooks in self._hooks:
            if (now := _users(table)) != hooks and keep_set_up is None:
                instruments = {key: hook for key, hook in table.items() if key not in now}
                contents.set_entries(table, {**hooks, **instruments})
            elif now != hooks:
                hooked.add(id(layer))
        for layer, kind in self._classes:
            if type(layer) is not kind and keep_set_up is None:
                restore_class(layer, kind)
        for holder, content in self._holders:
            if id(holder) not in hooked:
                _refill(holder, content, keep_set_up or (), handles)
        for parameter, requires_grad in self._flags:
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)
        for value, copy in self._arrays:
            if not states.is_same(arrays.plain_view(value), copy):
                arrays.overwrite(value, copy)
        for owner, state in self._states:
            states.load(owner, state)
        for generator, state in self._generators:
            generators.set_state(generator, state)
        if self._rng:
            rng.restore(self._rng, self._device)


def snapshot_of(
    *objects: object, device: torch.device | None = None, weights: Callable[[], Any] = tuple
) -> Snapshot:
    """Of all that they hold, less the content of the tensors that `weights` gives."""
    roots = {str(index): value for index, value in enumerate(objects)}
    return Snapshot(Walker(Scope(lambda: roots, weights=weights)), device=device)


@contextmanager
def restoring(snapshot: Snapshot) -> Iterator[None]:
    """Whatever happens inside leaves no trace in its objects."""
    try:
        yield
    finally:
        snapshot.restore()


def _users(hooks: dict[int, Any]) -> dict[int, Any]:
    return {key: hook for key, hook in hooks.items() if not is_instrument(hook)}


def _are_the_same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _refill(holder: Any, then: Content, kept: Collection[Place], handles: set[int]) -> None:
    if contents.is_fixed(type(holder)) or (id(holder), None) in kept:
        return
    now, holds_weights = contents.read(holder), issubclass(type(holder), nn.Module)
    for name in {**then.attributes, **now.attributes}:
        before, value = then.attributes.get(name, ABSENT), now.attributes.get(name, ABSENT)
        if before is value or id(value) in handles or (id(holder), name) in kept:
            continue
        # FSDP puts whole weights in the place of their shards, and back.
        is_sharded = any(hasattr(type(x), 'to_local') and holds_weights for x in (before, value))
        if not (is_sharded or str(name).startswith(FORWARD_HOOK)):
            with suppress(AttributeError, TypeError):
                contents.set_attribute(holder, name, before)
    if then.entries is not None and now.entries is not None:
        has_keys = _are_the_same(then.entries, now.entries)
        if not (has_keys and _are_the_same(then.entries.values(), now.entries.values())):
            contents.set_entries(holder, then.entries)
    elif then.items is not None and not _are_the_same(then.items, now.items):
        contents.set_items(holder, then.items)
