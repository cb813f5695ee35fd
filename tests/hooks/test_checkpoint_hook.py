import hashlib
import math
import signal

import pytest
import torch
from mmengine.hooks import CheckpointHook as StockCheckpointHook

from runner_pkg.errors import CheckpointError, ConfigError
from runner_pkg.hooks import CheckpointHook
from tests import kit


def saving(tmp_path, scores=(1, 3, 2), **arguments):
    cfg = kit.config(tmp_path / 'run', val_evaluator=dict(type=kit.Scripted, scores=scores))
    cfg['default_hooks']['checkpoint'] = dict(type='CheckpointHook', **arguments)
    return cfg


@pytest.mark.parametrize(
    'arguments, names',
    [
        (dict(), ['epoch_3']),
        (dict(interval=2, save_last=False), ['epoch_2']),
        (dict(interval=1, save_begin=2), ['epoch_2', 'epoch_3']),
        (dict(interval=4, by_epoch=False, max_keep_ckpts=2), ['iter_12', 'iter_15']),
        (dict(filename_tmpl='model_{:03d}.pth'), ['model_003']),
        (dict(save_best='auto'), ['best_acc_epoch_2', 'epoch_3']),
        (
            dict(save_best=['acc', 'loss'], rule='less'),
            ['best_acc_epoch_1', 'best_loss_epoch_', 'epoch_3'],
        ),
    ],
)
def test_the_files_that_are_kept(tmp_path, arguments, names):
    kit.train(saving(tmp_path, **arguments))
    found = kit.checkpoints(tmp_path / 'run')
    assert len(found) == len(names) and all(map(str.startswith, found, names))


def test_nan_is_never_the_best_and_the_best_survives_a_resume(tmp_path):
    cfg = saving(tmp_path, (math.nan, 3, 2), interval=1, save_best='acc')
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(12))
    kit.train(cfg, resume=True)
    assert [name for name in kit.checkpoints(tmp_path / 'run') if 'best' in name] == [
        'best_acc_epoch_2.pth'
    ]


def test_a_metric_that_does_not_exist_lists_those_that_do(tmp_path):
    with pytest.raises(ConfigError, match='Write one of: acc, loss.'):
        kit.train(saving(tmp_path, save_best='accuracy'))
    assert kit.checkpoints(tmp_path / 'run') == ['iter_5.pth']


def test_out_dir_is_written_to_and_resumed_from(tmp_path):
    cfg = saving(tmp_path, interval=1, out_dir=str(tmp_path / 'out'))
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(7))
    assert 'out/run/epoch_1.pth after step 5' in kit.log_of(kit.train(cfg, resume=True))
    assert len(kit.checkpoints(tmp_path / 'out/run')) == 3 and not kit.checkpoints(tmp_path / 'run')


@pytest.mark.parametrize('phases, saves', [(('val',), 3), (('train', 'val'), 6)])
def test_it_can_save_after_validation(tmp_path, phases, saves):
    calls = kit.Calls()
    kit.train(saving(tmp_path, interval=1, phases=phases), calls)
    assert len(calls.at('before_save_checkpoint')) == saves
    assert (
        torch.load(tmp_path / 'run/epoch_2.pth')['runner_pkg']['shared']['position']['val_due']
        is False
    )


def test_a_published_file_has_only_the_chosen_keys_and_its_hash_in_its_name(tmp_path):
    kit.train(saving(tmp_path, published_keys=['state_dict']))
    (path,) = (tmp_path / 'run').glob('epoch_3-*.pth')
    assert list(torch.load(path)) == ['state_dict']
    assert hashlib.sha256(path.read_bytes()).hexdigest()[:8] in path.name


def test_a_renamed_work_dir_finds_its_files_under_out_dir(tmp_path):
    cfg = saving(tmp_path, interval=1, out_dir=str(tmp_path / 'out'))
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(7))
    renamed = (tmp_path / 'run').rename(tmp_path / 'renamed')
    assert 'epoch_1.pth after step 5' in kit.log_of(kit.train(cfg, work_dir=renamed, resume=True))


def test_a_run_does_not_resume_from_another_that_shares_its_out_dir(tmp_path, monkeypatch):
    cfg = saving(tmp_path, interval=1, out_dir=str(tmp_path / 'out'))
    kit.train(cfg)
    with monkeypatch.context() as later:
        later.setattr('time.strftime', lambda *_: 'later')
        kit.train(cfg, work_dir=tmp_path / 'other/run')
    with pytest.raises(CheckpointError, match='another run that shares this out_dir'):
        kit.train(cfg, resume=True)


class Keeper(CheckpointHook):
    pass


class Preset(CheckpointHook):
    def __init__(self, folder):
        super().__init__(interval=1, filename_tmpl='m_{}.pth', out_dir=folder)


class StockKeeper(StockCheckpointHook):
    pass


@pytest.mark.parametrize('kind', [Keeper, Preset, StockKeeper])
@pytest.mark.parametrize('registered', [False, True])
def test_a_subclass_of_any_name_spares_an_older_run_and_resumes(tmp_path, kind, registered):
    out = str(tmp_path / 'out')
    given = (
        dict(folder=out)
        if kind is Preset
        else dict(interval=1, filename_tmpl='m_{}.pth', out_dir=out)
    )

    def train(*hooks, **keys):
        listed = None if registered else dict(type=kind, **given)
        cfg = kit.config(tmp_path / 'run', default_hooks=dict(checkpoint=listed), **keys)
        return kit.train(cfg, *hooks, *([kind(**given)] if registered else []))

    whole = train()
    with pytest.raises(SystemExit):
        train(kit.signal_at('after_train_iter', 6, signal.SIGTERM))
    (aside,) = (tmp_path / 'out/run').glob('before_*')
    assert kit.checkpoints(aside) == ['m_1.pth', 'm_2.pth', 'm_3.pth']
    assert kit.checkpoints(tmp_path / 'out/run') == ['iter_7.pth', 'm_1.pth']
    resumed = train(resume=True)
    assert 'after step 7' in kit.log_of(resumed) and kit.weights(resumed) == kit.weights(whole)
