"""Whether a run that has ended goes on under the config of its resume, or is refused."""

from dataclasses import replace

from mmengine.hooks import Hook

from runner_pkg.compat.hooks import has_run_out_of_patience
from runner_pkg.config.diff import describe_changes, differences
from runner_pkg.errors import ConfigError
from runner_pkg.loops.train import Position
from runner_pkg.state.checkpointer import Checkpointer
from runner_pkg.state.parts.base import Saved

_DECIDE_THE_WEIGHTS = (
    *('model', 'loss', 'custom_step', 'custom_hooks', 'data_preprocessor', 'freeze', 'skip'),
    *('optim_wrapper', 'param_scheduler', 'auto_scale_lr', 'train_dataloader'),
)
_ONLY_FOR_SPEED = ('num_workers', 'persistent_workers', 'pin_memory', 'prefetch_factor', 'timeout')
_OTHERWISE = 'To train with this config, leave out resume or choose another work_dir.'


def going_on_from(position: Position, saved: Saved, checkpointer: Checkpointer) -> Position:
    """Once the state is restored. Raises if the weights would be taken for this config's result."""
    loops, state, arguments = checkpointer.loops, checkpointer.state, checkpointer.context.arguments
    key, done = ('max_epochs', position.epoch) if loops.by_epoch else ('max_iters', position.iter)
    if done + (loops.by_epoch and position.batch > 0) > loops.limit < saved.shared['limit']:
        raise ConfigError(
            f'resume: {saved.path.name} is further on than {key}={loops.limit}. Name an earlier '
            f'checkpoint, or raise {key}. {_OTHERWISE}'
        )
    of_objects = differences(saved.shared.get('objects', arguments), arguments)
    changes = [
        change
        for change in (*saved.changes, *of_objects)
        if change[0].partition('.')[0] in _DECIDE_THE_WEIGHTS
        and not change[0].endswith(_ONLY_FOR_SPEED)
        and (position.stopped or not _is_of_an_onlooker(change[0], state.hooks))
    ]
    names = describe_changes(changes) + state.schedule.changes
    only_of_hooks = all(name.startswith('custom_hooks') for name in names)
    would_stop_again = only_of_hooks and any(map(has_run_out_of_patience, state.hooks))
    if loops.limit > saved.shared['limit'] or (names and not would_stop_again):
        position = replace(position, stopped=False)
    if names and (done >= loops.limit or position.stopped):
        limit = key if done >= loops.limit else 'patience'
        raise ConfigError(
            f'resume: the run of {saved.path.name} has finished, with another config: {names[0]}. '
            f'To train on from there, raise {limit}. {_OTHERWISE}'
        )
    return position


def _is_of_an_onlooker(path: str, hooks: list[Hook]) -> bool:
    """Of a hook that is gone, or that declares that a replay of training can do without it."""
    key, number, *_ = (*path.split('.'), '')
    named = (hook for hook in hooks if getattr(hook, 'config_path', '') == f'{key}[{number}]')
    return key == 'custom_hooks' and all(getattr(hook, 'replayed', None) is False for hook in named)
