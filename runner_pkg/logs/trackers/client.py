"""What the sender needs from a tracker's library."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from runner_pkg.logs.sinks.base import Media
from runner_pkg.logs.trackers.outbox import Entry


class Refused(Exception):
    """The tracker will never take this, so there is no use in trying again."""


class Client(Protocol):
    """Making one finds the tracker's run, or starts it. `url` is '' if it has no page."""

    url: str

    def records(self, entries: Sequence[Entry]) -> None: ...

    def settings(self, values: Mapping[str, Any]) -> None: ...

    def notes(self, texts: Mapping[str, str]) -> None: ...

    def file(self, name: str, path: Path) -> None: ...

    def media(self, media: Media) -> None: ...

    def state(self, state: str) -> None:
        """running, finished, stopped, failed or killed."""

    def close(self) -> None:
        """All that was given is safe once this returns."""


@runtime_checkable
class Queueing(Protocol):
    """A client that only queues what it is given, until it is closed."""

    def may_lack(self, entry: Entry) -> bool:
        """Of one that an earlier client had queued."""
