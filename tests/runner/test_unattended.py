"""What lets a run finish with nobody watching: signals, requeues, hangs, and saves by the clock."""

import ctypes
import faulthandler
import json
import os
import signal
import threading
import time

import pytest
import torch

from runner_pkg import ConfigError
from runner_pkg.cli import main
from runner_pkg.cli.trials.processes import Trial
from runner_pkg.loops.triggers import ClockTrigger
from runner_pkg.recovery import watchdog
from tests import clock, kit


def in_a_job(folder, function, *arguments):
    script = folder / 'scontrol'
    script.write_text(f'#!/bin/sh\necho "$@" >> {folder}/asked\n')
    script.chmod(0o755)
    os.environ.update(SLURM_JOB_ID='42', PATH=f'{folder}:{os.environ["PATH"]}')
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    function(*arguments)


def asked(folder):
    return (folder / 'asked').read_text() if (folder / 'asked').exists() else ''


@pytest.mark.parametrize('number', [signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM])
def test_a_warning_signal_saves_and_requeues_and_a_cancel_only_saves(tmp_path, monkeypatch, number):
    cfg = kit.config(tmp_path / 'run', workers=1, requeue=True)
    arguments = (kit.train_until_signalled, cfg, 'before_train_iter', 6, number)
    assert Trial(tmp_path / 'out', in_a_job, tmp_path, *arguments).result(60).status == 128 + number
    assert asked(tmp_path) == ('' if number == signal.SIGTERM else 'requeue 42\n')
    monkeypatch.setenv('SLURM_RESTART_COUNT', '1')
    with pytest.raises(ConfigError, match='no Slurm job'):
        kit.train(cfg)
    assert 'iter_7.pth after step 7' in kit.log_of(kit.train(cfg, requeue=False))


def test_a_signal_that_is_ignored_stays_so(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        hangup = kit.signal_at('before_train_iter', 3, signal.SIGHUP)
        assert kit.train(kit.config(tmp_path), hangup).iter == 15
    finally:
        signal.signal(signal.SIGHUP, before)


def hang(cfg, holds_the_lock):
    watchdog.BACKSTOP_S = 0.5

    armed, arm = threading.Event(), faulthandler.dump_traceback_later
    clock.install()

    def stall(runner):
        clock.sleep(100)
        threading.Event().wait()

    def stall_for_good(runner):
        """The backstop is a thread in C with a real clock, so it is armed only now."""

        def arm_and_tell(*args, **kwargs):
            arm(*args, **kwargs)
            armed.set()

        faulthandler.dump_traceback_later = arm_and_tell
        armed.wait()
        ctypes.PyDLL(None).system(b'sleep 100')

    faulthandler.dump_traceback_later = lambda *args, **kwargs: None
    busy = kit.At('after_train_iter', None, lambda runner: clock.compute(0.01))
    kit.train(
        cfg, busy, kit.At('before_train_iter', 7, stall_for_good if holds_the_lock else stall)
    )


@pytest.mark.parametrize('holds_the_lock', [False, True])
def test_the_watchdog_ends_a_hung_run(tmp_path, holds_the_lock):
    cfg = kit.config(tmp_path / 'run', watchdog=dict(timeout=1, exit=True), requeue=True)
    outcome = Trial(tmp_path / 'out', in_a_job, tmp_path, hang, cfg, holds_the_lock).result(60)
    assert (
        outcome.status == (1 if holds_the_lock else 124)
        and 'stall' in (tmp_path / 'out').read_text()
    )
    assert bool(asked(tmp_path)) != holds_the_lock and kit.checkpoints(tmp_path / 'run') == [
        'epoch_1.pth'
    ]


@pytest.mark.parametrize('given', [dict(exits=True), dict(exit='no'), dict(timeout='soon')])
def test_a_mistake_in_the_watchdogs_settings_is_refused(tmp_path, given):
    with pytest.raises(ConfigError, match='watchdog'):
        kit.train(kit.config(tmp_path, watchdog=given))


def test_the_clock_fires_once_in_each_period():
    now = [0.0]
    trigger, fired = ClockTrigger(10, lambda: now[0]), []
    for step in range(1, 13):
        now[0] += 3
        fired += [step] if trigger.due(step) else []
    assert fired == [4, 8, 12]


def test_a_checkpoint_hook_saves_by_the_clock_and_at_the_end(tmp_path):
    cfg = kit.config(tmp_path, default_hooks=dict(checkpoint=dict(interval='15m')))

    def let_time_pass(runner):
        runner.hooks[-1]._clock._fired_at -= 900

    kit.train(cfg, kit.At('before_train_iter', 6, let_time_pass))
    assert kit.checkpoints(tmp_path) == ['iter_15.pth', 'iter_7.pth']


def test_the_report_covers_all_restarts(tmp_path, capsys, costed_operators):
    kit.train(kit.config(tmp_path))  # another run, which is set aside
    for step, resume in ((3, False), (8, True), (7, True)):
        with pytest.raises(kit.Crash):
            kit.train(kit.config(tmp_path), kit.crash_at(step), resume=resume)
    kit.train(kit.config(tmp_path), resume=True)
    capsys.readouterr()
    assert main(['report', str(tmp_path), '--json']) == 0
    whole = json.loads(capsys.readouterr().out)['whole_run']
    assert [each['steps_kept'] for each in whole['attempts']] == [0, 5, 0, 10]
    assert (whole['steps_kept'], whole['steps_redone'], whole['failures'], whole['saves']) == (
        15,
        8,
        3,
        3,
    )
    between_s = (whole['kept_s'] + whole['redone_s']) / 3
    assert whole['interval_s'] == pytest.approx((2 * whole['saves_s'] / 3 * between_s) ** 0.5)
    assert main(['report', str(tmp_path)]) == 0
    assert "CheckpointHook(interval='1s')" in capsys.readouterr().out
    assert '8 done twice' in (tmp_path / 'report.html').read_text()


def test_a_task_of_an_array_requeues_itself_alone(tmp_path):
    cfg = kit.config(tmp_path / 'run', requeue=True, max_time=1e-3)
    assert not Trial(tmp_path / 'out', in_a_job, tmp_path, as_task, cfg).result(60).error
    assert asked(tmp_path) == 'requeue 42_7\n'


def as_task(cfg):
    os.environ.update(SLURM_ARRAY_JOB_ID='42', SLURM_ARRAY_TASK_ID='7')
    kit.train(cfg)


def spend_long_in_one_phase(cfg, how):
    """Eighty times the limit, of which thirty would end a process that is idle."""
    watchdog.LEAST_S, watchdog.TIMES_USUAL, watchdog._WINDOW_S = 0.05, 0, 4.0

    def spend(runner):
        deadline = time.monotonic() + (60 if how == 'idle' else 4)
        while time.monotonic() < deadline:
            if how != 'computing':
                time.sleep(0.05)
            if how == 'writing':
                with open(f'{runner.work_dir}/large', 'ab') as file:
                    file.write(bytes(8192))

    kit.train(cfg, kit.At('before_train_iter', 3, spend))


@pytest.mark.slow
@pytest.mark.parametrize('how', ['computing', 'writing', 'idle'])
def test_with_no_timeout_the_watchdog_ends_only_a_process_that_is_idle(tmp_path, how):
    cfg = kit.config(tmp_path / 'run', watchdog=dict(exit=True))
    outcome = Trial(tmp_path / 'out', spend_long_in_one_phase, cfg, how).result(90)
    assert 'Watchdog: no progress' in (tmp_path / 'out').read_text()
    assert outcome.status == 124 if how == 'idle' else not outcome.error


def hang_in_a_save(cfg):
    os.environ['SLURM_RESTART_COUNT'], watchdog.BACKSTOP_S = '3', 2.0
    torch.save = lambda *_: threading.Event().wait()
    kit.train(cfg)


@pytest.mark.slow
def test_a_save_that_never_ends_does_not_requeue_for_ever(tmp_path):
    cfg = kit.config(tmp_path / 'run', watchdog=dict(timeout=1, exit=True), requeue=True)
    outcome = Trial(tmp_path / 'out', in_a_job, tmp_path, hang_in_a_save, cfg).result(60)
    assert outcome.status == 124 and not asked(tmp_path)
