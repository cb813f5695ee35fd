"""Findings from facts about the step. No one line is to blame for these."""

import math
from collections.abc import Iterator

from runner_pkg.analysis.evidence import COMPUTE, Evidence, about
from runner_pkg.analysis.finding import Finding
from runner_pkg.analysis.lines import (
    LEAST_SAMPLES,
    is_in_a_forward,
    line_of,
    outside_the_model,
    passes_through,
    place_of,
)
from runner_pkg.analysis.loop_rules import FLOPS_PER_S, python_loops
from runner_pkg.analysis.rules import rule
from runner_pkg.analysis.timeline import COMPILING, Padding, Site
from runner_pkg.errors import a_few

LEAST_SHARE = 0.15
OPTIMIZER_SHARE = 0.25
# What a fused step saves. On a device torch's default already updates many tensors in a call.
FUSED_ON_HOST, FUSED_ON_DEVICE = 0.78, 0.4
LEAST_FLOPS = 1e8  # in a step; below that, the cost of each call hides the arithmetic's
SMALL_BATCH, LEAST_STEPS_FOR_A_LARGER_ONE = 8, 100


@rule
def anomaly_detection(run: Evidence) -> list[Finding]:
    """`anomaly_detection`: autograd's anomaly detection is on.

    It formats a traceback for each operator in forward, and checks each result in backward.
    """
    step = run.inside.step
    if not (step and step.anomaly):
        return []
    forward = run.stacks('forward')
    tracing_s = sum(each.seconds for each in forward if passes_through(each.site, 'traceback'))
    rest_s = run.seconds('forward') - tracing_s
    spent_s = tracing_s + 0.5 * rest_s + max(0.0, run.seconds('backward') - 0.8 * rest_s)
    line = step.anomaly_line
    where = f'set_detect_anomaly ({place_of(line)})' if line else 'set_detect_anomaly'
    return run.finding(
        'anomaly_detection',
        where,
        spent_s,
        (0.7 * spent_s, spent_s, 1.1 * spent_s),
        f"goes to autograd's anomaly detection, which was left on: {where}.",
        'Remove that, and turn it on only to hunt a NaN.',
        at=Site([line], '', []) if line else None,
    )


@rule
def float64(run: Evidence) -> list[Finding]:
    """`float64`: double precision takes 30% of the time."""
    step, optimizer = run.inside.step, run.inside.optimizer
    if not (step and step.first_float64):
        return []
    part = step.by_dtype.get('float64', 0.0) / (sum(step.by_dtype.values()) or 1)
    spent_s = part * run.seconds('forward', 'backward')
    spent_s += run.seconds('optimizer') if optimizer and optimizer.float64 else 0.0
    if spent_s < 2 * LEAST_SHARE * run.train_s:
        return []
    line = line_of(step.first_float64)
    where = f'float64, first in {place_of(line)}' if line else 'float64'
    return run.finding(
        'float64',
        where,
        spent_s,
        (0.3 * spent_s, 0.52 * spent_s, (0.75 if run.on_cpu else 0.95) * spent_s),
        f'goes to arithmetic in {where}.',
        "Use float32: call .float() on the model and the data. numpy's default is double.",
        at=step.first_float64,
        changes_results=True,
    )


@rule
def imitated_precision(run: Evidence) -> list[Finding]:
    """`imitated_precision`: half precision takes 30% of the time, on a CPU that has no instructions
    for it and so runs it far more slowly than float32.
    """
    step = run.inside.step
    kind = max(('bfloat16', 'float16'), key=lambda n: step.by_dtype.get(n, 0)) if step else ''
    if not (step and run.on_cpu and kind in step.by_dtype) or step.flops < LEAST_FLOPS:
        return []
    spent_s = run.seconds('forward', 'backward') * step.by_dtype[kind] / sum(step.by_dtype.values())
    in_float32_s = 4 * step.flops * run.steps / FLOPS_PER_S / run.facts.threads
    if spent_s < max(2 * in_float32_s, 2 * LEAST_SHARE * run.train_s):
        return []
    saving_s = spent_s - in_float32_s
    return run.finding(
        'imitated_precision',
        kind,
        spent_s,
        (spent_s - 2 * in_float32_s, saving_s, spent_s - in_float32_s / 4),
        f'goes to arithmetic in {kind}, which this CPU runs far more slowly than float32.',
        'Train in float32 here: leave out autocast and mixed precision.',
        changes_results=True,
    )


def _prefixes(untrained: list[str], trained: list[str]) -> list[str]:
    """The shortest paths that hold no trained parameter."""
    taken = {name.rsplit('.', n)[0] for name in trained for n in range(name.count('.') + 1)}
    paths = ([name.rsplit('.', n)[0] for n in range(name.count('.'), -1, -1)] for name in untrained)
    return list(
        dict.fromkeys(next((p for p in each if p not in taken), each[-1]) for each in paths)
    )


@rule
def unused_gradients(run: Evidence) -> list[Finding]:
    """`unused_gradients`: 15% of the time goes to gradients that no optimizer holds, or that a
    script throws away. It suggests `freeze`.
    """
    step = run.inside.step
    if not (step and step.backward_s):
        return []
    spent_s = run.seconds('backward') * step.needless_s / step.backward_s
    if spent_s < LEAST_SHARE * run.train_s:
        return []
    site = step.needless_at and outside_the_model(step.needless_at)
    if not step.untrained:
        where = place_of(line) if site and (line := line_of(site)) else 'backward'
        return run.finding(
            'unused_gradients',
            where,
            spent_s,
            about(spent_s, 0.2),
            f'goes to gradients that are thrown away, for what {where} computes: its optimizer '
            'does not step after that backward.',
            'Detach its result for that loss, or compute it under torch.no_grad().',
            at=site,
        )
    layers = _prefixes(step.untrained, step.trained)
    return run.finding(
        'unused_gradients',
        a_few(layers),
        spent_s,
        (0.8 * spent_s, 1.03 * spent_s, 1.15 * spent_s),
        f'goes to gradients that no optimizer uses, for {a_few(layers)}.',
        'Freeze those layers with requires_grad_(False), or run them under torch.no_grad().',
        {'freeze': [*run.facts.frozen, *layers]},
        at=site,
        changes_results=True,  # the key also stops their BatchNorm statistics
    )


def _table_s(run: Evidence) -> float:
    """What a dense embedding takes of backward and of the optimizer."""
    step, optimizer = run.inside.step, run.inside.optimizer
    table = step.table if step else None
    if not (step and table and optimizer) or table.looked_up * 10 > table.rows:
        return 0.0
    in_backward_s = run.seconds('backward') * table.backward_s / (step.backward_s or 1)
    part = min(1.0, table.rows * table.width / (optimizer.parameters or 1))
    spent_s = in_backward_s + part * run.seconds('optimizer')
    return spent_s if spent_s >= 2 * LEAST_SHARE * run.train_s else 0.0


@rule
def dense_embedding(run: Evidence) -> list[Finding]:
    """`dense_embedding`: 30% of the time goes to the gradient and the update of a table of which a
    step reads under a tenth.
    """
    spent_s, step, optimizer = _table_s(run), run.inside.step, run.inside.optimizer
    if not (spent_s and step and step.table and optimizer):
        return []
    table, spent_s = step.table, run.with_the_first(spent_s)
    fix = 'Build it with sparse=True'
    if optimizer.name not in ('SGD', 'Adagrad', 'SparseAdam'):
        fix += f', and give it to SparseAdam, since {optimizer.name} takes no sparse gradient'
    return run.finding(
        'dense_embedding',
        f'{table.name} (Embedding)',
        spent_s,
        (0.8 * spent_s, 0.95 * spent_s, spent_s),
        f'goes to the dense gradient of the embedding {table.name}: a step reads at most '
        f'{table.looked_up:,} of its {table.rows:,} rows, and updates all.',
        f'{fix}.',
        changes_results=True,
    )


@rule
def padding(run: Evidence) -> Iterator[Finding]:
    """`padding`: 15% of the time goes to padding, in training or in a validation loader's
    `input_ids`.
    """
    step, in_validation = run.inside.step, run.inside.validation_padding
    if step and step.padding:
        model_s = run.seconds('forward', 'backward') if run.on_cpu else run.busy_s
        yield from _padded(run, step.padding, model_s, 'batches')
    if in_validation:
        yield from _padded(run, in_validation, run.seconds('validation'), 'validation batches')


def _padded(run: Evidence, found: Padding, model_s: float, batches: str) -> list[Finding]:
    (width, longest, mean), model_s = found, run.with_the_first(model_s)
    if longest < 0.7 * width:
        needed, fix = longest, 'Pad each batch only to its longest sequence.'
    elif mean < 0.55 * width:
        needed, fix = 1.1 * mean, 'Sort or bucket by length, so that a batch has like sequences.'
    else:
        return []
    spent_s = model_s * (1 - needed / width)
    if spent_s < LEAST_SHARE * run.train_s:
        return []
    return run.finding(
        'padding',
        f'input_ids and attention_mask of {batches}',
        spent_s,
        (0.8 * spent_s, spent_s, spent_s + 0.3 * (model_s - spent_s)),
        f'goes to padding: {batches} are {width:.0f} tokens wide, their longest sequence has '
        f'{longest:.0f}, and the mean is {mean:.0f}.',
        fix,
    )


@rule
def ignored_labels(run: Evidence) -> list[Finding]:
    """`ignored_labels`: 25% of the time goes to logits for labels that are ignored. That needs a
    cross-entropy over 256 classes or more, which ignores half of its labels.
    """
    step = run.inside.step
    if not (step and step.scores) or step.scores.ignored < 0.5:
        return []
    scores, watched_s = step.scores, step.forward_s + step.backward_s
    model_s = run.seconds('forward', 'backward') if run.on_cpu else watched_s * run.steps
    spent_s = run.with_the_first(model_s * scores.ignored * scores.seconds / (watched_s or 1))
    if spent_s < OPTIMIZER_SHARE * run.train_s:
        return []
    line = line_of(scores.site)
    where = place_of(line) if line else 'the loss'
    return run.finding(
        'ignored_labels',
        where,
        spent_s,
        about(spent_s, 0.2),
        f'goes to logits that the loss in {where} passes over: {scores.ignored:.0%} of its labels '
        f'are ignored, and each has {scores.classes:,} scores.',
        'Pick the positions that have a label first, and give only those to the output layer.',
        at=scores.site,
    )


# For each argument: what it does, the fix, and the part of the layer's time that the fix saves.
_SLOW_PATHS = {
    'need_weights': (
        'builds its attention weights, which rules out the fused kernel',
        'If nothing reads those weights, pass need_weights=False.',
        0.45,
    ),
    'PackedSequence': (
        'takes a PackedSequence, for which the CPU has no fast kernel',
        "Give it the padded batch, and pick each sequence's last real state. A layer that also "
        'runs backwards would then read the padding.',
        0.85,
    ),
}


@rule
def slow_paths(run: Evidence) -> Iterator[Finding]:
    """`slow_path`: half the time goes to `MultiheadAttention` with `need_weights`, or on the CPU to
    a recurrent layer with a `PackedSequence`.
    """
    calls = run.inside.step.calls if run.inside.step else []
    for argument, (what, fix, part) in _SLOW_PATHS.items():
        own = [each for each in calls if each.slow_path == argument]
        spent_s = run.with_the_first(run.forward_s(own) + run.backward_s(own))
        if own and spent_s >= 2 * OPTIMIZER_SHARE * run.train_s:
            line = line_of(own[0].site)
            where = place_of(line) if line else own[0].op
            summary = f'goes to the layer in {where}, which {what}.'
            saving_s = about(part * spent_s, 0.5)
            yield from run.finding(
                'slow_path', where, spent_s, saving_s, summary, fix, at=own[0].site
            )


@rule
def recomputation(run: Evidence) -> list[Finding]:
    """`recomputation`: activation checkpointing takes 15% of the time. It is a trade, so on a
    device it counts only if twice the peak memory is still free. It suggests a change of
    `activation_checkpointing`.
    """
    stacks, device = run.stacks('backward'), run.inside.device
    again = [each for each in stacks if is_in_a_forward(each.site)]
    is_roomy = run.on_cpu or bool(device and (device.free_mb or 0) > 2 * (device.peak_mb or 0))
    if sum(each.samples for each in again) < LEAST_SAMPLES or not is_roomy:
        return []
    spent_s = run.with_the_first(
        min(run.exposed_s(sum(each.seconds for each in again)), run.seconds('forward'))
    )
    if spent_s < LEAST_SHARE * run.train_s:
        return []
    return run.finding(
        'recomputation',
        'activation checkpointing (torch.utils.checkpoint)',
        spent_s,
        about(spent_s, 0.5),
        'goes to running layers again in backward, for activation checkpointing.',
        'Turn gradient checkpointing off, or use it on fewer layers, if the activations fit in '
        'memory.',
        {'activation_checkpointing': []} if run.facts.recomputes else None,
    )


@rule
def unfused_optimizer(run: Evidence) -> list[Finding]:
    """`unfused_optimizer`: an optimizer that has a fused kernel takes 25% of the time without it.
    It suggests `fused`.
    """
    optimizer, stacks = run.inside.optimizer, run.stacks('optimizer')
    if not (optimizer and optimizer.can_fuse):
        return []
    own = [
        s for s in stacks if passes_through(s.site, 'torch.optim') and 'zero_' not in s.site.call
    ]
    spent_s = sum(each.seconds for each in own) if run.on_cpu else run.seconds('optimizer')
    if spent_s < OPTIMIZER_SHARE * run.train_s:
        return []
    saving_s = spent_s * (FUSED_ON_HOST if run.on_cpu else FUSED_ON_DEVICE)
    saving_s *= 0.5 if optimizer.name == 'SGD' else 1  # which has few passes to fuse
    return run.finding(
        'unfused_optimizer',
        optimizer.name,
        spent_s,
        (0.6 * saving_s, saving_s, 0.9 * spent_s),
        f'goes to {optimizer.name}, which makes several passes over each of {optimizer.tensors:,} '
        'tensors.',
        'Use its fused kernel.' if run.facts.optimizer_in_config else 'Build it with fused=True.',
        {'optim_wrapper.optimizer.fused': True} if run.facts.optimizer_in_config else None,
    )


@rule
def page_faults(run: Evidence) -> list[Finding]:
    """`page_faults`: on the CPU with glibc, memory that a step frees goes back to the system, and
    getting it again takes 6% of the time. It suggests `keep_freed_memory`. That does not help
    tensors of over 32 MB, so let `tune` measure it.
    """
    spent_s = run.faulting_s
    return run.finding(
        'page_faults',
        "glibc's allocator",
        spent_s,
        (0.1 * spent_s, 0.8 * spent_s, 1.2 * spent_s),
        f'goes to page faults, {run.first.usage.page_faults / max(1, run.steps):,.0f} in a step: '
        'memory that a step frees goes back to the system, and the next must get it again.',
        'Keep freed memory in the process, which then holds its peak.',
        {'env_cfg.keep_freed_memory': True},
    )


@rule
def recompilation(run: Evidence) -> Iterator[Finding]:
    """`recompilation`: compiling again takes 15% of the time. It gives torch's reason, and for
    shapes suggests `compile.dynamic`.
    """
    stacks = [each for phase in (*COMPUTE, 'validation') for each in run.stacks(phase)]
    spent_s = sum(each.seconds for each in stacks if passes_through(each.site, COMPILING))
    worst = max(run.inside.recompiled, key=lambda each: each.times, default=None)
    if worst is None or worst.times < 2 or spent_s < LEAST_SHARE * run.train_s:
        return
    shapes = 'size mismatch' in worst.reason or '.size()' in worst.reason
    fix = 'Pass that value as a tensor, or keep it out of the compiled code.'
    yield from run.finding(
        'recompilation',
        place_of(worst.function),
        spent_s,
        about(0.95 * spent_s, 0.3),
        f'goes to compiling {place_of(worst.function)} again, {worst.times} times or more. The '
        f'last reason: {worst.reason}',
        'Compile for dynamic shapes, or pad to a few fixed ones.' if shapes else fix,
        {'compile.dynamic': True} if shapes and (run.facts.compile or run.facts.script) else None,
        at=Site([worst.function], '', []),
    )


@rule
def small_batch(run: Evidence) -> list[Finding]:
    """`small_batch`: over 100 steps or more, half the time is a fixed cost of each step, which a
    larger batch shares out. On the CPU that needs a batch of 8 or less, and on a device memory to
    spare. It suggests `batch_size`.
    """
    step, size = run.inside.step, run.batch_size
    if not (step and size and step.flops) or run.steps < LEAST_STEPS_FOR_A_LARGER_ONE:
        return []
    if run.on_cpu:
        needed_s = 2 * step.flops / FLOPS_PER_S / run.facts.threads * run.steps
        factor = math.ceil(32 / size) if size <= SMALL_BATCH else 1
    else:
        needed_s, device = run.busy_s, run.inside.device
        room = (
            device.free_mb / device.peak_mb if device and device.free_mb and device.peak_mb else 0
        )
        factor = min(4, int(0.8 * room) + 1)
    # What grows with the batch, or is another finding's, stays.
    slow = [s for s in run.stacks('forward') if not s.site.call.startswith('torch.')]
    model_s = run.seconds(*COMPUTE) - _table_s(run)
    fixed_s = model_s - needed_s - (sum(each.seconds for each in slow) if run.on_cpu else 0)
    # A forward far longer than backward holds other work, such as an evaluation.
    if run.on_cpu and run.seconds('forward') > 2 * run.seconds('backward'):
        return []
    if factor < 2 or fixed_s < 0.5 * run.train_s or step.anomaly or python_loops(run):
        return []
    saving_s = fixed_s * (1 - 1 / factor) * 0.95
    unit = 'cores' if run.on_cpu else 'device'
    return run.finding(
        'small_batch',
        f'batch_size={size}',
        fixed_s,
        (0.6 * saving_s, saving_s, fixed_s),
        f'is a fixed cost of each step: a batch of {size} is too small to keep the {unit} busy.',
        f'Use a batch of {size * factor}, and tune the learning rate again.',
        {'train_dataloader.batch_size': size * factor} if run.facts.loader_in_config else None,
        changes_results=True,
    )
