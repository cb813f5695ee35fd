"""The sections on one trace, for its own page and for that of its run."""

from collections.abc import Sequence

import numpy as np

from runner_pkg.analysis.report.charts import legend, stacked
from runner_pkg.analysis.report.markup import (
    Html,
    Number,
    bar,
    duration,
    note,
    number,
    percent,
    section,
    sortable,
    tag,
)
from runner_pkg.analysis.traces import memory
from runner_pkg.analysis.traces.activity import activities_us
from runner_pkg.analysis.traces.intervals import merged
from runner_pkg.analysis.traces.kinds import DEVICE, Kind
from runner_pkg.analysis.traces.parts import Floats, Part, Steps, parts_of, steps_of
from runner_pkg.analysis.traces.render import describe_workers
from runner_pkg.analysis.traces.text import format_size, shorten
from runner_pkg.analysis.traces.trace import Trace
from runner_pkg.analysis.traces.workers import workers_in

NAME_WIDTH = 64
CURVE_STRETCHES = 400
COLOURS = {
    'compute kernels': 'c0',
    'copies and memsets': 'c3',
    'communication': 'c6',
    'data loading': 'c1',
    'runtime calls': 'c4',
    'operators on the host': 'c2',
    'communication on the host': 'c6',
    'Python and the rest': 'c7',
    memory.WEIGHTS: 'c0',
    memory.OPTIMIZER_STATE: 'c3',
    memory.GRADIENTS: 'c2',
    memory.ACTIVATIONS: 'c1',
    memory.OTHER: 'c7',
    memory.ALLOCATED: 'c0',
}
_KERNEL_KINDS = {Kind.COMPUTE: 'compute', Kind.COMMUNICATION: 'collective', Kind.TRANSFER: 'copy'}


def sections_of(trace: Trace, name: str, max_rows: int) -> list[Html]:
    """Of a trace that was read with its origins. `name` is that of its file."""
    steps = steps_of(trace)
    parts = sorted(parts_of(trace), key=lambda part: -part.own_us.sum())
    phases, operators, kernels, layers = (
        [part for part in parts if part.kind == kind]
        for kind in ('phase', 'operator', 'kernel', 'layer')
    )
    phases.sort(key=lambda part: -part.total_us.sum())
    unit = 'means for a step' if len(trace.steps) else 'for the whole trace, which marks no steps'
    about = note(' '.join([f'From {name}. Times and calls are {unit}.', *trace.notes]))
    no_layers = 'Not recorded. Use ProfilerHook with with_modules=True, or torch with with_stack.'
    in_layers = 'Own time is without child layers, and with the backward of its operators.'
    sections = [
        section('A profiled step', *_breakdown(trace, steps, max_rows), about),
        section('Phases', *_parts('Range', phases, max_rows)) if phases else Html(''),
        section('Operators', *_parts('Operator', operators, max_rows)),
        section('Kernels', *_kernels(trace, kernels, max_rows)) if kernels else Html(''),
        section('Layers in the trace', *_parts('Layer', layers, max_rows), note(in_layers))
        if layers
        else section('Layers in the trace', note(no_layers)),
        section('Memory', *_memory(trace, steps, max_rows)),
    ]
    if workers := workers_in(trace, merged(steps.start_ns, steps.end_ns)):
        rows = (
            [name_cell(f.name), bar((f.share, 'c1', '')), number(f.share, percent(f.share))]
            for f in workers.functions
        )
        table = sortable(('Function', '', 'Share of a batch'), rows)
        sections.append(section('Loader workers', tag('p', describe_workers(workers)), table))
    return sections


def time_cell(time_us: float) -> Number:
    return number(time_us, duration(time_us / 1e6) if time_us else '0')


def name_cell(name: str) -> Html:
    """A long name, such as a kernel's, opens on a click."""
    if len(name) <= NAME_WIDTH:
        return tag('code', name)
    return tag('details', tag('summary', tag('code', shorten(name, NAME_WIDTH))), tag('code', name))


def _calls_cell(calls: Floats) -> Number:
    return number(calls.mean(), f'{calls.mean():,.1f}'.removesuffix('.0'))


def activity_bar(times_us: dict[str, float], whole_us: float) -> Html:
    return bar(
        *(
            (time_us / (whole_us or 1), COLOURS[name], f'{name}: {duration(time_us / 1e6)}')
            for name, time_us in times_us.items()
        )
    )


def _breakdown(trace: Trace, steps: Steps, max_rows: int) -> list[Html]:
    times_us, step_us = activities_us(trace, steps), steps.duration_us
    shares = {name: float(own_us.sum() / step_us.sum()) for name, own_us in times_us.items()}
    rows = [
        [name, bar((share, COLOURS[name], '')), number(share, percent(share))]
        + [time_cell(times_us[name].mean())]
        for name, share in sorted(shares.items(), key=lambda item: -item[1])
    ]
    first = 'Where several things go on at once, the device counts before the host.'
    parts = [sortable(('Activity', '', 'Share', 'Time'), rows), note(first)]
    if len(step_us) > 1:
        names = {int(trace.start_ns[step]): trace.name_of(step) for step in trace.steps}
        by_step = [
            [
                names[int(steps.start_ns[step])],
                activity_bar({name: us[step] for name, us in times_us.items()}, step_us.max()),
                time_cell(step_us[step]),
            ]
            for step in range(min(len(step_us), max_rows))
        ]
        parts.append(sortable(('Step', '', 'Time'), by_step))
        parts.append(legend({name: COLOURS[name] for name in times_us}))
    return parts


def _left_out(parts: Sequence[object], max_rows: int) -> list[Html]:
    return [note(f'The largest {max_rows:,} of {len(parts):,}.')] if len(parts) > max_rows else []


def _parts(title: str, parts: list[Part], max_rows: int) -> list[Html]:
    if not parts:
        return [note('The trace has none.')]
    on_device = any(part.device_us.any() for part in parts)
    most_us = max(float(part.own_us.mean()) for part in parts) or 1
    rows = (
        [
            name_cell(part.name),
            activity_bar(
                {
                    'compute kernels': part.device_us.mean(),
                    'operators on the host': part.host_us.mean(),
                },
                most_us,
            ),
            *([time_cell(part.device_us.mean())] if on_device else []),
            time_cell(part.host_us.mean()),
            time_cell(part.total_us.mean()),
            _calls_cell(part.calls),
        ]
        for part in parts[:max_rows]
    )
    own = ['Own, on the device', 'Own, on the host'] if on_device else ['Own time']
    whole = 'Forward, with children' if title == 'Layer' else 'On the host, in all'
    table = sortable((title, '', *own, whole, 'Calls'), rows)
    return [table, *_left_out(parts, max_rows)]


def _kernels(trace: Trace, kernels: list[Part], max_rows: int) -> list[Html]:
    on_device = np.flatnonzero(trace.of_kind(*DEVICE))
    firsts = on_device[np.unique(trace.name[on_device], return_index=True)[1]]
    kinds = {trace.name_of(event): _KERNEL_KINDS[Kind(trace.kind[event])] for event in firsts}
    all_us = sum(float(kernel.device_us.sum()) for kernel in kernels) or 1
    rows = []
    for kernel in kernels[:max_rows]:
        share = float(kernel.device_us.sum()) / all_us
        times = kernel.device_us.mean(), kernel.device_us.sum() / kernel.calls.sum()
        rows.append(
            [name_cell(kernel.name), kinds.get(kernel.name, ''), number(share, percent(share))]
            + [*map(time_cell, times), _calls_cell(kernel.calls)]
        )
    table = sortable(('Kernel', 'Kind', 'Share', 'Time', 'For a call', 'Calls'), rows)
    return [table, *_left_out(kernels, max_rows)]


def _memory(trace: Trace, steps: Steps, max_rows: int) -> list[Html]:
    parts = []
    usages = memory.memory_usage(trace)
    for usage in usages:
        peak = usage.peak
        in_step = f', in {peak.step}' if peak.step else ''
        parts.append(
            tag('h3', f'On {peak.device}: a peak of {format_size(peak.size_bytes)}{in_step}')
        )
        if peak.size_bytes < usages[0].peak.size_bytes / 1000:
            continue
        if trace.tensors:
            sizes = (f'{role} {format_size(size)}' for role, size in peak.by_role.items() if size)
            parts.append(tag('p', f'It holds {", ".join(sizes)}.'))
        parts.append(_curve(usage, steps))
        rows = [
            [tag('code', group.layer), tag('code', group.line), name_cell(group.operator)]
            + [group.role, number(group.count, f'{group.count:,}')]
            + [number(group.size_bytes, format_size(group.size_bytes))]
            for group in peak.tensors[:max_rows]
        ]
        if rows:
            titles = 'Alive at the peak: layer', 'Line', 'Operator', 'Holds', 'Tensors', 'Size'
            parts.append(sortable(titles, rows))
    if not parts:
        return [note('Not recorded. Profile with profile_memory=True.')]
    if not trace.tensors:
        parts.append(
            note(
                'This trace does not say what its memory holds. What was allocated before it began '
                "is not listed, and is in the curve only where a device's allocator gave its total."
            )
        )
    return parts


def _curve(usage: memory.Usage, steps: Steps) -> Html:
    """Over the step that has the peak."""
    step = max(int(np.searchsorted(steps.start_ns, usage.peak_ns, side='right')) - 1, 0)
    start_ns = min(int(steps.start_ns[step]), usage.peak_ns)
    end_ns = max(int(steps.end_ns[step]), usage.peak_ns)
    rows = usage.thinned(start_ns, end_ns, CURVE_STRETCHES)
    xs = (np.append(usage.time_ns[rows], end_ns).clip(start_ns) - start_ns) / 1e6
    unit, scale = ('GB', 2**30) if usage.peak.size_bytes >= 2**32 else ('MB', 2**20)
    columns = zip(usage.peak.by_role, usage.size_bytes[rows].T / scale, strict=True)
    layers = {role: sizes.tolist() for role, sizes in columns if sizes.any()}
    return stacked(f'{unit}, by ms into that step', xs.tolist(), layers, COLOURS)
