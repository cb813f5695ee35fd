"""A resume does what its config now says, or refuses."""

import pytest
import torch
from torch.optim import lr_scheduler

from runner_pkg import Runner
from runner_pkg.errors import ConfigError
from runner_pkg.hooks import Hook
from tests import kit


def config(folder, epochs=3, optimizer=None, **keys):
    cfg = kit.config(folder, noisy=False, resume=True, probes=False, **keys)
    cfg['optim_wrapper']['optimizer'].update(optimizer or {})
    return {**cfg, 'train_cfg': dict(max_epochs=epochs)}


def rates(folder):
    return [record['lr'] for record in kit.records(folder)]


def stop_in_the_second_epoch(cfg, *hooks):
    kit.train(cfg, *hooks, kit.At('after_train_iter', 6, lambda r: r.halt('a test', save=True)))


def of_torch(name, **arguments):
    return dict(type=f'torch.optim.lr_scheduler.{name}', **arguments)


def warm_cosine(optimizer, steps):
    warm = lr_scheduler.LinearLR(optimizer, total_iters=3)
    cosine = lr_scheduler.CosineAnnealingLR(optimizer, steps - 3)
    return lr_scheduler.SequentialLR(optimizer, [warm, cosine], [3])


def linear_decay(optimizer, steps):
    return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)


SCHEDULES = {
    'cosine': lambda steps: of_torch('CosineAnnealingLR', T_max=steps, by_epoch=False),
    'sequential': lambda steps: dict(type=warm_cosine, steps=steps, by_epoch=False),
    'function': lambda steps: dict(type=linear_decay, steps=steps, by_epoch=False),
    'one cycle': lambda steps: of_torch('OneCycleLR', max_lr=0.1, total_steps=steps),
    'mmengine': lambda steps: [
        dict(type='LinearLR', by_epoch=False, end=4),
        dict(type='CosineAnnealingLR', eta_min=1e-4),
    ],
}


@pytest.mark.parametrize('name', SCHEDULES)
def test_a_longer_run_has_the_rates_of_one_that_was_as_long_from_the_start(tmp_path, name):
    for folder, epochs in (('a', 2), ('a', 4), ('b', 4)):
        kit.train(config(tmp_path / folder, epochs, param_scheduler=SCHEDULES[name](5 * epochs)))
    assert rates(tmp_path / 'a')[10:] == rates(tmp_path / 'b')[10:]


@pytest.mark.parametrize('schedule', [None, SCHEDULES['sequential'](15), SCHEDULES['mmengine'](0)])
def test_a_new_rate_and_weight_decay_take_effect(tmp_path, schedule):
    stop_in_the_second_epoch(config(tmp_path / 'a', param_scheduler=schedule))
    changed = dict(optimizer=dict(lr=0.002, weight_decay=0.5), param_scheduler=schedule)
    runner, _ = (kit.train(config(tmp_path / folder, **changed)) for folder in 'ab')
    assert rates(tmp_path / 'a')[7:] == rates(tmp_path / 'b')[7:]
    assert runner.optim_wrapper.param_groups[0]['weight_decay'] == 0.5
    assert 'weight_decay is 0.5, and was 0' in kit.log_of(runner)


def test_auto_scale_lr_takes_effect(tmp_path):
    stop_in_the_second_epoch(config(tmp_path))
    kit.train(config(tmp_path, auto_scale_lr=dict(enable=True, base_batch_size=8)))
    assert rates(tmp_path)[6:8] == pytest.approx([0.01, 0.005])


def test_what_a_plateau_has_done_stays_as_a_factor(tmp_path):
    plateau = of_torch('ReduceLROnPlateau', factor=0.5, patience=0, threshold=0.99)
    kit.train(config(tmp_path, 2, param_scheduler=plateau))
    kit.train(config(tmp_path, 4, dict(lr=0.1), param_scheduler=plateau))
    assert rates(tmp_path)[10::5] == pytest.approx([0.05, 0.025])


class Decay(Hook):
    def before_train(self, runner):
        self.first = runner.optim_wrapper.param_groups[0]['lr']

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        runner.optim_wrapper.param_groups[0]['lr'] = self.first / (1 + runner.iter)


@pytest.mark.parametrize('rate', [0.01, 0.2])
def test_a_hook_that_notes_the_rate_as_training_begins_sees_the_configs(tmp_path, rate):
    stop_in_the_second_epoch(config(tmp_path), Decay())
    runner = kit.train(config(tmp_path, optimizer=dict(lr=rate)), Decay())
    assert runner.optim_wrapper.param_groups[0]['lr'] == rate / 15


def test_an_optimizer_that_an_earlier_runner_has_used_is_no_new_setting(tmp_path):
    model = kit.net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = dict(scheduler=lr_scheduler.StepLR(optimizer, 1, 0.5), by_epoch=True)
    cfg = config(tmp_path, model=model, param_scheduler=schedule) | {'optim_wrapper': optimizer}
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(7))
    kit.train(cfg)
    assert rates(tmp_path)[::5] == pytest.approx([0.1, 0.05, 0.025])


@pytest.mark.parametrize(
    'keys, words',
    [
        (dict(optimizer=dict(amsgrad=True)), 'Set amsgrad=False'),
        (dict(randomness=dict(seed=4)), 'Set seed=3'),
        (dict(epochs=1), 'further on than max_epochs=1'),
    ],
)
def test_what_cannot_take_effect_is_refused(tmp_path, keys, words):
    stop_in_the_second_epoch(config(tmp_path))
    files = kit.checkpoints(tmp_path)
    with pytest.raises(ConfigError, match=words):
        kit.train(config(tmp_path, **keys))
    assert kit.checkpoints(tmp_path) == files


def test_a_finished_run_answers_only_for_what_would_train_alike(tmp_path):
    def run(smoothing=0.0, **keys):
        loss = torch.nn.CrossEntropyLoss(label_smoothing=smoothing)
        return kit.train(config(tmp_path, 1, loss=loss, **keys))

    run()
    assert 'nothing to do' in kit.log_of(run(log_level='DEBUG', workers=1))
    with pytest.raises(ConfigError, match='finished, with another config: loss.label_smoothing'):
        run(0.1)
    with pytest.raises(ConfigError, match='finished, with another config: optim_wrapper'):
        run(optimizer=dict(lr=0.5))


def test_more_patience_trains_on_and_less_is_refused(tmp_path):
    def run(patience):
        stop = dict(type='EarlyStoppingHook', monitor='acc', patience=patience)
        scores = dict(type=kit.Scripted, scores=[1] * 9)
        return kit.train(config(tmp_path, 8, val_evaluator=scores, custom_hooks=[stop])).epoch

    assert [run(2), run(2), run(4)] == [3, 3, 5]
    with pytest.raises(ConfigError, match='patience: 4 -> 1'):
        run(1)


def test_the_runs_own_later_checkpoint_wins_over_load_from(tmp_path):
    kit.train(config(tmp_path / 'base', 1))
    cfg = config(tmp_path / 'tuned', load_from=str(tmp_path / 'base/epoch_1.pth'))
    stop_in_the_second_epoch(cfg)
    assert 'tuned/iter_7.pth after step 7' in kit.log_of(kit.train(cfg))


@pytest.mark.parametrize('bucket', [False, True])
def test_the_best_models_follow_into_a_new_folder(tmp_path, bucket):
    def run(folder, epochs, **keys):
        top = dict(type='TopKCheckpointHook', monitor='acc', k=1, load_best=True)
        scores = dict(type=kit.Scripted, scores=[9, 1, 1])
        cfg = config(tmp_path / folder, epochs, val_evaluator=scores, custom_hooks=[top])
        cfg['default_hooks']['checkpoint'].update(save_best='acc', out_dir=bucket and out_dir)
        return kit.train(cfg, **keys)

    out_dir = f'file://{tmp_path}/bucket'
    first = run('old', 2)
    second = run('new', 3, resume=f'{out_dir if bucket else tmp_path}/old/epoch_2.pth')
    assert kit.weights(second) == kit.weights(first)
    assert (tmp_path / 'new/top_acc_iter_5.pth').exists()
    assert (tmp_path / ('bucket' * bucket) / 'new/best_acc_epoch_1.pth').exists()


def test_a_name_that_a_url_cannot_hold_is_refused(tmp_path):
    cfg = config(tmp_path / 'wider?')
    cfg['default_hooks']['checkpoint']['out_dir'] = 'memory://bucket'
    with pytest.raises(ConfigError, match='Rename work_dir'):
        Runner.from_cfg(cfg)
