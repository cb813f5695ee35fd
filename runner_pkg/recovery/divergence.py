"""Whether a batch or the rate made a run diverge: its batches are tried on earlier weights."""

import math
from dataclasses import dataclass, field, replace

import torch

from runner_pkg.data.samples import numbers_of
from runner_pkg.distributed import comm
from runner_pkg.distributed.fsdp import local_part
from runner_pkg.logs.failure import Failure
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.recovery.dry_run import DryRunStep, Outcome, norm_of
from runner_pkg.recovery.guilty_samples import BatchAtStep, Splitting
from runner_pkg.snapshot.snapshot import Snapshot, restoring, snapshot_of

STEPS_BEFORE, STEPS_AFTER = 8, 2
_STANDS_OUT = 5  # times the largest of the others
_WEIGHTS_GROWN = 100


@dataclass
class LossHistory:
    """What a replay notes of the steps around `loss_spike`. The dicts are by step."""

    loss_spike: int
    batches: list[BatchAtStep] = field(default_factory=list)
    weights: Snapshot | None = None  # before the first of the batches
    weight_norm: float = 0.0
    losses: dict[int, float] = field(default_factory=dict)
    gradient_norms: dict[int, float] = field(default_factory=dict)
    rates: dict[int, float] = field(default_factory=dict)

    def wants(self, step: int) -> bool:
        return self.loss_spike - STEPS_BEFORE <= step <= self.loss_spike + STEPS_AFTER

    def note(self, at_step: BatchAtStep, train_module: TrainModule) -> None:
        """Before a step that it wants."""
        if self.weights is None:
            self.weights = snapshot_of(*train_module.parameters())
            self.weight_norm = norm_of(_weights_of(train_module))
        self.batches.append(at_step)
        groups = train_module.wrappers[0].optimizer.param_groups
        self.rates[at_step.step] = max(float(group.get('lr') or 0) for group in groups)

    def have_weights_blown_up(self, train_module: TrainModule) -> bool:
        has_grown = norm_of(_weights_of(train_module)) > _WEIGHTS_GROWN * self.weight_norm > 0
        return comm.any_rank([has_grown])[0]


def _weights_of(train_module: TrainModule) -> list[torch.Tensor]:
    return [local_part(each.detach()) for each in train_module.parameters()]


def _size(value: float) -> float:
    return abs(value) if math.isfinite(value) else math.inf


def describe(dry_run: DryRunStep, history: LossHistory) -> Failure:
    with restoring(snapshot_of(*dry_run.train_module.parameters())):
        assert history.weights is not None
        history.weights.restore()
        outcomes = [dry_run.attempt(at_step.batch) for at_step in history.batches]
        by_rank = comm.all_gather([(_size(o.loss), _size(o.gradient_norm)) for o in outcomes])
        by_step = list(zip(*by_rank, strict=True))
        sizes = [(max(s[0] for s in each), max(s[1] for s in each)) for each in by_step]
        for number, at_step in enumerate(history.batches):
            others = sizes[:number] + sizes[number + 1 :]
            usual = max((s[0] for s in others), default=0), max((s[1] for s in others), default=0)
            if others and _stands_out(sizes[number], usual):
                rank = by_step[number].index(max(by_step[number]))
                return _by_a_batch(dry_run, history, at_step.of_rank(rank), sizes[number], usual)
    return _by_the_rate(history)


def _stands_out(sizes: tuple[float, float], usual: tuple[float, float]) -> bool:
    return any(size > _STANDS_OUT * most for size, most in zip(sizes, usual, strict=True))


def _by_a_batch(
    dry_run: DryRunStep,
    history: LossHistory,
    at_step: BatchAtStep,
    sizes: tuple[float, float],
    usual: tuple[float, float],
) -> Failure:
    # A guilty sample weighs more in a part than in the whole. So does any other, but far less.
    limits = [
        math.sqrt(min(size, 1e6 * most) * most) for size, most in zip(sizes, usual, strict=True)
    ]
    which = 0 if sizes[0] > _STANDS_OUT * usual[0] else 1

    def fails(outcome: Outcome) -> bool:
        size = _size((outcome.loss, outcome.gradient_norm)[which])
        return size > max(limits[which], _STANDS_OUT * usual[which])

    rows = Splitting(dry_run, at_step, fails).guilty_rows()
    return Failure(
        cause='diverged_batch',
        step=at_step.step,
        rank=at_step.rank,
        samples=at_step.samples(rows),
        batch=numbers_of(at_step.indices),
        reproduced=True,
        summary=f'The run diverged {at_step.when}, and that batch is to blame'
        + (f': {at_step.naming(rows)}.' if rows else '.'),
    ).adding(
        f'On the weights from before step {history.batches[0].step}, it gives a loss of '
        f'{sizes[0]:.3g} and a gradient norm of {sizes[1]:.3g}; the batches around it, at most '
        f'{usual[0]:.3g} and {usual[1]:.3g}.',
        'Look at that data, or set optim_wrapper.clip_grad=dict(max_norm=...).',
    )


def _by_the_rate(history: LossHistory) -> Failure:
    norms, losses = comm.broadcast((history.gradient_norms, history.losses))
    first, step = history.batches[0].step, history.loss_spike
    for earlier in sorted(each for each in norms if first < each < step):
        before = [norm for at, norm in norms.items() if at < earlier]
        if before and all(
            norms[at] > _STANDS_OUT * max(before) for at in norms if earlier <= at < step
        ):
            step = earlier
            break
    rates = [rate for at, rate in history.rates.items() if at < step] or list(
        history.rates.values()
    )
    rate = f'{rates[-1]:.3g}' + (f', up from {rates[0]:.3g}' if rates[-1] > rates[0] else '')
    shown = [at for at in range(step - 1, step + STEPS_AFTER + 1) if at in losses]
    failure = Failure(cause='diverged_rate', step=step, reproduced=True)
    return replace(
        failure,
        summary=f'The run diverged at step {step}, and the rate is to blame: it was {rate}.',
    ).adding(
        f'From step {shown[0]} the loss went {", ".join(f"{losses[at]:.3g}" for at in shown)}.'
        if shown
        else '',
        f'On the weights from before step {first}, none of the batches up to step '
        f'{history.batches[-1].step} stands out.',
        'Lower the rate, warm it up, or set optim_wrapper.clip_grad=dict(max_norm=...).',
    )
