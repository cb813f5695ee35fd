import csv
import gzip
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from runner_pkg import Runner
from runner_pkg.cli import main
from runner_pkg.hooks import Hook
from tests import kit

ACCURACY = 'val/accuracy/top1'


def config(work_dir, lr=0.01, **keys):
    cfg = kit.config(work_dir, **keys)
    cfg['optim_wrapper']['optimizer']['lr'] = lr
    return {**cfg, 'test_dataloader': cfg['val_dataloader'], 'test_evaluator': cfg['val_evaluator']}


def listed(capsys, *words):
    capsys.readouterr()
    assert main(['runs', *map(str, words), '--json']) == 0
    return json.loads(capsys.readouterr().out)['runs']


def fake(folder, config_text='lr = 1', state='finished', **series):
    """A run whose validation gave these values."""
    (run := Path(folder, '20260101_000000', 'timeline')).mkdir(parents=True)
    (run / 'rank0.json').write_text(json.dumps({'format': 1, 'state': state, 'steps': 3}))
    (run.parent / 'run.json').write_text(json.dumps({'phase': 'train', 'config': config_text}))
    lines = [
        json.dumps({'kind': 'val', 'iter': step, name: value})
        for name, values in series.items()
        for step, value in enumerate(values, 1)
    ]
    (run.parent / 'metrics.jsonl').write_text('\n'.join(lines))
    return run.parent


def test_a_row_joins_a_training_its_resume_and_its_test(here, capsys):
    whole = kit.train(config('sweep/whole'))
    with pytest.raises(kit.Crash):
        kit.train(config('sweep/parts'), kit.crash_at(2))  # before any checkpoint
    with pytest.raises(kit.Crash):
        kit.train(config('sweep/parts'), kit.crash_at(8), resume=True)
    parts = kit.train(config('sweep/parts'), resume=True)
    tested = Runner.from_cfg(config('sweep/parts', load_from='sweep/parts/epoch_3.pth')).test()
    with pytest.raises(kit.Crash):
        kit.train(config('sweep/deep/failed', lr=0.5), kit.crash_at(7))

    failed, joined, straight = listed(capsys, 'sweep')
    assert (failed['state'], failed['steps']) == ('failed', 7) and 'Crash' in failed['failure']
    assert (joined['name'], joined['state'], joined['steps']) == ('sweep/parts', 'finished', 15)
    assert [each['settings'] for each in (failed, joined)] == [
        {'optim_wrapper.optimizer.lr': lr} for lr in (0.5, 0.01)
    ]
    assert {name: joined['metrics'].pop(f'test/{name}')['last'] for name in tested} == tested
    assert joined['metrics'] == straight['metrics']

    frame = pd.DataFrame(parts.history)
    columns = ['kind', 'iter', 'epoch', 'loss', 'accuracy/top1']
    pd.testing.assert_frame_equal(frame[columns], pd.DataFrame(whole.history)[columns])
    val = frame[frame.kind == 'val'].set_index('iter')
    assert joined['metrics']['val/loss'] == {
        'last': val.loss.iloc[-1],
        'best': val.loss.min(),
        'best_step': val.loss.idxmin(),
        'rule': 'less',
    }
    assert joined['metrics'][ACCURACY]['best'] == val['accuracy/top1'].max()

    assert main(['compare', 'sweep/deep/failed', 'sweep/parts']) == 0
    shown = capsys.readouterr().out
    (line,) = (each for each in shown.splitlines() if each.startswith('val/loss, best'))
    assert line.split()[3] == f'{val.loss.min():.5g}' and 'after 7 steps in A' in shown
    assert 'test/accuracy/top1' in shown

    assert main(['report', 'sweep', '--sort', 'top1']) == 0
    page = Path('sweep/report.html').read_text()
    assert page.split('aria-label="train/loss"')[1].split('</svg>')[0].count('<polyline') == 3


def test_fresh_runs_in_one_work_dir_and_a_test_of_other_weights_each_have_a_row(here, capsys):
    for lr in (0.1, 0.2):
        kit.train(config('out', lr))
    shutil.copytree('out', '.elsewhere')
    Runner.from_cfg(config('out', 0.2, load_from='.elsewhere/epoch_1.pth')).test()
    rows = listed(capsys, 'out', 'out')
    assert [each['state'] for each in rows] == ['finished', 'finished', 'evaluated']
    assert ['test/loss' in each['metrics'] for each in rows] == [False, False, True]


def test_a_metric_that_is_named_like_a_records_own_key_is_kept(here, capsys):
    class Adding(Hook):
        priority = 'HIGH'

        def after_val_epoch(self, runner, metrics):
            metrics.update(epoch=7, duration_s=8, time=9, samples_per_s=10)

    last = kit.train(config('out'), Adding()).history[-1]
    assert (last['kind'], last['epoch'], last['metric_epoch']) == ('val', 3, 7)
    (row,) = listed(capsys, 'out')
    names = ('metric_epoch', 'metric_duration_s', 'time', 'samples_per_s')
    assert [row['metrics'][f'val/{name}']['last'] for name in names] == [7, 8, 9, 10]


@pytest.mark.parametrize(
    ('words', 'order'),
    [
        (['loss'], 'bacd'),
        (['val/loss', '--last'], 'abcd'),
        (['loss', '--rule', 'greater'], 'cbad'),
        (['score', '--rule', 'less'], 'dabc'),
    ],
)
def test_the_best_run_comes_first_and_one_without_a_value_last(here, capsys, words, order):
    fake('a', loss=[3, 2])
    fake('b', loss=[1, 4])
    fake('c', loss=[5, None])
    fake('d', score=[0])
    assert ''.join(each['name'] for each in listed(capsys, '.', '--sort', *words)) == order


def test_the_checkpoint_hooks_rule_says_which_way_is_better(here, capsys):
    text = "default_hooks = dict(checkpoint=dict(save_best='fid', rule='less'))"
    fake('a', text, fid=[9, 7, 8])
    fake('b', text, fid=[6])
    assert [row['metrics']['val/fid']['best'] for row in listed(capsys, '.', '--sort', 'fid')] == [
        6,
        7,
    ]


@pytest.mark.parametrize(
    ('words', 'cause'),
    [
        (['a', '--sort', 'scor'], "Did you mean 'score'"),
        (['a', '--sort', 'score'], '--rule greater or less'),
        (['a', '--last'], 'need --sort'),
        (['a', 'nowhere'], 'nowhere: no such folder'),
        (['empty'], 'holds no training run'),
    ],
)
def test_a_mistake_is_named(here, capsys, words, cause):
    fake('a', score=[1])
    Path('empty').mkdir()
    assert main(['runs', *words]) == 2 and cause in capsys.readouterr().err


def test_users_text_stays_text(here, capsys):
    texts = ['=1+1', ' @SUM(A1)', '<script>\x1b[2J', 'a,"b"\nc']
    for number, text in enumerate(texts):
        settings = f'note = {text!r}\nshift = {-number}\napi_key = "key-{number}-abc"'
        fake(f'+run{number}', settings, **{'-x': [-1.5]})
    assert main(['runs', '.', '--csv']) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row['note'] for row in rows] == ["'=1+1", "' @SUM(A1)", *texts[2:]]
    assert (rows[1]['run'], rows[1]['shift'], rows[1]['val/-x']) == ("'+run1", '-1', '-1.5')
    assert [row['settings']['note'] for row in listed(capsys, '.')] == texts
    assert main(['report', '.']) == 0
    shown, page = capsys.readouterr().out, Path('report.html').read_text()
    assert '\x1b' not in shown and '<script>' not in page and 'key-1' not in shown + page


def test_a_damaged_run_does_not_hide_the_others(here, capsys):
    (fake('a', loss=[1]) / 'timeline/rank0.json').write_text('{"form')
    (fake('b', loss=[2]) / 'run.json').write_text('[')
    with open(fake('c', state='running', loss=[3]) / 'metrics.jsonl', 'ab') as file:
        file.write(b'\r\n["val"]\n{"kind":"val","iter":2,"lo')
    (fake('d', loss=[4]) / 'timeline/rank0.json').write_text('{"format": 99}')
    Path('loop').symlink_to('.')
    assert [(row['state'], row['metrics']['val/loss']['last']) for row in listed(capsys, '.')] == [
        ('damaged', 1),
        ('finished', 2),
        ('killed', 3),
        ('unknown', 4),
    ]


@pytest.mark.parametrize(
    ('edit', 'is_whole'),
    [
        (lambda text: text.replace('\n', '\r\n\r\n').encode('utf-8-sig'), True),
        (lambda text: f'{text}\n{{"kind":"val","it'.encode(), True),
        (lambda text: text.replace('0.25', 'NaN').encode(), False),
        (lambda text: text.replace('"iter": 1', '"iter": 1.0').encode(), False),
        (lambda text: text.encode('utf-16'), False),
        (lambda text: gzip.compress(text.encode(), mtime=0), False),
    ],
    ids=['bom and crlf', 'cut by a kill', 'nan', 'a step as a float', 'utf-16', 'gzip'],
)
@pytest.mark.parametrize('command', ['runs', 'report'])
def test_records_that_cannot_be_read_are_said_to_be_left_out(here, caplog, edit, is_whole, command):
    fake('a', loss=[1])
    path = fake('b', loss=[0.5, 0.25]) / 'metrics.jsonl'
    path.write_bytes(edit(path.read_text()))
    assert main([command, '.']) == 0
    assert caplog.text.count(f'{path} has lines that are left out') == (not is_whole)


def test_a_released_run_is_listed_without_torch():
    script = (
        'import sys; from runner_pkg.cli import main; main(["runs", "tests/fixtures/format_1"]); '
        'assert not {"torch", "mmengine", "numpy"} & set(sys.modules)'
    )
    shown = subprocess.check_output([sys.executable, '-c', script], cwd=kit.ROOT, text=True)
    assert 'best val/loss' in shown


@pytest.mark.parametrize(('other', 'shown'), [(0.5, ' 0.12346 '), (0.1234568, ' 0.1234567 ')])
def test_a_setting_is_rounded_unless_that_hides_the_difference(here, capsys, other, shown):
    fake('a', 'lr = 0.1234567')
    fake('b', f'lr = {other}')
    assert main(['runs', '.']) == 0
    assert shown in capsys.readouterr().out


@pytest.mark.parametrize(
    'hooks',
    [
        "default_hooks = dict(checkpoint=dict(save_best='acc_gap', less_keys=['gap']))",
        "custom_hooks = [dict(type='CheckpointHook', save_best=['x', 'acc_gap'], rule='less')]",
        "custom_hooks = [dict(type='TopKCheckpointHook', monitor='acc_gap', rule='less')]",
    ],
)
def test_the_best_value_is_the_one_that_the_runs_own_hook_kept(here, capsys, hooks):
    fake('a', hooks, acc_gap=[2, 1, 3])
    assert listed(capsys, 'a')[0]['metrics']['val/acc_gap']['best'] == 1


def test_a_name_that_several_validation_sets_have_is_not_guessed(here, capsys):
    fake('a', **{'clean/loss': [1], 'noisy/loss': [2]})
    assert main(['runs', 'a', '--sort', 'loss']) == 2
    assert 'val/clean/loss, val/noisy/loss' in capsys.readouterr().err


def test_settings_that_were_given_as_objects_are_compared(here, capsys):
    for name, rate, size in (('a', 0.1, 4), ('b', 0.2, 5)):
        model, loader = kit.net(), torch.utils.data.DataLoader(kit.Points(), batch_size=size)
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        kit.train(kit.config(name), model=model, train_dataloader=loader, optim_wrapper=optimizer)
    assert [run['settings'] for run in listed(capsys, 'a', 'b')] == [
        {'train_dataloader.batch_size': 4, 'optim_wrapper.lr': 0.1},
        {'train_dataloader.batch_size': 5, 'optim_wrapper.lr': 0.2},
    ]
    assert main(['compare', 'a', 'b']) == 0
    assert 'optim_wrapper.lr: 0.1 -> 0.2' in capsys.readouterr().out


@pytest.mark.parametrize('columns', [60, 80, 120])
def test_the_table_fits_the_terminal_and_loses_no_column(here, capsys, monkeypatch, columns):
    for lr in (0.01, 0.02):
        wrapper = dict(optimizer=dict(type='Adam', lr=lr, weight_decay=lr, eps=lr))
        kit.train(kit.config(f'runs/{"long/" * 2}{"name" * 9}{lr}'), optim_wrapper=wrapper)

    def printed(width):
        monkeypatch.setenv('COLUMNS', str(width))
        capsys.readouterr()
        assert main(['runs', 'runs']) == 0
        return capsys.readouterr().out

    def words(text):
        return {word for word in text.split() if 'name' not in word and set(word) != {'-'}}

    narrow = printed(columns)
    assert max(map(len, narrow.splitlines())) <= columns and 'name0.02' in narrow
    assert words(narrow) == words(printed(1000))
