import pytest

from runner_pkg.errors import ConfigError
from runner_pkg.hooks import StopByThresholdHook

HOOK = dict(type='StopByThresholdHook', monitor='accuracy/top1', threshold=90)


def test_it_stops_at_the_first_validation_that_reaches_the_threshold(make_run):
    run = make_run(HOOK, epochs=30).train()
    *earlier, last = [metrics['accuracy/top1'] for metrics in run.metrics.values()]
    assert max(earlier) < 90 <= last
    assert max(run.losses) == max(run.metrics) < 180
    assert 'Stopping: accuracy/top1' in run.log


def test_a_training_value_is_judged_by_its_mean_over_the_interval(make_run):
    hook = dict(HOOK, monitor='train/loss', threshold=0.7, interval=3)
    loop = dict(by_epoch=False, max_iters=100, val_interval=100)
    run = make_run(hook, size=800, train_cfg=loop).train()
    *earlier, last = [run.mean_loss(step, step + 2) for step in range(1, len(run.losses), 3)]
    assert min(earlier) > 0.7 >= last


@pytest.mark.parametrize('runner_kind', ['ours'])
def test_a_resume_goes_on_only_for_a_harder_threshold(make_run):
    make_run(HOOK, epochs=30, resume=False).train()
    assert make_run(HOOK, epochs=30, resume=True).train().losses == {}
    assert make_run(dict(HOOK, threshold=101), epochs=30, resume=True).train().losses


def test_an_unknown_metric_is_refused_with_the_right_name(make_run):
    with pytest.raises(TypeError, match='Write one of: accuracy/top1'):
        make_run(dict(HOOK, monitor='val/accuracy/top', threshold=0)).train()


def test_a_lone_validation_stops_nothing(make_run):
    run = make_run(dict(HOOK, threshold=0))
    run.runner.val()
    assert len(run.train().losses) == 6


def test_a_metric_with_no_validation_fails_before_the_first_step(make_run):
    run = make_run(HOOK, val_cfg=None, val_dataloader=None, val_evaluator=None)
    with pytest.raises(TypeError, match='needs validation'):
        run.train()
    assert run.losses == {}


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (dict(monitor='score', threshold=1), "rule must be 'greater' or 'less'"),
        (dict(monitor='loss', threshold=1, rule='min'), "it is 'min'"),
        (dict(monitor='loss', threshold='1'), 'threshold must be'),
        (dict(monitor='', threshold=1), 'monitor must be'),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        StopByThresholdHook(**arguments)
