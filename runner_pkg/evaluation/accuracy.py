"""Top-k accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from runner_pkg.errors import ConfigError, InputError
from runner_pkg.evaluation.base import SampleMetric, cutoffs
from runner_pkg.evaluation.samples import predictions_and_targets
from runner_pkg.registry import METRICS


@dataclass(frozen=True, slots=True)
class Ranking:
    """A sample's best classes, best first, and its true one."""

    pred: list[int]
    target: int

    def __reduce__(self) -> tuple[Any, ...]:
        """Several times as quick to send between ranks as a dataclass's own way."""
        return Ranking, (self.pred, self.target)


@METRICS.register_module()
class Accuracy(SampleMetric):
    """The percentage of samples whose class is among the k best: `accuracy/top1` and so on.

    A prediction is a row of class scores, or a class index. A target is a class index, or a one-hot
    or soft row.

    Args:
        topk: The values of k.
        save_to: A `.jsonl` file for the result of each sample.
        prefix: Goes before each name, with a slash.
        collect_device: How mmengine's Runner gathers the ranks' results.
    """

    default_prefix = 'accuracy'

    def __init__(
        self,
        topk: int | Sequence[int] = (1,),
        save_to: str | None = None,
        prefix: str | None = None,
        collect_device: str = 'cpu',
    ) -> None:
        super().__init__(save_to, prefix, collect_device)
        self.topk = cutoffs('topk', topk)

    def process(self, data_batch: Any, data_samples: Sequence[Any]) -> None:
        if not len(data_samples):
            return
        predictions, targets = predictions_and_targets(data_batch, data_samples)
        scores = _rows(predictions, 'prediction')
        best, labels = self._best_classes(scores), _labels(_rows(targets, 'target'))
        self.add_when_on_host(_rankings, best, scores.isnan().any(1), labels)

    def summarize(self, records: list[Ranking]) -> dict[str, float]:
        return {
            f'top{k}': 100 * sum(each.target in each.pred[:k] for each in records) / len(records)
            for k in self.topk
        }

    def _best_classes(self, scores: torch.Tensor) -> torch.Tensor:
        width, k = scores.shape[1], self.topk[-1]
        if width == 1 and scores.is_floating_point():
            raise InputError(
                'Accuracy needs a score for each class, and got one number for each sample. For a '
                "binary classifier, use TorchMetric with torchmetrics' BinaryAccuracy."
            )
        if k > width:
            raise ConfigError(
                f'topk asks for the best {k} classes, but a prediction holds only {width}. '
                f'Lower topk to {width} or less.'
            )
        return scores.long() if width == 1 else scores.topk(k).indices


def _rankings(best: torch.Tensor, broken: torch.Tensor, labels: torch.Tensor) -> list[Ranking]:
    """topk ranks NaN first, which would credit a diverged model with lucky hits."""
    rows = zip(best.tolist(), broken.tolist(), labels.tolist(), strict=True)
    return [Ranking([] if bad else row, label) for row, bad, label in rows]


def _rows(values: list[Any], what: str) -> torch.Tensor:
    """The samples' values as a matrix with a row for each."""
    try:
        stacked = torch.stack([torch.as_tensor(value) for value in values])
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f'Accuracy needs each {what} to be a number or a row of numbers, all of one length, '
            f'and got a {type(values[0]).__name__}: {error}'
        ) from error
    if sum(size > 1 for size in stacked.shape[1:]) > 1:
        raise InputError(
            f'Accuracy takes one class for each sample, and got a {what} of shape '
            f'{tuple(stacked.shape[1:])}. For dense or sequence labels, use TorchMetric.'
        )
    return stacked.reshape(len(values), -1)


def _labels(targets: torch.Tensor) -> torch.Tensor:
    return (targets[:, 0] if targets.shape[1] == 1 else targets.argmax(1)).long()
