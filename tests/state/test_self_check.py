"""The journal, and what a resume says of itself."""

import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from runner_pkg import Runner
from runner_pkg.errors import RunError
from runner_pkg.hooks import Hook
from runner_pkg.logs import journal
from runner_pkg.recovery.journaling import as_number
from tests import clock, kit


def resumed(cfg, step, *hooks, make=None, **keys):
    with pytest.raises(kit.Crash):
        kit.train(cfg, *(make() if make else ()), kit.crash_at(step))
    return kit.train(cfg, *hooks, *(make() if make else ()), resume=True, **keys)


class ReadsTheEnvironment(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, points):
        return super().forward(points) * float(os.environ.get('SCALE', 1))


def test_a_difference_from_outside_is_named_at_its_first_step(tmp_path, monkeypatch):
    change = kit.At('before_train_iter', 7, lambda _: monkeypatch.setenv('SCALE', '2'))
    log = kit.log_of(resumed(kit.config(tmp_path, model=dict(type=ReadsTheEnvironment)), 9, change))
    assert log.count('bit-exact') == 1 and 'matched' not in log
    assert 'not bit-exact: it first differs from the earlier run at step 8, where the loss' in log


def test_other_data_is_told_from_other_arithmetic(tmp_path):
    cfg = kit.config(tmp_path, noisy=False)
    loader = {**cfg['train_dataloader'], 'dataset': dict(type=kit.Points, transform=torch.neg)}
    log = kit.log_of(resumed(cfg, 8, train_dataloader=loader))
    assert 'at step 6, where the batch is another' in log and 'the config has changed' in log


def test_steps_after_a_clean_stop_are_compared_too_but_not_those_of_another_config(tmp_path):
    cfg = kit.config(tmp_path, resume=True)
    kit.train(cfg, kit.At('before_train_iter', 5, lambda runner: runner.halt('enough', save=True)))
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(9), loss=dict(type='CrossEntropyLoss', label_smoothing=0.1))
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(8))
    log = kit.log_of(kit.train(cfg))
    assert 'Steps 7 to 8 ran again, and matched' in log and 'bit-exact' not in log


def test_quick_steps_share_a_write_to_the_journal_and_none_is_lost(tmp_path, fake_clock):
    on_disk = {}

    def look(runner):
        on_disk[runner.iter] = len(journal.Journal.read(Path(runner.log_dir)).entries)
        clock.sleep(0.0075)

    cfg = kit.config(tmp_path, by_epoch=False, every=50, train_cfg=dict(max_iters=100))
    runner = kit.train(cfg, kit.At('before_train_iter', None, look))
    lag = {step: step - count for step, count in on_disk.items()}
    assert max(lag.values()) == 2
    assert not any(lag[step] for step in (*range(33), *range(51, 83)))  # after a start or a save
    losses = journal.losses_in([Path(runner.log_dir)])
    assert losses == {record['iter']: record['loss'] for record in kit.records(tmp_path)}


def test_steps_that_have_no_digest_still_match_after_a_resume(tmp_path, fake_clock):
    cfg = kit.config(tmp_path, by_epoch=False, every=50, train_cfg=dict(max_iters=100))
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(95), explain=False)
    assert 'Steps 51 to 95 ran again, and matched' in kit.log_of(kit.train(cfg, resume=True))


def test_the_steps_of_the_run_before_last_are_compared_too(tmp_path):
    cfg = kit.config(tmp_path, by_epoch=False, every=8)
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(14), explain=False)
    kit.train(cfg, kit.At('after_train_iter', 9, lambda r: r.halt('', save=True)), resume=True)
    assert 'Steps 11 to 14 ran again, and matched' in kit.log_of(kit.train(cfg, resume=True))


def test_the_journal_keeps_the_newest_steps_and_survives_damage(tmp_path):
    file = journal.JournalFile(tmp_path, 'abc')
    for step in (1, 2, journal.SLOTS + 1):
        file.add(step, step / 3, 7)
    file.close()
    with open(tmp_path / journal.NAME, 'ab') as raw:
        raw.write(b'torn')
    found = journal.Journal.read(tmp_path)
    assert found.origin == 'abc' and set(found.entries) == {2, journal.SLOTS + 1}
    assert found.entries[2] == (2, 2 / 3, 7)
    (tmp_path / journal.NAME).write_bytes(b'RP')
    assert not journal.Journal.read(tmp_path).entries


@pytest.mark.parametrize('what', ['threads', 'version'])
def test_another_machine_is_a_doubt_and_no_false_alarm(tmp_path, monkeypatch, what):
    cfg = kit.config(tmp_path)
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(7))
    if what == 'threads':
        monkeypatch.setattr(torch, 'get_num_threads', lambda: 5)
    else:
        monkeypatch.setattr(torch, '__version__', torch.__version__ + '1')
    log = kit.log_of(kit.train(cfg, resume=True))
    assert 'may not be bit-exact' in log and f'{what} was' in log
    assert 'not bit-exact' not in log and 'Steps 6 to 7 ran again, and matched' in log


class SetsUpOnce(Hook):
    """As mmdet's PipelineSwitchHook, it counts on its flag being False again after a resume."""

    def __init__(self):
        self.done = False

    def before_train_epoch(self, runner):
        if runner.epoch >= 1 and not self.done:
            runner.train_dataloader.dataset.transform, self.done = torch.neg, True


def test_a_flag_stays_as_built_if_what_it_stands_for_must_be_set_up_again(tmp_path):
    runner = resumed(kit.config(tmp_path / 'a', every=1), 8, make=lambda: [SetsUpOnce()])
    assert kit.weights(runner) == kit.weights(kit.train(kit.config(tmp_path / 'b'), SetsUpOnce()))
    assert 'bit-exact' not in kit.log_of(runner)


class Varied(nn.Linear):
    def __init__(self, gain=1.0):
        super().__init__(4, 2)
        self.gain, self.rate, self.by_name = gain, np.float32(1), {'a': 0, 'b': np.zeros(2)}
        self.began, self.api_token = 0.5, ''

    def forward(self, points):
        self.rate *= np.float32(0.9)
        self.by_name['a'] += 1
        self.by_name['b'] += 1
        self.began, self.api_token = time.time(), 'fresh-T0KEN'
        return super().forward(points) * self.gain


def test_what_changed_is_restored_in_its_type_and_the_config_keeps_the_rest(tmp_path):
    seen = {}
    look = kit.At(
        'before_train_iter', 5, lambda r: seen.update(vars(r.model), a=r.model.by_name['a'])
    )
    cfg = kit.config(tmp_path, model=dict(type=Varied), val_dataloader=None, val_evaluator=None)
    resumed(cfg, 6, look, model=dict(type=Varied, gain=2.0))
    assert (seen['gain'], seen['a'], seen['api_token']) == (2.0, 5, '')
    assert seen['began'] > (tmp_path / 'epoch_1.pth').stat().st_mtime  # a reading of this process
    assert type(seen['rate']) is np.float32 and seen['rate'] == pytest.approx(0.9**5)
    assert b'T0KEN' not in (tmp_path / 'epoch_3.pth').read_bytes()


NOISE = random.Random(0)


def add_noise(point):
    return point + NOISE.random()


def test_a_generator_of_the_transforms_module_is_restored(tmp_path):
    def run(name, *hooks):
        NOISE.seed(0)
        cfg = kit.config(tmp_path / name, every=1, resume=True)
        cfg['train_dataloader']['dataset']['transform'] = add_noise
        return kit.train(cfg, *hooks)

    with pytest.raises(kit.Crash):
        run('a', kit.crash_at(7))
    assert kit.weights(run('a')) == kit.weights(run('b'))


class AddsALayer(Hook):
    def __init__(self, always):
        self.always = always

    def before_train_epoch(self, runner):
        if len(runner.model) == 5 and (runner.epoch >= 1 if self.always else runner.epoch == 1):
            runner.model.append(nn.PReLU())
            runner.optim_wrapper.optimizer.add_param_group({'params': runner.model[5].parameters()})


@pytest.mark.parametrize('always', [True, False])
def test_a_layer_that_training_added_is_back_whether_or_not_the_hook_would_add_it_again(
    tmp_path, always
):
    runner = resumed(kit.config(tmp_path / 'a', every=1), 12, make=lambda: [AddsALayer(always)])
    whole = kit.train(kit.config(tmp_path / 'b'), AddsALayer(always))
    assert kit.weights(runner) == kit.weights(whole) and 'bit-exact' not in kit.log_of(runner)


def test_a_model_whose_buffer_grew_tests_its_own_checkpoint(tmp_path):
    from benchmarks.fault_setups import Remembers

    cfg = kit.config(tmp_path, model=dict(type=Remembers))
    kit.train(cfg)
    runner = Runner.from_cfg({**cfg, 'load_from': str(tmp_path / 'epoch_1.pth')})
    runner.val()
    assert len(runner.model.means) == 1 + 5 + 2


class Unsavable(nn.Linear):
    def get_extra_state(self):
        return iter(())

    def set_extra_state(self, state):
        pass


def test_what_cannot_be_saved_is_refused_before_the_first_step(tmp_path):
    calls = kit.Calls()
    with pytest.raises(RunError, match='_extra_state'):
        kit.train(kit.config(tmp_path, model=Unsavable(4, 2)), calls)
    assert not calls.at('before_train_iter')


def test_a_resume_from_a_best_model_has_that_epochs_rate(tmp_path):
    cfg = kit.config(tmp_path / 'a', val_evaluator=dict(type=kit.Scripted, scores=[1, 3, 2]))
    cfg['default_hooks']['checkpoint']['save_best'] = 'acc'
    kit.train(cfg, param_scheduler=dict(type='ExponentialLR', gamma=0.5))
    best = str(tmp_path / 'a/best_acc_epoch_2.pth')
    runner = kit.train(
        cfg,
        work_dir=tmp_path / 'b',
        resume=best,
        param_scheduler=dict(type='ExponentialLR', gamma=0.5),
    )
    assert kit.records(tmp_path / 'b')[0]['lr'] == pytest.approx(0.0025)
    assert 'not bit-exact: the file holds no optimizer state' in kit.log_of(runner)


@pytest.mark.parametrize('kind', [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_a_loss_of_any_precision_is_journalled_as_it_is(kind):
    loss = torch.tensor([9, -0.3], dtype=kind)[1]
    assert as_number(loss) == loss.item()
