"""Recording each update of a run, or holding each against the recorded one.

Rounding grows over steps. So once a value has been compared, the follower takes over the recorded
one: a gradient is judged from the same weights, and an update from the same gradient too.
"""

import math
import pickle
import random
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from runner_pkg.cli.harness.plan import FLOAT32_EPSILON, Gap, Observed, Plan
from runner_pkg.cli.harness.tape import Tape, gap_between, host_copy, is_equal, norm_of
from runner_pkg.cli.harness.weights import Entry, Weights, correspond
from runner_pkg.errors import a_few


class CannotFollow(Exception):
    pass


def _state_of_generators() -> int:
    return zlib.crc32(
        pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))
    )


class Comparer:
    """Names in gaps, and on the tape, are those of the run that recorded."""

    def __init__(self, plan: Plan, observed: Observed) -> None:
        self.tape = Tape(plan)
        self._plan, self._observed = plan, observed
        self._weights, self._theirs = Weights(), dict[str, Entry]()
        self._names: dict[str, str] = {}  # theirs, by mine
        self._last: dict[str, torch.Tensor] = {}  # by my names, as of the last look
        self._updates = 0
        self._moved: dict[torch.Tensor, tuple[torch.Tensor, torch.Tensor]] = {}  # from, and to

    def before_forward(self, module: nn.Module) -> None:
        """The first step has no recorded weights to take over, so its own are jittered."""
        for weight in module.parameters() if self._plan.jitter and not self._updates else ():
            if not (weight in self._moved or nn.parameter.is_lazy(weight)):
                before = host_copy(weight)
                weight.data.copy_(self._jittered(before))
                self._moved[weight] = before, host_copy(weight)

    def _put_first_weights_back(self) -> None:
        """Their content says which is which."""
        while self._moved:
            weight, (before, moved) = self._moved.popitem()
            if is_equal(host_copy(weight), moved):
                weight.data.copy_(before)

    def before_update(
        self,
        step: int,
        parameters: Sequence[torch.Tensor],
        seen: dict[str, Any],
        scale: float = 1.0,
    ) -> None:
        """`seen` has the `batch`, the model's `input` and the `losses` since the last update.

        `scale` is that by which the gradients are still multiplied.
        """
        self._put_first_weights_back()
        self._updates += 1
        entries, now = self._weights.take_in(parameters), self._weights.now()
        self._last.update({name: host_copy(now[name]) for name in entries})
        wanted = {*map(id, parameters)}
        held = {name: tensor for name, tensor in now.items() if id(tensor) in wanted}
        gradients = {
            name: None if tensor.grad is None else host_copy(tensor.grad) / scale
            for name, tensor in held.items()
            if tensor.requires_grad
        }
        mine = {**seen, 'gradients': gradients, 'random': _state_of_generators()}
        trained = (name for name in now if self._weights.entries[name].is_trained)
        mine['elsewhere'] = [
            name for name in trained if now[name].requires_grad and name not in held
        ]
        mine['entries'] = {name: tuple(entry) for name, entry in entries.items()}
        theirs = self.tape.exchange(f'{self._updates}.before', mine)
        if self._plan.follows is None:
            self._names.update({name: name for name in entries})
        elif theirs is None:
            raise CannotFollow('')
        else:
            self._match(entries, theirs['entries'])
        self._compare_weights('between', step - 1, step)
        if theirs:
            self._refuse_other_optimizers(theirs, mine)
            self._compare_what_came_before(step, theirs, mine)
            self._compare_gradients(step, theirs['gradients'], gradients)
            for name, tensor in held.items():
                _take_over(tensor, theirs['gradients'].get(self._names.get(name)), scale)

    def after_update(self, step: int) -> None:
        self._compare_weights('after', step, step)

    def at_the_end(self, step: int) -> None:
        """What followed the last update. The next forward pass has run, and is not to be judged."""
        self._compare_weights('end', step, None)

    def _match(self, mine: dict[str, Entry], recorded: dict[str, Any]) -> None:
        self._theirs.update({name: Entry(*entry) for name, entry in recorded.items()})
        if mine or recorded:
            taken = set(self._names.values())
            entries = self._weights.entries
            self._names |= correspond(
                {name: entry for name, entry in entries.items() if name not in self._names},
                {name: entry for name, entry in self._theirs.items() if name not in taken},
            )
        for name, entry in mine.items():
            other = self._theirs.get(self._names.get(name, ''))
            if other and entry.is_trained and other.checksum != entry.checksum:
                self._observed.other_weights.append(self._names[name])

    def _compare_what_came_before(
        self, step: int, theirs: dict[str, Any], mine: dict[str, Any]
    ) -> None:
        what = 'batch' if theirs['batch'] and mine['batch'] else 'input'
        self.tape.compare(step, what, theirs[what], mine[what])
        if theirs['random'] != mine['random']:
            self.tape.note([Gap(step, 'random', '', None)])
        # Losses that are split in another way need not add up to the same.
        one, other = theirs['losses'], mine['losses']
        if len(one) == len(other) and None not in (*one, *other):
            self.tape.compare(step, 'loss', {'loss': _sum_of(one)}, {'loss': _sum_of(other)})

    def _compare_gradients(self, step: int, theirs: dict[str, Any], own: dict[str, Any]) -> None:
        mine = {self._names.get(name, f'{name} '): gradient for name, gradient in own.items()}
        self._refuse_other_parameters(theirs, mine)
        whole = math.hypot(*(norm_of(each) for each in theirs.values() if each is not None))
        gaps = []
        for name in (name for name in theirs if name in mine):
            one, other = theirs[name], mine[name]
            if one is None and other is None:
                continue
            note = '' if one is not None and other is not None else 'only one of them has it'
            one = torch.zeros_like(other.to_dense()) if one is None else one
            other = torch.zeros_like(one.to_dense()) if other is None else other
            if gap := gap_between(step, 'gradient', name, one, other):
                gaps.append(replace(gap, floor=FLOAT32_EPSILON * whole, note=gap.note or note))
        # A verdict names the first, so that is the one which differs most.
        self.tape.note(sorted(gaps, key=lambda gap: -(gap.error or math.inf) / (gap.size or 1e-30)))

    def _refuse_other_parameters(self, theirs: dict[str, Any], mine: dict[str, Any]) -> None:
        """One that the other run merely has frozen shows in the update, if that matters."""
        own = {other: self._weights.entries[name] for name, other in self._names.items()}
        sides = (('A', theirs, mine, own), ('B', mine, theirs, self._theirs))
        for side, gradients, others, entries in sides:
            alone = [n for n, value in gradients.items() if value is not None and n not in others]
            if missing := [name.strip() for name in alone if name not in entries]:
                raise CannotFollow(
                    f'The parameters do not correspond: only {side} has {a_few(missing)}, in that '
                    'shape.'
                )

    def _refuse_other_optimizers(self, theirs: dict[str, Any], mine: dict[str, Any]) -> None:
        held, elsewhere = ({*map(self._names.get, mine[key])} for key in ('gradients', 'elsewhere'))
        if held & {*theirs['elsewhere']} or elsewhere & {*theirs['gradients']}:
            raise CannotFollow(
                'The optimizers do not correspond: they share out the parameters in another way.'
            )

    def _compare_weights(self, moment: str, step: int, step_of_buffers: int | None) -> None:
        """Those that have changed, in either run, since the last look."""
        now = {name: t for name, t in self._weights.now().items() if name in self._last}
        if step_of_buffers is None:
            now = {name: tensor for name, tensor in now.items() if self._is_parameter(name, tensor)}
        copies = {name: host_copy(tensor) for name, tensor in now.items()}
        changed = {name: x for name, x in copies.items() if not is_equal(x, self._last[name])}
        theirs = self.tape.exchange(f'{self._updates}.{moment}', changed)
        gaps = []
        for name, tensor in now.items() if theirs is not None else ():
            assert theirs is not None
            other, before = self._names.get(name), self._last[name]
            if other is None or not (name in changed or other in theirs):
                continue
            recorded, is_parameter = theirs.get(other, before), self._is_parameter(name, tensor)
            at, what = (step, 'update') if is_parameter else (step_of_buffers or step, 'buffer')
            if gap := gap_between(at, what, other, recorded, copies[name]):
                gaps.append(_of_the_change(gap, recorded, before))
            if recorded.shape == tensor.shape:
                tensor.data.copy_(self._jittered(recorded) if is_parameter else recorded)
                changed[name] = host_copy(tensor)
        self.tape.note(gaps)
        self._last.update(changed)

    def _is_parameter(self, name: str, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or self._weights.entries[name].is_trained

    def _jittered(self, weight: torch.Tensor) -> torch.Tensor:
        """By the same numbers in each run, whatever its names."""
        if not (self._plan.jitter and weight.is_floating_point()):
            return weight
        generator = torch.Generator().manual_seed(self._updates)
        noise = torch.randn(weight.shape, generator=generator, device='cpu', dtype=torch.float32)
        return weight * (1 + self._plan.jitter * noise)


def _sum_of(losses: list[float]) -> torch.Tensor:
    return torch.tensor(sum(losses), dtype=torch.float64, device='cpu')


def _of_the_change(gap: Gap, recorded: torch.Tensor, before: torch.Tensor) -> Gap:
    """An update is small beside its weight, so it is judged by its own size."""
    if gap.error is None or recorded.shape != before.shape or not recorded.is_floating_point():
        return replace(gap, size=0.0)
    epsilon = max(FLOAT32_EPSILON, *(torch.finfo(each.dtype).eps for each in (recorded, before)))
    return replace(gap, size=norm_of(recorded.double() - before), floor=epsilon * gap.size)


def _take_over(parameter: torch.Tensor, gradient: torch.Tensor | None, scale: float) -> None:
    own = parameter.grad
    if gradient is None or own is None:
        return
    if own.is_sparse:
        sparse = gradient if gradient.is_sparse else gradient.to_sparse(own.sparse_dim())
        parameter.grad = (sparse * scale).to(own)
    else:
        own.detach().copy_(gradient.to_dense() * scale)
