"""What a checkpoint holds, taken from a runner and put back into one."""

import copy
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch

from runner_pkg import compat
from runner_pkg.compat import wrappers_of
from runner_pkg.devices import rng
from runner_pkg.distributed import comm, wrappers
from runner_pkg.distributed.wrappers import unwrap
from runner_pkg.state.plain import Flattener
from runner_pkg.state.position import Position
from runner_pkg.state.reading import Inert


def named_hooks(runner: Any) -> Iterator[tuple[str, Any]]:
    """Keys go by class, so adding or removing another hook does not shift them."""
    seen: Counter[str] = Counter()
    for hook in runner.hooks:
        name = type(hook).__name__
        yield f'{name}#{seen[name]}', hook
        seen[name] += 1


def hook_states(runner: Any) -> dict[str, Any]:
    states = {key: compat.hook_state(hook) for key, hook in named_hooks(runner)}
    return {key: state for key, state in states.items() if state is not None}


def set_hook_states(runner: Any, states: dict[str, Any]) -> None:
    for key, hook in named_hooks(runner):
        if key in states:
            compat.set_hook_state(hook, states[key])


def schedulers(runner: Any) -> list[Any]:
    found = runner.param_schedulers or []
    return [s for each in found.values() for s in each] if isinstance(found, dict) else found


def scheduler_states(runner: Any) -> Any:
    """In mmengine's layout. Functions are left out: the config makes them again."""

    def states(group: list[Any]) -> list[dict[str, Any]]:
        return [{k: v for k, v in each.state_dict().items() if not callable(v)} for each in group]

    found = runner.param_schedulers
    return {k: states(v) for k, v in found.items()} if isinstance(found, dict) else states(found)


def set_scheduler_states(runner: Any, saved: Any) -> None:
    """For a checkpoint of mmengine's, where nothing says which values came from the config."""
    flat = [s for each in saved.values() for s in each] if isinstance(saved, dict) else saved
    for scheduler, state in zip(schedulers(runner), flat, strict=False):
        skipped = [k for k, v in state.items() if isinstance(v, Inert) or k == 'end']
        scheduler.load_state_dict({k: v for k, v in state.items() if k not in skipped})


def kinds(objects: list[Any]) -> list[str]:
    return [type(each).__name__ for each in objects]


def optimizer_kinds(runner: Any) -> list[str]:
    return kinds([each.optimizer for each in wrappers_of(runner.optim_wrapper)])


def _groups(runner: Any) -> list[dict[str, Any]]:
    return [group for each in wrappers_of(runner.optim_wrapper) for group in each.param_groups]


def _group_settings(runner: Any) -> list[dict[str, Any]]:
    groups = [] if runner.optim_wrapper is None else _groups(runner)
    return [{k: v for k, v in group.items() if k != 'params'} for group in groups]


def _set_group_settings(runner: Any, settings: list[dict[str, Any]]) -> None:
    for group, values in zip(_groups(runner), settings, strict=False):
        group.update(values)


@contextmanager
def replayed(runner: Any) -> Iterator[None]:
    """Around a stage that ran before the checkpoint and runs again only for what it sets up."""
    states, settings = copy.deepcopy((hook_states(runner), _group_settings(runner)))
    with rng.preserved(runner.device):
        yield
    set_hook_states(runner, states)
    _set_group_settings(runner, settings)


class Snapshots:
    """The small state beside the weights and the optimizer. Make it before any step is taken."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._groups_as_built = copy.deepcopy(_group_settings(runner))
        self._as_built = [Flattener()(each.state_dict()) for each in schedulers(runner)]

    def shared(self, position: Position) -> dict[str, Any]:
        runner = self._runner
        return {
            'position': asdict(position),
            'limit': runner.max_epochs if runner.by_epoch else runner.max_iters,
            'world_size': comm.world_size(),
            'folders': [*runner.earlier_folders, runner.timestamp],
            'groups': _group_settings(runner),
            # Only what has moved, so that a config with a later end stretches the schedule.
            'schedulers': [
                {k: v for k, v in each.state_dict().items() if _moved(v, built.get(k))}
                for each, built in zip(schedulers(runner), self._as_built, strict=False)
            ],
            'scheduler_ends': [getattr(each, 'end', None) for each in schedulers(runner)],
            'scheduler_kinds': kinds(schedulers(runner)),
            'optimizer_kinds': optimizer_kinds(runner),
            'scalars': runner.message_hub.saved_scalars(),
            'info': runner.message_hub.saved_info(),
            'bucket_order': wrappers.bucket_order(runner.model),
        }

    def of_rank(self, *, buffers: bool) -> dict[str, Any]:
        runner = self._runner
        model = unwrap(runner.model)
        state = {
            'rng': rng.capture(runner.device),
            'hooks': hook_states(runner),
            'streams': {name: stream.state_dict() for name, stream in runner.streams().items()},
        }
        if any(compat.accumulation(each) > 1 for each in wrappers_of(runner.optim_wrapper)):
            with wrappers.local_parameters(model) as parameters:
                state['gradients'] = {k: p.grad for k, p in parameters if p.grad is not None}
        if buffers:
            saved = model.state_dict().keys()
            state['buffers'] = {k: buffer for k, buffer in model.named_buffers() if k in saved}
        return state

    def _restore_schedule(self, shared: dict[str, Any]) -> list[str]:
        runner, current = self._runner, schedulers(self._runner)
        if shared['scheduler_kinds'] == kinds(current):
            _set_group_settings(runner, shared['groups'])
            saved = zip(current, shared['schedulers'], shared['scheduler_ends'], strict=True)
            for scheduler, state, end in saved:
                scheduler.load_state_dict({**scheduler.state_dict(), **state})
                compat.extend_schedule(scheduler, end)
            return []
        _set_group_settings(runner, self._groups_as_built)
        steps, epochs = shared['position']['iter'], shared['position']['epoch']
        length = (steps - shared['position']['batch']) // epochs if epochs else steps + 1
        with warnings.catch_warnings():  # that the optimizer takes no step in between
            warnings.simplefilter('ignore')
            for step in range(1, steps + 1):
                ends_epoch = step % length == 0 and step // length <= epochs
                for scheduler in current:
                    if ends_epoch or not scheduler.by_epoch:
                        scheduler.step()
        return ['the schedulers are of other kinds, and were run forward from the start']

    def restore(self, shared: dict[str, Any], ranks: list[dict[str, Any]]) -> list[str]:
        """All but the generators. Returns the reasons, if any, why the run will differ."""
        runner, reasons = self._runner, []
        model = unwrap(runner.model)
        mine = ranks[comm.rank() % len(ranks)]
        same_ranks = len(ranks) == shared['world_size'] == comm.world_size()
        if shared['world_size'] != comm.world_size():
            reasons.append(f'the world size was {shared["world_size"]} and is {comm.world_size()}')
        elif not same_ranks:
            reasons.append("a hook saved it directly, so it has only rank 0's random state")
        runner.earlier_folders = shared['folders']
        reasons += self._restore_schedule(shared)
        runner.message_hub.restore(shared['scalars'], shared['info'])
        wrappers.restore_bucket_order(runner.model, shared['bucket_order'])
        for name, stream in runner.streams().items():
            if name in mine['streams']:
                found = stream.load_state_dict(mine['streams'][name])
                reasons += found if name == 'train' else []
        set_hook_states(runner, mine['hooks'])
        with torch.no_grad():
            for name, buffer in model.named_buffers():
                if name in mine.get('buffers', ()):
                    buffer.copy_(mine['buffers'][name])
        pending = [mine] if same_ranks else ranks
        if mine.get('gradients'):
            with wrappers.local_parameters(model) as parameters:
                for name, parameter in parameters:
                    parts = [r['gradients'][name] for r in pending if name in r['gradients']]
                    if parts:
                        mean = (
                            parts[0] if len(parts) == 1 else sum(parts[1:], parts[0]) / len(pending)
                        )
                        parameter.grad = _laid_out_like(parameter, mean)
        return reasons


def _laid_out_like(parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    if gradient.is_sparse:
        return gradient.to(parameter.device)
    return torch.empty_like(parameter).copy_(gradient)


def _moved(value: Any, built: Any) -> bool:
    if callable(value):
        return False
    try:
        return bool(value != built)
    except (RuntimeError, ValueError):  # tensors and arrays do not compare to one truth
        return True
