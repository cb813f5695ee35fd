"""Following each batch of any DataLoader from its request, through a worker, to its hand-over."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.queues import Queue
from typing import Any

from torch.utils.data import dataloader
from torch.utils.data._utils import fetch

from runner_pkg.compat import private
from runner_pkg.compat.patching import wrapping

# Of a batch's indices, and of how many batches the loader asks for ahead. It gives what goes to the
# worker in their place and a number for the batch, or None to leave this batch alone.
Send = Callable[[Any, int], tuple[Any, int] | None]


@contextmanager
def following_batches(send: Send, take: Callable[[int], None]) -> Iterator[None]:
    """`take` gets a batch's number when `next` hands it over, in whatever order that is."""
    waiting: weakref.WeakKeyDictionary[Any, dict[int, int]] = weakref.WeakKeyDictionary()
    is_on = bool(private.TASKS)

    def sending(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def next_index(iterator: Any) -> Any:
            indices = original(iterator)
            queues = getattr(iterator, '_index_queues', None)
            # Some loaders run their workers as threads, and nothing is pickled for those.
            if not (is_on and queues and isinstance(queues[0], Queue)):
                return indices
            if iterator._send_idx == 0:  # persistent workers begin another pass
                waiting.pop(iterator, None)
            sent = send(indices, iterator._prefetch_factor * iterator._num_workers)
            if sent is None:
                return indices
            waiting.setdefault(iterator, {})[iterator._send_idx] = sent[1]
            return sent[0]

        return next_index

    def taking(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def __next__(iterator: Any) -> Any:
            batch = original(iterator)
            numbers = waiting.get(iterator, {}) if waiting else {}
            for task in [task for task in numbers if task not in iterator._task_info]:
                take(numbers.pop(task))
            return batch

        return __next__

    with (
        wrapping(dataloader._BaseDataLoaderIter, '_next_index', sending),
        wrapping(dataloader._BaseDataLoaderIter, '__next__', taking),
    ):
        try:
            yield
        finally:  # ours stay in place if someone has wrapped them since
            is_on = False
            waiting.clear()


def around_the_next_fetch(around: Callable[[Callable[[], Any]], Any]) -> None:
    """In a worker: `around(fetch)` stands for reading and collating its next batch."""
    patches = ExitStack()

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def fetch_once(fetcher: Any, indices: Any) -> Any:
            try:
                return around(lambda: original(fetcher, indices))
            finally:
                patches.close()

        return fetch_once

    for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        patches.enter_context(wrapping(fetcher, 'fetch', wrap))
