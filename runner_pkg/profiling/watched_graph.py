"""What the autograd graph says of a watched step's calls, and their time in backward."""

from bisect import bisect_right
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from runner_pkg.compat.autograd import last_node_number, number_of_node, result_of
from runner_pkg.profiling import calls
from runner_pkg.profiling.watched_step import (
    ALL,
    Account,
    Input,
    Key,
    Operation,
    Tally,
    WatchedStep,
)


class _Stretch(NamedTuple):
    """Of the nodes that one call has made. If it `is_described`, its sizes are known already."""

    key: Key
    is_described: bool


class WatchedGraph:
    """torch numbers nodes as it makes them, so a call is known by the first of its numbers."""

    def __init__(
        self, step: WatchedStep, names: dict[int, str], trained: Mapping[int, int]
    ) -> None:
        self._step, self._names, self._trained = step, names, trained
        self._firsts = [last_node_number() + 1]
        self._stretches = [_Stretch(Key('', 'forward', None, ''), False)]
        self._feeds: dict[int, int] = {}  # by a node's number
        self._handles: list[RemovableHandle] = []
        self.last_seen = -1  # the calls that made later nodes were too many to follow

    def begin_stretch(self, first_node: int, key: Key, *, is_described: bool = False) -> None:
        self._firsts.append(first_node)
        self._stretches.append(_Stretch(key, is_described))

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def read(self, roots: list[torch.Tensor]) -> None:
        """Just before a backward pass from these."""
        self._step.anomaly |= torch.is_anomaly_enabled()
        last_nodes: dict[int, Any] = {}  # of each stretch
        used: dict[tuple[int, int], None] = {}  # each stretch's weights, in order
        for number, node in sorted(self._new_nodes(roots).items()):
            index = bisect_right(self._firsts, number) - 1
            key, is_described = self._stretches[index]
            tally, last_nodes[index] = self._step.tallies[key], node
            self._feeds[number] = tally.feeds = self._feeds_of(node, tally)
            used.update({(index, id(weight)): None for weight in _weights_of(node)})
            if not (result := result_of(node)):
                continue
            shapes = [(result_of(*edge) or (None,))[0] for edge in node.next_functions]
            if not is_described:
                passes = 1 + min(2, sum(len(shape or ()) > 1 for shape in shapes))
                tally.flops += passes * calls.flops_of_node(node.name(), shapes, result[0])
            if number <= self.last_seen:
                self._step.operations.append(_operation(node, index, key, result[0], shapes))
        self._step.uses.update(w for _, w in used if w in self._names or w in self._trained)
        for index, node in last_nodes.items():
            key, is_described = self._stretches[index]
            if not is_described and (result := result_of(node)):
                self._step.tallies[key].add_result(*result)
            # Backward reaches a call at the node that made its output.
            reach = partial(self._step.reach, Account(key, backward=True))
            self._handles.append(node.register_prehook(reach))

    def _new_nodes(self, roots: list[torch.Tensor]) -> dict[int, Any]:
        """By number: those of this step that no earlier pass has reached."""
        found: dict[int, Any] = {}
        waiting: list[Any] = [root.grad_fn for root in roots]
        first, last = self._firsts[0], last_node_number()
        while waiting:
            number = number_of_node(node := waiting.pop()) or 0
            is_new = not (number in found or number in self._feeds)
            if node is not None and first <= number <= last and is_new:
                found[number] = node
                waiting += [other for other, _ in node.next_functions]
        return found

    def _feeds_of(self, node: Any, tally: Tally) -> int:
        """A gradient whose use is not known may be needed."""
        feeds = 0
        for other, _ in node.next_functions:
            if other is not None and not hasattr(other, 'variable'):
                feeds |= self._feeds.get(number_of_node(other) or 0, ALL)
        for weight in _weights_of(node):
            is_known = id(weight) in self._names or id(weight) in self._trained
            feeds |= self._trained.get(id(weight), 0) if is_known and self._trained else ALL
            tally.has_weights |= isinstance(weight, nn.Parameter)
            if is_known and self._trained and id(weight) not in self._trained:
                tally.has_untrained = True
        return feeds


def _weights_of(node: Any) -> list[torch.Tensor]:
    return [other.variable for other, _ in node.next_functions if hasattr(other, 'variable')]


def _operation(
    node: Any, call: int, key: Key, shape: torch.Size, shapes: list[torch.Size | None]
) -> Operation:
    inputs = []
    for (other, _), given in zip(node.next_functions, shapes, strict=True):
        if hasattr(other, 'variable'):
            inputs.append(Input(-1, tuple(given or ()), isinstance(other.variable, nn.Parameter)))
        elif other is not None:
            inputs.append(Input(number_of_node(other) or 0, tuple(given or ()), False))
    name = node.name().partition('Backward')[0].rpartition(':')[2]
    has_data = len(inputs) < len(shapes)
    return Operation(number_of_node(node) or 0, call, key, name, tuple(shape), inputs, has_data)
