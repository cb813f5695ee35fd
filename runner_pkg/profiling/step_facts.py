"""From the watched steps and the optimizers to the facts that are saved."""

import inspect
import linecache
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from statistics import fmean, median, median_low

import torch
from torch import nn
from torch.optim import Optimizer

from runner_pkg.analysis.timeline import (
    Call,
    Frame,
    OptimizerFacts,
    Recompiled,
    Scores,
    StepFacts,
    Table,
)
from runner_pkg.compat import dynamo
from runner_pkg.logs.redact import redact_text
from runner_pkg.profiling import calls, source, stacks
from runner_pkg.profiling.flow import Flow
from runner_pkg.profiling.padding import mean_of
from runner_pkg.profiling.watched_step import Key, Tally, WatchedStep

MAX_CALLS = 80
_ANOMALY = re.compile(r'^[^#]*detect_anomaly\s*(\(|=)(?!\s*False)')


def names_in(models: Sequence[nn.Module]) -> dict[int, str]:
    """Of modules and parameters, by id. Of several models, each begins with its class."""
    names: dict[int, str] = {}
    kinds = [type(model).__name__ for model in models]
    for number, (model, kind) in enumerate(zip(models, kinds, strict=True)):
        prefix = f'{kind}#{number + 1}' if kinds.count(kind) > 1 else kind if kinds[1:] else ''
        for name, each in (*model.named_modules(prefix=prefix), *model.named_parameters(prefix)):
            names.setdefault(id(each), name or type(model).__name__)
    return names


def trained_by(optimizers: Sequence[Optimizer]) -> dict[int, int]:
    """Its optimizer's bit, by the id of each parameter. A group with no rate trains nothing."""
    bits: defaultdict[int, int] = defaultdict(int)
    for number, optimizer in enumerate(optimizers):
        groups, rates = optimizer.param_groups, ('lr', 'initial_lr', 'max_lr')
        moving = [g for g in groups if any(torch.is_tensor(g.get(k)) or g.get(k) for k in rates)]
        for parameter in (each for group in moving or groups for each in group['params']):
            bits[id(parameter)] |= 1 << number
    return dict(bits)


def optimizer_facts(optimizers: Sequence[Optimizer]) -> OptimizerFacts | None:
    """Of the one with most parameters."""

    def size(optimizer: Optimizer) -> int:
        weights = (each for group in optimizer.param_groups for each in group['params'])
        return sum(each.numel() for each in weights if not nn.parameter.is_lazy(each))

    if not optimizers:
        return None
    largest = max(optimizers, key=size)
    groups = largest.param_groups
    weights = [each for group in groups for each in group['params']]
    can_fuse = (
        'fused' in inspect.signature(type(largest).__init__).parameters
        and not any(group.get('fused') or group.get('differentiable') for group in groups)
        and all(each.is_floating_point() for each in weights)
    )
    is_double = any(each.dtype == torch.float64 for each in weights)
    name = type(largest).__name__
    return OptimizerFacts(name, size(largest), len(weights), can_fuse, is_double)


def recompiled(before: Iterable[object]) -> list[Recompiled]:
    """`before` are the functions that had been compiled again before this run."""
    return [
        Recompiled(
            source.frame_at(code, -1, True), len(set(reasons)), redact_text(reasons[-1])[:200]
        )
        for code, reasons in dynamo.recompiled().items()
        if code not in before
    ]


def _line_that_turns_anomaly_detection_on() -> Frame | None:
    for _, path, _ in stacks.own_modules():
        for number, text in enumerate(linecache.getlines(path), 1):
            if _ANOMALY.match(text):
                return Frame('', path, number, source.text_of(path, number), own=True)
    return None


def _typical(steps: Sequence[WatchedStep]) -> dict[Key, Tally]:
    """For one step: the median over the watched ones, in the order of the calls."""
    seen: defaultdict[Key, list[tuple[Tally, int]]] = defaultdict(list)
    for step in steps:
        for key, tally in step.tallies.items():
            seen[key].append((tally, step.steps))
    return {
        key: replace(
            each[-1][0],
            calls=-(-each[-1][0].calls // each[-1][1]),
            flops=each[-1][0].flops // each[-1][1],
            forward_s=median_low(tally.forward_s / count for tally, count in each),
            backward_s=median_low(tally.backward_s / count for tally, count in each),
            needless_s=each[-1][0].needless_s / each[-1][1],
            host_s=median_low(tally.host_s / count for tally, count in each),
        )
        for key, each in seen.items()
    }


def _calls(tallies: dict[Key, Tally], carried: set[Key]) -> list[Call]:
    """One line's calls in all layers together: the costliest, and each that waits."""
    by_line: defaultdict[Key, list[Tally]] = defaultdict(list)
    in_the_model = {k._replace(layer='') for k, t in tallies.items() if k.layer or t.has_weights}
    carried = {key._replace(layer='') for key in carried}
    for key, tally in tallies.items():
        if key.path is not None and (tally.wait or key.phase != 'optimizer'):
            by_line[key._replace(layer='')].append(tally)

    def order(key: Key) -> tuple[bool, float]:
        seconds = sum(each.forward_s + each.backward_s for each in by_line[key])
        return not any(each.wait for each in by_line[key]), -seconds

    return [
        Call(
            phase=key.phase,
            site=key.path.described(),
            op=key.op,
            is_layer=calls.is_layer(key.op)
            and (key in in_the_model or not calls.is_product(key.op)),
            calls=sum(each.calls for each in by_line[key]),
            repeats=max(each.calls for each in by_line[key]),
            elements=sum(each.elements for each in by_line[key]),
            flops=sum(each.flops for each in by_line[key]),
            forward_s=sum(each.forward_s for each in by_line[key]),
            backward_s=sum(each.backward_s for each in by_line[key]),
            host_s=sum(each.host_s for each in by_line[key]),
            wait=max(each.wait for each in by_line[key]),
            slow_path=max(each.slow_path for each in by_line[key]),
            shape=max((each.shape for each in by_line[key]), key=math.prod),
            is_carried=key in carried,
            updates_state=any(each.updates_state for each in by_line[key]),
        )
        for key in sorted(by_line, key=order)[:MAX_CALLS]
        if key.path is not None
    ]


def _table(tallies: dict[Key, Tally], last: WatchedStep, names: dict[int, str]) -> Table | None:
    """The costliest embedding that nothing else uses, as a tied output layer would."""
    tables: dict[int, Table] = {}
    lookups: Counter[int] = Counter()
    for tally in tallies.values():
        if tally.table and tally.table.table_id in names:
            identity, rows, width, looked_up = tally.table
            seconds = tally.backward_s + (tables[identity].backward_s if identity in tables else 0)
            name = names[identity].removesuffix('.weight')
            tables[identity] = Table(name, rows, width, looked_up, seconds)
            lookups[identity] += tally.calls * last.steps
    alone = [table for key, table in tables.items() if last.uses[key] <= lookups[key]]
    return max(alone, key=lambda table: table.backward_s, default=None)


def _scores(tallies: dict[Key, Tally], steps: Sequence[WatchedStep]) -> Scores | None:
    """The calls that make the scores are those whose result is as wide as the loss has classes."""
    found = [step.labels for step in steps if step.labels]
    if not found or (path := found[-1].key.path) is None:
        return None
    loss, classes = found[-1].key, found[-1].classes
    own = [tally for key, tally in tallies.items() if key == loss or tally.width == classes]
    ignored = fmean(float((each.values == each.ignored).float().mean()) for each in found)
    return Scores(path.described(), classes, ignored, sum(t.forward_s + t.backward_s for t in own))


def summarise(
    steps: Sequence[WatchedStep], names: dict[int, str], trained: Collection[int]
) -> tuple[StepFacts, dict[str, float]]:
    """Of settled steps. The second result is each layer's own seconds in a step."""
    tallies, last = _typical(steps), steps[-1]
    layers: defaultdict[str, float] = defaultdict(float)
    by_dtype: defaultdict[str, float] = defaultdict(float)
    for key, tally in tallies.items():
        layers[key.layer] += tally.forward_s + tally.backward_s
        by_dtype[tally.dtype] += tally.forward_s + tally.backward_s
    layers.pop('', None)
    wide = next((k.path for k, t in tallies.items() if t.dtype == 'float64' and k.path), None)
    wasteful = max(tallies, key=lambda k: tallies[k].needless_s, default=Key('', '', None, ''))
    # If no parameter is in an optimizer, it works on copies, so we cannot tell which are trained.
    some_are_trained = any(each in trained for each in last.uses)
    flow = Flow(sorted(last.operations, key=lambda operation: operation.number), tallies)
    recurrences, carried = flow.recurrences()
    facts = StepFacts(
        watched=len(steps),
        batch_size=last.batch_size,
        flops=sum(each.flops for each in tallies.values()),
        forward_s=sum(t.forward_s for key, t in tallies.items() if key.phase in ('', 'forward')),
        backward_s=sum(each.backward_s for each in tallies.values()),
        busy_s=median(step.busy_s / step.steps for step in steps),
        calls=_calls(tallies, carried),
        by_dtype={name: seconds for name, seconds in by_dtype.items() if name},
        first_float64=wide.described() if wide else None,
        anomaly=last.anomaly,
        anomaly_line=_line_that_turns_anomaly_detection_on() if last.anomaly else None,
        untrained=[
            names[each]
            for each in last.uses
            if some_are_trained and each in names and each not in trained
        ],
        trained=[names[each] for each in last.uses if each in trained and each in names],
        needless_s=sum(each.needless_s for each in tallies.values()) if some_are_trained else 0.0,
        needless_at=wasteful.path.described() if wasteful.path else None,
        table=_table(tallies, last, names),
        padding=mean_of([found for step in steps if (found := step.padding())]),
        scores=_scores(tallies, steps),
        inflations=flow.inflations(),
        growths=flow.growths(),
        recurrences=recurrences,
    )
    return facts, dict(layers)
