"""Checkpoints behind a URL: fsspec's file system in memory, and a back end of mmengine's."""

import shutil
import threading
import uuid

import fsspec
import pytest
from mmengine import fileio

from runner_pkg import Runner
from runner_pkg.errors import CheckpointError
from runner_pkg.state import clients, remote
from tests import kit

MEMORY = fsspec.filesystem('memory')


@pytest.fixture
def url():
    return f'memory://{uuid.uuid4().hex}'


def config(folder, url, **saving):
    cfg = kit.config(
        folder / 'run', every=2, val_evaluator=dict(type=kit.Scripted, scores=[1, 3, 2])
    )
    cfg['default_hooks']['checkpoint'].update(out_dir=url, **saving)
    return cfg


def names(url):
    found = (each.rpartition('/')[2] for each in MEMORY.ls(f'{url}/run', detail=False))
    return sorted(name for name in found if name[0] != '.')


def test_a_blank_machine_goes_on_from_the_newest_good_file_and_prunes(tmp_path, url):
    cfg = {**config(tmp_path, url, max_keep_ckpts=2, save_best='acc'), 'randomness': None}
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(9))
    shutil.rmtree(tmp_path / 'run')
    MEMORY.pipe(f'{url}/run/iter_8.pth', MEMORY.cat(f'{url}/run/iter_8.pth')[:-50])
    resumed = kit.train(cfg, resume=True)
    assert f'{url}/run/iter_8.pth is damaged' in kit.log_of(resumed)
    whole = kit.train(kit.config(tmp_path / 'whole', randomness=dict(seed=resumed.seed)))
    assert kit.weights(resumed) == kit.weights(whole)
    assert names(url) == ['best_acc_iter_10.pth', 'iter_14.pth', 'iter_15.pth']
    assert not list(tmp_path.glob('run/**/*.pth'))
    shutil.rmtree(tmp_path / 'run')
    assert 'nothing to do' in kit.log_of(kit.train(cfg, resume=True))


def test_a_rerun_and_an_older_resume_set_the_buckets_files_aside(tmp_path, url):
    kit.train(config(tmp_path, url, interval=5))
    with pytest.raises(kit.Crash):
        kit.train(config(tmp_path, url, interval=5), kit.crash_at(6), resume='iter_5.pth')
    assert names(url)[1:] == ['iter_5.pth'] and len(MEMORY.glob(f'{url}/run/before_*/*.pth')) == 2
    with pytest.raises(kit.Crash):
        kit.train(config(tmp_path, url), kit.crash_at(0))
    assert f'--resume {url}/run/before_' in kit.log_of(
        kit.train(config(tmp_path, url), resume=True)
    )


def test_training_goes_on_through_an_outage_and_pruned_files_are_never_sent(
    tmp_path, url, monkeypatch
):
    is_back, sent, upload = threading.Event(), [], clients.Bucket.upload

    def flaky(self, source, target):
        if not is_back.is_set():
            raise ConnectionError('down')
        sent.append(source.name)
        upload(self, source, target)

    monkeypatch.setattr(clients.Bucket, 'upload', flaky)
    mend = kit.At('after_train_iter', 14, lambda _: is_back.set())
    runner = kit.train(config(tmp_path, url, max_keep_ckpts=1), mend)
    assert names(url) == ['iter_15.pth'] and 'iter_8.pth' not in sent
    assert 'ConnectionError: down. Trying again' in kit.log_of(runner)


@pytest.mark.parametrize('error', [PermissionError('expired'), OSError('Forbidden: b/run/o')])
def test_what_could_not_be_sent_stays_on_the_disk_and_a_resume_sends_it(
    tmp_path, url, monkeypatch, error
):
    def refuse(*_):
        raise error  # the second is how gcsfs gives a 403

    monkeypatch.setattr(remote, 'WRITE_PATIENCE_S', 1.0)

    cfg = config(tmp_path, url, background=False)
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match='local copy is'):
        patch.setattr(clients.Bucket, 'upload', refuse)
        kit.train(cfg)
    assert 'Trying again' not in next(tmp_path.rglob('2*.log')).read_text()
    assert f'{url}/run/iter_2.pth after step 2' in kit.log_of(kit.train(cfg, resume=True))


@pytest.mark.parametrize('call', ['names_in', 'download'])
def test_a_bucket_that_cannot_be_read_is_not_taken_for_an_empty_one(
    tmp_path, url, monkeypatch, call
):
    def refuse(*_):
        raise ConnectionError('down')

    kit.train(config(tmp_path, url, interval=10))
    monkeypatch.setattr(clients.Bucket, call, refuse)
    monkeypatch.setattr(remote, 'READ_PATIENCE_S', 0)
    with pytest.raises(CheckpointError, match='Could not .*down'):
        kit.train(config(tmp_path, url), resume=True)


class Vault(fileio.BaseStorageBackend):
    files = {}

    def __init__(self, room):
        assert room == 7

    def put(self, data, path):
        self.files[path] = data

    def get(self, path):
        return self.files[path]

    get_text = get

    def exists(self, path):
        return path in self.files

    def remove(self, path):
        del self.files[path]


def test_a_back_end_of_mmengines_gets_its_arguments_on_every_call(tmp_path):
    fileio.register_backend('vault', Vault, force=True, prefixes='vault')
    cfg = config(
        tmp_path,
        'vault://a',
        backend_args=dict(room=7),
        max_keep_ckpts=1,
        published_keys='state_dict',
    )
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(9))
    resumed = kit.train(cfg, resume=True)
    assert 'iter_8.pth after step 8' in kit.log_of(resumed)
    assert [name[:21] for name in Vault.files] == ['vault://a/run/iter_15'] * 2
    tested = Runner.from_cfg(
        {**cfg, 'load_from': 'vault://a/run/iter_15.pth', 'val_evaluator': None}
    )
    tested.val()
    assert kit.weights(tested) == kit.weights(resumed)
