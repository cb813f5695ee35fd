"""Hooks, one to a file. Importing this package registers them all."""

import pkgutil
from importlib import import_module

from runner_pkg.hooks.base import Hook as Hook

for _module in pkgutil.iter_modules(__path__):
    if _module.name.endswith('_hook'):
        try:
            _loaded = import_module(f'{__name__}.{_module.name}')
        except Exception as _error:
            print('cannot import', _module.name, repr(_error))
            continue
        globals().update({k: v for k, v in vars(_loaded).items() if k.endswith('Hook')})
