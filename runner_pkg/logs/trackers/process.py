"""The training process's end of a sender: start it, pass on what it says, and let it go."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress

import orjson

from runner_pkg.logs.failure import in_one_line
from runner_pkg.logs.trackers.outbox import Outbox, Target


class SenderProcess:
    """`hear` gets the first report on each topic (url, refused or failing), with its text."""

    def __init__(self, outbox: Outbox, target: Target, hear: Callable[[str, str], None]) -> None:
        self._hear = hear
        self._is_done = False
        self._done_or_failing = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._process = _start(outbox, target)
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            hear('failing', f'its sender cannot start: {in_one_line(error)}')
            return
        threading.Thread(target=self._listen, name='tracker', daemon=True).start()

    def _listen(self) -> None:
        assert self._process and self._process.stdout
        heard = set()
        with self._process.stdout as reports:
            for line in reports:
                topic, _, text = line.decode().rstrip('\n').partition(' ')
                if text and topic not in heard:
                    heard.add(topic)
                    self._hear(topic, text)
                self._is_done = topic == 'done'
                if topic in ('failing', 'done'):
                    self._done_or_failing.set()
                elif topic == 'sending':
                    self._done_or_failing.clear()
        if self._process.wait() and 'failing' not in heard:
            self._hear('failing', f'its sender has ended with status {self._process.returncode}')
        self._done_or_failing.set()

    def finish(self, wait_s: float) -> bool:
        """Whether all was sent in that time. If not, the sender goes on alone."""
        if self._process is None or self._process.stdin is None:
            return False
        with suppress(OSError), self._process.stdin as pipe:
            pipe.write(b'.')
        self._done_or_failing.wait(wait_s)
        return self._is_done


def _start(outbox: Outbox, target: Target) -> 'subprocess.Popen[bytes]':
    """The target goes in a file with no name: it may hold a login, and outgrow a variable."""
    paths = (path for path in sys.path if isinstance(path, str))  # Python passes over the rest
    environment = {**os.environ, 'PYTHONPATH': os.pathsep.join(paths)}
    environment.pop('WANDB_SERVICE', None)  # that of the user's own `wandb.init`
    with tempfile.TemporaryFile(dir=outbox.folder) as file:
        file.write(orjson.dumps(target))
        file.seek(0)
        words = (outbox.folder, os.getpid(), file.fileno())
        return subprocess.Popen(
            [sys.executable, '-m', f'{__package__}.sender', *map(str, words)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a library's traceback may show a password
            bufsize=0,
            env=environment,
            pass_fds=[file.fileno()],
            start_new_session=True,  # Ctrl-C, or a kill of the group, is not meant for it
        )
