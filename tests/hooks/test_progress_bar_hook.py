import io
import re
import sys

import pytest
from mmengine.hooks import Hook
from mmengine.logging import MessageHub

from runner_pkg.errors import ConfigError
from runner_pkg.hooks import ProgressBarHook, progress_bar_hook

HOOK = dict(type='ProgressBarHook', interval=3)
LONG_LINE = '[bold]a log line[/bold] ' + 'that is long ' * 12 + 'ends'


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        """The lines that are left once every erasure has been applied."""
        lines = ['']
        for piece in re.split(r'(\n|\r|\x1b\[[\d;?]*[A-Za-z])', self.getvalue()):
            if piece == '\n':
                lines.append('')
            elif piece == '\x1b[2K':
                lines[-1] = ''
            elif piece == '\x1b[1A':
                lines.pop()
            elif not piece.startswith(('\x1b', '\r')):
                lines[-1] += piece
        return lines

    def cursor_is_visible(self):
        return self.getvalue().rfind('\x1b[?25h') > self.getvalue().rfind('\x1b[?25l')


class Chatty(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        runner.logger.info(LONG_LINE)


@pytest.fixture
def open_terminal(monkeypatch):
    def open_it():  # called in the test, since pytest resets sys.stdout after the fixtures
        monkeypatch.setattr(sys, 'stdout', Terminal())
        return sys.stdout

    monkeypatch.setenv('TERM', 'xterm')
    monkeypatch.setenv('COLUMNS', '80')
    monkeypatch.setattr(progress_bar_hook, '_REDRAW_S', 0)
    return open_it


def test_a_terminal_ends_with_whole_log_lines_and_one_bar(make_run, open_terminal):
    terminal = open_terminal()
    run = make_run(HOOK)
    run.runner.register_hook(Chatty())
    run.train()
    screen = terminal.screen()
    assert sum(line.endswith(LONG_LINE) for line in screen) == 12
    [bar] = [line for line in screen if '━' in line]
    loss = f'{run.mean_loss(10, 12):.4g}'
    assert re.fullmatch(rf'epoch 2/2 ━+ 12/12 loss {loss}  [\d.]+ \S+  ETA 0:00:00 *', bar)
    assert re.search(r'val.*━.*6/6', terminal.getvalue())
    assert sys.stdout is terminal and terminal.cursor_is_visible()


@pytest.mark.parametrize('runner_kind', ['ours'])
def test_a_crash_gives_the_terminal_back(make_run, open_terminal):
    terminal = open_terminal()
    make_run(HOOK, crash_at=4).crash()
    assert sys.stdout is terminal and terminal.cursor_is_visible()
    assert any('4/12' in line and '━' in line for line in terminal.screen())


def test_elsewhere_there_is_a_plain_line_for_each_tenth(make_run, capsys):
    run = make_run(HOOK, epochs=5).train()
    lines = [line for line in run.lines if re.search(r'  step \d+/', line)]
    assert [int(re.search(r'step (\d+)/30', line)[1]) for line in lines] == list(range(3, 31, 3))
    assert lines[-1].startswith(f'epoch 5/5  step 30/30 (100%)  loss {run.mean_loss(28, 30):.4g}')
    assert '━' not in capsys.readouterr().out


def test_a_resumed_run_starts_where_it_was(make_run):
    make_run(resume=False, epochs=1).train()
    assert re.search(r'step (\d+)/12', make_run(HOOK, resume=True).train().log)[1] == '8'


def test_a_lone_test_shows_its_progress(make_run):
    run = make_run(HOOK)
    run.runner.test()
    assert 'test  step 6/6 (100%)' in run.log


@pytest.mark.parametrize('runner_kind', ['stock'])
def test_the_loss_is_read_once_an_interval(make_run, open_terminal, monkeypatch):
    read_at = []

    def note(window, *_, all_ranks=True):
        if not all_ranks:  # the log's own window is over all ranks
            read_at.append(MessageHub.get_current_instance().get_info('iter') + 1)
        return {}

    open_terminal()
    monkeypatch.setattr(progress_bar_hook.LogWindow, 'means', note)
    make_run(HOOK).train()
    assert read_at == [3, 6, 9, 12]


def test_a_bad_interval_is_named():
    with pytest.raises(ConfigError, match='interval must be'):
        ProgressBarHook(interval=0)
