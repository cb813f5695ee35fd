import json
import os
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from runner_pkg.errors import ConfigError
from runner_pkg.hooks import VisdomHook
from runner_pkg.logs.sinks import visdom, visdom_client

PYTHON = os.environ.get('RUNNER_PKG_VISDOM_PYTHON')
needs_visdom = pytest.mark.skipif(not PYTHON, reason='RUNNER_PKG_VISDOM_PYTHON is not set')


def hook(port, server='http://127.0.0.1', **more):
    return dict(type='VisdomHook', server=server, port=port, interval=3, **more)


def closed_port():
    with socket.create_server(('127.0.0.1', 0)) as listener:
        return listener.getsockname()[1]


def curve(trace):
    return dict(zip(trace['x'], trace['y'], strict=True))


@pytest.fixture
def recorder():
    """A server that keeps the newest trace of each window, and refuses while `down` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers['Content-Length'])))
            down = server.down
            if down:
                server.refused.set()
            else:
                server.traces[body['win']] = body['data'][0]
            self.send_response(503 if down else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(('127.0.0.1', 0), Handler) as server:
        server.traces, server.down, server.refused = {}, False, threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def real_server(folder, *options, **variables):
    port = closed_port()
    # Visdom's own launcher would download its scripts first.
    code = 'from visdom.server.run_server import main; main()'
    command = [PYTHON, '-c', code, '-bind_local', '-port', str(port), '-env_path', str(folder)]
    env = {**os.environ, 'HOME': str(folder), **variables}
    with subprocess.Popen([*command, *options], env=env, stdin=subprocess.DEVNULL) as process:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if probe.connect_ex(('127.0.0.1', port)) == 0 or process.poll() is not None:
                        break
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


@pytest.mark.slow
@needs_visdom
def test_a_real_server_holds_the_curves(make_run, tmp_path):
    with real_server(tmp_path) as port:
        run = make_run(hook(port)).train()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        query = json.dumps(dict(eid='work', win=None)).encode()
        windows = json.load(opener.open(f'http://127.0.0.1:{port}/win_data', query))
    curves = {name: curve(window['content']['data'][0]) for name, window in windows.items()}
    steps = (3, 6, 9, 12)
    assert curves == {
        'train/loss': pytest.approx({step: run.mean_loss(step - 2, step) for step in steps}),
        'train/lr': pytest.approx(dict.fromkeys(steps, 0.2)),
        **{
            f'val/{name}': {step: each[name] for step, each in run.metrics.items()}
            for name in run.metrics[6]
        },
    }
    assert run.warnings == []


@pytest.mark.slow
@needs_visdom
@pytest.mark.parametrize('runner_kind', ['stock'])
def test_it_logs_in_to_a_real_server(make_run, tmp_path):
    (tmp_path / '.visdom').mkdir()
    login = dict(VISDOM_USERNAME='ann', VISDOM_PASSWORD='s3/cret', VISDOM_COOKIE='cookie')
    with real_server(tmp_path, '-enable_login', VISDOM_USE_ENV_CREDENTIALS='1', **login) as port:
        assert make_run(hook(port, 'http://ann:s3%2Fcret@127.0.0.1')).train().warnings == []
        assert len(make_run(hook(port, 'http://ann:wrong@127.0.0.1')).train().warnings) == 1


@pytest.mark.parametrize('runner_kind', ['ours', 'plain'])
def test_a_resume_continues_each_curve_with_no_step_twice(make_run, recorder):
    make_run(hook(recorder.server_port), resume=False, crash_at=10).crash()
    assert recorder.traces['train/loss']['x'] == [3, 6, 9]
    run = make_run(hook(recorder.server_port), resume=True).train()
    assert recorder.traces['train/loss']['x'] == [3, 6, 9, 12]
    assert recorder.traces['val/accuracy/top1']['x'] == [6, 12]
    assert curve(recorder.traces['train/loss'])[9] == pytest.approx(run.mean_loss(7, 9))


def test_a_dead_server_gives_one_warning_with_no_password(make_run):
    run = make_run(hook(closed_port(), 'http://ann:hunter2@127.0.0.1')).train()
    [warning] = run.warnings
    assert 'cannot post to http://127.0.0.1:' in warning and len(run.losses) == 12
    assert 'hunter2' not in run.log


@pytest.mark.parametrize('runner_kind', ['stock'])
class TestOnOneRunner:
    @pytest.fixture(autouse=True)
    def quick_rounds(self, monkeypatch):
        monkeypatch.setattr(visdom_client, '_ROUND_S', 0.005)

    def test_training_ends_while_a_paused_server_holds_the_request(self, make_run, monkeypatch):
        monkeypatch.setattr(visdom_client, '_CLOSE_S', 0.05)
        monkeypatch.setattr(visdom_client, '_TIMEOUT_S', 3600)
        with socket.create_server(('127.0.0.1', 0)) as paused:
            run = make_run(hook(paused.getsockname()[1])).train()
            [warning] = run.warnings
        assert 'does not answer' in warning and len(run.losses) == 12

    def test_a_server_that_comes_back_gets_the_whole_curve(self, make_run, recorder):
        from mmengine.hooks import Hook

        class Restarts(Hook):
            def after_train(self, runner):
                assert recorder.refused.wait(60)
                recorder.down = False

        recorder.down = True
        run = make_run(hook(recorder.server_port))
        run.runner.register_hook(Restarts())
        assert len(run.train().warnings) == 1
        assert recorder.traces['train/loss']['x'] == [3, 6, 9, 12]

    def test_a_long_curve_is_thinned_and_keeps_its_ends(self, make_run, recorder, monkeypatch):
        monkeypatch.setattr(visdom, '_MAX_POINTS', 10)
        run = make_run({**hook(recorder.server_port), 'interval': 1}, epochs=6).train()
        points = curve(recorder.traces['train/loss'])
        assert 5 <= len(points) <= 10 and (min(points), max(points)) == (1, 36)
        assert points == pytest.approx({step: run.losses[step] for step in points})


@pytest.mark.parametrize(
    'arguments',
    [
        dict(server='ftp://ann:hunter2@127.0.0.1'),
        dict(server='http://ann:hunter2/x@127.0.0.1'),
        dict(server='http://ann:12/hunter2@127.0.0.1'),
        dict(server='ann:hunter2@127.0.0.1'),
        dict(port=70000),
        dict(env=''),
    ],
)
def test_bad_arguments_are_named_with_no_password(arguments):
    with pytest.raises(ConfigError, match=f'{next(iter(arguments))} must be') as caught:
        VisdomHook(**arguments)
    assert 'hunter2' not in str(caught.value) and caught.value.__context__ is None
