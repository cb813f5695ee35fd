import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, PropertyMock
from uuid import uuid4

import pytest
import torch
from mmengine.evaluator import BaseMetric

from runner_pkg import ConfigError, Runner
from runner_pkg.cli import main
from runner_pkg.hooks import Hook, WandbHook
from runner_pkg.logs.trackers.outbox import Entry, Outbox, Target
from tests import kit
from tests.services import trackers
from tests.services.servers import Link, wait_for

pytestmark = pytest.mark.slow
SECRET = 'hunter2-Very-Secret'


@pytest.fixture(autouse=True)
def quiet(monkeypatch, here):
    for name, value in trackers.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    for name in ('WANDB_DATA_DIR', 'WANDB_CACHE_DIR', 'WANDB_CONFIG_DIR'):
        monkeypatch.setenv(name, str(here / 'wandb_home'))
    pytest.importorskip('mlflow')
    pytest.importorskip('wandb')


@pytest.fixture(scope='module')
def port(tmp_path_factory):
    pytest.importorskip('mlflow')
    with trackers.mlflow_server(tmp_path_factory.mktemp('mlflow')) as number:
        yield number


class MLflowExperiment:
    def __init__(self, port):
        from mlflow import MlflowClient

        self.uri, self.name = f'http://127.0.0.1:{port}', uuid4().hex
        self.client = MlflowClient(self.uri)

    def hook(self, **keys):
        given = dict(tracking_uri=self.uri, experiment=self.name, interval=1, wait=90)
        return {'type': 'MLflowHook', **given, **keys}

    @property
    def runs(self):
        return self.client.search_runs(
            [self.client.get_experiment_by_name(self.name).experiment_id]
        )

    @property
    def run(self):
        (only,) = self.runs
        return only

    def curve(self, key):
        history = self.client.get_metric_history(self.run.info.run_id, key)
        return sorted((each.step, each.value) for each in history)

    def files(self, folder):
        folder.mkdir()
        self.client.download_artifacts(self.run.info.run_id, '', str(folder))
        return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob('*.*')}


@pytest.fixture
def mlflow(port):
    return MLflowExperiment(port)


def wandb_hook(**keys):
    return {'type': 'WandbHook', 'project': 'p', 'interval': 1, 'wait': 90, **keys}


class OddName(BaseMetric):
    default_prefix = 'coco'

    def process(self, data_batch, data_samples):
        self.results.append(1)

    def compute_metrics(self, results):
        return {'AR@100': 0.25}


def config(work_dir, *hooks, **keys):
    cfg = kit.config(work_dir, custom_hooks=list(hooks), api_token=SECRET, **keys)
    cfg['default_hooks']['checkpoint']['save_best'] = 'accuracy/top1'
    tested = dict(test_dataloader=cfg['val_dataloader'])
    return {**cfg, **tested, 'test_evaluator': [dict(type='Accuracy'), dict(type=OddName)]}


def logged(work_dir, kind, name):
    return [(each['iter'], each[name]) for each in kit.records(work_dir, kind)]


def wait_until_sent(work_dir):
    outboxes = Outbox.all_in(Path(work_dir))
    wait_for(lambda: all(each.is_caught_up() and each.progress().closed for each in outboxes))


def test_one_run_goes_on_across_a_kill_an_error_and_a_later_test(mlflow, here):
    more = dict(report=True, best_checkpoint=True)
    cfg = config('run', mlflow.hook(**more), wandb_hook(**more), resume=True)
    script = (
        'import json, signal, sys; from tests import kit; '
        'from tests.services.test_trackers import config; '
        "cfg = config('run', *json.loads(sys.argv[1]), resume=True); "
        "kit.train(cfg, kit.At('before_train_iter', 8, lambda r: r.checkpointer.saver.wait()), "
        "kit.signal_at('before_train_iter', 8, signal.SIGKILL, group=True))"
    )
    killed = subprocess.run(
        [sys.executable, '-c', script, json.dumps(cfg['custom_hooks'])],
        env={**os.environ, 'PYTHONPATH': str(kit.ROOT)},
        start_new_session=True,
        capture_output=True,
    )
    assert killed.returncode == -signal.SIGKILL
    wait_until_sent('run')
    assert mlflow.run.data.tags['runner_pkg.state'] == 'killed'
    assert [step for step, _ in mlflow.curve('train/loss')] == list(range(1, 9))

    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(12))
    assert mlflow.run.info.status == 'FAILED' and 'Crash' in mlflow.run.data.tags['failure']
    assert json.loads(mlflow.files(here / 'failed')['failure.json'])['summary']
    assert 'Crash' in trackers.WandbFolder('run').summary['failure']

    runner = kit.train(cfg)
    assert 'keeps the' not in kit.log_of(runner)
    assert kit.weights(runner) == kit.weights(kit.train(config('plain')))
    last = runner.test()['accuracy/top1']
    elsewhere = {**cfg, 'work_dir': 'scored', 'resume': False, 'load_from': 'run/epoch_1.pth'}
    first = Runner.from_cfg(elsewhere).test()['accuracy/top1']

    wandb = trackers.WandbFolder(here)
    for tracker in (mlflow, wandb):
        assert tracker.curve('train/loss') == logged('plain', 'train', 'loss')
        assert tracker.curve('val/loss') == logged('plain', 'val', 'loss')
        assert sorted(tracker.curve('test/accuracy/top1')) == [(5, first), (15, last)]
    assert wandb.curve('train/loss', '_step') == wandb.curve('train/loss')
    assert len(wandb.ids) == 1 and wandb.exit_codes[:3] == [1, 1, 0]
    assert wandb.config['optim_wrapper.optimizer.lr'] == 0.01 and wandb.config['api_token'] == '***'
    assert {'config.py', 'diagnosis.json', 'report.html'} <= set(wandb.files)
    (best,) = Path('run').glob('best_*.pth')
    assert wandb.artifacts[-1] == best.name and 'steps in' in wandb.summary['diagnosis']

    run, files = mlflow.run, mlflow.files(here / 'finished')
    assert run.info.status == 'FINISHED' and run.data.metrics['test/coco/AR_at_100'] == 0.25
    assert run.data.params['optim_wrapper.optimizer.lr'] == '0.01'
    assert run.data.tags['failure'] == '' and wandb.summary['failure'] == ''
    assert files['checkpoints/best.pth'] == best.read_bytes() and b'<svg' in files['report.html']
    sent = [*files.values(), str(run).encode()]
    for folder in ('run/wandb', 'run/.runner_pkg'):
        sent += [each.read_bytes() for each in Path(folder).rglob('*') if each.is_file()]
    assert not any(SECRET.encode() in each for each in sent)


def test_what_is_logged_by_name_arrives_once_across_a_crash(mlflow, here):
    class Logs(Hook):
        def after_train_epoch(self, runner):
            runner.log('per_epoch', runner.epoch)
            runner.log_image('some/picture', torch.ones(3, 2, 2))
            runner.log_text('note', '<b>')
            runner.log_table('rows', dict(a=[1, 'b']))

    cfg = config('out', mlflow.hook(), wandb_hook(), resume=True, hparams=dict(width=3))
    cfg['default_hooks']['checkpoint'].update(by_epoch=False, interval=4)
    with pytest.raises(kit.Crash):
        kit.train(cfg, Logs(), kit.crash_at(11))
    kit.train(cfg, Logs())
    wandb, files = trackers.WandbFolder(here), mlflow.files(here / 'files')
    assert mlflow.curve('per_epoch') == wandb.curve('per_epoch') == [(5, 0), (10, 1), (15, 2)]
    assert mlflow.run.data.params['hparams.width'] == '3' and wandb.config['hparams.width'] == 3
    assert len([name for name in files if name.startswith('media/')]) == 9
    assert json.loads(files['media/rows/step_5.json']) == dict(columns=['a'], data=[[1], ['b']])
    for name, kind in (('some/picture', 'image'), ('note', 'html'), ('rows', 'table')):
        assert wandb.curve(f'{name}._type') == [(step, f'{kind}-file') for step in (5, 10, 15)]


def test_names_that_mlflow_refuses_never_share_a_curve(mlflow):
    class Adding(Hook):
        priority = 'HIGH'

        def after_val_epoch(self, runner, metrics):
            metrics.update({'d<1': 1, 'd>1': 2, 'f(x)': 3, 'f[x]': 4})

    runner = kit.train(config('run', mlflow.hook()), Adding())
    for key, value in {'d_lt_1': 1, 'd_gt_1': 2, 'f_x_': 3}.items():
        assert mlflow.curve(f'val/{key}') == [(5, value), (10, value), (15, value)]
    assert kit.log_of(runner).count('val/f[x] the same key as val/f(x)') == 1


@pytest.mark.parametrize(
    ('init_kwargs', 'cause'),
    [
        (dict(gruop='a'), "wandb.init has no argument 'gruop'. Did you mean 'group'"),
        (dict(settings=dict(init_timout=5)), "wandb.Settings .* Did you mean 'init_timeout'"),
        (dict(settings='quiet'), 'must be a dict'),
    ],
)
def test_what_wandb_would_refuse_is_named_before_training(init_kwargs, cause):
    with pytest.raises(ConfigError, match=cause):
        WandbHook(init_kwargs=init_kwargs)
    WandbHook(init_kwargs=dict(group='a', settings=dict(init_timeout=5)))


def test_a_server_that_was_down_gets_everything_later(mlflow, port, capsys, monkeypatch):
    link = Link(port)
    link.down, uri = True, f'http://test:{SECRET}@127.0.0.1:{link.port}'
    runner = kit.train(config('run', mlflow.hook(tracking_uri=uri)))
    log = kit.log_of(runner)
    assert log.count('Cannot send to MLflow') == 1 and 'runner-pkg sync' in log
    assert runner.iter == 15 and SECRET not in log
    assert main(['sync', 'run']) == 2 and 'MLFLOW_TRACKING_URI' in capsys.readouterr().err
    link.down = False
    monkeypatch.setenv('MLFLOW_TRACKING_URI', uri)
    assert main(['sync', 'run']) == 0 and SECRET not in capsys.readouterr().out
    assert mlflow.curve('train/loss') == logged('run', 'train', 'loss')
    assert mlflow.run.info.status == 'FINISHED'
    mlflow.name += '-mended'
    assert main(['sync', 'run', '--set', f'experiment={mlflow.name}']) == 0
    assert mlflow.curve('train/loss') == logged('run', 'train', 'loss')
    link.close()


def test_training_does_not_wait_for_a_server_that_never_answers():
    with socket.create_server(('127.0.0.1', 0)) as silent:
        uri = f'http://127.0.0.1:{silent.getsockname()[1]}'
        held = []
        wait_for_its_call = kit.At(
            'before_train_iter', 2, lambda _: held.append(silent.accept()[0])
        )
        hook = dict(type='MLflowHook', tracking_uri=uri, wait=0)
        runner = kit.train(config('run', hook), wait_for_its_call)
        assert runner.iter == 15 and 'runner-pkg sync' in kit.log_of(runner)
        assert Outbox.all_in(Path('run'))[0].progress().sent_bytes == 0
        held[0].close()


def test_a_resume_on_a_new_machine_sends_no_step_twice(mlflow, here):
    cfg = config('run', mlflow.hook())
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(8))
    os.rename('run/epoch_1.pth', 'carried.pth')
    os.rename('run', '.lost')
    cfg['loss']['label_smoothing'] = 0.5
    runner = kit.train(cfg, work_dir='new', resume='carried.pth')
    assert 'keeps the val/loss that it has for step 5' in kit.log_of(runner)
    assert mlflow.run.data.tags['changed.loss.label_smoothing'] == '0.5'
    assert [step for step, _ in mlflow.curve('train/loss')] == list(range(1, 16))


def test_mmengines_back_ends_go_on_in_a_test_and_keep_the_phases_apart(mlflow, here):
    backends = [
        dict(type='WandbVisBackend', init_kwargs=dict(project='p')),
        dict(type='MLflowVisBackend', tracking_uri=mlflow.uri, exp_name=mlflow.name),
    ]
    (here / 'script.py').write_text('print()')
    runner = kit.train(config('run', visualizer=dict(type='Visualizer', vis_backends=backends)))
    runner.test_evaluator.metrics.pop()  # whose name MLflow refuses
    accuracy, wandb = runner.test()['accuracy/top1'], trackers.WandbFolder(here)
    assert len(wandb.ids) == 1
    for tracker in (mlflow, wandb):
        curve = tracker.curve if tracker is mlflow else lambda key: wandb.curve(key, '_step')
        for key, kind in (('loss', 'train'), ('val/loss', 'val')):
            assert [v for _, v in curve(key)] == [v for _, v in logged('run', kind, 'loss')]
        assert [value for _, value in curve('test/accuracy/top1')] == [accuracy]
    assert not any(SECRET.encode() in each for each in mlflow.files(here / 'sent').values())
    staged = [each for each in (here / 'wandb_home').rglob('*') if each.is_file()]
    assert 'script.py' in wandb.artifacts
    assert not any(SECRET.encode() in each.read_bytes() for each in staged)


def test_mlflows_experiment_may_be_given_by_its_id(mlflow, monkeypatch):
    monkeypatch.setenv('MLFLOW_EXPERIMENT_ID', mlflow.client.create_experiment(mlflow.name))
    kit.train(kit.config('run', custom_hooks=[mlflow.hook(experiment=None)]))
    assert mlflow.curve('train/loss') == logged('run', 'train', 'loss')


def test_wandbs_shared_mode_numbers_the_rows_itself(monkeypatch, here):
    """It needs a server, so the run is a double with the rules of W&B's own."""
    from runner_pkg.logs.trackers import wandb_client

    run = MagicMock(resumed=False, settings=SimpleNamespace(mode='shared'))
    type(run).step = PropertyMock(side_effect=RuntimeError('not in shared mode'))
    monkeypatch.setattr(wandb_client.wandb, 'init', lambda **_: run)
    client = wandb_client.WandbRun(Target(tracker='wandb', run_id='a', options={}, cwd='.'), here)
    client.records([Entry('train', 5, {'train/loss': 1.0})])
    run.log.assert_called_once_with({'train/loss': 1.0, 'global_step': 5}, step=None)
