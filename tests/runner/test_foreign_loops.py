"""Under a training loop from another package."""

import signal
from contextlib import suppress

import pytest
import torch
from mmengine import runner as stock

from runner_pkg import ConfigError
from runner_pkg.errors import NonFiniteError
from tests import kit


class Epochs(stock.EpochBasedTrainLoop):
    pass


class Steps(stock.IterBasedTrainLoop):
    pass


class Validation(stock.ValLoop):
    pass


def config(folder, by_epoch=True):
    cfg = kit.base_model_config(folder, by_epoch=by_epoch, every=100)
    limit = dict(max_epochs=3) if by_epoch else dict(max_iters=15, val_interval=5)
    return {**cfg, 'train_cfg': dict(type=Epochs if by_epoch else Steps, **limit)}


STOPS = {
    'halt': lambda stage, step: kit.At(stage, step, lambda runner: runner.halt('asked', save=True)),
    'signal': lambda stage, step: kit.signal_at(stage, step, signal.SIGTERM),
}


@pytest.mark.parametrize('by_epoch', [True, False])
@pytest.mark.parametrize('stop', STOPS)
@pytest.mark.parametrize('stage, step', [('after_train_iter', 4), ('before_val_iter', 5)])
def test_a_stop_that_meets_a_validation_saves_and_the_resume_validates(
    tmp_path, by_epoch, stop, stage, step
):
    cfg, calls = config(tmp_path, by_epoch), kit.Calls()
    with suppress(SystemExit):
        kit.train(cfg, STOPS[stop](stage, step), calls)
    assert kit.checkpoints(tmp_path) == ['iter_5.pth']
    assert calls.at('after_train') == calls.at('after_run') == ([5] if stop == 'halt' else [])
    kit.train(cfg, resume=True)
    assert [record['iter'] for record in kit.records(tmp_path, 'val')] == [5, 10, 15]


def test_a_stop_in_their_last_validation_saves(tmp_path):
    cfg = {**config(tmp_path), 'val_cfg': dict(type=Validation)}
    cfg['default_hooks']['checkpoint'] = None
    kit.train(cfg, STOPS['halt']('before_val_iter', 15))
    assert torch.load(tmp_path / 'iter_15.pth')['meta']['epoch'] == 3


def test_a_nan_in_the_last_step_fails_the_run(tmp_path):
    cfg = config(tmp_path)
    cfg['default_hooks'] = dict(checkpoint=None, logger=None)
    poison = kit.At('before_train_iter', 14, lambda r: r.model.net[0].weight.data.fill_(torch.nan))
    with pytest.raises(NonFiniteError, match='at step 15'):
        kit.train(cfg, poison)


def test_a_custom_step_that_it_would_ignore_is_refused(tmp_path):
    with pytest.raises(ConfigError, match='Epochs takes its own steps'):
        kit.train(config(tmp_path), custom_step=dict(type='ModelStep'))


@pytest.mark.parametrize('stage', ['after_val_epoch', 'before_train_epoch'])
def test_a_stop_just_after_a_validation_keeps_its_record(tmp_path, stage):
    cfg = config(tmp_path)
    cfg['default_hooks']['checkpoint'] = dict(interval=1)
    kit.train(cfg, STOPS['halt'](stage, 10))
    kit.train(cfg, resume=True)
    assert [record['iter'] for record in kit.records(tmp_path, 'val')] == [5, 10, 15]


def test_a_plain_model_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="train_cfg: Epochs calls the model's train_step"):
        kit.train(kit.config(tmp_path, train_cfg=dict(type=Epochs, max_epochs=1)))
