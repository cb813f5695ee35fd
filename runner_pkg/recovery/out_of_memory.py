"""Running out of memory: what held it, and a setting that would fit."""

from collections.abc import Iterable
from dataclasses import replace

import psutil
import torch

from runner_pkg.compat.modules import is_bookkeeping
from runner_pkg.data.rows import Indivisible, tensors_in
from runner_pkg.distributed.device import Device
from runner_pkg.distributed.fsdp import local_part
from runner_pkg.distributed.memory import free_what_it_holds, is_out_of_memory
from runner_pkg.logs.failure import Failure, in_one_line
from runner_pkg.loops.averaging import parameters_of
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.profiling.places import frames_of, paths_of, place_in
from runner_pkg.recovery.dry_run import DryRunStep, Outcome
from runner_pkg.recovery.guilty_samples import BatchAtStep, Splitting
from runner_pkg.recovery.model_errors import shapes_of


def _mb(tensors: Iterable[object]) -> float:
    local = (local_part(each) for each in tensors if isinstance(each, torch.Tensor))
    return sum(each.nbytes for each in local if not each.is_sparse) / 2**20


def _held(train_module: TrainModule) -> str:
    """Call it while the error's traceback still keeps the activations alive."""
    parameters = train_module.parameters()
    states = [state for each in train_module.wrappers for state in each.optimizer.state.values()]
    parts = {
        'weights': _mb(parameters) + _mb(train_module.module.buffers()),
        'gradients': _mb(each.grad for each in parameters),
        'optimizer state': _mb(
            v for each in states if isinstance(each, dict) for v in each.values()
        ),
    }
    parts.update(_piled_up(train_module))
    total, rest = Device(train_module.device).allocated_mb(), 'activations and the batch'
    if total is None:
        total, rest = psutil.Process().memory_info().rss / 2**20, 'activations, data and libraries'
    parts[rest] = max(0.0, total - sum(parts.values()))
    largest_first = sorted(parts.items(), key=lambda part: -part[1])
    return f'Held then: {", ".join(f"{name} {size:,.1f} MB" for name, size in largest_first)}.'


def _piled_up(train_module: TrainModule) -> dict[str, float]:
    """The largest list or dict of tensors that a layer holds, which is how most leaks look."""
    sizes = {
        f'the {len(value):,} items of {path + "." if path else ""}{name}': _mb(
            tensor for _, tensor in tensors_in(value)
        )
        for path, layer in train_module.module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, list | dict) and not is_bookkeeping(name) and '_flat_w' not in name
    }
    return {name: size for name, size in sizes.items() if size == max(sizes.values()) > 1}


def describe(
    known: Failure, error: BaseException, when: str, batch: object, train_module: TrainModule
) -> Failure:
    place = place_in(frames_of(error), paths_of(train_module.module, train_module.loss))
    shapes = shapes_of(batch)
    failure = replace(
        known,
        cause='out_of_memory',
        layer=place.layer,
        where=place.where,
        summary=f'Out of memory {when}{place.in_layer}.',
    )
    return failure.adding(
        in_one_line(error),
        *place.code(),
        f'The batch: {shapes}.' if shapes else '',
        _held(train_module),
    )


UPDATE_ADVICE = (
    "A smaller batch does not shrink the optimizer's state. Use an optimizer with less of it, "
    'freeze layers, or on many devices set fsdp=True.'
)
_LAST_RESORTS = 'Try activation_checkpointing, --amp, or smaller inputs.'


def setting_for(size: int, count: int, *, can_split: bool) -> str:
    if can_split:
        return f"--cfg-options micro_batch_size={size}, or 'auto'"
    counts = -(-count // size)
    return (
        f'--cfg-options train_dataloader.batch_size={size}, with {counts} times the '
        'optim_wrapper.accumulative_counts'
    )


def what_fits(
    known: Failure, dry_run: DryRunStep, at_step: BatchAtStep, *, can_split: bool
) -> Failure:
    """Halve the batch until each piece passes. The error's traceback must be cleared by now."""
    try:
        room = _room_for_the_optimizer(dry_run.train_module)
    except (RuntimeError, MemoryError):
        return known.adding(UPDATE_ADVICE)
    if known.layer is None:
        known = _placed_in_backward(known, dry_run, at_step)
    size = at_step.count
    while size > 1 and dry_run.has_time:
        size = -(-size // 2)
        try:
            fits = _fits(dry_run, at_step, size)
        except Indivisible:
            return known.adding('Lower batch_size, and raise optim_wrapper.accumulative_counts.')
        if fits:
            setting = setting_for(size, at_step.count, can_split=can_split)
            return known.adding(f'Pieces of {size} fit, as tried just now: {setting}.')
    del room
    rows = Splitting(dry_run, at_step, _runs_out).guilty_rows() if size == 1 else []
    if rows and (at_step.count > 1 or at_step.step > 1):
        text = f'Not even alone does {at_step.naming(rows)} fit. Make it smaller, or leave it out.'
        return replace(known, samples=at_step.samples(rows)).adding(text)
    return known.adding(('Not even one sample fits. ' if size == 1 else '') + _LAST_RESORTS)


def _runs_out(outcome: Outcome) -> bool:
    error, outcome.error = outcome.error, None
    if error is None:
        return False
    free_what_it_holds(error)
    return is_out_of_memory(error)


def _placed_in_backward(known: Failure, dry_run: DryRunStep, at_step: BatchAtStep) -> Failure:
    """The traceback of backward shows no layer."""
    again = dry_run.attempt(at_step.batch, traced=True)
    place = again.tracer.place_of_failed_backward()[0] if again.tracer else None
    if not (_runs_out(again) and place):
        return known
    summary = f'{known.summary.removesuffix(".")}{place.in_layer}.'
    known = replace(known, summary=summary, layer=place.layer, where=place.where)
    return known.adding(*place.code())


def _fits(dry_run: DryRunStep, at_step: BatchAtStep, size: int) -> bool:
    rows = list(range(at_step.count))
    for start in range(0, at_step.count, size):
        first = min(start, at_step.count - size)
        outcome = dry_run.attempt(at_step.part(rows[first : first + size]))
        if outcome.error is not None:
            _runs_out(outcome)
            return False
    return True


def _room_for_the_optimizer(train_module: TrainModule) -> list[torch.Tensor]:
    """Before the first update its state is still to come: Adam's two moments, or a momentum."""
    room = []
    for wrapper in train_module.wrappers:
        settings = wrapper.optimizer.defaults
        copies = 2 if 'betas' in settings else 1 if settings.get('momentum', True) else 0
        if not wrapper.optimizer.state:
            room += [torch.empty_like(each) for each in parameters_of(wrapper) * copies]
    return room
