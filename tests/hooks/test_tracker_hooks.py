"""What is put in the outbox. tests/services/test_trackers.py has real trackers read it."""

import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from runner_pkg import ConfigError, Runner
from runner_pkg.cli.trials.smoke import smoke
from runner_pkg.config.text import RunConfig
from runner_pkg.hooks import MLflowHook, WandbHook, tracker_hook
from runner_pkg.logs.sinks import tracker
from runner_pkg.logs.trackers.outbox import Entry, Outbox
from tests import clock, kit


@pytest.fixture(autouse=True)
def no_sender(monkeypatch, here):
    monkeypatch.setattr(tracker_hook, 'find_spec', lambda name: SimpleNamespace(origin=name))
    monkeypatch.setattr(tracker, 'SenderProcess', lambda *_: SimpleNamespace(finish=lambda _: True))


def config(work_dir='run', make=kit.config, **keys):
    return make(work_dir, custom_hooks=[dict(type='runner_pkg.WandbHook', interval=1)], **keys)


def curves(work_dir, key='train/loss'):
    """One for each of the tracker's runs."""
    return [
        [(e.step, e.numbers()[key]) for e, _ in box.entries() if e and key in e.values]
        for box in Outbox.all_in(Path(work_dir))
    ]


def steps(work_dir, key='train/loss'):
    return [[step for step, _ in curve] for curve in curves(work_dir, key)]


@pytest.mark.parametrize('crash', [3, 8])
def test_a_resume_goes_on_in_the_same_run_even_with_no_checkpoint(crash):
    with pytest.raises(kit.Crash):
        kit.train(config(), kit.crash_at(crash))
    with open(Outbox.all_in(Path('run'))[0].path, 'ab') as file:
        file.write(b'{"kind":"train","st')
    kit.train(config(), resume=True)
    kit.train(config('whole'))
    assert curves('run') == curves('whole') and steps('run') == [list(range(1, 16))]


def test_a_rank_that_does_not_send_can_resume_and_test(monkeypatch):
    kit.train(config())
    monkeypatch.setattr(tracker_hook, 'comm', SimpleNamespace(rank=lambda: 1))
    assert kit.train(config(), resume='run/epoch_2.pth').iter == 15
    assert 'loss' in Runner.from_cfg(config(load_from='run/epoch_2.pth')).val()


def test_a_fresh_start_a_fine_tuning_and_a_branch_are_new_runs():
    kit.train(config())
    kit.train(config('branch'), resume='run/epoch_2.pth')
    tuned = Runner.from_cfg(config('tuned', load_from='run/epoch_3.pth'))
    tuned.val()
    tuned.train()
    kit.train(config())
    ids = [
        box.folder.name for name in ('run', 'branch', 'tuned') for box in Outbox.all_in(Path(name))
    ]
    assert len(set(ids)) == len(ids) == 4
    assert steps('branch') == [[11, 12, 13, 14, 15]]
    assert steps('tuned', 'val/loss') == [[0, 5, 10, 15]]


def test_steps_that_come_again_with_other_values_get_one_warning():
    kit.train(config())
    again = kit.train(config(noisy=False), resume='run/epoch_1.pth')
    assert kit.log_of(again).count('W&B keeps the train/loss that it has for step 6') == 1
    assert steps('run') == [list(range(1, 16))]


class SpoilsOnce(kit.Points):
    def __getitem__(self, index):
        point, label = super().__getitem__(index)
        return point * (math.nan if index == 7 else 1), label


@pytest.mark.parametrize('skip_bad', [0, 5])
def test_a_nan_is_sent_unless_the_run_goes_back_to_before_it(skip_bad):
    cfg = config(skip_bad=skip_bad or None)
    cfg['train_dataloader']['dataset'] = dict(type=SpoilsOnce)
    if skip_bad:
        kit.train(cfg)
        logged = [(each['iter'], each['loss']) for each in kit.records('run') if 'loss' in each]
        assert curves('run') == [logged]
    else:
        with pytest.raises(Exception, match='(?i)nan'):
            kit.train(cfg)
        assert math.isnan(curves('run')[0][-1][1])
        assert Outbox.all_in(Path('run'))[0].state() == 'failed'


def test_it_runs_on_mmengines_runner():
    kit.stock_runner(config(make=kit.base_model_config)).train()
    assert steps('run') == [list(range(1, 16))] and steps('run', 'val/acc') == [[5, 10, 15]]
    assert Outbox.all_in(Path('run'))[0].state() == 'finished'


def test_a_trial_writes_nothing(monkeypatch):
    monkeypatch.setattr(Outbox, 'set_target', lambda *_: pytest.fail('a trial opened a tracker'))
    smoke(RunConfig(config()))


def test_an_entry_holds_what_json_cannot(here):
    (box := Outbox.of(here, 'wandb', 'a')).folder.mkdir(parents=True)
    box.append(Entry('val', 0, {'x': tracker.storable(-math.inf), 'y': 0.0}))
    assert [e.numbers() for e, _ in box.entries() if e] == [{'x': -math.inf, 'y': 0.0}]


@pytest.mark.parametrize(
    ('kind', 'keys', 'cause'),
    [
        (WandbHook, dict(mode='ofline'), "Did you mean 'offline'"),
        (WandbHook, dict(tags='a'), 'must be a list'),
        (WandbHook, dict(project=3), 'project must be text'),
        (WandbHook, dict(init_kwargs=dict(id='a')), 'WANDB_RUN_ID'),
        (WandbHook, dict(init_kwargs=dict(settings=object())), 'plain values'),
        (MLflowHook, dict(tracking_uri='localhost:5000'), 'needs a scheme'),
        (MLflowHook, dict(wait='soon'), 'no duration'),
    ],
)
def test_a_wrong_argument_is_named(kind, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        kind(**keys)


def test_a_missing_library_is_named_though_a_folder_has_its_name(monkeypatch):
    monkeypatch.setattr(tracker_hook, 'find_spec', lambda name: SimpleNamespace(origin=None))
    with pytest.raises(ConfigError, match=r'runner_pkg\[wandb\]'):
        WandbHook()


@pytest.mark.parametrize(('carry', 'runs'), [(shutil.copytree, 2), (shutil.move, 1)])
def test_a_copied_work_dir_is_a_new_run_and_a_moved_one_is_not(carry, runs):
    with pytest.raises(kit.Crash):
        kit.train(config(), kit.crash_at(8))
    carry('run', 'other')
    kit.train(config('other'), resume=True)
    assert len(steps('other')) == runs


def test_a_run_that_is_halted_inside_a_window_sends_that_window():
    cfg = kit.config('run', custom_hooks=[dict(type='WandbHook', interval=5)])
    kit.train(cfg, kit.At('after_train_iter', 6, lambda runner: runner.halt('pruned')))
    losses = [each['loss'] for each in kit.records(Path('run'))]
    assert curves('run')[0][-1] == (7, pytest.approx(sum(losses[5:]) / 2))


def test_a_best_checkpoint_that_there_is_not_gets_a_warning():
    runner = kit.train(kit.config('run', custom_hooks=[WandbHook(best_checkpoint=True)]))
    assert 'cannot send the best checkpoint' in kit.log_of(runner)


def test_a_secret_among_the_tags_is_not_sent(monkeypatch):
    sent, ends = [], SimpleNamespace(finish=lambda _: True)
    monkeypatch.setattr(tracker, 'SenderProcess', lambda _, to, __: sent.append(to) or ends)
    kit.train(kit.config('run'), MLflowHook(tags=dict(token='hunter2', team='vision')))
    assert sent[0].options['tags'] == dict(token='***', team='vision')


def test_no_text_of_a_slow_or_a_failing_line_is_sent(fake_clock):
    def slow(runner):
        clock.sleep(len('madeUpText') / (100 * (runner.iter < 12)))

    cfg = kit.config('run', custom_hooks=[dict(type='runner_pkg.WandbHook', report=True)])
    with pytest.raises(ZeroDivisionError):
        kit.train(cfg, kit.At('after_train_iter', None, slow))
    assert all(
        'madeUpText' in Path(f'run/{name}.json').read_text() for name in ('failure', 'diagnosis')
    )
    (outbox,) = Outbox.all_in(Path('run'))
    places = {k: v for entry, _ in outbox.entries() if entry for k, v in entry.files.items()}
    assert places.keys() == {'config.py', 'diagnosis.json', 'failure.json', 'report.html'}
    sent = [outbox.path.read_text(), *(Path('run', place).read_text() for place in places.values())]
    assert not any('madeUpText' in text for text in sent) and 'test_tracker_hooks.py:' in sent[0]
