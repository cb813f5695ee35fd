"""Deciding how a run starts: afresh, from weights, or from a checkpoint."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from runner_pkg.distributed import comm, launch
from runner_pkg.errors import CheckpointError
from runner_pkg.state import replaced
from runner_pkg.state.catalog import Catalog, Found
from runner_pkg.state.context import RunContext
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
    """What the config asks for. `restarted` says that a launcher has started this job before."""

    resume: bool | str  # False; True or 'auto' for the newest checkpoint; or a checkpoint's name
    load_from: str | None
    restarted: bool = False

    @property
    def resumes(self) -> bool:
        return bool(self.resume or self.restarted)

    @classmethod
    def of(cls, resume: object, load_from: object, *, restarted: bool) -> 'StartRequest':
        """Either may be None or a Path."""
        resume = bool(resume) if isinstance(resume, bool) or not resume else str(resume)
        return cls(resume, str(load_from) if load_from else None, restarted)

    def decide(
        self, catalog: Catalog, warn: Callable[[str], None], *, peek: bool = False
    ) -> StartPlan:
        """Every rank must call this. With `peek`, only the checkpoint's `meta` is read."""
        if self.restarted and any(comm.all_gather(bool(catalog.families()))):
            name = None
        elif self.resume is True:
            name = self._trained_load_from(catalog)
            name = None if name and self._has_gone_beyond(catalog, name) else name
        elif self.resume:
            name = None if self.resume == 'auto' else self.resume
        else:
            return StartPlan(weights=self.load_from)
        found = locate(catalog, name, warn, peek=peek)
        return StartPlan(found, None if found else self.load_from, sought_newest=name is None)

    def saved_seed(self, catalog: Catalog) -> int | None:
        """A resumed run takes the checkpoint's seed, so that it builds the same data splits."""
        found = self.decide(catalog, lambda message: None, peek=True).checkpoint
        seed = found.content['meta'].get('seed') if found else None
        return seed if isinstance(seed, int) else None

    def _has_gone_beyond(self, catalog: Catalog, name: str) -> bool:
        """Whether the run has a checkpoint of its own that is as far on as that one."""
        own, other = (locate(catalog, n, lambda message: None, peek=True) for n in (None, name))
        return bool(own and other and own.progress >= other.progress)

    def _trained_load_from(self, catalog: Catalog) -> str | None:
        """As in mmengine, `resume=True` resumes from `load_from`, unless that has weights alone."""
        if not self.load_from or is_remote(self.load_from):
            return None
        try:
            trained = 'optimizer' in catalog.open(Path(self.load_from), peek=True).content
        except CheckpointError:
            trained = False
        return self.load_from if any(comm.all_gather(trained)) else None


def set_old_files_aside(
    context: RunContext, catalog: Catalog, plan: StartPlan, is_exact: bool
) -> None:
    """Those that this run would overwrite, or that a resume would take for its own.

    Every rank must call this, once it has carried out `plan`.
    """
    comm.all_gather(None)  # until all have read what they restore
    # Rank 0 goes first, so that on a shared disk the other machines find nothing left.
    for my_turn in (comm.rank() == 0, comm.rank() > 0 and launch.local_rank() == 0):
        if my_turn:
            with suppress(FileNotFoundError):  # another machine has just done the same
                _tidy_this_machine(context, catalog, plan, is_exact)
        comm.all_gather(None)


def _tidy_this_machine(
    context: RunContext, catalog: Catalog, plan: StartPlan, is_exact: bool
) -> None:
    found, moved, after = plan.checkpoint, [], None
    # A best model may be newer than the newest checkpoint. Only an exact resume makes it again.
    if not (found and plan.sought_newest and is_exact):
        after = found.progress if found and (plan.sought_newest or catalog.holds(found)) else None
        own = catalog if comm.rank() == 0 else replace(catalog, remotes=())
        moved = own.set_aside(f'before_{context.folder.timestamp}', after=after)
    catalog.clear_temporary()
    if not found:
        replaced.remove(catalog.folders)
    if moved:
        context.logger.warning(
            f'{"Later" if after else "Older"} checkpoints were set aside in '
            f'{moved[0].parent}. To go on from one of them, use --resume with its path.'
        )
