"""What one checkpoint hook writes and keeps, in a form that the core can act on."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmengine.hooks import CheckpointHook as StockCheckpointHook
from mmengine.hooks import Hook
from mmengine.logging import MessageHub

from runner_pkg.compat.hooks import has_resolved_out_dir
from runner_pkg.errors import ConfigError
from runner_pkg.state.catalog import TEMPLATES, Catalog
from runner_pkg.state.remote import Remote
from runner_pkg.state.saving import SaveRequest
from runner_pkg.state.store import is_remote


@dataclass(frozen=True)
class CheckpointPolicy:
    """`template` has `{}` for a file's number. A `keep` below 1 keeps every file.

    `suffix` tells its keys in the hub from another hook's. It is None if there is no other.
    """

    folder: str
    template: str = 'iter_{}.pth'
    keep: int = -1
    save_last: bool = True
    background: bool = True
    backend_args: dict[str, Any] | None = None
    suffix: str | None = None

    def path(self, entry: int | str) -> str:
        """`entry` is a number for the template, or a whole name."""
        name = self.template.format(entry) if isinstance(entry, int) else entry
        return os.path.join(self.folder, name)

    def key(self, name: str) -> str:
        return name + (self.suffix or '')

    def _entries(self, hub: MessageHub) -> list[int | str]:
        return list(hub.get_info(self.key('keep_ckpt_ids'), []))

    def kept(self, hub: MessageHub) -> set[str]:
        """The files that it still wants, which no other hook may remove."""
        return set(map(self.path, self._entries(hub)))

    def request(self, entry: int | str, hub: MessageHub) -> SaveRequest:
        """A save of the whole state, which also removes the files that it puts beyond `keep`.

        The list of files is in the hub under mmengine's keys, so either runner's files carry it.
        """
        path, remove = self.path(entry), []
        if self.keep > 0 or self.suffix is not None:
            entries = [each for each in self._entries(hub) if self.path(each) != path]
            entries.append(entry)
            cut = -self.keep if self.keep > 0 else 0
            dropped, kept = entries[:cut], entries[cut:]
            # Those of the last save again, in case a kill came between its write and its pruning.
            earlier = hub.get_info(self.key('pruned_ckpt_ids'), [])
            remove = [self.path(each) for each in (*earlier, *dropped) if each not in kept]
            hub.update_info(self.key('keep_ckpt_ids'), kept)
            hub.update_info(self.key('pruned_ckpt_ids'), dropped)
        hub.update_info('last_ckpt', path)
        return SaveRequest(
            path, background=self.background, remove=remove, backend_args=self.backend_args
        )


def checkpoint_folder(out_dir: str | Path | None, work_dir: str | Path) -> str:
    """As in mmengine, a run has a folder of its work_dir's name under `out_dir`."""
    if not out_dir or os.path.abspath(out_dir) == os.path.abspath(work_dir):
        return os.path.abspath(work_dir)
    name = os.path.basename(work_dir)
    if not is_remote(out_dir):
        return os.path.abspath(os.path.join(out_dir, name))
    if sign := re.search(r'[][?#*]|::', name):
        raise ConfigError(
            f"out_dir: the folder in it is named after work_dir, and '{sign[0]}' in '{name}' has "
            'a meaning of its own in a URL. Rename work_dir.'
        )
    return os.path.join(out_dir, name)


def writes_checkpoints(kind: object) -> bool:
    """Whether hooks of this class have a policy."""
    is_stock = isinstance(kind, type) and issubclass(kind, StockCheckpointHook)
    return is_stock or hasattr(kind, 'checkpoint_policy')


def policies_of(hooks: Collection[Hook], work_dir: Path) -> list[CheckpointPolicy]:
    return [policy_among(hooks, hook, work_dir) for hook in hooks if writes_checkpoints(type(hook))]


def policy_among(hooks: Collection[Hook], hook: Hook, work_dir: str | Path) -> CheckpointPolicy:
    """mmengine's own hook has the plain keys; without one, the first of ours does."""
    savers = [each for each in hooks if writes_checkpoints(type(each))]
    savers.sort(
        key=lambda each: (
            hasattr(each, 'checkpoint_policy'),
            getattr(each, 'config_path', '') != 'default_hooks.checkpoint',
        )
    )
    policy = _policy_of(hook, Path(work_dir))
    if len(savers) < 2 or hook not in savers:
        return policy
    number = savers.index(hook)
    return replace(policy, suffix=f'#{number + 1}' if number else '')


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
    remotes = [
        Remote(each.folder, each.backend_args) for each in policies if is_remote(each.folder)
    ]
    return Catalog(
        list(dict.fromkeys([work_dir, *folders])),
        [*TEMPLATES, *templates],
        trust,
        list(dict.fromkeys(remotes)),
    )
