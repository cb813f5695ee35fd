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
    'For the distance of each pair use torch.cdist, or one matrix product: '
    '|a - b|^2 = |a|^2 - 2ab + |b|^2.',
    0.08,
)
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
    'A product reads it, and matmul would copy too. Write one product with torch.einsum.', 0.1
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
_IN_PARTS = Remedy(
    'Only the smaller result is kept. Reorder the steps so that it shrinks before it is inflated, '
    'or compute fewer of its values.',
    0.4,
)


def _remedy_of(found: Inflation, *, on_cpu: bool) -> Remedy | None:
    """None where that size is known to be needed."""
    steps = set(found.operations) - {found.end}
    is_product = found.source in _PRODUCTS
    if is_product and 'Softmax' in steps and found.end in _PRODUCTS:
        # With dropout the CPU has no fused kernel, and would do just the same.
        return None if on_cpu and 'dropout' in found.calls else _ATTENTION
    if found.source == 'Weights':
        return _FACTORS
    if found.source == 'DiagEmbed':
        return _ELEMENTWISE
    if found.end == 'Layer':
        return _LAYER_FIRST
    if found.end in _PICKS and (is_product or found.source == 'Repeat'):
        return _ONLY_WHAT_IS_USED
    if found.source == 'Index':
        return _SPARSE if steps <= {'Index', 'IndexSelect', 'Gather', 'Mul'} else _IN_PARTS
    cheaper = None
    if found.end in _SUMS and 'Sub' in steps and steps <= _OF_A_DISTANCE:
        cheaper = DISTANCES
    elif found.end in _SUMS and steps - {'Repeat', 'Clone'} == {'Mul'}:
        cheaper = _CONTRACTION
    elif found.end in _PRODUCTS and steps <= {'Repeat', 'Clone'}:
        cheaper = _ONE_PRODUCT
    if found.source == 'Repeat' and cheaper:
        return Remedy(f'{BROADCAST.fix} Better still: {cheaper.fix}', 0.2)
    return BROADCAST if found.source == 'Repeat' else cheaper or _IN_PARTS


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
        least = SHARE_WITH_NO_REMEDY if remedy is _IN_PARTS else LEAST_SHARE
        if remedy and spent_s >= least * run.train_s:
            yield found, remedy, spent_s


def explained_lines(run: Evidence) -> set[tuple[str, int]]:
    """Those whose cost a finding from here accounts for."""
    lines = {line for found, _, _ in _inflations(run) for line in found.lines}
    for finding in growing_tensors(run):
        lines.add((finding.file or '', finding.line or 0))
    return lines


@rule
def inflated_tensors(run: Evidence) -> Iterator[Finding]:
    for found, remedy, spent_s in _inflations(run):
        where, inputs = _where(found.site), ' and '.join(map(str, found.inputs))
        yield from run.finding(
            'inflated_tensor',
            where,
            spent_s,
            run.if_mended(spent_s, remedy.left),
            f'goes to a tensor of {found.shape} that {where} makes from {inputs}. It '
            f'goes through {", ".join(filter(None, found.calls)) or "that line"}, forward and '
            f'backward, and ends as {found.shrunk}.',
            remedy.fix,
            at=found.site,
        )


@rule
def growing_tensors(run: Evidence) -> Iterator[Finding]:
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
