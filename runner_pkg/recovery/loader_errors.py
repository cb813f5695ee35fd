"""A batch that could not be loaded, and a loader worker that died."""

import faulthandler
import multiprocessing
import os
import re
import signal
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from torch.utils.data import DataLoader

from runner_pkg.compat.loaders import stop_workers
from runner_pkg.data.loader import ResumableLoader
from runner_pkg.data.samples import file_of, numbers_of, sample_text
from runner_pkg.logs.failure import Failure, samples_text
from runner_pkg.profiling.places import Place
from runner_pkg.profiling.stacks import is_own
from runner_pkg.recovery.load_faults import LoadFault
from runner_pkg.unix import peak_memory_mb

_PATIENCE_S = 20


def describe(known: Failure, fault: LoadFault, loader: ResumableLoader, when: str) -> Failure:
    dataset = getattr(loader.dataloader, 'dataset', None)
    samples = [] if fault.others_fail else list(fault.samples)
    what = ' and '.join(sample_text(dataset, each) for each in samples)
    what = samples_text(samples) if len(samples) > 3 else what or 'a batch'
    verb = (
        'could not be collated with the others'
        if fault.in_collate and samples
        else 'could not be loaded'
    )
    is_new_file = fault.file and not (samples and file_of(dataset, samples[0]) == fault.file)
    failure = replace(
        known,
        cause='loading',
        samples=samples or None,
        where=fault.place.where,
        batch=numbers_of(loader.indices_of(loader.batch)),
        reproduced=fault.reproduced,
        summary=f'In {loader.name.split()[0]}_dataloader, {what} {verb} {when}.',
    )
    return failure.adding(
        fault.error,
        *fault.place.code(),
        'It is {}, and the others are {}.'.format(*fault.forms) if fault.forms else '',
        f'The file: {fault.file}' if is_new_file and str(fault.file) not in fault.error else '',
        'Every other sample that was tried fails too.' if fault.others_fail else '',
        'The samples do not collate, and none stands out.'
        if fault.in_collate and not samples
        else '',
        'It loaded at a second try: look at the storage, and at random transforms.'
        if fault.reproduced is False
        else '',
        'To pass over such samples, set skip_bad=N.' if samples and loader.name == 'train' else '',
    )


def reports_a_death(error: BaseException) -> bool:
    """torch has no class for a worker's death, so this goes by its message."""
    return 'DataLoader worker (pid' in str(error)


def describe_death(known: Failure, loader: ResumableLoader, *, try_again: bool) -> Failure | None:
    """None if no worker of this stream has died."""
    if not (dead := loader.pool.dead_worker()):
        return None
    worker, code, batch = dead
    # Of all children that have ended, which the workers of earlier epochs are too.
    peak_mb = peak_memory_mb(of_children=True)
    indices = None if batch is None else loader.indices_of(batch)
    step = loader.step_of(batch) if batch is not None and loader.name == 'train' else known.step
    loader.close(at_once=True)
    is_tried = bool(indices and try_again)
    killer, place = None, Place()
    if indices and is_tried:
        with tempfile.NamedTemporaryFile('r', errors='replace') as stack:
            killer = numbers_of(_killer_among(indices, loader.dataloader, stack.name))
            place = _place_of_crash(stack.read())
    how = (
        f'was killed by {signal.Signals(-code).name}' if code < 0 else f'exited with status {code}'
    )
    doing = (
        f'while it loaded {sample_text(loader.dataloader.dataset, killer[0])} for'
        if killer
        else 'at'
    )
    free_mb = psutil.virtual_memory().available / 2**20
    failure = replace(
        known,
        cause='worker_killed',
        step=step,
        samples=killer,
        where=place.where,
        batch=numbers_of(indices),
        reproduced=bool(killer) if is_tried else None,
        summary=f'Loader worker {worker} {how} {doing} step {step}.',
    )
    return failure.adding(
        *place.code(),
        f'Its memory peaked at up to {peak_mb:,.0f} MB. The machine has {free_mb:,.0f} MB free.',
        'A new worker loaded the same samples, so they are not to blame.'
        if is_tried and not killer
        else '',
        _HINTS.get(-code, ''),
    )


_HINTS: dict[int, str] = {
    signal.SIGKILL: 'The system sends that when memory runs out. Try fewer workers, or a lower '
    'prefetch_factor.',
    signal.SIGBUS: 'That is often a lack of shared memory. Enlarge /dev/shm, or use fewer workers.',
    signal.SIGSEGV: 'That is a crash in compiled code, such as a decoder of images.',
}


def _count(done: Any, samples: object) -> int:
    done.value += 1
    return 0


def _start(init: Any, stack_path: str, worker_id: int) -> None:
    faulthandler.enable(os.open(stack_path, os.O_WRONLY), all_threads=False)
    with suppress(OSError):  # should memory run out again, the system picks this process
        Path('/proc/self/oom_score_adj').write_text('1000')
    if init:
        init(worker_id)


def _place_of_crash(stack: str) -> Place:
    """From what faulthandler has written, with the innermost frame first."""
    lines = [(path, int(line)) for path, line in re.findall(r'File "(.+)", line (\d+)', stack)]
    return Place(own_line=next((each for each in lines if is_own(each[0], '')), None))


def _killer_among(indices: list[Any], dataloader: Any, stack_path: str) -> list[Any]:
    """The sample on which a new worker dies too, if there is one."""
    done = multiprocessing.RawValue('q', 0)
    trial: DataLoader[Any] = DataLoader(
        dataloader.dataset,
        batch_sampler=[[each] for each in indices],
        num_workers=1,
        collate_fn=partial(_count, done),
        worker_init_fn=partial(_start, dataloader.worker_init_fn, stack_path),
        timeout=_PATIENCE_S,
    )
    iterator = None
    try:
        iterator = iter(trial)
        for _ in iterator:
            pass
    except Exception as error:
        return indices[done.value :][:1] if reports_a_death(error) else []
    finally:
        stop_workers(trial, iterator, at_once=True)
    return []
