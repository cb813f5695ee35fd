"""What the name of a logged value says about it."""

import functools
import re

# As an optimizer wrapper names them. With several optimizers, `generator.lr` is one too.
_RATE = re.compile(r'(.+\.)?(base_)?(lr|momentum)')


@functools.cache
def is_rate(name: str) -> bool:
    """Whether it is a setting of the optimizer, whose newest value counts, and not its mean."""
    return bool(_RATE.fullmatch(name))


def is_loss(name: str) -> bool:
    return 'loss' in name.lower()
