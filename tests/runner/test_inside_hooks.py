"""What a hook may ask of the runner in the middle of a run."""

import signal

import pytest
import torch

from runner_pkg import Runner
from runner_pkg.errors import RunError
from runner_pkg.hooks import Hook
from runner_pkg.state.saving import SaveRequest
from tests import kit

EMA = [dict(type='EMAHook', momentum=0.1)]


def config(folder, **keys):
    cfg = kit.config(folder, **keys)
    return {**cfg, 'test_dataloader': cfg['val_dataloader'], 'test_evaluator': cfg['val_evaluator']}


@pytest.mark.parametrize(
    'stage, call, count',
    [
        ('before_train', 'val', 1),
        ('before_train_iter', 'test', 15),
        ('after_train_iter', 'val', 15),
        ('after_train_epoch', 'test', 3),
        ('after_val', 'test', 3),
        ('after_train', 'test', 1),
        ('after_run', 'test', 1),
    ],
)
@pytest.mark.parametrize('by_epoch', [True, False])
def test_an_evaluation_leaves_training_as_it_was(tmp_path, stage, call, count, by_epoch):
    keys, results, calls = dict(by_epoch=by_epoch, custom_hooks=EMA), [], kit.Calls()
    hook = kit.At(stage, None, lambda runner: results.append(getattr(runner, call)()))
    runner = kit.train(config(tmp_path / 'a', **keys), hook, calls)
    assert kit.weights(runner) == kit.weights(kit.train(config(tmp_path / 'b', **keys)))
    assert len(results) == (1 if stage == 'after_train_epoch' and not by_epoch else count)
    assert all('accuracy/top1' in each for each in results)
    assert (calls.at('before_run'), calls.at('after_run')) == ([0], [15])
    assert [record['iter'] for record in kit.records(tmp_path / 'a')] == list(range(1, 16))


def test_a_test_inside_a_hook_scores_the_weights_of_that_moment(tmp_path):
    results = []
    hook = kit.At('after_train_epoch', None, lambda runner: results.append(runner.test()['loss']))
    kit.train(config(tmp_path, noisy=False), hook)
    assert results == [record['loss'] for record in kit.records(tmp_path, 'val')]


def test_a_signal_inside_it_waits_and_the_run_resumes_exactly(tmp_path):
    def evaluating():
        return kit.At('after_train_iter', None, Runner.test)

    cfg = config(tmp_path / 'a')
    with pytest.raises(SystemExit, match='143'):
        kit.train(cfg, evaluating(), kit.signal_at('before_test_iter', 7, signal.SIGTERM))
    assert kit.checkpoints(tmp_path / 'a') == ['epoch_1.pth', 'iter_7.pth']
    resumed = kit.train(cfg, evaluating(), resume=True)
    assert kit.weights(resumed) == kit.weights(kit.train(config(tmp_path / 'b')))


def test_a_checkpoint_asked_for_before_it_waits_for_the_whole_stage(tmp_path):
    def make(name):
        cfg = config(tmp_path / name, every=1)
        cfg['default_hooks']['checkpoint']['priority'] = 'HIGH'
        cfg['param_scheduler'] = dict(type='ExponentialLR', gamma=0.8, by_epoch=False)
        return cfg

    with pytest.raises(kit.Crash):
        kit.train(make('a'), kit.At('after_train_iter', None, Runner.val), kit.crash_at(7))
    assert kit.weights(kit.train(make('a'), resume=True)) == kit.weights(kit.train(make('b')))


def test_the_best_model_of_such_a_validation_is_the_one_that_was_scored(tmp_path):
    def validate_other_weights(runner):
        own = runner.model[0].bias.clone()
        runner.model[0].bias.data.fill_(3)
        runner.val()
        runner.model[0].bias.data.copy_(own)

    cfg = config(tmp_path, val_evaluator=dict(type=kit.Scripted, scores=[1, 1, 1]))
    cfg['default_hooks']['checkpoint']['save_best'] = 'acc'
    kit.train(cfg, kit.At('after_train_iter', 2, validate_other_weights))
    (best,) = tmp_path.glob('best_*')
    assert torch.load(best)['state_dict']['0.bias'].unique().tolist() == [3]


def test_a_validation_inside_itself_is_refused(tmp_path):
    with pytest.raises(RunError, match=r'val\(\) was called from a hook of the same'):
        kit.train(config(tmp_path), kit.At('after_val_iter', None, Runner.val))


@pytest.mark.parametrize(
    'stage, step, saved_step',
    [
        ('before_run', 0, 0),
        ('before_train_iter', 3, 4),
        ('before_val', 15, 15),
        ('after_train', 15, 15),
        ('after_run', 15, 15),
    ],
)
def test_a_save_that_is_asked_for_at_any_stage_is_made(tmp_path, stage, step, saved_step):
    request = SaveRequest(str(tmp_path / 'mine.pth'))
    kit.train(config(tmp_path), kit.At(stage, step, lambda runner: runner.request_save(request)))
    assert torch.load(request.path)['meta']['iter'] == saved_step
    assert 'nothing to do' in kit.log_of(kit.train(config(tmp_path), resume=True))


def test_a_save_that_is_asked_for_in_a_lone_test_is_made(tmp_path):
    runner, request = Runner.from_cfg(config(tmp_path)), SaveRequest(str(tmp_path / 'mine.pth'))
    runner.register_hook(kit.At('after_test_iter', None, lambda _: runner.request_save(request)))
    runner.test()
    assert kit.checkpoints(tmp_path) == ['mine.pth']


@pytest.mark.parametrize('stage', ['on_swap', 'before_my_epoch', 'after_critic_iter'])
def test_a_stage_of_the_users_own_reaches_the_hooks_that_have_it(tmp_path, stage):
    heard, listener = [], Hook()
    setattr(listener, stage, lambda runner, stage: heard.append(stage))
    caller = kit.At('after_train_iter', 3, lambda runner: runner.call_hook(fn_name=stage, stage=7))
    kit.train(config(tmp_path, custom_hooks=[dict(type='ProfilerHook')]), listener, caller)
    assert heard == [7]


def test_its_results_are_filed_under_the_step_that_has_just_ended(tmp_path):
    cfg = config(tmp_path, custom_hooks=[dict(type='TopKCheckpointHook', monitor='loss', k=9)])
    kit.train(cfg, kit.At('after_train_iter', 5, Runner.val))
    assert [record['iter'] for record in kit.records(tmp_path, 'val')] == [5, 6, 10, 15]
    assert torch.load(tmp_path / 'top_loss_iter_6.pth')['meta']['iter'] == 6


@pytest.mark.parametrize('stage', ['before_train_iter', 'after_train_iter'])
def test_a_side_checkpoint_asked_for_before_it_resumes_exactly(tmp_path, stage):
    def save_and_validate(runner):
        runner.request_save(SaveRequest(str(tmp_path / 'side.pth'), latest=False))
        runner.val()

    keys = dict(param_scheduler=dict(type='ExponentialLR', gamma=0.8, by_epoch=False))
    whole = kit.train(config(tmp_path / 'a', **keys), kit.At(stage, 6, save_and_validate))
    resumed = kit.train(config(tmp_path / 'b', **keys), resume=str(tmp_path / 'side.pth'))
    assert kit.weights(resumed) == kit.weights(whole)


def test_a_file_saved_in_the_middle_of_a_step_says_so_when_resumed(tmp_path):
    save = kit.At(
        'before_train_iter', 6, lambda runner: runner.save_checkpoint(tmp_path, 'now.pth')
    )
    kit.train(config(tmp_path / 'a'), save)
    resumed = kit.train(config(tmp_path / 'b'), resume=str(tmp_path / 'now.pth'))
    assert 'may not be bit-exact: a hook saved it inside before_train_iter' in kit.log_of(resumed)


@pytest.mark.parametrize('priority', ['HIGH', 'LOW'])
@pytest.mark.parametrize('stage', ['before_val_epoch', 'after_val_epoch'])
def test_a_test_inside_a_validation_scores_the_averaged_weights(tmp_path, stage, priority):
    results = []
    hook = kit.At(stage, None, lambda runner: results.append(runner.test()['loss']), priority)
    kit.train(config(tmp_path, noisy=False, custom_hooks=EMA), hook)
    assert results == [record['loss'] for record in kit.records(tmp_path, 'val')]
