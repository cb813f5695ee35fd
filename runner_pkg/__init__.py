"""A config-driven PyTorch training runner.

Names load on first use, so that the commands which only read saved files never import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner_pkg.config.load import load_config
    from runner_pkg.errors import ConfigError
    from runner_pkg.profiling.scripts.session import diagnose
    from runner_pkg.runner import Runner

__version__ = '0.2.0'
__all__ = ['ConfigError', 'Runner', 'diagnose', 'load_config']

_HOMES = {
    'ConfigError': 'errors',
    'Runner': 'runner',
    'diagnose': 'profiling.scripts.session',
    'load_config': 'config.load',
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    return getattr(import_module(f'{__name__}.{_HOMES[name]}'), name)
