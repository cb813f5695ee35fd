"""What a batch's loss is a mean over. Batches are weighed by that, in training and validation."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from runner_pkg.compat.autograd import divisors_of_terms
from runner_pkg.compat.cross_entropy import hearing_of_cross_entropies
from runner_pkg.compat.machinery import per_class
from runner_pkg.compat.modules import is_compiled, uncompiled
from runner_pkg.loops.accumulation import Weight
from runner_pkg.loops.side_pass import is_lazy, undisturbed

IGNORED_LABEL = -100
_OVER_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_SPAN, _TOKENS = ('start_positions', 'end_positions'), 'input_ids'


def _setting(loss: object, name: str, default: Any) -> Any:
    return (
        loss.keywords.get(name, default)
        if isinstance(loss, partial)
        else getattr(loss, name, default)
    )


def is_summed(loss: object) -> bool:
    return bool(_setting(loss, 'reduction', None) == 'sum')


@per_class
def _has_its_own_forward(kind: type) -> bool:
    """Of a subclass of one of torch's losses. It may do more than its settings say."""
    modules = [base.__module__ for base in kind.__mro__ if 'forward' in vars(base)]
    return nn.MSELoss.__module__ in modules[1:] and modules[0] != nn.MSELoss.__module__


def is_torchs(loss: object) -> bool:
    function = loss.func if isinstance(loss, partial) else getattr(type(loss), 'forward', loss)
    return getattr(function, '__module__', '') in (nn.MSELoss.__module__, functional.__name__)


def weight_under(loss: object, target: object, *, by_class: bool = True) -> Weight | None:
    """For one of torch's losses. None means that the number of samples is the best there is."""
    if not isinstance(target, torch.Tensor) or _setting(loss, 'reduction', None) == 'batchmean':
        return None
    inner = list(loss.children()) if isinstance(loss, nn.Module) else []
    if len(inner) == 1 and isinstance(inner[0], _OVER_CLASSES) and inner[0].reduction == 'mean':
        loss = inner[0]  # a wrapper that reshapes for it
    if not is_torchs(loss):
        return None
    function = loss.func if isinstance(loss, partial) else loss
    over_classes = isinstance(loss, _OVER_CLASSES) or function in (
        functional.cross_entropy,
        functional.nll_loss,
    )
    if over_classes and not target.is_floating_point():
        ignored = _setting(loss, 'ignore_index', IGNORED_LABEL)
        return _weight_of(target, ignored, _setting(loss, 'weight', None) if by_class else None)
    return None if isinstance(loss, nn.CTCLoss) else target.numel()


def _weight_of(target: torch.Tensor, ignored: int, classes: torch.Tensor | None) -> torch.Tensor:
    counted = target != ignored
    if classes is None:
        return counted.sum()
    return (classes[(target * counted).long()] * counted).sum()  # torch divides by that


def _of_transformers(model: nn.Module) -> Any:
    """The model of transformers whose own `forward` gets the batch, or None."""
    model = uncompiled(model)
    if hasattr(model, 'peft_config') and hasattr(model, 'get_base_model'):
        model = model.get_base_model()  # type: ignore[operator]
    owner = next(kind for kind in type(model).__mro__ if 'forward' in vars(kind))
    return model if owner.__module__.startswith('transformers.') else None


def _whole_numbers_in(batch: object) -> dict[Any, torch.Tensor]:
    """`labels` first, and then the other fields that could be a label for each token or pixel."""
    fields = dict(enumerate(batch)) if isinstance(batch, list | tuple) else batch
    found = {
        key: value
        for key, value in (fields.items() if isinstance(fields, Mapping) else ())
        if isinstance(value, torch.Tensor)
        and value.dtype == torch.int64
        and value.ndim > (key != 'labels')
    }
    return dict(sorted(found.items(), key=lambda field: field[0] != 'labels'))


class _CrossEntropies(TorchFunctionMode):
    """Notes the arguments of each one, and its result if that is a mean."""

    def __init__(self) -> None:
        self.calls: list[tuple[float, dict[str, Any]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (functional.cross_entropy, functional.nll_loss):
            given = inspect.signature(func).bind(*args, **(kwargs or {})).arguments
            is_mean = given.get('reduction', 'mean') == 'mean'
            self.calls.append((float(result.detach()) if is_mean else math.nan, given))
        return result


class Reduction:
    """Whether a loss is a sum, and how many labels it is a mean over.

    Of torch's losses that is known. In a model of transformers, each pass shows what its
    cross-entropies count. Compiled code shows nothing, so such a model is tried once, in a pass
    that leaves no trace. So is any other model's own loss, and a subclass of a loss with
    `reduction='sum'`. Whether that pass is made never depends on a batch's values, since all ranks
    must make it.
    """

    def __init__(self, model: nn.Module, loss: object, *, will_compile: bool) -> None:
        self._model, self.loss = model, loss
        self._first: int | None = None  # the first label that counts, if they do
        self._key: Any = 'labels'
        self._ignored, self._classes = IGNORED_LABEL, None
        self._counts: list[tuple[int, torch.Tensor]] = []  # of targets: all, and those not ignored
        self._will_compile = will_compile
        self._known = _of_transformers(model) if loss is None else None
        if loss is not None:
            self.is_summed = is_summed(loss)
            self.is_settled = not (self.is_summed and _has_its_own_forward(type(loss)))
            return
        known: Any = self._known
        is_ctc = any(kind.__name__.endswith('ForCTC') for kind in type(known).__mro__)
        self.is_summed = is_ctc and known.config.ctc_loss_reduction == 'sum'
        self.is_settled = False

    @cached_property
    def _can_be_heard(self) -> bool:
        """As of the first batch, since a hook may compile the model."""
        return self._known is not None and not any(map(is_compiled, (self._model, self._known)))

    def counting(self, *, trains: bool) -> AbstractContextManager[None]:
        """Around the pass of a batch that `weight_of` will be asked about."""
        self._counts.clear()
        if self._can_be_heard and not (trains and self._will_compile):
            return hearing_of_cross_entropies(self._count)
        return nullcontext()

    def _count(self, given: Mapping[str, Any]) -> None:
        """Only detectors weigh classes, in one term beside those of their boxes."""
        target, ignored = given['target'], given.get('ignore_index', IGNORED_LABEL)
        if not target.is_floating_point() and given.get('weight') is None:
            self._counts.append((target.numel(), _weight_of(target, ignored, None)))

    def settle(self, batch: object, run: Callable[[Any], Any], device: torch.device) -> None:
        """Before the batch's own pass. `run` gives the loss of a batch."""
        if self._can_be_heard and not self._will_compile:
            self.is_settled = True
            return
        self.is_settled = not is_lazy(self._model)
        if not self.is_settled or (self.loss is None and not _whole_numbers_in(batch)):
            return
        for has_graph in (True, False):  # in eval mode it may do what a graph forbids
            with suppress(Exception):  # or have no loss at all
                self._try(batch, run, device, has_graph=has_graph)
                return

    def _try(
        self, batch: object, run: Callable[[Any], Any], device: torch.device, *, has_graph: bool
    ) -> None:
        seen, batch = _CrossEntropies(), copy.deepcopy(batch)
        for labels in _whole_numbers_in(batch).values():
            if (labels == IGNORED_LABEL).all():  # which would show nothing
                labels.zero_()
        with (
            undisturbed(self._model, self.loss, device=device, is_own_step=True),
            torch.set_grad_enabled(has_graph),
            saved_tensors_hooks(_unless_large, _unless_large),
            seen,
        ):
            loss = run(copy.deepcopy(batch))
        terms = divisors_of_terms(loss)
        if self.loss is not None:
            self.is_summed = not loss.requires_grad or not any(terms)
            return
        for mean, given in sorted(seen.calls, key=lambda call: -call[1]['target'].numel()):
            target, ignored = given['target'], given.get('ignore_index', IGNORED_LABEL)
            if target.is_floating_point():
                continue
            count = float(_weight_of(target, ignored, given.get('weight')))
            is_over_them = all(_has_about(divisors, count) for divisors in terms)
            # A small term beside it, as for balancing experts, hardly matters.
            is_near_it = math.isclose(mean, float(loss.detach()), rel_tol=0.1)
            if (is_over_them or is_near_it or self._known is not None) and (
                found := _field_of(target.flatten(), ignored, batch)
            ):
                self._key, self._first = found
                self._ignored, self._classes = ignored, given.get('weight')
                return

    def weight_of(self, batch: Any) -> Weight | None:
        if self._counts:  # of a term over tokens and one over samples, the tokens count
            most = max(size for size, _ in self._counts)
            counts = [count for size, count in self._counts if size == most]
            self._counts.clear()
            return counts[0] if len(counts) == 1 else torch.stack(counts).float().mean()
        is_for_spans = isinstance(batch, Mapping) and {*_SPAN, _TOKENS} <= {*batch}
        if is_for_spans and self._known is not None:
            # A trial cannot show this one: answers beyond each batch's own length are ignored.
            counts = [(batch[key] < batch[_TOKENS].shape[-1]).sum() for key in _SPAN]
            return torch.stack(counts).float().mean()
        labels = None if self._first is None else _whole_numbers_in(batch).get(self._key)
        if labels is None:
            return None
        return _weight_of(labels[..., self._first :], self._ignored, self._classes)


def _unless_large(tensor: Any) -> Any:
    """The graph of a trial keeps no activation."""
    return None if tensor is None or tensor.numel() > 1 else tensor.detach()


def _has_about(divisors: list[float], count: float) -> bool:
    return any(math.isclose(divisor, count, rel_tol=1e-5) for divisor in divisors)


def _field_of(target: torch.Tensor, ignored: int, batch: object) -> tuple[Any, int] | None:
    """The field of a batch that has those targets, and the place at which they begin in it."""
    for key, labels in _whole_numbers_in(batch).items():
        for first in [0] if torch.equal(target, labels.flatten()) else [1, 0]:
            part = labels[..., first:]
            if torch.equal(target[target != ignored], part[part != ignored]):
                return key, first
    return None
