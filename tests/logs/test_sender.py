"""The sender, with a client in memory."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest

from runner_pkg.logs.trackers import sender
from runner_pkg.logs.trackers.outbox import Entry, Outbox, Target
from runner_pkg.logs.trackers.process import SenderProcess


class Server:
    url, steps, files, may_store = '', [], [], False
    __init__ = settings = notes = state = close = lambda *_: None

    def records(self, entries):
        self.steps.extend(entry.step for entry in entries)

    def file(self, name, path):
        if not self.may_store:
            raise PermissionError('the artifact root')
        self.files.append(name)


class Queueing(Server):
    def may_lack(self, entry):
        return entry.step > 1


@pytest.fixture
def outbox(tmp_path, monkeypatch):
    monkeypatch.setattr(Server, 'steps', [])
    monkeypatch.setattr(Server, 'files', [])
    monkeypatch.setattr(sender, '_ROUND_S', 0.0)
    monkeypatch.setattr(sender, '_DEFAULTS', {})
    monkeypatch.setattr(sender, '_CLIENTS', {k: f'{__name__}:{k}' for k in ('Server', 'Queueing')})
    (tmp_path / 'config.py').touch()
    outbox = Outbox.of(tmp_path, 'slot', 'run')
    outbox.set_target(target('Server'))
    outbox.append(Entry(files={'config.py': 'config.py'}))
    for step in (1, 2, 3):
        outbox.append(Entry('train', step, {'loss': 1 / step}))
    return outbox


def target(tracker, **options):
    return Target(tracker=tracker, run_id='run', options=options, cwd='.')


def send(outbox, tracker):
    heard, ended = {}, threading.Event()
    ended.set()
    return sender.Sender(outbox, target(tracker), heard.__setitem__).run(ended), heard


def test_a_file_that_cannot_be_stored_holds_up_no_record_and_is_sent_later(outbox, monkeypatch):
    is_sent, heard = send(outbox, 'Server')
    assert not is_sent and Server.steps == [1, 2, 3] and 'config.py' in heard['unstored']
    monkeypatch.setattr(Server, 'may_store', True)
    assert not outbox.is_caught_up() and send(outbox, 'Server')[0] and outbox.is_caught_up()
    assert (Server.steps, Server.files) == ([1, 2, 3], ['config.py'])


def test_what_a_killed_client_had_only_queued_is_sent_again(outbox, monkeypatch):
    monkeypatch.setattr(Server, 'may_store', True)
    with monkeypatch.context() as killed, pytest.raises(SystemExit):
        killed.setattr(Server, 'close', sys.exit)
        send(outbox, 'Queueing')
    for _ in range(2):
        assert send(outbox, 'Queueing')[0]
    assert Server.steps == [1, 2, 3, 2, 3]


def test_it_starts_with_large_arguments_and_a_path_in_sys_path(outbox, monkeypatch):
    monkeypatch.setattr(sys, 'path', [*sys.path, Path('anything')])
    heard = {}
    SenderProcess(outbox, target('unknown', notes='x' * 300_000), heard.__setitem__).finish(60)
    assert 'unknown' in heard['failing']


def test_a_sender_that_cannot_start_costs_only_a_warning(outbox, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(12, 'Cannot allocate memory')

    monkeypatch.setattr(subprocess, 'Popen', refuse)
    heard = {}
    assert not SenderProcess(outbox, target('Server'), heard.__setitem__).finish(60)
    assert 'cannot start' in heard['failing']
