"""A step that mixes the samples of each batch."""

from collections.abc import Callable
from typing import Any

from runner_pkg.loops import PlainStep


def mixup_step(step: PlainStep, batch: Any, mix: Callable[..., Any]) -> dict[str, Any]:
    assert step.loss is not None
    images, shares = mix(*batch)
    loss = step.loss(step.model(images), shares)
    step.update(loss, weight=len(images))
    return {'loss': loss}
