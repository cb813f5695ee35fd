import json
from pathlib import Path
from statistics import fmean

import pytest

from runner_pkg import Runner
from tests import clock, kit


def test_windows_and_epochs_hold_the_means_of_their_steps(tmp_path):
    kit.train(kit.config(tmp_path / 'each'))
    losses = [record['loss'] for record in kit.records(tmp_path / 'each')]
    cfg = kit.config(tmp_path / 'some')
    cfg['default_hooks']['logger']['interval'] = 2
    kit.train(cfg)
    windows, epochs = kit.records(tmp_path / 'some'), kit.records(tmp_path / 'some', 'epoch')
    assert [record['iter'] for record in windows] == [2, 4, 7, 9, 12, 14]
    assert [r['loss'] for r in windows] == pytest.approx(
        [fmean(losses[r['iter'] - 2 : r['iter']]) for r in windows]
    )
    assert [r['loss'] for r in epochs] == pytest.approx(
        [fmean(losses[at : at + 5]) for at in (0, 5, 10)]
    )
    assert windows[0]['lr'] == 0.01 and windows[0]['memory_mb'] > 0
    assert windows[0]['samples_per_s'] == pytest.approx(4 / windows[0]['time'])


def test_the_eta_counts_validations_to_come_and_data_time_leaves_hooks_out(tmp_path, fake_clock):
    runner = Runner.from_cfg(kit.config(tmp_path, watchdog=False))

    def spend(seconds):
        return lambda _: clock.sleep(seconds)

    runner.register_custom_hooks(
        [kit.At('before_train_iter', None, spend(1)), kit.At('after_val_iter', None, spend(50))]
    )
    runner.train()
    record = kit.records(tmp_path)[6]
    assert (record['time'], record['data_time'], record['eta_s']) == (1, 0, 8 * 1 + 2 * 100)


def test_a_configured_visualizer_and_log_processor_are_honoured(tmp_path):
    processor = dict(
        custom_cfg=[dict(data_src='loss', log_name='top', method_name='max', window_size='global')]
    )
    backends = dict(vis_backends=[dict(type='LocalVisBackend')])
    runner = kit.train(kit.config(tmp_path, visualizer=backends, log_processor=processor))
    lines = Path(runner.log_dir, 'vis_data/scalars.json').read_text().splitlines()
    steps = [line for line in map(json.loads, lines) if 'lr' in line]
    assert len(steps) == 15 and steps[-1]['top'] == max(line['loss'] for line in steps)


def test_samples_a_second_allows_for_a_short_last_batch(tmp_path):
    cfg = kit.config(tmp_path)
    cfg['train_dataloader']['batch_size'] = 6
    kit.train(cfg)
    records = [*kit.records(tmp_path)[:4], kit.records(tmp_path, 'epoch')[0]]
    assert [r['samples_per_s'] * r['time'] for r in records] == pytest.approx([6, 6, 6, 2, 5])
