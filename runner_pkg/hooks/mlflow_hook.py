"""Sends a run to MLflow."""

import os
from collections.abc import Mapping
from typing import Any

from runner_pkg.errors import ConfigError
from runner_pkg.hooks.tracker_hook import TrackerHook, text_argument
from runner_pkg.registry import HOOKS


@HOOKS.register_module()
class MLflowHook(TrackerHook):
    """What is not given comes from `MLFLOW_TRACKING_URI`, and `MLFLOW_EXPERIMENT_NAME` or `_ID`."""

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        experiment: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        interval: int = 10,
        report: bool = False,
        best_checkpoint: bool = False,
        wait: float | str = 20,
    ) -> None:
        if not isinstance(tags, Mapping | None):
            raise ConfigError(f"tags must be a dict, as in dict(team='vision'), not {tags!r:.40}.")
        uri = text_argument('tracking_uri', tracking_uri) or os.environ.get('MLFLOW_TRACKING_URI')
        if uri and '://' not in uri and uri.rstrip('/').rpartition(':')[2].isdigit():
            # MLflow would make a folder of that name.
            raise ConfigError("tracking_uri needs a scheme, as in 'http://localhost:5000'.")
        place = text_argument('experiment', experiment) or os.environ.get('MLFLOW_EXPERIMENT_NAME')
        options = {'tracking_uri': uri, 'experiment': place, 'name': text_argument('name', name)}
        options['experiment_id'] = os.environ.get('MLFLOW_EXPERIMENT_ID') or None
        super().__init__(
            'MLflow',
            'mlflow',
            {**options, 'tags': tags and dict(tags)},
            interval=interval,
            report=report,
            best_checkpoint=best_checkpoint,
            wait=wait,
        )
