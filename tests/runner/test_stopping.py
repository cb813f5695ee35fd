import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

from runner_pkg import Runner
from runner_pkg.cli.trials.processes import Trial
from runner_pkg.errors import NonFiniteError
from tests import clock, kit

EMA = [dict(type='EMAHook', momentum=0.1)]


@pytest.mark.parametrize(
    'stage, step, number, workers',
    [
        ('before_train_iter', 6, signal.SIGTERM, 2),
        ('after_train_iter', 4, signal.SIGINT, 2),
        ('after_val_iter', 10, signal.SIGTERM, 0),
        ('before_val_iter', 5, signal.SIGINT, 2),
    ],
)
def test_a_signal_to_the_whole_group_saves_and_the_run_resumes_exactly(
    tmp_path, stage, step, number, workers
):
    keys = dict(workers=workers, persistent=True, every=100, custom_hooks=EMA)
    cfg = kit.config(tmp_path / 'stopped', **keys)
    trial = Trial(tmp_path / 'output', kit.train_until_signalled, cfg, stage, step, number)
    trial._process.join(60)
    left = [
        p
        for p in psutil.process_iter(['status'])
        if p.info['status'] != 'zombie' and _group(p) == trial.pid
    ]
    assert (trial.result().status, left) == (128 + number, [])
    saved = step + ('train' in stage)
    assert kit.checkpoints(tmp_path / 'stopped') == [f'iter_{saved}.pth']
    resumed = kit.train(cfg, resume=True)
    assert kit.weights(resumed) == kit.weights(kit.train(kit.config(tmp_path / 'whole', **keys)))
    assert [r['iter'] for r in kit.records(tmp_path / 'stopped', 'val')] == [5, 10, 15]


def _group(process):
    try:
        return os.getpgid(process.pid)
    except ProcessLookupError:
        return None


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    twice = [kit.signal_at('before_train_iter', 2, signal.SIGINT) for _ in range(2)]
    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        kit.train(kit.config(tmp_path), *twice)
    assert kit.checkpoints(tmp_path) == [] and signal.getsignal(signal.SIGINT) is before


def test_max_time_saves_and_stops(tmp_path, fake_clock):
    cfg = kit.config(tmp_path / 'a')
    stopped = kit.train(
        cfg, kit.At('before_train_iter', None, lambda _: clock.sleep(25)), max_time='1m'
    )
    assert kit.checkpoints(tmp_path / 'a') == ['iter_3.pth'] and 'max_time' in kit.log_of(stopped)
    assert kit.weights(kit.train(cfg, resume=True)) == kit.weights(
        kit.train(kit.config(tmp_path / 'b'))
    )


def poison(runner):
    runner.model[0].weight.data.fill_(float('nan'))


@pytest.mark.parametrize('interval', [1, 1000])
def test_a_nan_loss_names_its_first_step_and_keeps_the_good_checkpoint(tmp_path, interval):
    cfg = kit.config(tmp_path)
    cfg['default_hooks']['logger']['interval'] = interval
    cfg['default_hooks']['checkpoint']['max_keep_ckpts'] = 1
    with pytest.raises(NonFiniteError, match='at step 7\\.'):
        kit.train(cfg, kit.At('before_train_iter', 6, poison))
    assert kit.checkpoints(tmp_path) == ['epoch_1.pth']


def test_nan_weights_behind_a_finite_loss_are_not_saved(tmp_path):
    with pytest.raises(NonFiniteError, match='0.weight is NaN or infinite after step 15'):
        kit.train(kit.config(tmp_path), kit.At('after_train_iter', 14, poison))
    assert kit.checkpoints(tmp_path) == ['epoch_1.pth', 'epoch_2.pth']


def test_the_check_can_be_switched_off(tmp_path):
    runner = kit.train(
        kit.config(tmp_path, check_finite=False), kit.At('before_train_iter', 6, poison)
    )
    assert runner.iter == 15


def test_an_overflow_that_the_scaler_handles_is_no_error(tmp_path):
    def loss(scores, labels):
        return torch.nn.functional.cross_entropy(scores, labels) * (
            float('inf') if runner.iter == 3 else 1
        )

    cfg = kit.config(tmp_path, loss=loss)
    cfg['optim_wrapper'].update(
        type='AmpOptimWrapper', dtype='float16', loss_scale=dict(init_scale=8)
    )
    runner = Runner.from_cfg(cfg)
    runner.train()
    assert runner.iter == 15 and runner.optim_wrapper.loss_scaler.get_scale() == 4


def stuck_on_seven(point):
    if torch.equal(point, kit.Points().points[7]):
        for _ in range(600):
            if any(
                'at step 2, in data_wait' in log.read_text() for log in Path.cwd().glob('*/*.log')
            ):
                break
            time.sleep(0.05)
    return point


def test_the_watchdog_gives_the_batch_and_the_workers_stacks(here):
    """The worker waits for the report, so a slow machine can only add reports."""
    cfg = kit.config(here, workers=1, noisy=False, watchdog=0.6)
    cfg['train_dataloader'].update(shuffle=False, dataset=kit.Points(transform=stuck_on_seven))
    log = kit.log_of(kit.train(cfg))
    assert 'at step 2, in data_wait' in log and '[4, 5, 6, 7]' in log and 'in stuck_on_seven' in log
    assert not any(thread.name == 'watchdog' for thread in threading.enumerate())
