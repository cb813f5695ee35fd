"""The best score among a model's first n candidates."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Any

import torch

from runner_pkg.distributed.transfer import fetched
from runner_pkg.errors import ConfigError, InputError
from runner_pkg.evaluation.base import SampleMetric, cutoffs
from runner_pkg.evaluation.named import imported
from runner_pkg.evaluation.samples import predictions_and_targets
from runner_pkg.registry import FUNCTIONS, METRICS, lookup

Scorer = Callable[[Any, Any], Any]


@dataclass(frozen=True, slots=True)
class Attempt:
    """A sample's first candidates, the score of each, and the time that they took to make."""

    candidates: list[Any]
    scores: list[float]
    target: Any
    time_s: float | None


def exact_match(candidate: Any, target: Any) -> float:
    """1 if the two are equal, else 0. Tensors and arrays compare as lists."""
    if isinstance(target, list) and len(target) == 1 and not isinstance(candidate, list):
        target = target[0]  # OpenMMLab keeps a label as a tensor of one element
    return float(candidate == target)


@METRICS.register_module()
class TopN(SampleMetric):
    """For each n, the mean over samples of the best score among the first n candidates.

    Args:
        score: A function of `(candidate, target)`, its import path, or its name in `FUNCTIONS`.
            Tensors reach it as lists and numbers. The default is an exact match.
        n: The numbers of candidates to consider.
        name: The stem of the reported names. By default it is the function's name.
        higher_is_better: Set it to False for a distance.
        empty_score: The score of a sample with no candidate. Set it for a distance, where 0 is
            perfect.
        from_scores: The prediction is a row of class scores, and the candidates are the classes in
            order.
        save_to: A `.jsonl` file for the result of each sample.
        prefix: Goes before each name, with a slash.
        collect_device: How mmengine's Runner gathers the ranks' results.
    """

    def __init__(
        self,
        score: Scorer | str = exact_match,
        n: int | Sequence[int] = (1, 3),
        name: str | None = None,
        higher_is_better: bool = True,
        empty_score: float = 0.0,
        from_scores: bool = False,
        save_to: str | None = None,
        prefix: str | None = None,
        collect_device: str = 'cpu',
    ) -> None:
        super().__init__(save_to, prefix, collect_device)
        found = (
            (lookup(FUNCTIONS, score) or imported('score', score))
            if isinstance(score, str)
            else score
        )
        if not callable(found):
            raise ConfigError(
                f'score must be a function of (candidate, target) or its name, not {score!r}.'
            )
        self.score: Scorer = found
        self.n = cutoffs('n', n)
        own_name = getattr(found, '__name__', type(found).__name__)
        self.name = name or (own_name if own_name.isidentifier() else 'score')
        self.higher_is_better = higher_is_better
        self.empty_score = float(empty_score)
        self.from_scores = from_scores
        self._batch_ended = 0.0

    def process(self, data_batch: Any, data_samples: Sequence[Any]) -> None:
        if not len(data_samples):
            return
        predictions, targets = predictions_and_targets(data_batch, data_samples)
        predictions, targets = fetched((list(map(self._shortened, predictions)), targets))
        # Nothing tells a metric when the first batch began, so that one has no time.
        share_s = None
        if self.results:
            share_s = (time.perf_counter() - self._batch_ended) / len(data_samples)
        for sample, prediction, target in zip(data_samples, predictions, targets, strict=True):
            began = time.perf_counter()
            candidates = self._candidates(prediction)
            time_s = share_s
            if isinstance(sample, Mapping) and 'time_s' in sample:
                time_s = float(sample['time_s'])
            elif hasattr(prediction, '__next__'):  # a generator does its work as it is read
                time_s = time.perf_counter() - began
            target = _plain(target)
            scores = [float(self.score(candidate, target)) for candidate in candidates]
            self.results.append(Attempt(candidates, scores, target, time_s))
        self._batch_ended = time.perf_counter()

    def summarize(self, records: list[Attempt]) -> dict[str, float]:
        best = max if self.higher_is_better else min
        values = {
            f'{self.name}@{n}': fmean(
                best(each.scores[:n], default=self.empty_score) for each in records
            )
            for n in self.n
        }
        values[f'{self.name}/generation_rate'] = fmean(bool(each.candidates) for each in records)
        times_s = [each.time_s for each in records if each.time_s is not None]
        if times_s:
            values[f'{self.name}/generation_time_s'] = fmean(times_s)
        return values

    def _shortened(self, prediction: Any) -> Any:
        if self.from_scores and prediction is not None:
            prediction = torch.as_tensor(prediction).argsort(descending=True, stable=True)
        return prediction[: self.n[-1]] if getattr(prediction, 'shape', ()) else prediction

    def _candidates(self, prediction: Any) -> list[Any]:
        if prediction is None:
            return []
        prediction = _plain(prediction)
        if isinstance(prediction, str | bytes) or not isinstance(prediction, Iterable):
            raise InputError(
                'TopN needs each prediction to be a list of candidates, best first, and got a '
                f'{type(prediction).__name__}. Put a single candidate in a list.'
            )
        return [_plain(candidate) for candidate in islice(prediction, self.n[-1])]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, 'tolist') else value
