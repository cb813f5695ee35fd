"""What the name of a logged value says about it."""

import functools
import re

# As an optimizer wrapper names them. With several optimizers, `generator.lr` is one too.
_RATE = re.compile(r'(.+\.)?(base_)?(lr|momentum)')
_PLACE = ('format', 'kind', 'iter', 'epoch')
_RESERVED = (*_PLACE, 'time', 'data_time')
_OF_TRAINING = frozenset({*_RESERVED, 'samples_per_s', 'memory_mb', 'eta_s'})
_OF_AN_EVALUATION = frozenset({*_PLACE, 'duration_s'})


@functools.cache
def is_rate(name: str) -> bool:
    """Whether it is a setting of the optimizer, whose newest value counts, and not its mean."""
    return bool(_RATE.fullmatch(name))


def is_loss(name: str) -> bool:
    return 'loss' in name.lower()


def own_keys(kind: str) -> frozenset[str]:
    """The keys of that kind of record that are neither a model's value nor a metric."""
    return _OF_AN_EVALUATION if kind in ('val', 'test', 'log') else _OF_TRAINING


def logged_name(name: str) -> str:
    """The name for a value of a step. One that a record uses for itself gets `step_` in front."""
    return f'step_{name}' if name in _RESERVED else name
