"""An error in the model or the loss: the layer, what went into it, and the guilty samples."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from itertools import cycle, islice
from types import FrameType

from runner_pkg.data.rows import Indivisible, tensors_in
from runner_pkg.data.seeking import batch_size_of
from runner_pkg.distributed import comm
from runner_pkg.logs.failure import Failure, in_one_line
from runner_pkg.profiling.places import Place, arguments_of, frames_of, place_in
from runner_pkg.recovery.dry_run import DryRunStep, Outcome
from runner_pkg.recovery.guilty_samples import BatchAtStep, Splitting

NOT_REPRODUCED = (
    'That points at the hardware, or at kernels or random numbers that differ from run to run.'
)


def shapes_of(data: object) -> str:
    """As in `float32 (8, 3)`."""
    found = [
        f'{str(each.dtype).removeprefix("torch.")} {"" if each.is_nested else tuple(each.shape)}'
        for _, each in tensors_in(data)
    ]
    return ', '.join(found[:6]) + (f' and {len(found) - 6} more' if len(found) > 6 else '')


def _what_went_in(error: BaseException, paths: Mapping[int, str]) -> str:
    """The outermost call of the innermost layer: `forward` may have changed its own arguments."""
    layer: object = None
    call: FrameType | None = None
    for frame, _ in frames_of(error):
        owner = next(arguments_of(frame), None)
        if id(owner) in paths and (layer is None or owner is layer):
            layer, call = owner, frame
        elif id(owner) in paths:
            break
    if call is None:
        return ''
    passed = [call.f_locals.get('args'), call.f_locals.get('kwargs')]
    given = passed if call.f_code.co_flags & inspect.CO_VARARGS else list(arguments_of(call))
    weight = getattr(layer, 'weight', None)
    own = f' Its weight is {shapes_of(weight)}.' if shapes_of(weight) else ''
    return f'It was given {shapes_of(given)}.{own}' if shapes_of(given) else ''


def _placed(known: Failure, error: BaseException, when: str, place: Place) -> Failure:
    summary = f'{type(error).__name__} {when}{place.in_layer}.'
    failure = replace(known, summary=summary, layer=place.layer, where=place.where, details=[])
    return failure.adding(in_one_line(error), *place.code())


def from_the_traceback(
    known: Failure, error: BaseException, when: str, paths: Mapping[int, str]
) -> Failure:
    place = place_in(frames_of(error), paths)
    return _placed(known, error, when, place).adding(_what_went_in(error, paths))


def by_trying_again(
    known: Failure, error: BaseException, dry_run: DryRunStep, at_step: BatchAtStep
) -> Failure:
    """`known` is what the traceback has shown."""
    place = place_in(frames_of(error), dry_run.paths)

    def fails(outcome: Outcome) -> bool:
        again = outcome.error
        if again is None or type(again) is not type(error):
            return False
        return place_in(frames_of(again), dry_run.paths).layer == place.layer

    again = dry_run.attempt(at_step.batch, traced=True)
    if not comm.broadcast(fails(again), at_step.rank):
        text = f'The same batch passed at a second try. {NOT_REPRODUCED}'
        return replace(known, reproduced=False).adding(text)
    assert again.tracer is not None
    forward, overwriter = again.tracer.place_of_failed_backward()
    if forward and place.layer is None:
        is_in_place = overwriter and 'inplace operation' in str(error)
        known = _placed(
            known,
            error,
            f'in backward {at_step.when}',
            overwriter if overwriter and is_in_place else forward,
        )
        if is_in_place:
            known = known.adding(
                f'That line changed in place what backward needs{forward.in_layer}:',
                *forward.code(),
            )
    known, splitting = replace(known, reproduced=True), Splitting(dry_run, at_step, fails)
    if _is_too_short(splitting, at_step):
        return known.adding(
            f'This batch has {at_step.count} of the usual {batch_size_of(at_step.loader)} '
            'samples, and '
            'passes when it is filled up. Set drop_last=True, or let the model take any size.'
        )
    rows = splitting.guilty_rows()
    if not rows or (at_step.count == 1 and at_step.step == 1):
        return known
    summary = f'{known.summary.removesuffix(".")}, with {at_step.naming(rows)}.'
    return replace(known, samples=at_step.samples(rows), summary=summary)


def _is_too_short(splitting: Splitting, at_step: BatchAtStep) -> bool:
    usual = batch_size_of(at_step.loader) or 0
    try:
        filled = list(islice(cycle(range(at_step.count)), usual))
        return at_step.count < usual and not splitting.fails(filled)
    except Indivisible:
        return False
