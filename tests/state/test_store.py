import errno
import gzip
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from mmengine.runner import load_checkpoint

from runner_pkg import Runner
from runner_pkg.analysis.diagnosis import diagnose
from runner_pkg.analysis.run import Run
from runner_pkg.cli.trials.processes import Trial
from runner_pkg.errors import CheckpointError, InputError
from runner_pkg.state import reading, saving
from tests import kit


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    needle = torch.load(path)['state_dict']['0.weight'].numpy().tobytes()
    data[data.index(needle)] ^= 1
    path.write_bytes(data)


DAMAGE = {
    'torn': lambda path: path.write_bytes(path.read_bytes()[:2000]),
    'empty': lambda path: path.write_bytes(b''),
    'text': lambda path: path.write_text('not a checkpoint'),
    'one bit': flip_a_weight,
}


@pytest.mark.parametrize('kind', DAMAGE)
def test_a_damaged_newest_file_is_named_and_passed_over(tmp_path, kind):
    whole = kit.train(kit.config(tmp_path))
    DAMAGE[kind](tmp_path / 'epoch_3.pth')
    (tmp_path / '.epoch_4.pth.1.writing').write_text('stray')
    resumed = kit.train(kit.config(tmp_path), resume=True)
    assert 'epoch_3.pth is damaged' in kit.log_of(
        resumed
    ) and 'epoch_2.pth after step 10' in kit.log_of(resumed)
    assert kit.weights(resumed) == kit.weights(whole) and not list(tmp_path.glob('.*writing'))


def test_it_stops_if_no_checkpoint_opens(tmp_path):
    (tmp_path / 'epoch_1.pth').write_bytes(b'PK')
    with pytest.raises(CheckpointError, match='No checkpoint in .* opens'):
        kit.train(kit.config(tmp_path), resume=True)
    assert kit.checkpoints(tmp_path) == ['epoch_1.pth']


def killed_at_call(cfg, count):
    """Dies at the given rename, removal or sync, which are the steps of a save."""
    left = [count]

    def dying(call):
        def wrapped(target, *args, **kwargs):
            if threading.current_thread().name.startswith('checkpoint writer'):
                left[0] -= 1
                if not left[0]:
                    os.killpg(0, signal.SIGKILL)
            return call(target, *args, **kwargs)

        return wrapped

    def arm(runner):
        runner.checkpointer.saver.writer.wait()
        for name in ('replace', 'unlink', 'fsync'):
            setattr(os, name, dying(getattr(os, name)))

    kit.train(cfg, kit.At('before_train_iter', 6, arm))


@pytest.mark.parametrize('count', range(1, 9))
def test_a_kill_at_each_point_of_a_save_leaves_a_good_checkpoint_and_no_lock(tmp_path, count):
    cfg = kit.config(tmp_path / 'killed')
    cfg['default_hooks']['checkpoint']['max_keep_ckpts'] = 1
    assert (
        Trial(tmp_path / 'output', killed_at_call, cfg, count).result(60).status == -signal.SIGKILL
    )
    assert diagnose(Run.at(tmp_path / 'killed')).state == 'killed'
    resumed = kit.train(cfg, resume=True)
    assert 'Resuming from' in kit.log_of(resumed) and kit.checkpoints(tmp_path / 'killed') == [
        'epoch_3.pth'
    ]
    assert kit.weights(resumed) == kit.weights(kit.train(kit.config(tmp_path / 'whole')))


def out_of_space(cfg):
    def limit(runner):
        runner.checkpointer.saver.writer.wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    kit.train(cfg, kit.At('before_train_iter', 6, limit))


def test_a_failed_write_is_loud_and_costs_no_earlier_checkpoint(tmp_path):
    cfg = kit.config(tmp_path / 'run', model=dict(type=kit.net, width=512))
    cfg['default_hooks']['checkpoint']['max_keep_ckpts'] = 1
    outcome = Trial(tmp_path / 'output', out_of_space, cfg).result(60)
    assert f'epoch_2.pth: {os.strerror(errno.EFBIG)}' in outcome.error
    assert kit.checkpoints(tmp_path / 'run') == ['epoch_1.pth'] and not list(
        tmp_path.rglob('*.writing')
    )


def test_a_folder_that_cannot_be_written_stops_the_run_before_a_step(tmp_path):
    (tmp_path / 'file').touch()
    cfg, calls = kit.config(tmp_path), kit.Calls()
    cfg['default_hooks']['checkpoint']['out_dir'] = str(tmp_path / 'file')
    with pytest.raises(InputError, match='cannot write to .*file'):
        kit.train(cfg, calls)
    assert not calls.at('before_train_iter')


def test_two_runs_cannot_train_in_one_folder(tmp_path):
    def second(runner):
        with pytest.raises(InputError, match=f'Another run \\(process {os.getpid()}'):
            kit.train(kit.config(tmp_path))

    kit.train(kit.config(tmp_path), kit.At('before_train_iter', 7, second))
    assert kit.checkpoints(tmp_path) == ['epoch_1.pth', 'epoch_2.pth', 'epoch_3.pth']


def test_a_fresh_run_sets_older_checkpoints_aside(tmp_path):
    kit.train(kit.config(tmp_path))
    before = (tmp_path / 'epoch_1.pth').read_bytes()
    runner = kit.train(kit.config(tmp_path, train_cfg=dict(max_epochs=1)))
    aside = tmp_path / f'before_{runner.timestamp}'
    assert kit.checkpoints(tmp_path) == ['epoch_1.pth'] and len(kit.checkpoints(aside)) == 3
    assert (aside / 'epoch_1.pth').read_bytes() == before and str(aside) in kit.log_of(runner)


def test_going_back_to_an_older_file_sets_the_later_ones_aside(tmp_path):
    kit.train(kit.config(tmp_path))
    with pytest.raises(kit.Crash):
        kit.train(kit.config(tmp_path), kit.crash_at(6), resume=str(tmp_path / 'epoch_1.pth'))
    assert kit.checkpoints(tmp_path) == ['epoch_1.pth']
    assert kit.checkpoints(next(tmp_path.glob('before_*'))) == ['epoch_2.pth', 'epoch_3.pth']


def test_a_background_save_equals_a_blocking_one(tmp_path, monkeypatch):
    cfg = kit.config(tmp_path / 'blocking', model=dict(type=kit.net, width=20_000))
    cfg['default_hooks']['checkpoint']['background'] = False
    kit.train(cfg)
    moved_on, write = threading.Event(), saving.write_checkpoint
    monkeypatch.setattr(
        saving, 'write_checkpoint', lambda *args: moved_on.wait(60) and write(*args)
    )
    cfg['default_hooks']['checkpoint']['background'] = True
    kit.train(
        cfg,
        kit.At('after_train_iter', 8, lambda _: moved_on.set()),
        work_dir=tmp_path / 'background',
    )
    for name in ('epoch_1.pth', 'epoch_2.pth'):
        first, second = (torch.load(tmp_path / each / name) for each in ('blocking', 'background'))
        for part in (lambda c: c['state_dict'], lambda c: c['optimizer']['state']):
            torch.testing.assert_close(part(first), part(second), rtol=0, atol=0)


def test_files_open_with_plain_torch_and_with_mmengine(tmp_path):
    runner = kit.train(kit.config(tmp_path))
    script = (
        'import sys, torch; c = torch.load(sys.argv[1], weights_only=True); '
        "print(c['runner_pkg']['format'], 'runner_pkg' in sys.modules)"
    )
    output = subprocess.check_output(
        [sys.executable, '-c', script, tmp_path / 'epoch_3.pth'], text=True
    )
    assert output.split() == ['2', 'False']
    model = kit.net()
    load_checkpoint(model, str(tmp_path / 'epoch_3.pth'), strict=True)
    assert torch.equal(model[0].weight, runner.model[0].weight)
    assert (tmp_path / 'last_checkpoint').read_text() == str(tmp_path / 'epoch_3.pth')


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_file_that_would_run_code_needs_trust(tmp_path):
    content = {'state_dict': kit.net().state_dict(), 'extra': Touches(tmp_path / 'ran')}
    torch.save(content, tmp_path / 'odd.pt', pickle_module=pickle)
    cfg = kit.config(tmp_path, load_from=str(tmp_path / 'odd.pt'))
    with pytest.raises(InputError, match='could run code.*--trust-checkpoint'):
        Runner.from_cfg(cfg).val()
    assert not (tmp_path / 'ran').exists()
    Runner.from_cfg({**cfg, 'trust_checkpoint': True}).val()
    assert (tmp_path / 'ran').exists()


def test_a_gzipped_file_opens_and_a_later_format_is_refused(tmp_path):
    torch.save({'runner_pkg': {'format': 1}, 'value': 7}, tmp_path / 'a')
    (tmp_path / 'b').write_bytes(gzip.compress((tmp_path / 'a').read_bytes()))
    assert reading.read(tmp_path / 'b')['value'] == 7
    torch.save({'runner_pkg': {'format': 3}}, tmp_path / 'a')
    with pytest.raises(CheckpointError, match='has format 3'):
        reading.read(tmp_path / 'a')
