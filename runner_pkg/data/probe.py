"""Where a hook can look into a loader's batches, here and in its workers."""

from collections.abc import Callable, Iterator
from typing import Any

END = object()
# A worker calls it as it begins a batch, with its count of batches. It gives None, or a function
# that the worker calls when the batch is made, and whose result goes to `LoaderProbe.add`.
BatchTimerFactory = Callable[[int], Callable[[], Any] | None]


class LoaderProbe:
    """This one looks into nothing."""

    def begin_pass(self, workers: int, *, persistent: bool) -> None:
        pass

    def next_of(self, iterator: Iterator[Any]) -> Any:
        """The next batch, or END."""
        return next(iterator, END)

    def timer_for(self, number: int) -> BatchTimerFactory | None:
        """For that batch of the pass. It is pickled."""
        return None

    def add(self, cost: Any) -> None:
        pass

    def add_first_step(self, seconds: float) -> None:
        """The compute of the first step of a pass that has started its workers again."""
