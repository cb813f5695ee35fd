"""Ranking models by a metric, and asking either runner for a save."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner_pkg.distributed import comm
from runner_pkg.errors import ConfigError, suggest
from runner_pkg.state import store
from runner_pkg.state.saving import SaveRequest

GREATER_KEYS = ('acc', 'top', 'AR@', 'auc', 'precision', 'mAP', 'mDice', 'mIoU', 'mAcc', 'aAcc')
LESS_KEYS = ('loss',)
RULES = ('greater', 'less')


def rule_for(
    key: str,
    rule: str | None,
    greater: Sequence[str] = GREATER_KEYS,
    less: Sequence[str] = LESS_KEYS,
) -> str:
    """`rule`, or what the metric's name implies: a whole name first, then a part of one."""
    if rule is not None:
        if rule not in RULES:
            raise ConfigError(f"there is no rule '{rule}'.{suggest(rule, RULES)}")
        return rule
    name = key.lower()
    for matches in (str.__eq__, str.__contains__):
        for implied, words in zip(RULES, (greater, less), strict=True):
            if any(matches(name, word.lower()) for word in words):
                return implied
    raise ConfigError(f"say whether a higher '{key}' is better: rule='greater' or rule='less'.")


def is_better(score: float, other: float | None, rule: str) -> bool:
    """NaN is never better."""
    if other is None or math.isnan(score):
        return not math.isnan(score)
    return score > other if rule == 'greater' else score < other


def score_of(runner: Any, scalars: Mapping[str, float], key: str, argument: str) -> float | None:
    if key not in scalars:
        runner.logger.warning(
            f"{argument}='{key}' is not a metric, so no best model is kept. The metrics are: "
            f'{", ".join(scalars) or "none"}.'
        )
    return scalars.get(key)


def ask_for_save(runner: Any, request: SaveRequest, *, by_epoch: bool) -> None:
    """Our Runner saves in the background, at the step boundary. mmengine's saves here and now."""
    if hasattr(runner, 'request_save'):
        runner.request_save(request)
        return
    runner.save_checkpoint(
        *os.path.split(request.path),
        save_optimizer=request.optimizer,
        save_param_scheduler=request.schedulers and runner.param_schedulers is not None,
        meta=dict(request.meta),
        by_epoch=by_epoch,
        backend_args=request.backend_args,
    )
    if comm.rank() == 0:
        if request.latest:
            store.point_to(Path(runner.work_dir), request.path)
        for path in set(request.remove) - {request.path}:
            store.remove(path)
