"""Finds each sample's prediction and target, whichever way the model hands them over."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner_pkg.data.batches import TARGET_KEYS
from runner_pkg.errors import InputError

_PREDICTION_KEYS = ('pred', 'pred_score', 'pred_label', 'candidates', 'logits')
# Our own name for a sample's target, and OpenMMLab's, come first.
_TARGET_KEYS = ('target', 'gt_label', *TARGET_KEYS)


_NO_TARGET = (
    'The metric found no targets, or several fields that could be them. Have the model return '
    "dict(pred=..., target=...), or make the batch (inputs, target) or a dict with a 'target' key."
)


class NoTarget(InputError, KeyError):
    def __str__(self) -> str:
        return _NO_TARGET


class Sample(dict[str, Any]):
    """What a metric gets for each sample of a plain model."""

    def __missing__(self, key: str) -> Any:
        raise NoTarget if key == 'target' else KeyError(key)


def predictions_and_targets(batch: Any, samples: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """One prediction and one target for each sample. Targets that they lack come from `batch`."""
    predictions = [prediction_of(sample) for sample in samples]
    if len(samples) and type(samples[0]) is Sample and samples[0]['target'] is not None:
        return predictions, [sample['target'] for sample in samples]
    targets = [_first(sample, _TARGET_KEYS) for sample in samples]
    if any(target is None for target in targets):
        targets = _batch_targets(batch, len(predictions))
    return predictions, targets


def _first(record: Any, keys: Sequence[str]) -> Any:
    if isinstance(record, Mapping):
        for key in keys:
            if key in record:
                return record[key]
    return None


def prediction_of(sample: Any) -> Any:
    if not isinstance(sample, Mapping):
        return sample
    if not any(key in sample for key in _PREDICTION_KEYS):
        raise InputError(
            f'The metric found no prediction among the keys {list(sample)}. Have the model '
            'return dict(pred=..., target=...) for each sample.'
        )
    return _first(sample, _PREDICTION_KEYS)


def _batch_targets(batch: Any, count: int) -> list[Any]:
    column = None
    if isinstance(batch, Mapping):
        column = _first(batch, (*_TARGET_KEYS, 'data_samples', 'data_sample'))
    elif isinstance(batch, list | tuple) and len(batch) == 2:
        column = batch[1]
    if column is None:
        raise NoTarget
    if len(column) != count:
        raise InputError(
            f'The model gave {count} predictions for {len(column)} targets. '
            'Have it return one for each sample.'
        )
    return [getattr(target, 'gt_label', target) for target in column]
