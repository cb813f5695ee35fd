"""A metric that is a function of all predictions and all targets."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from runner_pkg.compat.modules import pytree
from runner_pkg.errors import ConfigError
from runner_pkg.evaluation.base import SampleMetric
from runner_pkg.evaluation.samples import NoTarget, prediction_of, predictions_and_targets
from runner_pkg.evaluation.torch_metric import Pair
from runner_pkg.logs.history import is_scalar

# A function may name its arguments the other way round, as scikit-learn's do.
_TARGETS = re.compile('^(y|gts?|gold|labels?|targets?|references?|refs?)$|true|truth')
_PREDICTIONS = re.compile('pred|^hyp|y_score')


class FunctionMetric(SampleMetric):
    """`function` gets two lists with an item for each sample, and returns a dict or one number.

    Tensors are on the CPU. If the batches have no target, each is None.
    """

    def __init__(self, function: Callable[[list[Any], list[Any]], Any]) -> None:
        super().__init__(None, None, 'cpu')
        self.function, self.name = function, getattr(function, 'func', function).__name__
        try:
            first, *others = inspect.signature(function).bind([], []).arguments
        except TypeError as error:
            raise ConfigError(f'{self.name} must take (preds, targets): {error}.') from None
        self._takes_targets_first = bool(
            _TARGETS.search(first) or (others and _PREDICTIONS.search(others[0]))
        )

    def process(self, data_batch: Any, data_samples: Sequence[Any]) -> None:
        columns = [prediction_of(sample) for sample in data_samples], [None] * len(data_samples)
        may_have_some = isinstance(data_batch, list | tuple) and len(data_batch) > 1
        with suppress(*() if may_have_some else (NoTarget,)):
            columns = predictions_and_targets(data_batch, data_samples)
        self.add_when_on_host(_pairs, *columns)

    def summarize(self, records: list[Pair]) -> dict[str, Any]:
        lists = [pair.pred for pair in records], [pair.target for pair in records]
        values = self.function(*(lists[::-1] if self._takes_targets_first else lists))
        if is_scalar(values):
            values = {self.name: values}
        if not isinstance(values, Mapping):
            raise ConfigError(f'{self.name} must return a dict, not a {type(values).__name__}.')
        return {
            k: v.item() if is_scalar(v) and hasattr(v, 'item') else v for k, v in values.items()
        }


def _pairs(predictions: list[Any], targets: list[Any]) -> Iterator[Pair]:
    """A row is a view, and pickling one for another rank would send its whole batch."""
    copies = (pytree.tree_map_only(torch.Tensor, torch.clone, x) for x in (predictions, targets))
    return map(Pair, *copies)
