"""What one forked process does: build a row, run it by hand or on the Runner, save the result."""

import json
import os
import pickle
import threading
import traceback
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import mmengine.device.utils
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from runner_pkg import Runner
from runner_pkg.errors import InputError, RunError
from runner_pkg.hooks import Hook
from tests.conformance.loop import EPOCHS, SEED, Loop, seed_all
from tests.conformance.samples import STEPS_PER_EPOCH
from tests.device.tools import DEVICE

# These fields of a record measure the machine.
_MEASURED = (
    'tokens_per_s',
    'time',
    'data_time',
    'samples_per_s',
    'memory_mb',
    'eta_s',
    'duration_s',
)


@dataclass(frozen=True)
class Signal:
    """Sent at a hook's `stage`, the first time that `runner.iter` is at least `iter` there; or
    `delay_s` later, whatever the run is then doing."""

    number: int
    stage: str
    iter: int
    delay_s: float = 0.0


@dataclass(frozen=True)
class Plan:
    action: str = 'train'  # or 'validate' or 'predict'
    by_hand: bool = False
    device: str = 'cuda' if DEVICE == 'cuda' else 'cpu'
    ranks: int = 1
    window: int = 1
    epochs: int = EPOCHS
    signal: Signal | None = None
    nan_step: int | None = None  # counted from 1
    keys: dict = field(default_factory=dict)  # more keys for the Runner


@dataclass
class Result:
    """`error` is the traceback of what the Runner raised. Tensors are lists."""

    state: dict = field(default_factory=dict)
    records: list = field(default_factory=list)
    metrics: dict = field(default_factory=dict)
    predictions: list = field(default_factory=list)
    warnings: list = field(default_factory=list)
    steps: int = 0
    peak_bytes: int = 0
    compilations: int = 0
    exit_status: int = 0
    error: str = ''
    refused: bool = False


def main(row, plan, work_dir, scratch, rank):
    """An error outside the Runner is the row's or the harness's, and leaves no result."""
    mmengine.device.utils.DEVICE = plan.device
    if plan.ranks > 1:
        meeting = f'file://{scratch}/rendezvous'
        dist.init_process_group('gloo', meeting, rank=rank, world_size=plan.ranks)
    os.chdir(scratch)
    torch.use_deterministic_algorithms(plan.device == 'cuda')
    seed_all(SEED)
    job = row(plan.device)
    result = _by_hand(job, plan) if plan.by_hand else _on_the_runner(job, plan, work_dir, rank)
    if plan.device == 'sim':
        result.peak_bytes = torch.sim.max_memory_allocated()
    result.compilations = torch._dynamo.utils.counters['stats']['unique_graphs']
    if plan.action == 'train' and not (result.error or result.exit_status):
        result.state = _state_of(job)
    Path(scratch, f'rank{rank}.pickle').write_bytes(pickle.dumps(result))


def _by_hand(job, plan):
    loop = Loop(job, plan.window)
    if plan.action == 'validate':
        return Result(metrics=loop.validate())
    if plan.action == 'predict':
        return Result(predictions=loop.predict())
    loop.train()
    return Result(steps=loop.steps)


def _on_the_runner(job, plan, work_dir, rank):
    config = _config(job, plan, work_dir)
    result, updates, lines = Result(), [], []
    register_optimizer_step_post_hook(lambda *_: updates.append(True))
    try:
        runner = Runner(**config)
        runner.register_hook(_harness_hook(plan, rank))
        if plan.nan_step:
            _plant_nan(runner, job.model, plan.nan_step)
        if plan.action == 'validate':
            result.metrics = runner.val()
        elif plan.action == 'predict':
            path = runner.predict(job.val_loader)
            lines = [] if rank else path.read_text().splitlines()
        else:
            runner.train()
            result.steps = runner.iter
            result.records = [_without_measurements(record) for record in runner.history]
    except SystemExit as stop:
        result.exit_status = stop.code
    except Exception as error:
        result.error = traceback.format_exc()
        result.refused = isinstance(error, InputError | RunError) and not updates
    result.predictions = [job.prediction_in(json.loads(line)) for line in lines]
    return result


def _config(job, plan, work_dir):
    config = dict(
        job.config(),
        work_dir=str(work_dir),
        device=plan.device,
        train_cfg=dict(max_epochs=plan.epochs),
        randomness=dict(seed=SEED, deterministic=plan.device == 'cuda'),
        # The clock decides which step they watch, so they are on only where a column asks.
        probes=False,
        default_hooks=dict(logger=dict(interval=3)),
    )
    if job.counts_steps:
        steps = STEPS_PER_EPOCH // plan.ranks
        limit = plan.epochs * steps
        config['train_cfg'] = dict(by_epoch=False, max_iters=limit, val_interval=steps)
        # A run's last step is always logged, so a shorter run must end where a window does.
        config['default_hooks'] = dict(logger=dict(interval=steps))
    if plan.window > 1:
        config['optim_wrapper'] = job.accumulating(config['optim_wrapper'], plan.window)
    hooks = {**config['default_hooks'], **plan.keys.get('default_hooks', {})}
    return {**config, **plan.keys, 'default_hooks': hooks}


def _harness_hook(plan, rank):
    """It has no attributes, so that it adds nothing to a checkpoint."""

    def send_if_due(runner, stage):
        due = plan.signal
        if due and due.stage == stage and runner.iter >= due.iter:
            send = partial(os.killpg, 0, due.number)  # to the workers too, as a scheduler does
            if due.delay_s:
                threading.Timer(due.delay_s, send).start()
            else:
                send()

    class Harness(Hook):
        def before_train(self, runner):
            if plan.ranks > 1:  # as a script does, so that the loop can draw the same noise
                seed_all(SEED + rank)

        def before_train_iter(self, runner, batch_idx, data_batch=None):
            send_if_due(runner, 'before_train_iter')

        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            send_if_due(runner, 'after_train_iter')

        def before_val_iter(self, runner, batch_idx, data_batch=None):
            if batch_idx == 1:
                send_if_due(runner, 'before_val_iter')

    return Harness()


def _plant_nan(runner, model, step):
    """The first layer that is trained gives NaN whenever that step runs, as for a bad batch."""

    def spoil(module, inputs, output):
        if runner.iter + 1 == step and torch.is_grad_enabled():
            return output * float('nan')
        return output

    layers = [m for m in model.modules() if any(p.requires_grad for p in m.parameters(False))]
    layers[0].register_forward_hook(spoil)


def _state_of(job):
    parts = {'model': job.model.state_dict(), 'user': job.user_state()}
    if isinstance(job.loss, torch.nn.Module):
        parts['loss'] = job.loss.state_dict()
    return {
        f'{part}.{name}': torch.as_tensor(value).detach().cpu().tolist()
        for part, values in parts.items()
        for name, value in values.items()
    }


def _without_measurements(record):
    return {name: value for name, value in record.items() if name not in _MEASURED}
