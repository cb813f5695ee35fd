"""Stepping into a DataLoader's passes and batches, and leaving the loader itself as it is."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from multiprocessing.queues import Queue
from typing import Any

from torch.utils.data import dataloader

from runner_pkg.compat.patching import replaced, wrapping


@contextmanager
def around_loaders(
    start: Callable[[Callable[[], Any], Any], Any],
    fetch: Callable[[Callable[[], Any], Any], Any],
    index: Callable[[Any], Any],
) -> Iterator[None]:
    """`start(original, loader)` stands for `iter(loader)`, and `fetch(original, iterator)` for
    `next(iterator)`. `index` may replace a batch's indices on their way to a worker."""

    def starting(original: Any) -> Any:
        return lambda loader: start(lambda: original(loader), loader)

    def fetching(original: Any) -> Any:
        return lambda iterator: fetch(lambda: original(iterator), iterator)

    def indexing(original: Any) -> Any:
        in_workers = dataloader._MultiProcessingDataLoaderIter
        return lambda it: index(original(it)) if type(it) is in_workers else original(it)

    with (
        wrapping(dataloader.DataLoader, '__iter__', starting),
        wrapping(dataloader._BaseDataLoaderIter, '__next__', fetching),
        wrapping(dataloader._BaseDataLoaderIter, '_next_index', indexing),
    ):
        yield


@contextmanager
def preparing_iterators(
    prepare: Callable[[Any, Any], AbstractContextManager[None]], wrap: Callable[[Any, Any], Any]
) -> Iterator[None]:
    """Make each iterator that this thread starts meanwhile inside `prepare(loader, iterator)`.

    For as long as it lives, `wrap(loader, indices)` replaces what it pickles for its workers.
    """
    thread = threading.get_ident()

    def around(original: Callable[..., None]) -> Callable[..., None]:
        def start(iterator: Any, loader: Any) -> None:
            if threading.get_ident() != thread:
                original(iterator, loader)
                return
            starting = ExitStack()
            starting.enter_context(prepare(loader, iterator))
            unfinished.callback(starting.close)
            original(iterator, loader)
            if loader.num_workers:  # a subclass starts them next
                iterator._next_index = partial(next_index, weakref.ref(iterator), loader, starting)
            else:
                starting.close()

        return start

    def next_index(reference: Any, loader: Any, starting: ExitStack) -> Any:
        starting.close()  # the workers are running by now
        iterator = reference()
        indices = type(iterator)._next_index(iterator)
        queues = getattr(iterator, '_index_queues', None) or [None]
        return wrap(loader, indices) if isinstance(queues[0], Queue) else indices

    with ExitStack() as unfinished, wrapping(dataloader._BaseDataLoaderIter, '__init__', around):
        yield


def before_each_pass(prepare: Callable[[], None]) -> None:
    """In a worker, for the rest of its life: before it asks its dataset for an iterator."""
    kinds: Any = dataloader._DatasetKind
    original = kinds.create_fetcher

    def create_fetcher(*arguments: Any) -> Any:
        prepare()
        return original(*arguments)

    kinds.create_fetcher = create_fetcher


def iterating_with(loader: object, **options: Any) -> AbstractContextManager[None]:
    """Around `iter(loader)`, which then takes these in place of its `sampler`, `collate_fn` or
    other options. The iterator keeps them, and the loader is left as the user made it."""
    return replaced(loader, **options)
