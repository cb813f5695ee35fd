"""The text log, on the console and in the run folder."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mmengine.logging import MMLogger
from mmengine.logging.logger import FilterDuplicateWarning

from runner_pkg.distributed import comm
from runner_pkg.logs.redact import redact_text

# Warnings that mmengine gives about configs which are correct.
_NOISE = (
    'The prefix is not set',
    'will be deprecated',
    'has no metainfo',
    'Failed to search registry',
    '`init_weights` of',
    'init_weights of',
    'is skipped since its requires_grad',
)


class _Format(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = '' if record.levelno == logging.INFO else f'{record.levelname}: '
        text = f'{self.formatTime(record, self.datefmt)} {level}{record.getMessage()}'
        if record.exc_info:
            text = f'{text}\n{self.formatException(record.exc_info)}'
        return redact_text(text)


def _complain(message: str) -> None:
    with suppress(OSError):
        os.write(2, f'WARNING: {message}\n'.encode(errors='backslashreplace'))


class _Console(logging.StreamHandler):  # type: ignore[type-arg]
    def handleError(self, record: logging.LogRecord) -> None:
        """After `| head` or a lost terminal. The user's own prints must not end the run either."""
        error = sys.exc_info()[1]
        if not (isinstance(error, OSError) or getattr(self.stream, 'closed', False)):
            super().handleError(record)
            return
        self.setLevel(logging.CRITICAL + 1)
        with suppress(OSError, ValueError), open(os.devnull, 'wb') as nothing:
            os.dup2(nothing.fileno(), self.stream.fileno())
        _complain('The output is closed or full. The run goes on, and so does its log file.')


class _File(logging.FileHandler):
    _has_failed = False

    def handleError(self, record: logging.LogRecord) -> None:
        error = sys.exc_info()[1]
        if not isinstance(error, OSError):
            super().handleError(record)
        elif not self._has_failed:
            self._has_failed = True
            _complain(f'{self.baseFilename} cannot be written: {error.strerror}. The run goes on.')

    def close(self) -> None:
        with suppress(OSError):
            super().close()


class RunLogger(MMLogger):  # type: ignore[misc]
    """Rank 0 writes the log. Another rank shows its errors and the records that are marked
    `any_rank`, and keeps them in a file of its own."""

    def __init__(self, name: str, log_file: str, log_level: str | int) -> None:
        super().__init__(name)
        self.quiet = self._is_muted = False
        rank = comm.rank()
        if rank:
            log_file = os.path.join(os.path.dirname(log_file), f'errors_rank{rank}.log')
        self._log_file = log_file
        self.console = _Console(sys.stdout)
        self.console.setFormatter(_Format(datefmt='%H:%M:%S'))
        self.file = _File(log_file, 'a', 'utf-8', bool(rank), 'backslashreplace')
        self.file.setFormatter(_Format(datefmt='%Y-%m-%d %H:%M:%S'))
        self.handlers: list[logging.Handler] = [self.console, self.file]
        for handler in self.handlers:
            handler.setLevel(logging.ERROR if rank else log_level)
            handler.addFilter(FilterDuplicateWarning())

    def findCaller(self, *args: Any, **kwargs: Any) -> tuple[str, int, str, None]:
        """Our format shows no caller, so the stack need not be walked."""
        return '', 0, '', None

    def callHandlers(self, record: logging.LogRecord) -> None:
        if self._is_muted:
            return
        level = record.levelno
        hidden = self.quiet and level < logging.WARNING or hasattr(record, 'file_only')
        if level == logging.WARNING:
            hidden = any(noise in str(record.msg) for noise in _NOISE)
        for handler in self.handlers:
            is_wanted = level >= handler.level or (comm.rank() > 0 and hasattr(record, 'any_rank'))
            if is_wanted and not (hidden and handler is self.console):
                handler.handle(record)

    def reopen(self) -> None:
        """After an earlier run has closed the file. mmengine writes to its stream directly."""
        if comm.rank() == 0 and self.file.stream is None:
            self.file.stream = self.file._open()

    @contextmanager
    def file_only(self) -> Iterator[None]:
        """Keep what libraries say while they build things off the console."""
        before, self.quiet = self.quiet, True
        try:
            yield
        finally:
            self.quiet = before

    @contextmanager
    def muted(self) -> Iterator[None]:
        before, self._is_muted = self._is_muted, True
        try:
            yield
        finally:
            self._is_muted = before

    def add_to(self, error: BaseException, text: str) -> None:
        """Show `text` after the error's traceback; before Python 3.11, in the log."""
        if hasattr(error, 'add_note'):
            error.add_note(text)
        else:
            self.error(text)
