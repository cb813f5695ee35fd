"""Deciding how a run starts: afresh, from weights, or from a checkpoint."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner_pkg.distributed import comm
from runner_pkg.errors import CheckpointError
from runner_pkg.state.catalog import Catalog, Found
from runner_pkg.state.locating import locate
from runner_pkg.state.store import is_remote


@dataclass(frozen=True)
class StartPlan:
    """With neither a `checkpoint` nor `weights`, the run starts afresh."""

    checkpoint: Found | None = None
    weights: str | None = None
    # Whether the newest checkpoint was looked for, be there one or not.
    sought_newest: bool = False


@dataclass(frozen=True)
class StartRequest:
    """What the config asks for. `restarted` says that torchrun has started this job before."""

    resume: bool = False
    resume_from: str | None = None
    load_from: str | None = None
    restarted: bool = False
    may_resume_load_from: bool = False  # `resume=True`, as against 'auto'

    @classmethod
    def of(cls, settings: Mapping[str, Any], *, restarted: bool) -> 'StartRequest':
        resume, load_from = settings.get('resume') or False, settings.get('load_from')
        return cls(
            resume=bool(resume),
            resume_from=None if resume in (False, True, 'auto') else str(resume),
            load_from=os.fspath(load_from) if load_from else None,
            restarted=restarted,
            may_resume_load_from=resume is True,
        )

    def decide(
        self, catalog: Catalog, warn: Callable[[str], None], *, peek: bool = False
    ) -> StartPlan:
        """Every rank must call this. With `peek`, only the checkpoint's `meta` is read."""
        if self.restarted and any(comm.all_gather(bool(catalog.families()))):
            name = None
        elif self.resume:
            name = self.resume_from or self._trained_load_from(catalog)
        else:
            return StartPlan(weights=self.load_from)
        found = locate(catalog, name, warn, peek=peek)
        return StartPlan(found, None if found else self.load_from, sought_newest=name is None)

    def saved_seed(self, catalog: Catalog) -> int | None:
        """A resumed run takes the checkpoint's seed, so that it builds the same data splits."""
        found = self.decide(catalog, lambda message: None, peek=True).checkpoint
        seed = found.content['meta'].get('seed') if found else None
        return seed if isinstance(seed, int) else None

    def _trained_load_from(self, catalog: Catalog) -> str | None:
        """As in mmengine, `resume=True` resumes from `load_from`, unless that has weights alone."""
        if not (self.may_resume_load_from and self.load_from) or is_remote(self.load_from):
            return None
        try:
            trained = 'optimizer' in catalog.open(Path(self.load_from), peek=True).content
        except CheckpointError:
            trained = False
        return self.load_from if any(comm.all_gather(trained)) else None
