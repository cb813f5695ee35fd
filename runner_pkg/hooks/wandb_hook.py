"""Sends a run to Weights & Biases."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from runner_pkg.config.signatures import check_arguments
from runner_pkg.distributed import rng
from runner_pkg.errors import ConfigError, suggest
from runner_pkg.hooks.tracker_hook import TrackerHook, text_argument
from runner_pkg.registry import HOOKS

_MODES = ('online', 'offline', 'disabled')


def _check_init_kwargs(init_kwargs: Mapping[str, Any]) -> None:
    """The sender would find a wrong name only once training has begun."""
    settings = init_kwargs.get('settings', {})
    if not isinstance(settings, Mapping):
        raise ConfigError("init_kwargs['settings'] must be a dict of arguments for wandb.Settings.")
    with rng.preserved():
        wandb = import_module('wandb')
    try:
        check_arguments(wandb.init, init_kwargs)
        check_arguments(wandb.Settings, settings)
    except ConfigError as error:
        raise ConfigError(f'init_kwargs: wandb.{error}') from None


@HOOKS.register_module()
class WandbHook(TrackerHook):
    """Sends a run to Weights & Biases. What is not given comes from W&B's own variables.

    Args:
        project, entity, mode, init_kwargs: For `wandb.init`. `mode='offline'` writes under
            `work_dir/wandb`.
        name, tags: The run's name, by default that of `work_dir`, and a list of tags.
        interval: Steps between points. A point is the mean over those steps, also across the end of
            an epoch.
        report, best_checkpoint: Whether to send the HTML report, and the files of `save_best`, at
            the end.
        wait: Seconds that the end of a run waits for what is unsent. It does not wait for a server
            that has failed.
    """

    def __init__(
        self,
        project: str | None = None,
        *,
        entity: str | None = None,
        name: str | None = None,
        tags: Sequence[str] | None = None,
        mode: str | None = None,
        init_kwargs: Mapping[str, Any] | None = None,
        interval: int = 10,
        report: bool = False,
        best_checkpoint: bool = False,
        wait: float | str = 20,
    ) -> None:
        if mode not in (None, *_MODES):
            raise ConfigError(f'mode must be one of {_MODES}, not {mode!r}.{suggest(mode, _MODES)}')
        if tags is not None and not isinstance(tags, list | tuple):
            raise ConfigError(f"tags must be a list, as in ['baseline'], not {tags!r:.40}.")
        if not isinstance(init_kwargs, Mapping | None):
            raise ConfigError('init_kwargs must be a dict of arguments for wandb.init.')
        if taken := sorted({'id', 'resume'} & set(init_kwargs or ())):
            raise ConfigError(
                f'init_kwargs cannot set {taken[0]!r}: a resume finds its run by itself. '
                'To name a run, set WANDB_RUN_ID.'
            )
        texts = {'project': project, 'entity': entity, 'name': name, 'mode': mode}
        given = {key: text for key, text in texts.items() if text_argument(key, text)}
        super().__init__(
            'W&B',
            'wandb',
            {'tags': tags, **(init_kwargs or {}), **given},
            interval=interval,
            report=report,
            best_checkpoint=best_checkpoint,
            wait=wait,
        )
        if init_kwargs:
            _check_init_kwargs(init_kwargs)
