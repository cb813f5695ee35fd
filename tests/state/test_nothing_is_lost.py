"""No command destroys a file that no setting gave up."""

import os
import random
import shutil
import sys
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner_pkg.cli import main
from runner_pkg.cli.trials.processes import Trial
from runner_pkg.cli.trials.smoke import smoke
from runner_pkg.data.batches import digest_of
from runner_pkg.errors import CheckpointError, ConfigError
from runner_pkg.state import reading
from tests import kit


def models(folder, pattern='*'):
    """The weights in each checkpoint, wherever it lies."""
    paths = (each for each in folder.rglob(pattern) if each.suffix in ('.pth', '.pt'))
    return {digest_of(torch.load(path)['state_dict']): path for path in paths}


COMMANDS = st.tuples(
    st.sampled_from(['fresh', 'resume', 'older', 'best', 'fails', 'smoke']),
    st.sampled_from([None, 'model_{}.pt']),
    st.sampled_from([None, 7, 12]),
)


@pytest.mark.slow
@settings(max_examples=12)
@given(commands=st.lists(COMMANDS, min_size=2, max_size=4))
def test_every_model_stays_reachable(tmp_path_factory, commands):
    folder, held = tmp_path_factory.mktemp('run'), {}
    for number, (command, template, crash) in enumerate(
        [('fresh', commands[0][1], None), *commands]
    ):
        cfg = kit.config(
            folder, val_evaluator=dict(type=kit.Scripted, scores=[1, 2, 3]), probes=False
        )
        cfg['default_hooks']['checkpoint'].update(save_best='acc', filename_tmpl=template)
        cfg['loss']['label_smoothing'] = number / 10  # so that no run repeats another's weights
        files = {'older': [*folder.glob('[em]*_1.p*')], 'best': [*folder.glob('best_*')]}
        resume = str(files[command][0]) if files.get(command) else command == 'resume'
        with suppress(kit.Crash, ConfigError):  # a finished run refuses another config
            if command == 'smoke':
                smoke(kit.Runner.from_cfg(cfg).cfg)
            else:
                kit.train(
                    cfg, kit.crash_at(0 if command == 'fails' else crash or -1), resume=resume
                )
        now = models(folder)
        # A best model is given up for a better one of the same run, and has an epoch's weights.
        assert [path.name for key, path in held.items() if key not in now] == []
        bests = models(folder, 'best_*')
        lost = [p.name for key, p in held.items() if p.name.startswith('best') and key not in bests]
        assert all('_3.' not in name for name in lost)
        held = {**now, **bests}


@pytest.mark.parametrize('order', [1, -1])
def test_two_checkpoint_hooks_each_keep_their_own(tmp_path, order):
    saving = dict(type='CheckpointHook', by_epoch=False)
    first, second = [dict(saving, interval=6), dict(saving, interval=2, max_keep_ckpts=2)][::order]
    cfg = kit.config(tmp_path, default_hooks=dict(checkpoint=first), resume=True)
    cfg['custom_hooks'] = [second, dict(type='CheckpointHook', interval=1, max_keep_ckpts=2)]
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(9))
    kit.train(cfg)
    steps = [f'iter_{step}.pth' for step in (12, 14, 15, 6)]
    assert kit.checkpoints(tmp_path) == ['epoch_2.pth', 'epoch_3.pth', *steps]


def test_two_hooks_each_keep_their_best_model(tmp_path):
    cfg = kit.config(tmp_path, val_evaluator=dict(type=kit.Scripted, scores=[1, 2, 3]))
    cfg['default_hooks']['checkpoint'].update(save_best='acc')
    kit.train(cfg, custom_hooks=[dict(type='CheckpointHook', save_best='acc', rule='less')])
    assert kit.checkpoints(tmp_path)[:2] == ['best_acc_epoch_1.pth', 'best_acc_epoch_3.pth']


def test_a_finished_run_leaves_its_last_checkpoint(tmp_path):
    cfg = kit.config(tmp_path, train_cfg=dict(max_epochs=3, val_begin=9))
    cfg['default_hooks']['checkpoint']['phases'] = 'val'
    runner = kit.train(cfg)
    assert list(models(tmp_path)) == [digest_of(runner.model.state_dict())]


def test_resume_names_what_a_failed_rerun_set_aside(tmp_path):
    kit.train(kit.config(tmp_path))
    with pytest.raises(kit.Crash):
        kit.train(kit.config(tmp_path), kit.crash_at(0))
    (aside,) = tmp_path.glob('before_*/epoch_3.pth')
    assert f'--resume {aside}' in kit.log_of(kit.train(kit.config(tmp_path), resume=True))


def test_no_flipped_bit_is_taken_for_a_whole_file_or_an_unsafe_one(tmp_path):
    kit.train(kit.config(tmp_path))
    whole, chance = (tmp_path / 'epoch_1.pth').read_bytes(), random.Random(0)
    expected = digest_of(reading.read(tmp_path / 'epoch_1.pth')['state_dict'])
    ends = [*range(200), *range(whole.index(b'PK\1\2'), len(whole))]
    for place in chance.sample(ends, 100) + chance.sample(range(len(whole)), 20):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << chance.randrange(8)
        (tmp_path / 'damaged').write_bytes(damaged)
        for peek in (True, False):
            try:
                found = reading.read(tmp_path / 'damaged', peek=peek)
            except CheckpointError as error:
                assert not isinstance(error, reading.UnsafeCheckpoint)
            else:
                assert peek or digest_of(found['state_dict']) == expected


@pytest.fixture
def project(here, capsys):
    assert main(['init', '.']) == 0
    sys.modules.pop('project', None)
    text = (here / 'config.py').read_text().replace('2048', '128')
    (here / 'config.py').write_text(f'{text}\ntrain_cfg = dict(max_epochs=1)\n')
    capsys.readouterr()
    return here / 'config.py'


@pytest.mark.parametrize(
    'name', ['', '.', 'x' * 5000, 'config.py', 'list.pth', 'odd.pth', 'nowhere://a/b.pth']
)
def test_a_bad_resume_gives_one_line(project, capsys, name):
    torch.save([1], 'list.pth')
    torch.save({'state_dict': {}, 'meta': None, 'runner_pkg': 3}, 'odd.pth')
    assert main(['train', 'config.py', '--resume', name]) in (1, 2)
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_smoke_leaves_real_predictions_alone(project):
    more = "test_evaluator = dict(type='DumpResults', out_file_path='kept.pkl')\n"
    project.write_text(f'{project.read_text()}{more}test_dataloader = val_dataloader\n')
    project.with_name('kept.pkl').write_text('real')
    assert main(['train', 'config.py', '--smoke']) == 0
    assert project.with_name('kept.pkl').read_text() == 'real'


def test_logs_that_are_copied_onto_themselves_stay(tmp_path):
    cfg = kit.config(tmp_path / 'run')
    cfg['default_hooks']['logger'].update(out_dir=str(tmp_path), keep_local=False)
    kit.train(cfg)
    assert len(kit.records(tmp_path / 'run')) == 15


@pytest.mark.parametrize('how', [shutil.move, lambda old, _: shutil.rmtree(old)])
def test_a_folder_that_goes_gets_one_line_and_the_run_goes_on(tmp_path, capsys, how):
    move = kit.At('before_train_iter', 3, lambda _: how(tmp_path / 'run', tmp_path / 'moved'))
    kit.train(kit.config(tmp_path / 'run'), move)
    assert capsys.readouterr().out.count('was moved or deleted') == 1
    assert 'epoch_3.pth' in kit.checkpoints(tmp_path / 'run')


def with_output_closed(cfg):
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    return kit.train(
        cfg, kit.At('after_train_iter', None, lambda _: print('mine', flush=True))
    ).iter


def with_a_full_disk(cfg):
    def fill(runner):
        full = os.open('/dev/full', os.O_WRONLY)
        (logging,) = (each for each in runner.hooks if type(each).__name__ == 'LoggerHook')
        for file in (runner.logger.file.stream, logging._json_lines._file):
            os.dup2(full, file.fileno())

    return kit.train(cfg, kit.At('before_train_iter', 3, fill)).iter


@pytest.mark.parametrize(
    'run, words',
    [(with_output_closed, 'output is closed'), (with_a_full_disk, 'cannot be written')],
)
def test_a_log_that_cannot_be_written_gets_one_line(tmp_path, run, words):
    assert Trial(tmp_path / 'output', run, kit.config(tmp_path / 'run')).result(60).value == 15
    output = (tmp_path / 'output').read_text()
    assert output.count(words) == 1 and 'Traceback' not in output
