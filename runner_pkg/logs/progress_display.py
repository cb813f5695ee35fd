"""Progress bars that stay below the log in a terminal."""

import atexit
import logging
import sys
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn


class Bars:
    """Draws only when asked to. A thread that drew could hold a lock as a loader worker forks."""

    def __init__(self, logger: logging.Logger) -> None:
        terminal = sys.stdout
        self._progress = Progress(
            TextColumn('{task.description}', style='bold', markup=False),
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TextColumn('{task.fields[status]}', markup=False),
            # With soft_wrap, rich puts no line breaks into long log lines.
            console=Console(file=terminal, soft_wrap=True, highlight=False),
            auto_refresh=False,
            expand=True,
            redirect_stderr=sys.stderr.isatty(),
        )
        self._tasks: dict[str, TaskID] = {}
        self._progress.start()
        # rich has replaced sys.stdout, but a handler keeps the stream that it was made with.
        self._terminal = terminal
        self._handlers: list[Any] = [
            handler for handler in logger.handlers if getattr(handler, 'stream', None) is terminal
        ]
        for handler in self._handlers:
            handler.setStream(sys.stdout)
        # mmengine's Runner tells hooks nothing of an error, and the cursor must come back.
        atexit.register(self.close)

    def draw(self, key: str, title: str, done: int, total: int | None, status: str) -> None:
        if key not in self._tasks:
            self._tasks[key] = self._progress.add_task(title, total=total, status=status)
        self._progress.update(
            self._tasks[key], description=title, completed=done, status=status, refresh=True
        )

    def remove(self, key: str) -> None:
        if key in self._tasks:
            self._progress.remove_task(self._tasks.pop(key))
            self._progress.refresh()

    def close(self) -> None:
        atexit.unregister(self.close)
        for handler in self._handlers:
            handler.setStream(self._terminal)
        self._progress.stop()
