"""The settings of one Runner, which know the file that they came from."""

import inspect
import logging
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, is_dataclass
from functools import partial
from typing import Any

from runner_pkg.config.hydra import as_containers, in_our_terms, is_omegaconf
from runner_pkg.config.keys import KEYS
from runner_pkg.config.sections import (
    AutoScaleConfig,
    EnvConfig,
    FsdpConfig,
    LoadKeys,
    RandomnessConfig,
    read_section,
)
from runner_pkg.config.signatures import located, mistake
from runner_pkg.config.text import copy_tree, usage_of
from runner_pkg.errors import ConfigError, nearest, suggest
from runner_pkg.registry import is_our_config


class Settings(dict[str, Any]):
    """A config's top-level keys, with the Runner's keyword arguments laid over them."""

    def __init__(self, cfg: Mapping[str, Any] | None, arguments: Mapping[str, Any]) -> None:
        super().__init__(copy_tree({} if cfg is None else cfg))
        self.source = str(getattr(cfg, 'filename', None) or '')
        self.usage = usage_of(cfg)
        # A script that composes its config may read any top-level name itself.
        self.is_of_a_script = is_omegaconf(cfg)
        for key, value in arguments.items():
            if key not in KEYS:
                raise mistake('', '', f"Runner has no argument '{key}'.{suggest(key, KEYS)}")
            if value is not None:
                self[key] = _plain(value, key)
        self.update({key: in_our_terms(value, key) for key, value in self.items() if key in KEYS})
        for key in ('custom_step', 'eval_step'):
            function = self.get(key)
            if isinstance(function, partial) and not function.args:
                self[key] = {'type': function.func, **function.keywords}
            elif inspect.isroutine(function):
                self[key] = {'type': function}
        hparams: Any = self.get('hparams')
        if isinstance(hparams, Namespace):
            self['hparams'] = copy_tree(vars(hparams))
        elif is_dataclass(hparams) and not isinstance(hparams, type):
            self['hparams'] = asdict(hparams)
        self.warn: Callable[[str], None] = logging.getLogger(__name__).warning
        if self.get('model') is None:
            raise mistake(self.source, '', f"'model' is missing.{self._near_miss('model')}")

    @property
    def env(self) -> EnvConfig:
        return read_section(EnvConfig, self.get('env_cfg'))

    @property
    def randomness(self) -> RandomnessConfig:
        return read_section(RandomnessConfig, self.get('randomness'))

    @property
    def auto_scale_lr(self) -> AutoScaleConfig:
        return read_section(AutoScaleConfig, self.get('auto_scale_lr'), 'auto_scale_lr')

    @property
    def fsdp(self) -> FsdpConfig | None:
        return read_section(FsdpConfig, self['fsdp']) if self.get('fsdp') else None

    @property
    def load_keys(self) -> LoadKeys:
        return read_section(LoadKeys, self.get('load_keys'))

    def idle(self, path: str, problem: str, *, else_warn: bool = True) -> None:
        """Refuse a setting that is known to do nothing, except in OpenMMLab's configs."""
        if is_our_config(self):
            raise mistake(self.source, path, problem)
        if else_warn:
            self.warn(str(mistake(self.source, path, problem)))

    def require(self, needed_by: str, *keys: str) -> None:
        for key in keys:
            if self.get(key) is None:
                raise self.missing(key, needed_by)

    def at(self, key: str) -> AbstractContextManager[None]:
        """Around the building of `key`, so that an error says which file and which key."""
        return located(self.source, key, self.get(key))

    def missing(self, key: str, needed_by: str) -> ConfigError:
        message = f"{needed_by} needs '{key}', which is missing.{self._near_miss(key)}"
        return mistake(self.source, '', message)

    def _near_miss(self, key: str) -> str:
        found = nearest(key, self.keys() - KEYS.keys(), cutoff=0.7)
        return f" Is '{found}' meant to be it?" if found else ''


def _plain(value: Any, key: str) -> Any:
    """An argument may hold a DictConfig at any depth. A list of samples is left as it is."""
    if type(value) is dict:
        return {name: _plain(item, name) for name, item in value.items()}
    if type(value) in (list, tuple) and key != 'dataset' and not str(key).endswith('_dataloader'):
        return type(value)(_plain(item, '') for item in value)
    return as_containers(value) if is_omegaconf(value) else value
