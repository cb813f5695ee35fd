"""What is saved with no hook's asking: after an error, by the clock, and in no one else's file."""

import json

import pytest
import torch

from runner_pkg.cli import main
from runner_pkg.hooks import Hook
from runner_pkg.state import rolling
from tests import clock, kit

broken = set()


class Share(kit.Points):
    """It has drawn random numbers and counted by the time that it fails."""

    calls = 0

    def __getitem__(self, index):
        point, label = super().__getitem__(index)
        self.calls += 1
        if self.calls in broken:
            raise OSError('the share is not mounted')
        return point + self.calls / 100, label


class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, noisy):
        self.rows = Share(noisy=noisy)

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


class Shrinks(Hook):
    def before_train_epoch(self, runner):
        runner.model[0].weight.data.mul_(0.9)


@pytest.mark.parametrize(
    'kind, loader, call, step',
    [
        (Share, 'train', 31, 7),
        (Share, 'train', 22, 5),
        (Streamed, 'train', 31, 7),
        (Streamed, 'train', 22, 5),
        (Share, 'val', 10, 10),
    ],
)
def test_an_error_of_a_loader_leaves_a_checkpoint_that_resumes_exactly(
    tmp_path, kind, loader, call, step
):
    def run(folder):
        cfg = kit.config(tmp_path / folder, every=100, resume=True, probes=False, explain=False)
        cfg[f'{loader}_dataloader']['dataset']['type'] = kind
        return kit.train(cfg, Shrinks())

    broken.add(call)
    with pytest.raises(OSError, match='not mounted'):
        try:
            run('a')
        finally:
            broken.clear()
    assert kit.checkpoints(tmp_path / 'a') == [f'iter_{step}.pth']
    resumed = run('a')
    assert kit.weights(resumed) == kit.weights(run('b'))
    assert 'bit-exact' not in kit.log_of(resumed)


@pytest.mark.parametrize('saving', [dict(type='CheckpointHook'), dict(interval=50), None])
def test_one_checkpoint_is_kept_by_the_clock_unless_saving_is_off(tmp_path, fake_clock, saving):
    cfg = kit.config(tmp_path / 'a', resume=True, probes=False, watchdog=False)
    cfg['default_hooks']['checkpoint'] = saving
    slow = kit.At('before_train_iter', None, lambda _: clock.sleep(rolling.PERIOD_S / 4))
    with pytest.raises(kit.Crash):
        kit.train(cfg, slow, kit.crash_at(13))
    assert kit.checkpoints(tmp_path / 'a') == (['rolling_12.pth'] if saving else [])
    assert kit.weights(kit.train(cfg)) == kit.weights(kit.train(kit.config(tmp_path / 'b')))
    assert kit.checkpoints(tmp_path / 'a') == (['epoch_3.pth'] if saving else [])


@pytest.mark.parametrize(
    'by_epoch, options, files',
    [
        (True, dict(max_keep_ckpts=2), 'epoch_1 epoch_2'),
        (False, dict(interval=6), 'iter_12 iter_6'),
    ],
)
def test_a_checkpoint_hook_counts_as_the_run_does(tmp_path, by_epoch, options, files):
    cfg = kit.config(tmp_path, by_epoch=by_epoch, probes=False)
    cfg['default_hooks']['checkpoint'] = dict(type='CheckpointHook', **options)
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(13))
    assert kit.checkpoints(tmp_path) == [f'{name}.pth' for name in files.split()]


def test_files_of_the_users_under_our_names_are_kept(tmp_path):
    names = ('report.html', 'failure.json', 'diagnosis.json')
    for name in names:
        (tmp_path / name).write_text(json.dumps({'mine': name}))
    kit.train(kit.config(tmp_path))
    assert main(['report', str(tmp_path)]) == 2
    kept = [
        path.read_text()
        for path in tmp_path.glob('*.*')
        if path.suffix != '.pth' and path.is_file()
    ]
    assert {json.dumps({'mine': name}) for name in names} <= set(kept)
    for _ in range(2):
        assert main(['report', str(tmp_path), '-o', str(tmp_path / 'ours.html')]) == 0


class Keyed(kit.Points):
    def __init__(self, key, rows):
        super().__init__()


def test_no_file_has_a_secret_of_the_environment_or_the_records_of_a_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv('LABELS_API_KEY', secret := 'Zq81madeUp77')
    cfg = kit.config(tmp_path, probes=False)
    rows = [{'text': 'Zed Madeup has a cough'}]
    cfg['train_dataloader']['dataset'] = dict(type=Keyed, key=f'id:{secret}', rows=rows)
    note = kit.At('after_train_iter', 1, lambda runner: setattr(runner.model, 'login', [secret]))
    runner = kit.train(cfg, note)
    everything = b''.join(path.read_bytes() for path in tmp_path.rglob('*') if path.is_file())
    assert secret.encode() not in everything and b'Zed Madeup' not in everything
    saved = tmp_path / runner.timestamp / 'config.py'
    assert "key='id:' + _os.environ['LABELS_API_KEY']" in saved.read_text()
