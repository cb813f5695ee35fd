"""Taking back a stage whose effects must not count, or that was cut short."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
from mmengine.hooks import EMAHook
from torch import nn

from runner_pkg.compat.hooks import is_library_hook
from runner_pkg.distributed import comm
from runner_pkg.distributed.fsdp import local_part
from runner_pkg.logs import logbook
from runner_pkg.loops.built import Loops
from runner_pkg.loops.dispatch import Dispatcher, uses
from runner_pkg.state.run_state import RunState

_OF_A_VALIDATION = ('before_val', 'before_val_epoch', 'before_val_iter', 'after_val_iter')


def _may_change_weights(state: RunState, stages: tuple[str, ...]) -> bool:
    """Whether users' code runs in those stages. Some layers merge an adapter in `eval()`."""
    own = (h for h in state.hooks if not (is_library_hook(h) or isinstance(h, EMAHook)))
    layers = state.train_module.layers()
    return any(uses(hook, stage) for hook in own for stage in stages) or any(
        type(layer).train is not nn.Module.train and hasattr(layer, 'weight') for layer in layers
    )


def has_hooks_on_validation(state: RunState) -> bool:
    return _may_change_weights(state, (*_OF_A_VALIDATION, 'after_val_epoch', 'after_val'))


def _has_room_for_weights(state: RunState, copies: int = 2) -> bool:
    weights = (w for w in state.train_module.parameters() if not nn.parameter.is_lazy(w))
    size_bytes = sum(local_part(weight).nbytes for weight in weights)
    return bool(
        copies * size_bytes * int(os.environ.get('LOCAL_WORLD_SIZE', comm.world_size()))
        < psutil.virtual_memory().available
    )


class StageUndo:
    """The state before some stages. Every rank must make one.

    `is_whole` is False if hooks may change the weights, and the host has no room for a copy.
    """

    def __init__(self, state: RunState, stages: tuple[str, ...] = _OF_A_VALIDATION) -> None:
        wants_weights = _may_change_weights(state, stages)
        has_weights = wants_weights and _has_room_for_weights(state)
        self.is_whole = not comm.any_rank([wants_weights and not has_weights])[0]
        self._snapshot = state.snapshot(with_parameters=has_weights)
        self._put_back_data = state.keeping_data()

    def undo(self) -> None:
        self._put_back_data()
        self._snapshot.restore()


@contextmanager
def setting_up_again(
    state: RunState, loops: Loops, stage: str = 'before_train_epoch'
) -> Iterator[None]:
    """Around a stage that is called again. Only what no checkpoint holds stays of it."""
    has_weights = _may_change_weights(state, (stage,)) and _has_room_for_weights(state)
    has_updates = has_weights and _has_room_for_weights(state, copies=5)
    snapshot = state.snapshot(with_parameters=has_weights, with_updates=has_updates)
    datasets = [(x.objects.content, x.objects.content.changes()) for x in loops.loaders().values()]
    with logbook.muted():
        yield
    for tracker, changes in datasets:
        tracker.restore(changes)
    snapshot.restore(keep_set_up=state.attributes.to_set_up)


def hook_layers_again(state: RunState, loops: Loops, dispatcher: Dispatcher) -> None:
    """After a resume, repeat the calls in which hooks had put functions on layers or weights.

    A step or a validation may come before those calls do. They get no batch, so they may fail.
    """
    for hook, stage in state.attributes.calls_to_repeat():
        arguments: dict[str, object] = {'batch_idx': 0} if stage.endswith('_iter') else {}
        with setting_up_again(state, loops, stage), dispatcher.using([hook]):
            with suppress(Exception):
                dispatcher.call(stage, arguments)
            state.attributes.keep_companions()
        state.attributes.load_deferred()
