"""Which attributes of a hook change in the same call, and at which stage.

A flag can stand for a file or a forward hook only if it was set in the call that made that.
"""

from typing import Any

# For each attribute, the stage of its last change, and those that have changed each time it has.
Calls = dict[str, tuple[str, list[str]]]
_UNSET = object()


class CallRecord:
    """Of one hook."""

    def __init__(self, hook: object) -> None:
        self.calls: Calls = {}
        self._attributes: dict[str, Any] = vars(hook)
        self.skip_ahead()

    def skip_ahead(self) -> None:
        """What has changed until now was not the hook's doing."""
        self._before = dict(self._attributes)
        self._last: list[str] = []

    def note(self, stage: str, runner: object, **arguments: object) -> None:
        """After each of its calls."""
        before, now = self._before, self._attributes
        changed = [name for name, value in now.items() if before.get(name, _UNSET) is not value]
        if not changed:
            return
        before.update(now)
        if changed != self._last:
            self._last = changed
            for name in changed:
                earlier = self.calls.get(name, (stage, changed))[1]
                self.calls[name] = stage, [other for other in earlier if other in changed]
