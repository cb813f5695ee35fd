"""Keeping the k best models. `CheckpointHook`'s `save_best` does so with k = 1."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner_pkg.distributed import comm
from runner_pkg.errors import ConfigError
from runner_pkg.files import PRIVATE_DIR
from runner_pkg.hooks.base import RunnerLike
from runner_pkg.logs.direction import is_better, metric_named
from runner_pkg.registry import is_our_config
from runner_pkg.state import store
from runner_pkg.state.policy import CheckpointPolicy
from runner_pkg.state.saving import SaveRequest

Ranking = list[tuple[float, str]]  # a score and the name of its file, the best first


@dataclass(frozen=True)
class BestModels:
    """By `metric`, which is better when `rule`. Their files lie in the folder of `policy`."""

    metric: str
    rule: str
    k: int
    policy: CheckpointPolicy

    def consider(
        self, runner: RunnerLike, scalars: Mapping[str, float], name: str, ranking: Ranking
    ) -> tuple[Ranking, SaveRequest] | None:
        """If the model is among the best: the new ranking, and the save that puts it there."""
        score, worst = scalars[self.metric], ranking[-1][0] if len(ranking) >= self.k else None
        if not is_better(score, worst, self.rule):
            return None
        name = name.replace('/', '_')
        ranked = [entry for entry in ranking if entry[1] != name] + [(score, name)]
        ranked.sort(key=lambda entry: -entry[0] if self.rule == 'greater' else entry[0])
        request = SaveRequest(
            self.policy.path(name),
            latest=False,
            optimizer=False,
            schedulers=False,
            background=self.policy.background,
            remove=[self.policy.path(dropped) for _, dropped in ranked[self.k :] if dropped],
            meta={'epoch': runner.epoch, 'iter': runner.iter},
            backend_args=self.policy.backend_args,
        )
        return ranked[: self.k], request


def metric_to_rank_by(
    runner: RunnerLike, key: str, scalars: Mapping[str, float], argument: str, *, has_ranked: bool
) -> str | None:
    """None if this validation lacks it, as COCO's does when nothing was detected."""
    try:
        return metric_named(key, scalars, argument)
    except ConfigError as error:
        if is_our_config(runner.cfg) and scalars and not has_ranked:
            raise
        runner.logger.warning(f'This model is not ranked: {error}')
        return None


def bring_along(runner: RunnerLike, sources: Iterable[str], policy: CheckpointPolicy) -> None:
    """After a resume in another folder: copy these best models of the run into this one's.

    Each is looked for beside the checkpoint too, since its folder may have moved.
    """
    resumed: Any = getattr(getattr(runner, 'checkpointer', None), 'resumed', None)
    for source in sources if resumed and comm.rank() == 0 else ():
        name = os.path.basename(source)
        beside = os.path.join(os.path.dirname(resumed.source), name)
        target, *places = (
            store.place_of(path, policy.backend_args)
            for path in (policy.path(name), beside, source)
        )
        if not target.exists() and (found := next((p for p in places if p.exists()), None)):
            store.copy(found, target, Path(runner.work_dir, PRIVATE_DIR, 'downloads'))
