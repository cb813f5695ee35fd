"""Sends a run to MLflow."""

import os
from collections.abc import Mapping
from typing import Any

from runner_pkg.errors import ConfigError
from runner_pkg.hooks.tracker_hook import TrackerHook, text_argument
from runner_pkg.registry import HOOKS


@HOOKS.register_module()
class MLflowHook(TrackerHook):
    """Sends a run to MLflow.

    Args:
        tracking_uri: The server. By default it is `MLFLOW_TRACKING_URI`.
        experiment: It is made if it is missing. By default it is `MLFLOW_EXPERIMENT_NAME` or
            `MLFLOW_EXPERIMENT_ID`.
        name, tags: The run's name, by default that of `work_dir`, and a dict of tags.
        interval: Steps between points. A point is the mean over those steps, also across the end of
            an epoch.
        report, best_checkpoint: Whether to send the HTML report, and the files of `save_best`, at
            the end.
        wait: Seconds that the end of a run waits for what is unsent. It does not wait for a server
            that has failed.
    """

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
