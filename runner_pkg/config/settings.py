"""The settings of one Runner, which know the file that they came from."""

import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from runner_pkg.config.keys import KEYS
from runner_pkg.config.signatures import located, mistake
from runner_pkg.config.text import copy_tree, usage_of
from runner_pkg.errors import ConfigError, nearest, suggest


class Settings(dict[str, Any]):
    """A config's top-level keys, with the Runner's keyword arguments laid over them."""

    def __init__(self, cfg: Mapping[str, Any] | None, arguments: Mapping[str, Any]) -> None:
        super().__init__(copy_tree({} if cfg is None else cfg))
        self.source = str(getattr(cfg, 'filename', None) or '')
        self.usage = usage_of(cfg)
        for key, value in arguments.items():
            if key not in KEYS:
                raise mistake('', '', f"Runner has no argument '{key}'.{suggest(key, KEYS)}")
            if value is not None:
                self[key] = value
        if inspect.isfunction(self.get('custom_step')):
            self['custom_step'] = {'type': self['custom_step']}
        if self.get('model') is None:
            raise mistake(self.source, '', f"'model' is missing.{self._near_miss('model')}")

    def at(self, key: str) -> AbstractContextManager[None]:
        """Around the building of `key`, so that an error says which file and which key."""
        return located(self.source, key, self.get(key))

    def missing(self, key: str, needed_by: str) -> ConfigError:
        message = f"{needed_by} needs '{key}', which is missing.{self._near_miss(key)}"
        return mistake(self.source, '', message)

    def _near_miss(self, key: str) -> str:
        found = nearest(key, self.keys() - KEYS.keys(), cutoff=0.7)
        return f" Is '{found}' meant to be it?" if found else ''
