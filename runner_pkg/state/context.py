"""What stays the same for as long as a Runner lives."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import torch

from runner_pkg.config.objects import settings_of_objects
from runner_pkg.config.settings import Settings
from runner_pkg.config.text import RunConfig, redacted_settings
from runner_pkg.logs.logbook import Logbook
from runner_pkg.logs.logger import RunLogger
from runner_pkg.logs.message_hub import RunHub
from runner_pkg.logs.redact import redact_text
from runner_pkg.logs.run_folder import RunFolder
from runner_pkg.logs.stored import encodable
from runner_pkg.timer import Timeline


@dataclass(frozen=True)
class RunContext:
    """`settings` are what we act on. `cfg` is a copy in mmengine's form, for hooks and records."""

    settings: Settings
    cfg: RunConfig
    seed: int
    folder: RunFolder
    logger: RunLogger
    hub: RunHub
    logbook: Logbook
    timeline: Timeline
    call_hook: Callable[..., None]
    arguments: dict[str, str]  # of the objects in the config, as they were given

    def describe(self, phase: str | None, device: str, *, resumes: bool = False) -> None:
        texts = self.cfg.pretty_text, self.cfg.redacted_text
        self.folder.describe(
            *texts,
            has_secrets=self.cfg.has_secrets,
            phase=phase,
            seed=self.seed,
            device=device,
            resumes=resumes,
            of_objects=self._of_objects,
            hparams=_plain(redacted_settings(self.cfg)['hparams'])
            if self.cfg.get('hparams')
            else {},
        )

    @cached_property
    def _of_objects(self) -> dict[str, str]:
        """As they were given, before a scheduler or a resume has changed a rate."""
        return settings_of_objects(self.settings)


def _plain(value: Any) -> Any:
    """An object stands by the name of its class, since its text could hold anything."""
    if isinstance(value, dict):
        return {encodable(str(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if getattr(value, 'shape', None) == ():
        value = value.item()
    if value is None or (isinstance(value, int | float) and abs(value) < 2**63):
        return value
    if isinstance(value, type) or inspect.isfunction(value):
        return f'{value.__module__}.{value.__qualname__}'
    is_text = isinstance(value, str | int | float | os.PathLike | Enum | torch.dtype | torch.device)
    return encodable(redact_text(str(value))) if is_text else f'<{type(value).__name__} object>'
