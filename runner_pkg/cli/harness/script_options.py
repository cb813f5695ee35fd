"""Trying a config's settings on a script, as if the lines that hold them had been changed."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from traceback import walk_stack
from typing import Any

import torch
from torch import optim
from torch.utils.data import DataLoader

from runner_pkg.cli.harness.observer import Observer
from runner_pkg.cli.harness.plan import Plan
from runner_pkg.compat.arguments import editing_arguments, editing_threads
from runner_pkg.profiling.stacks import is_own

_FUSABLE = (optim.AdamW, optim.Adam, optim.SGD, optim.Adagrad)
_WITHOUT_WORKERS = {'persistent_workers': False, 'prefetch_factor': None, 'timeout': 0}


def _own_line() -> str:
    for frame, line in walk_stack(sys._getframe()):
        if is_own(frame.f_code.co_filename, str(frame.f_globals.get('__name__'))):
            return f'{frame.f_code.co_filename}:{line}'
    return ''


@contextmanager
def applying(plan: Plan, observer: Observer) -> Iterator[None]:
    """Apply the plan's options at its places, and note those places in this run."""
    options, places = plan.options, observer.observed.places
    made_at: dict[int | None, str] = {}  # by id
    of_loader = {k.split('.')[1]: v for k, v in options.items() if k.startswith('train_dataloader')}
    threads = options.get('env_cfg.num_threads')

    def edit_loader(arguments: dict[str, Any]) -> None:
        made_at[id(arguments['self'])] = _own_line()
        if _own_line() == plan.places.get('train_dataloader'):
            arguments.update(of_loader)
            if not arguments.get('num_workers'):
                arguments.update(_WITHOUT_WORKERS)

    def edit_optimizer(arguments: dict[str, Any]) -> None:
        made_at[id(arguments['self'])] = _own_line()
        is_wanted = options.get('optim_wrapper.optimizer.fused')
        if is_wanted and _own_line() == plan.places.get('optim_wrapper'):
            arguments.update(fused=True, foreach=None)

    def edit_threads(count: int) -> int:
        places['env_cfg'] = _own_line()
        return threads or count

    if threads:
        torch.set_num_threads(threads)
    with ExitStack() as stack:
        stack.enter_context(editing_arguments(DataLoader, edit_loader))
        for kind in _FUSABLE:
            stack.enter_context(editing_arguments(kind, edit_optimizer))
        stack.enter_context(editing_threads(edit_threads))
        try:
            yield
        finally:
            parts = {'train_dataloader': observer.loader_id, 'optim_wrapper': observer.optimizer_id}
            places.update({key: made_at[part] for key, part in parts.items() if part in made_at})
