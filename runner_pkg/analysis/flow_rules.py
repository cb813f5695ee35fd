"""Findings from following the data: a tensor that is inflated, and one that grows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from runner_pkg.analysis.evidence import Evidence
from runner_pkg.analysis.finding import Finding
from runner_pkg.analysis.lines import line_of, place_of
from runner_pkg.analysis.rules import rule
from runner_pkg.analysis.timeline import Inflation, Site

# The least shares of the time. With no known remedy, that size may be what the model needs.
LEAST_SHARE, SHARE_WITH_NO_REMEDY = 0.12, 0.4
_PRODUCTS = {'Mm', 'Bmm', 'Addmm', 'Baddbmm', 'Mv'}
_SUMS = {'Sum', 'Mean', 'LinalgVectorNorm', 'Norm'}
_PICKS = {'Diagonal', 'DiagonalCopy', 'Trace', 'Gather', 'Index', 'IndexSelect', 'Select', 'Take'}
_OF_A_DISTANCE = {'Sub', 'Add', 'Neg', 'Pow', 'Abs', 'Mul', 'Div', 'Repeat', 'Clone', 'ToCopy'}


@dataclass(frozen=True)
class Remedy:
    """`left` is the part of the time that it usually leaves."""

    fix: str
    left: float


BROADCAST = Remedy(
    'It is a copy, and broadcasting needs none: add the axis with None or unsqueeze, or use '
    'expand, and let the next operation broadcast.',
    0.45,
)
DISTANCES = Remedy(
    'For the distance of each pair use torch.cdist, or multiply the square out, so that it is a '
    'matrix product: |a - b|^2 = |a|^2 - 2ab + |b|^2.',
    0.08,
)
ABSOLUTE_DISTANCES = Remedy('For the L1 distance of each pair use torch.cdist with p=1.', 0.45)
_WEIGHTED_DISTANCES = Remedy(
    'Multiply the square out, so that each term is a matrix product: w(a - b)^2 = wa^2 - 2wab + '
    'wb^2. With no weights, that is torch.cdist.',
    0.1,
)
_COSINES = Remedy('For the cosine of each pair, normalise both sides and use one matmul.', 0.05)
INDEX = Remedy(
    'Do not build one-hot rows: index with gather or embedding, add up with index_add, and give '
    'cross_entropy the labels themselves.',
    0.1,
)
_ATTENTION = Remedy(
    'A product, a softmax and a product are attention. Use the fused kernel, '
    'F.scaled_dot_product_attention, which never builds the scores.',
    0.45,
)
_CONTRACTION = Remedy(
    'It is multiplied and then summed, which torch.einsum or matmul does without building it.', 0.1
)
_ONE_PRODUCT = Remedy(
    'It is a copy that only a product reads. Broadcast instead: multiply by the original, in one '
    'matmul or torch.einsum over all rows.',
    0.15,
)
_LAYER_FIRST = Remedy(
    'A layer then works on each copy of a row. Apply it before the rows are repeated, and '
    'broadcast its result; for a concatenation, split its weight and add the parts.',
    0.2,
)
_FACTORS = Remedy(
    'It is a product of weights. Multiply the input by one factor after the other, and never build '
    'it.',
    0.4,
)
_ONLY_WHAT_IS_USED = Remedy(
    'Few of its values are used. Pick the rows first, and compute only those; for a diagonal, '
    'multiply element by element and sum.',
    0.1,
)
_ELEMENTWISE = Remedy(
    'It is a diagonal matrix. Multiply by the vector element by element, with broadcasting.', 0.05
)
_SPARSE = Remedy(
    'Rows are gathered and summed again, which torch.sparse.mm or F.embedding_bag does without '
    'building them.',
    0.4,
)
_UNKNOWN = Remedy(
    'No cheaper form of those calls is known to us. Time is saved only where that tensor can be '
    'smaller, as by leaving out pairs that do not count; the gain is for half of it.',
    0.5,
)


def _remedy_of(found: Inflation, *, on_cpu: bool) -> Remedy | None:
    """None where that size is known to be needed."""
    steps, is_product = set(found.operations) - {found.end}, found.source in _PRODUCTS
    if is_product and 'Softmax' in steps:
        # With dropout the CPU has no fused kernel, and no fused kernel gives its scores back.
        is_fusable = set(found.ends) <= _PRODUCTS and not (on_cpu and 'dropout' in found.calls)
        return _ATTENTION if is_fusable else None
    if 'dropout' in found.calls:  # which makes each copy another
        return None
    if found.source == 'Weights':
        return _FACTORS
    if found.source == 'DiagEmbed':
        return _ELEMENTWISE
    if found.end == 'Layer':
        return _LAYER_FIRST
    if set(found.ends) <= _PICKS and (is_product or found.source == 'Repeat'):
        return _ONLY_WHAT_IS_USED
    if found.source == 'Index':
        return _SPARSE if steps <= {'Index', 'IndexSelect', 'Gather', 'Mul'} else None
    if found.source == 'Repeat':
        return _for_a_copy(found, steps - {'Repeat', 'Clone'})
    # A layer on a function of each pair, as in additive attention, is what that model is.
    return _contraction_of(found, steps) or (None if found.end in _PRODUCTS else _UNKNOWN)


def _contraction_of(found: Inflation, steps: set[str]) -> Remedy | None:
    if 'cosine_similarity' in found.calls:
        return _COSINES
    if found.end in _SUMS and 'Sub' in steps and steps <= _OF_A_DISTANCE:
        if steps & {'Mul', 'Div'} and 'Abs' not in steps:
            return _WEIGHTED_DISTANCES
        return ABSOLUTE_DISTANCES if 'Abs' in steps else DISTANCES
    return _CONTRACTION if found.end in _SUMS and steps == {'Mul'} else None


def _for_a_copy(found: Inflation, steps: set[str]) -> Remedy:
    if found.end in _PRODUCTS and not steps:
        return _ONE_PRODUCT
    if cheaper := _contraction_of(found, steps):
        return Remedy(f'{BROADCAST.fix} Better still: {cheaper.fix}', max(0.2, cheaper.left))
    # What follows it stays as large.
    share = found.source_s / (found.forward_s + found.backward_s or 1)
    return Remedy(BROADCAST.fix, max(0.2, 1 - 1.3 * share))


def _where(site: Site) -> str:
    line = line_of(site)
    return place_of(line) if line else 'the step'


def _spent_s(
    run: Evidence, forward_s: float, backward_s: float, lines: Iterable[tuple[str, int]]
) -> float:
    in_steps_s = run.whole_run_s(forward_s, backward_s)
    return run.with_the_first(in_steps_s) + run.validation_s(lines)


def _inflations(run: Evidence) -> Iterator[tuple[Inflation, Remedy, float]]:
    for found in run.inside.step.inflations if run.inside.step else ():
        remedy = _remedy_of(found, on_cpu=run.on_cpu)
        spent_s = _spent_s(run, found.forward_s, found.backward_s, found.lines)
        least = SHARE_WITH_NO_REMEDY if remedy is _UNKNOWN else LEAST_SHARE
        if remedy and spent_s >= least * run.train_s:
            yield found, remedy, spent_s


def explained_lines(run: Evidence) -> set[tuple[str, int]]:
    """Those whose cost a finding from here accounts for, or whose size is known to be needed."""
    every = run.inside.step.inflations if run.inside.step else []
    needed = [found for found in every if _remedy_of(found, on_cpu=run.on_cpu) is None]
    listed = [found for found, _, _ in _inflations(run)]
    lines = {line for found in (*needed, *listed) for line in found.lines}
    for finding in growing_tensors(run):
        lines.add((finding.file or '', finding.line or 0))
    return lines


@rule
def inflated_tensors(run: Evidence) -> Iterator[Finding]:
    """`inflated_tensor`: 12% of the time goes to a tensor that is far larger than its inputs, and
    shrinks again. It needs 40% if no cheaper form is known.
    """
    for found, remedy, spent_s in _inflations(run):
        where, inputs = _where(found.site), ' and '.join(map(str, found.inputs))
        validating = run.validation_s(found.lines) / spent_s
        rest = f' Of that, {validating:.0%} is in validation, whose shapes may differ.'
        yield from run.finding(
            'inflated_tensor',
            where,
            spent_s,
            run.if_mended(spent_s, remedy.left),
            f'goes to a tensor of {found.shape} that {where} makes from {inputs}. It '
            f'goes through {", ".join(filter(None, found.calls)) or "that line"}, forward and '
            f'backward, and ends as {found.shrunk}.{rest if validating > 0.1 else ""}',
            remedy.fix,
            at=found.site,
        )


@rule
def growing_tensors(run: Evidence) -> Iterator[Finding]:
    """`growing_tensor`: 12% of the time goes to a `cat` that takes its own last result, 8 times or
    more in a step.
    """
    for found in run.inside.step.growths if run.inside.step else ():
        lines = [(line.file, line.line)] if (line := line_of(found.site)) else []
        spent_s = _spent_s(run, found.forward_s, found.backward_s, lines)
        if spent_s < LEAST_SHARE * run.train_s:
            continue
        fix = 'Append the parts to a list, and join them once, after the loop.'
        if found.is_read:
            fix = (
                'Each turn also reads it. Keep the parts in a list and read only those that a turn '
                'needs, or make it once at its full size and write into it.'
            )
        yield from run.finding(
            'growing_tensor',
            _where(found.site),
            spent_s,
            run.if_mended(spent_s, 0.4 if found.is_read else 0.1),
            f'goes to a tensor that grows in {_where(found.site)}, from {found.first} '
            f'to {found.last}: each of {found.joins:,} joins copies all of it again.',
            fix,
            at=found.site,
        )
