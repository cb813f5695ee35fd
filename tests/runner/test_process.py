"""The process stays the user's. docs/reference/process.md lists what a run does to it."""

import multiprocessing
import subprocess
import sys

import pytest

from runner_pkg.cli.trials.processes import Trial
from tests import kit

pytestmark = pytest.mark.slow  # each starts a Python

STATE = """
import gc, multiprocessing, os, resource, signal, sys, threading, time, warnings
import cv2, torch
from torch.nn.modules import module
from torch.optim import optimizer
from mmengine.model import BaseDataPreprocessor
from runner_pkg import Runner
from runner_pkg.compat import heap
from tests import kit

def state():
    return dict(
        start_method=multiprocessing.get_start_method(allow_none=True),
        threads_of_libraries=(cv2.getNumThreads(), torch.get_num_threads()),
        limits=resource.getrlimit(resource.RLIMIT_NOFILE),
        handlers=[signal.getsignal(number) for number in signal.Signals],
        blocked=signal.pthread_sigmask(signal.SIG_BLOCK, []),
        timers=open('/proc/self/timers').read() if os.path.exists('/proc/self/timers') else '',
        collector=(gc.get_threshold(), gc.get_freeze_count(), len(gc.callbacks)),
        interpreter=(sys.gettrace(), sys.getprofile(), sys.getswitchinterval(), sys.excepthook),
        places=(os.getcwd(), list(sys.path), dict(os.environ)),
        threads=sorted(thread.name for thread in threading.enumerate()),
        patched=(torch.autograd.backward, torch.utils.data.DataLoader.__iter__,
                 BaseDataPreprocessor.cast_data),
        hooks=[len(hooks) for hooks in (module._global_forward_hooks,
               module._global_forward_pre_hooks, optimizer._global_optimizer_post_hooks)],
        torch=(torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(),
               torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32),
    )

torch.optim.SGD([torch.ones(1)]).step()  # torch imports its compiler, which sets variables
import matplotlib.pyplot
multiprocessing.set_start_method('spawn')
cv2.setNumThreads(2)
resource.setrlimit(resource.RLIMIT_NOFILE, (500, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
heap._libc.mallopt = lambda *_: sys.exit('The allocator was changed.')
before = state()
for make, hooks in ((kit.config, []), (kit.base_model_config, []), (kit.config, [kit.crash_at(3)])):
    try:
        kit.train(make(sys.argv[1], env_cfg=dict(gc_freeze=True, gc_threshold=9999)), *hooks)
    except kit.Crash:
        pass
    changed = {key: (before[key], now) for key, now in state().items() if now != before[key]}
    assert not changed, changed
"""
WITHOUT_UNIX = """
import sys
import mmengine.runner, psutil, torch, torch._dynamo  # what they need is their own matter
for name in ('fcntl', 'grp', 'posix', 'pty', 'pwd', 'resource', 'syslog', 'termios', 'tty'):
    sys.modules[name] = None
import runner_pkg
from tests import kit

kit.train(kit.config(sys.argv[1], train_cfg=dict(max_epochs=1)))
assert kit.train(kit.config(sys.argv[1]), resume=True).iter == 15
"""


def run(script, *arguments):
    line = [sys.executable, '-c', script, *arguments]
    done = subprocess.run(line, cwd=kit.ROOT, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


def test_a_run_puts_back_all_that_it_changes_even_if_it_fails(tmp_path):
    assert run(STATE, tmp_path).count('Training ') == 3


def test_a_plain_training_needs_no_module_that_only_unix_has(tmp_path):
    assert 'cannot be locked against a second run' in run(WITHOUT_UNIX, tmp_path)


FORK_SERVER = """
import multiprocessing, signal, sys
from tests import kit

context = multiprocessing.get_context('forkserver')
context.set_forkserver_preload(['tests.kit'])
cfg = kit.config(sys.argv[1], workers=1, train_cfg=dict(max_epochs=1))
cfg.update(val_dataloader=None, val_evaluator=None)
cfg['train_dataloader']['multiprocessing_context'] = 'forkserver'
kit.train(cfg)
with context.Pool(1) as pool:
    print('Blocked:', list(pool.apply(signal.pthread_sigmask, (signal.SIG_BLOCK, []))))
    pool.close()
    pool.join()
"""


def test_a_fork_server_that_a_loader_starts_blocks_no_signal_of_later_processes(tmp_path):
    assert 'Blocked: []' in run(FORK_SERVER, tmp_path)


STOPPED = """
import os, signal, sys, threading, time
from tests import kit

def stop(runner):
    threading.Timer(float(sys.argv[5]), os.killpg, (0, signal.SIGTERM)).start()

os.setsid()
cfg = kit.config(sys.argv[1], workers=1)
cfg['train_dataloader'].update(multiprocessing_context=sys.argv[2])
cfg['train_dataloader']['dataset'].update(sleep_s=0.05)
try:
    kit.train(cfg, kit.At(sys.argv[3], int(sys.argv[4]), stop))
except SystemExit as ending:
    print('Status', ending.code)
"""


@pytest.mark.parametrize(
    'moment',
    [
        ('after_train_iter', '2', '0.05'),
        ('before_train_epoch', '0', '0.03'),
        ('before_train_epoch', '0', '1'),
    ],
)
def test_a_signal_to_the_group_stops_a_run_whose_workers_come_from_a_fork_server(tmp_path, moment):
    output = run(STOPPED, tmp_path, 'forkserver', *moment)
    assert 'Status 143' in output and 'Saved' in output


def start_method():
    return multiprocessing.get_start_method()


def test_a_trial_starts_its_workers_as_a_plain_run_would(tmp_path):
    method = Trial(tmp_path / 'out', start_method).result(60).value
    assert method == multiprocessing.get_all_start_methods()[0]


KILLED = """
import os, signal, sys
from tests import kit

cfg = kit.config(sys.argv[1], workers=1)
cfg['train_dataloader'].update(multiprocessing_context='forkserver')
kit.train(cfg, kit.signal_at('before_train_iter', 2, signal.SIGKILL))
"""


def test_a_fork_servers_workers_do_not_outlive_a_killed_run(tmp_path):
    """They hold its output open, so reading that to its end waits for them."""
    line = [sys.executable, '-c', KILLED, tmp_path]
    assert subprocess.run(line, cwd=kit.ROOT, capture_output=True, timeout=90).returncode == -9
