"""Where a NaN or an infinity began, and which samples it took."""

import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from runner_pkg.data.rows import Indivisible
from runner_pkg.data.samples import numbers_of
from runner_pkg.distributed import comm, rng
from runner_pkg.logs.failure import Failure
from runner_pkg.profiling.places import Place, frames_up_to, place_in
from runner_pkg.recovery.dry_run import DryRunStep, bad_tensors_in
from runner_pkg.recovery.guilty_samples import BatchAtStep, Splitting
from runner_pkg.recovery.tracer import STAGES, Origin, Tracer

SKIP_ADVICE = 'To pass over such batches, set skip_bad=N.'


def find_origin(
    dry_run: DryRunStep, at_step: BatchAtStep, *, update: bool
) -> tuple[BatchAtStep, Origin, str] | None:
    """With the batch of the rank that it began on, and what it reached. None if all is finite."""
    outcome = dry_run.attempt(at_step.batch, traced=True, update=update)
    if outcome.error:
        raise outcome.error
    mine = (outcome.origin or Origin('forward', vague=True), outcome.bad) if outcome.bad else None
    found = [(rank, *each) for rank, each in enumerate(comm.all_gather(mine)) if each]
    if not found:
        return None
    rank, origin, bad = min(found, key=lambda each: (each[1].vague, STAGES.index(each[1].stage)))
    return at_step.of_rank(rank), origin, bad


def describe(dry_run: DryRunStep, at_step: BatchAtStep, origin: Origin, bad: str) -> Failure:
    known = Failure(
        step=at_step.step, rank=at_step.rank, batch=numbers_of(at_step.indices), reproduced=True
    )
    if origin.stage == 'input':
        return _in_the_input(known, at_step)
    if origin.stage in ('weights', 'update'):
        return _in_the_weights(known, at_step, origin, bad)
    place = origin.place
    rows = Splitting(dry_run, at_step, lambda outcome: outcome.bad is not None).guilty_rows()
    what = f'{origin.operation}{place.in_layer}' if origin.operation else 'an unknown operation'
    result = 'a NaN' if origin.value == 'NaN' else 'an infinity'
    stage = 'backward' if bad == 'a gradient' else origin.stage
    if origin.stage == 'backward':
        text = (
            f'The loss was finite, but the gradient through this line was not: {what} gave {result}'
        )
    elif stage == 'backward':
        text = f'The loss was finite, but in forward {what} gave {result}, which backward used'
    else:
        text = f'{what} gave {result} from finite numbers, and it reached {bad}'
    return replace(
        known,
        cause=f'nan_{stage}',
        samples=at_step.samples(rows),
        layer=place.layer,
        where=place.where,
        summary=f'It began in {stage} {at_step.when}{place.in_layer}'
        + (f', with {at_step.naming(rows)}.' if rows else '.'),
    ).adding(
        *place.code(),
        f'{text}.',
        SKIP_ADVICE if rows else 'Splitting the batch found no sample to blame.',
    )


def _in_the_weights(known: Failure, at_step: BatchAtStep, origin: Origin, bad: str) -> Failure:
    if origin.stage == 'weights':
        name, place = origin.operation, Place()
        summary = f'{name} was NaN or infinite before step {at_step.step}, and no update did that.'
        detail = 'Look at the hooks that change weights, and at the weights that were loaded.'
    else:
        name, place = bad, origin.place
        summary = f'It began in the update {at_step.when}, which made {bad} {origin.value}.'
        detail = (
            f"The loss and the gradients were finite, and the optimizer's {origin.operation} was "
            "not. Look at its settings, such as eps, and at the weights' dtype."
        )
    failure = replace(known, cause='nan_update', summary=summary, where=place.where)
    return replace(failure, layer=name.rpartition('.')[0]).adding(*place.code(), detail)


def _in_the_input(known: Failure, at_step: BatchAtStep) -> Failure:
    rows = []
    with suppress(Indivisible):
        parts = (
            at_step.cutter.take(at_step.batch, [row], at_step.count) for row in range(at_step.count)
        )
        rows = [row for row, part in enumerate(parts) if bad_tensors_in(part)]
    if not rows and at_step.indices:
        with rng.preserved(), suppress(Exception):  # the user's dataset, outside its workers
            loaded = (at_step.loader.dataset[each] for each in at_step.indices)
            rows = [row for row, sample in enumerate(loaded) if bad_tensors_in(sample)]
    place = (
        _made_in_loading(at_step.loader.dataset, at_step.indices[rows[0]])
        if rows and at_step.indices
        else Place()
    )
    fields = ', '.join(f'batch{path}' for path, _ in bad_tensors_in(at_step.batch)[:3])
    return replace(
        known,
        cause='nan_input',
        samples=at_step.samples(rows),
        where=place.where,
        summary=f'It began in the input {at_step.when}'
        + (f': {at_step.naming(rows)}.' if rows else '.'),
    ).adding(*place.code(), f'Not finite: {fields}. {SKIP_ADVICE}')


def _made_in_loading(dataset: Any, index: Any) -> Place:
    """The line of a dataset or a transform that makes it, unless the stored data has it."""
    places: list[Place] = []

    def on_numpy_error(kind: str, flag: int) -> None:
        places.append(place_in(frames_up_to(sys._getframe(1), (Tracer.run.__code__,)), {}))

    tracer = Tracer({}, {})
    watching = np.errstate(divide='call', over='call', invalid='call', call=on_numpy_error)
    with rng.preserved(), watching, suppress(Exception):
        for _, tensor in bad_tensors_in(tracer.run(lambda: dataset[index])):
            origin = tracer.origin_of(tensor)
            if origin and not (origin.vague or origin.intended):
                places.append(origin.place)
            return next(iter(places), Place())
    return Place()
