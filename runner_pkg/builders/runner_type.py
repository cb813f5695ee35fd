"""The Runner, or the subclass of it that a config's `runner_type` names."""

from typing import Any

from runner_pkg.config.signatures import find_class, located
from runner_pkg.config.text import RunConfig
from runner_pkg.registry import RUNNERS


def runner_class(cfg: RunConfig) -> Any:
    with located(cfg.filename or '', 'runner_type'):
        return find_class(RUNNERS, {'type': cfg.get('runner_type') or 'Runner'})
