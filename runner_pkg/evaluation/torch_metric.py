"""A torchmetrics metric as an evaluator."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import torch

from runner_pkg.errors import ConfigError
from runner_pkg.evaluation.base import SampleMetric
from runner_pkg.evaluation.named import imported
from runner_pkg.evaluation.samples import predictions_and_targets
from runner_pkg.registry import METRICS

_SAMPLES_PER_UPDATE = 256


@dataclass(frozen=True, slots=True)
class Pair:
    pred: Any
    target: Any


@METRICS.register_module()
class TorchMetric(SampleMetric):
    """Feeds every sample's prediction and target to a torchmetrics Metric or MetricCollection.

    Args:
        metric: The object, or a dict whose `type` is an import path.
        name: The name of a single value, by default the metric's class. A collection's values keep
            their own keys, under `name/`.
        save_to: A `.jsonl` file for the result of each sample.
        prefix: Goes before each name, with a slash.
        collect_device: How mmengine's Runner gathers the ranks' results.
    """

    def __init__(
        self,
        metric: Any,
        name: str | None = None,
        save_to: str | None = None,
        prefix: str | None = None,
        collect_device: str = 'cpu',
    ) -> None:
        super().__init__(save_to, prefix, collect_device)
        built = _build(metric)
        if not isinstance(built, torch.nn.Module) or not hasattr(built, 'compute'):
            raise ConfigError(
                'metric must be a torchmetrics Metric or MetricCollection, or a dict such as '
                f"dict(type='torchmetrics.MeanSquaredError'), not {metric!r}."
            )
        self.name = name
        self.metric: Any = copy.deepcopy(built).cpu()
        # Only rank 0 computes, from every rank's samples. A sync there would wait for ever.
        parts: Iterator[Any] = self.metric.modules()
        for part in parts:
            if hasattr(part, 'sync_on_compute'):
                part.sync_on_compute = part._to_sync = False

    def process(self, data_batch: Any, data_samples: Sequence[Any]) -> None:
        if len(data_samples):
            self.add_when_on_host(_pairs, *predictions_and_targets(data_batch, data_samples))

    def summarize(self, records: list[Pair]) -> dict[str, Any]:
        self.metric.reset()
        for chunk in _chunks(records):
            self.metric.update(*_batch(chunk))
        computed = self.metric.compute()
        if not isinstance(computed, Mapping):
            return {self.name or type(self.metric).__name__: _reported(computed)}
        lead = f'{self.name}/' if self.name else ''
        return {f'{lead}{key}': _reported(value) for key, value in computed.items()}


def _build(value: Any) -> Any:
    """`value` with each dict that has a type built, innermost first."""
    if type(value) in (list, tuple):
        return type(value)(_build(item) for item in value)
    if not isinstance(value, dict):
        return value
    arguments = {key: _build(item) for key, item in value.items() if key != 'type'}
    if 'type' not in value:
        return arguments
    kind = value['type']
    factory = imported('metric', kind) if isinstance(kind, str) else kind
    try:
        return factory(**arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(f'metric: cannot build {kind}: {error}') from error


def _pairs(predictions: list[Any], targets: list[Any]) -> Iterator[Pair]:
    return map(Pair, map(_kept, predictions), map(_kept, targets))


def _kept(value: Any) -> Any:
    """A CPU copy. A row is a view, and pickling one for another rank sends its whole batch."""
    if isinstance(value, torch.Tensor):
        half = value.dtype in (torch.float16, torch.bfloat16)
        return value.detach().to('cpu', torch.float32 if half else value.dtype, copy=True)
    if isinstance(value, Mapping):
        return {key: _kept(item) for key, item in value.items()}
    numeric = isinstance(value, int | float) or hasattr(value, '__array__')
    return torch.tensor(value) if numeric and not isinstance(value, str) else value


def _chunks(records: list[Pair]) -> Iterator[list[Pair]]:
    """Runs of samples that can be stacked."""

    def shapes(pair: Pair) -> tuple[Any, Any]:
        return getattr(pair.pred, 'shape', None), getattr(pair.target, 'shape', None)

    for _, alike in groupby(records, shapes):
        while chunk := list(islice(alike, _SAMPLES_PER_UPDATE)):
            yield chunk


def _batch(chunk: list[Pair]) -> tuple[Any, Any]:
    """The predictions and targets, stacked. Text and detection metrics take them as lists."""
    predictions, targets = [each.pred for each in chunk], [each.target for each in chunk]
    if not isinstance(predictions[0], torch.Tensor) or not isinstance(targets[0], torch.Tensor):
        return predictions, targets
    pred, target = torch.stack(predictions), torch.stack(targets)
    # A label in OpenMMLab, and the output of Linear(n, 1), have a last axis of 1 that
    # torchmetrics refuses unless both sides have it.
    if pred.shape != target.shape:
        pred, target = (each[:, 0] if each.shape[1:] == (1,) else each for each in (pred, target))
    return pred, target


def _reported(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
