"""The history of one logged number, at a cost that does not grow with the run."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

import numpy as np
import torch
from mmengine.logging import HistoryBuffer

from runner_pkg.distributed.transfer import fetched, is_on_device

KEPT = 1000
READ_EVERY = 100


class HistoryState(TypedDict):
    values: torch.Tensor
    counts: torch.Tensor
    older: tuple[float, float, float, float]
    seen: int
    marks: dict[str, int]


class History(HistoryBuffer):  # type: ignore[misc]
    """The last `max_length` values of a scalar, and totals over all of them.

    Tensors wait unread until someone asks for a number, or `READ_EVERY` have gathered, because
    reading one makes the host wait for the device.
    """

    def __init__(self, max_length: int = KEPT) -> None:
        self._set_default_statistics()
        self.max_length = max_length
        self.seen = 0
        self.marks: dict[str, int] = {}  # how many values each reader had seen at its last record
        self.on_non_finite: Callable[[list[int]], None] | None = None
        # Those whose values come from the device in the same wait as this one's.
        self.peers: Iterable[object] = (self,)
        self._unread: list[Any] = []
        self._unread_steps: list[int] = []
        self._values: list[float] = []
        self._counts: list[float] = []
        # Sum, count, least and greatest of the values that were dropped.
        self._older = (0.0, 0.0, math.inf, -math.inf)

    def __bool__(self) -> bool:
        return bool(self._unread or self._values)

    def update(self, log_val: Any, count: int = 1, step: int = 0) -> None:
        """`step` is what `on_non_finite` hears, should the value be NaN or infinite."""
        self._unread.append(log_val)
        self._unread_steps.append(step)
        if count != 1:
            self.read()
            self._counts[-1] = count
        elif len(self._unread) >= READ_EVERY:
            self.read()

    def read(self) -> None:
        """Turn the waiting values into numbers."""
        if not self._unread:
            return
        if is_on_device(self._unread[-1]):
            self._fetch_with_peers()
        numbers, steps = _as_floats(self._unread), self._unread_steps
        self._unread, self._unread_steps = [], []
        self._values += numbers
        self._counts += [1] * len(numbers)
        self.seen += len(numbers)
        if self.on_non_finite and not math.isfinite(sum(numbers)):
            pairs = zip(steps, numbers, strict=True)
            self.on_non_finite([step for step, number in pairs if not math.isfinite(number)])
        if len(self._values) > 2 * self.max_length:
            self._older = self._totals(-self.max_length)
            del self._values[: -self.max_length], self._counts[: -self.max_length]

    def _fetch_with_peers(self) -> None:
        peers = [each for each in self.peers if isinstance(each, History)]
        for each, values in zip(peers, fetched([each._unread for each in peers]), strict=True):
            each._unread = values

    def _totals(self, end: int | None = None) -> tuple[float, float, float, float]:
        total, count, least, greatest = self._older
        values = self._values[:end]
        return (
            total + sum(values),
            count + sum(self._counts[:end]),
            min([least, *values]),
            max([greatest, *values]),
        )

    def current(self) -> float:
        self.read()
        if not self._values:
            raise ValueError('The history is empty.')
        return self._values[-1]

    def mean(self, window_size: int | None = None) -> float:
        self.read()
        if window_size is None or window_size >= self.seen > len(self._values):
            total, count, _, _ = self._totals()
            return total / count
        if window_size > self.max_length:
            self.max_length = window_size
        return sum(self._values[-window_size:]) / sum(self._counts[-window_size:])

    def last(self, count: int) -> list[float]:
        self.read()
        return self._values[-count:] if count else []

    def min(self, window_size: int | None = None) -> float:
        self.read()
        return self._totals()[2] if window_size is None else min(self._values[-window_size:])

    def max(self, window_size: int | None = None) -> float:
        self.read()
        return self._totals()[3] if window_size is None else max(self._values[-window_size:])

    def statistics(self, method_name: str, *args: Any, **kwargs: Any) -> Any:
        if method_name in ('current', 'mean', 'min', 'max'):
            return getattr(self, method_name)(*args, **kwargs)
        return super().statistics(method_name, *args, **kwargs)

    # Statistics that users register read these two arrays.
    @property
    def _log_history(self) -> Any:
        self.read()
        return np.array(self._values)

    @property
    def _count_history(self) -> Any:
        self.read()
        return np.array(self._counts)

    def __getstate__(self) -> HistoryState:
        self.read()
        return {
            'values': torch.from_numpy(np.array(self._values, np.float64)),
            'counts': torch.from_numpy(np.array(self._counts, np.float64)),
            'older': self._older,
            'seen': self.seen,
            'marks': dict(self.marks),
        }

    def __setstate__(self, state: HistoryState) -> None:
        if not vars(self):
            History.__init__(self)
        self._unread, self._unread_steps = [], []
        self._older, self.seen = state['older'], state['seen']
        self.marks = dict(state.get('marks', {}))
        self._values, self._counts = state['values'].tolist(), state['counts'].tolist()


def _as_floats(values: list[Any]) -> list[float]:
    if isinstance(values[0], torch.Tensor):
        try:
            numbers: list[float] = torch.stack(values).tolist()
        except (TypeError, RuntimeError):  # mixed kinds, shapes or devices
            pass
        else:
            if not isinstance(numbers[0], list):
                return numbers
        return [float(value.item() if hasattr(value, 'item') else value) for value in values]
    return list(map(float, values))


def is_scalar(value: object) -> bool:
    return isinstance(value, int | float) or math.prod(getattr(value, 'shape', [0])) == 1


def scalars_of(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """The metrics that are single numbers."""
    return {
        key: float(value if isinstance(value, int | float) else value.item())
        for key, value in (metrics or {}).items()
        if is_scalar(value)
    }
