"""mmengine's reading of config files."""

import dis
import importlib.util
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import mmengine.config.config as config_module
from mmengine.config import Config, ConfigDict, DictAction
from mmengine.config.utils import MODULE2PACKAGE
from mmengine.utils import check_file_exist

from runner_pkg.compat.patching import replaced


def content_of(cfg: Config) -> ConfigDict:
    """The config's own dict. `to_dict` would copy it, live models included."""
    return cfg._cfg_dict


def parse_option(text: str) -> Any:
    """A value of `--cfg-options`, as mmengine reads it."""
    return DictAction._parse_iterable(text)


def _package_folder(package: str) -> str | None:
    module = next((m for m, p in MODULE2PACKAGE.items() if p == package), package)
    spec = importlib.util.find_spec(module)
    return os.path.dirname(spec.origin) if spec and spec.origin else None


class _AnyCase:
    """Stands for `os.path`. mmengine refuses `a.YAML`, so it is told of an `a.yaml`."""

    def __init__(self) -> None:
        self._real: dict[str, str] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(os.path, name)

    def abspath(self, path: str) -> str:
        path = os.path.abspath(path)
        stem, suffix = os.path.splitext(path)
        told = stem + suffix.lower() if os.path.isfile(path) else path
        self._real[told] = path
        return told

    def real(self, path: str) -> str:
        return self._real.get(path, path)


def _reads(code: CodeType, name: str) -> bool:
    loads = (each for each in dis.get_instructions(code) if each.argval == name)
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return any(each.opname in ('LOAD_NAME', 'LOAD_GLOBAL') for each in loads) or any(
        _reads(each, name) for each in inner
    )


def _keeping_functions(code: CodeType, names: dict[str, Any] | None = None, *more: Any) -> Any:
    """Stands for `eval`. mmengine drops a top-level function, even if it is the value of a key."""
    names = {} if names is None else names
    result = eval(code, names, *more)
    for key in ('loss', 'custom_step'):
        # One that the file goes on to use is a helper of that name.
        if isinstance(names.get(key), FunctionType) and not _reads(code, key):
            names[key] = partial(names[key]) if key == 'loss' else {'type': names[key]}
    return result


def config_reading(
    opener: Callable[..., Any], parser: Callable[[str], Any]
) -> AbstractContextManager[None]:
    """Have `Config.fromfile` read each file, bases included, through our functions."""
    paths = _AnyCase()
    return replaced(
        config_module,
        osp=paths,
        check_file_exist=lambda path: check_file_exist(paths.real(path)),
        open=lambda path, *args, **kwargs: opener(paths.real(path), *args, **kwargs),
        load=parser,
        eval=_keeping_functions,
        # mmengine finds `package::` bases through pkg_resources, which setuptools has dropped.
        is_installed=lambda package: _package_folder(package) is not None,
        get_installed_path=_package_folder,
        # It would log the value of each environment variable that a config uses.
        print_log=lambda *args, **kwargs: None,
    )
