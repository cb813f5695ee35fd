"""What one checkpoint hook writes and keeps, in a form that the core can act on."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.hooks import CheckpointHook as StockCheckpointHook
from mmengine.hooks import Hook
from mmengine.logging import MessageHub

from runner_pkg.compat.hooks import has_resolved_out_dir
from runner_pkg.state.catalog import TEMPLATES, Catalog
from runner_pkg.state.saving import SaveRequest
from runner_pkg.state.store import is_remote


@dataclass(frozen=True)
class CheckpointPolicy:
    """`template` has `{}` for a file's number. A `keep` below 1 keeps every file."""

    folder: str
    template: str = 'iter_{}.pth'
    keep: int = -1
    save_last: bool = True
    background: bool = True
    backend_args: dict[str, Any] | None = None

    def path(self, entry: int | str) -> str:
        """`entry` is a number for the template, or a whole name."""
        name = self.template.format(entry) if isinstance(entry, int) else entry
        return os.path.join(self.folder, name)

    def request(self, entry: int | str, hub: MessageHub) -> SaveRequest:
        """A save of the whole state, which also removes the files that it puts beyond `keep`.

        The list of files is in the hub under mmengine's keys, so either runner's files carry it.
        """
        path, remove = self.path(entry), []
        if self.keep > 0:
            entries = [
                each for each in hub.get_info('keep_ckpt_ids', []) if self.path(each) != path
            ]
            entries.append(entry)
            dropped, kept = entries[: -self.keep], entries[-self.keep :]
            # Those of the last save again, in case a kill came between its write and its pruning.
            earlier = hub.get_info('pruned_ckpt_ids', [])
            remove = [self.path(each) for each in (*earlier, *dropped) if each not in kept]
            hub.update_info('keep_ckpt_ids', kept)
            hub.update_info('pruned_ckpt_ids', dropped)
        hub.update_info('last_ckpt', path)
        return SaveRequest(
            path, background=self.background, remove=remove, backend_args=self.backend_args
        )


def checkpoint_folder(out_dir: str | Path | None, work_dir: str | Path) -> str:
    """As in mmengine, a run has a folder of its work_dir's name under `out_dir`."""
    if not out_dir or os.path.abspath(out_dir) == os.path.abspath(work_dir):
        return os.path.abspath(work_dir)
    folder = os.path.join(out_dir, os.path.basename(work_dir))
    return folder if is_remote(folder) else os.path.abspath(folder)


def writes_checkpoints(kind: object) -> bool:
    """Whether hooks of this class have a policy."""
    is_stock = isinstance(kind, type) and issubclass(kind, StockCheckpointHook)
    return is_stock or hasattr(kind, 'checkpoint_policy')


def policies_of(hooks: Iterable[Hook], work_dir: Path) -> list[CheckpointPolicy]:
    return [_policy_of(hook, work_dir) for hook in hooks if writes_checkpoints(type(hook))]


def _policy_of(hook: Hook, work_dir: Path) -> CheckpointPolicy:
    if hasattr(hook, 'checkpoint_policy'):
        policy: CheckpointPolicy = hook.checkpoint_policy(str(work_dir))
        return policy
    resolved = has_resolved_out_dir(hook)
    return CheckpointPolicy(
        str(hook.out_dir) if resolved else checkpoint_folder(hook.out_dir, work_dir),
        hook.filename_tmpl,
        save_last=hook.save_last,
        background=False,
        backend_args=hook.backend_args,
    )


def catalog_of(policies: list[CheckpointPolicy], work_dir: Path, *, trust: bool) -> Catalog:
    folders = [Path(policy.folder) for policy in policies if not is_remote(policy.folder)]
    templates = [policy.template for policy in policies if '{' in policy.template]
    return Catalog(list(dict.fromkeys([work_dir, *folders])), [*TEMPLATES, *templates], trust)
