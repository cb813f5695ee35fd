"""Choosing the checkpoint to go on from, and putting a runner back where it was."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine import fileio

from runner_pkg.config.diff import describe_changes
from runner_pkg.distributed import comm, launch, wrappers
from runner_pkg.distributed.wrappers import unwrap
from runner_pkg.errors import CheckpointError, ConfigError, suggest
from runner_pkg.state import reading, snapshot, store, weights
from runner_pkg.state.plain import revive
from runner_pkg.state.position import Position
from runner_pkg.state.reading import OURS
from runner_pkg.state.saving import Latest
from runner_pkg.state.store import Found, Store


@dataclass(frozen=True)
class Resumed:
    rng: dict[str, Any] | None
    finished: bool


def source_of(where: Store, resume: Any, load_from: Any, restarted: bool) -> bool | str:
    """False, True for the newest checkpoint in the work_dir, or a path.

    As in mmengine, `resume=True` with `load_from` resumes from that file. If the file holds
    weights alone, they are only the starting point of a run that has no checkpoint yet.
    """
    if restarted and any(comm.all_gather(bool(where.families()))):
        return True
    if resume is True and load_from and not store.is_remote(load_from):
        try:
            trained = 'optimizer' in where.open(Path(load_from), peek=True).content
        except CheckpointError:
            trained = False
        return str(load_from) if any(comm.all_gather(trained)) else True
    return resume is not False if resume in (False, True, 'auto') else str(resume)


def find(where: Store, resume: bool | str, warn: Any, *, peek: bool = False) -> Found | None:
    """The named file, or with True the newest. One machine reads it, and all ranks get it."""
    found, problem = None, None
    if launch.local_rank() == 0:
        try:
            found = _find_here(where, resume, warn, peek)
        except (CheckpointError, ConfigError) as error:
            problem = error
    reports = comm.all_gather((found.progress if found else None, problem))
    holders = [(progress, -rank) for rank, (progress, _) in enumerate(reports) if progress]
    if not holders:
        for _, problem in reports:
            if problem:
                raise problem
        return None
    if found and peek:
        found = Found(found.path, {'meta': found.content['meta']})
    return comm.broadcast(found, source=-max(holders)[1])


def _find_here(where: Store, resume: bool | str, warn: Any, peek: bool) -> Found | None:
    named = where.pointer() if resume is True else str(resume)
    if store.is_remote(named):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, 'checkpoint')
            path.write_bytes(fileio.get(named))
            return Found(Path(named), where.open(path).content)
    if resume is not True and not Path(named).exists():
        inside = where.folders[0] / named
        if not inside.exists():
            names = [path.name for family in where.families() for path in family]
            raise ConfigError(f'resume: there is no {named}.{suggest(Path(named).name, names)}')
        named = str(inside)
    if (
        resume is not True
        and Path(named).is_dir()
        and not Path(named, reading.SHARDED_INDEX).exists()
    ):
        raise ConfigError(
            f'resume: {named} is a folder. Name it with --work-dir, and give --resume alone.'
        )
    if resume is not True and Path(named).name == store.POINTER:
        named = str(store.follow(Path(named)))
    found = where.newest(warn, peek=peek) if resume is True else where.open(Path(named), peek=peek)
    if found and not peek and OURS in found.content:
        try:
            notes = reading.read_file(store.notes_path(found.path))
        except CheckpointError:  # without them, what they noted is simply done again
            return found
        if notes['id'] == found.content[OURS]['id']:
            found.content[OURS]['notes'] = notes
    return found


def restore(runner: Any, found: Found, *, tell_hooks: bool = True) -> Resumed:
    content, saver = found.content, runner.saver  # made now, while the schedulers are as built
    if 'shards' in content.get(OURS, ()):
        from runner_pkg.state import sharded  # torch.distributed.checkpoint is slow to import

        sharded.fill(found.path, content, wrappers.mesh_of(runner.model))
    content = revive(content)
    if tell_hooks:
        runner.call_hook('after_load_checkpoint', checkpoint=content)
    weights.load_exactly(unwrap(runner.model), content['state_dict'], found.path)
    reasons = _restore_optimizer(runner, content, found.path)
    ours = content.get(OURS, {})
    notes = ours.get('notes', {})
    state = {**ours, **notes}
    generators, finished = None, False
    if state.get('ranks'):
        shared, ranks = state['shared'], state['ranks']
        reasons += saver.snapshots.restore(shared, ranks)
        limit = runner.max_epochs if runner.by_epoch else runner.max_iters
        extended = limit > shared['limit']
        position = Position(**{**shared['position'], **({'stopped': False} if extended else {})})
        # A run that a hook stopped may go on under another config, such as a harder threshold.
        reopened = position.stopped and describe_changes(
            content['meta']['cfg'], runner.cfg.redacted_text
        )
        finished = notes.get('finished', False) and not extended and not reopened
        generators = ranks[comm.rank()]['rng'] if comm.rank() < len(ranks) else None
        if runner.store.holds(found.path):
            versions = saver.versions()
            kept = found.content[OURS].get('notes', {})
            kept = {key: value for key, value in kept.items() if key != 'finished'}
            saver.latest = Latest(str(found.path), ours['id'], position, versions, kept)
    else:
        position = Position(content['meta'].get('epoch', 0), content['meta']['iter'], batch=-1)
        snapshot.set_scheduler_states(runner, content.get('param_schedulers', []))
        info = content.get('message_hub', {}).get('runtime_info', {})
        runner.message_hub.restore({}, {k: v for k, v in info.items() if k != 'cfg'})
        reasons.append('the file holds no random state')
    if hasattr(runner.train_loop, 'move_to'):
        runner.train_loop.move_to(position)
    else:
        runner.train_loop._epoch, runner.train_loop._iter = position.epoch, position.iter
        reasons.append(f'{type(runner.train_loop).__name__} does not keep its place in the data')
    if tell_hooks and not finished:
        _announce(runner, found.path, content['meta'], position, reasons)
    return Resumed(generators, finished)


def _restore_optimizer(runner: Any, content: dict[str, Any], path: Path) -> list[str]:
    if 'optimizer' not in content:
        return ['the file holds no optimizer state']
    was = content.get(OURS, {}).get('shared', {}).get('optimizer_kinds')
    try:
        if was and was != snapshot.optimizer_kinds(runner):
            raise ValueError(f'it is {" and ".join(was)}')
        runner.optim_wrapper.load_state_dict(content['optimizer'])
    except (ValueError, KeyError, AssertionError) as error:
        raise CheckpointError(
            f"The optimizer in {path} does not fit this config's: {error}. "
            'To take the weights alone, use load_from.'
        ) from None
    wrappers.shard_optimizer_state(runner.optim_wrapper)
    return []


def _announce(
    runner: Any, path: Path, meta: dict[str, Any], position: Position, reasons: list[str]
) -> None:
    epoch = f' (epochs done: {position.epoch})' if runner.by_epoch else ''
    runner.logger.info(f'Resuming from {path} at step {position.iter}{epoch}.')
    if reasons:
        runner.logger.warning(f'This resume is not bit-exact: {"; ".join(reasons)}.')
    changes = describe_changes(meta.get('cfg', ''), runner.cfg.redacted_text)
    if changes:
        runner.logger.info('The config has changed since then:\n  ' + '\n  '.join(changes))
    if any(change.startswith('optim_wrapper.optimizer.') for change in changes):
        runner.logger.warning("The optimizer's settings come from the checkpoint, not the config.")
