"""The insides of torch's DataLoader and of its iterator over workers."""

import copy
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from multiprocessing import connection
from typing import Any

from mmengine.dataset import DefaultSampler, InfiniteSampler
from mmengine.runner.runner import _SlicedDataset
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from runner_pkg.compat import private
from runner_pkg.compat.patching import replaced, wrapping

_PIN_THREAD_PATIENCE_S = 5
_DYING_S = 2
_HOW_IT_ITERATES = {
    *('__iter__', '__len__', '__getattribute__', '_get_iterator'),
    *('_index_sampler', '_auto_collation', 'state_dict'),
}
# What fetching a batch from a worker raises while it dies, before torch knows of that.
BROKEN_LINK = (ConnectionError, EOFError, FileNotFoundError)


def iterates_as_torchs(loader: object) -> bool:
    """Whether it is a DataLoader, or of a subclass that has replaced none of its methods."""
    kinds = type(loader).__mro__
    if DataLoader not in kinds:
        return False
    own = {name for kind in kinds[: kinds.index(DataLoader)] for name in vars(kind)}
    return not own & _HOW_IT_ITERATES


def pads_a_stream(loader: Any) -> bool:
    """These of accelerate and transformers do, and do not say which samples are the padding."""
    dataset = getattr(loader, 'dataset', loader)
    if type(dataset).__module__ in ('accelerate.data_loader', 'transformers.trainer_pt_utils'):
        return isinstance(dataset, IterableDataset)
    is_prepared = type(loader).__module__ == 'accelerate.data_loader'
    return is_prepared and isinstance(dataset, IterableDataset)


def not_padding(sampler: DistributedSampler[Any]) -> AbstractContextManager[None]:
    """Meanwhile it deals out each sample once. A subclass may count in its own way."""
    if type(sampler).__iter__ is not DistributedSampler.__iter__ or sampler.drop_last:
        return nullcontext()
    size = len(sampler.dataset)  # type: ignore[arg-type]
    share = len(range(sampler.rank, size, sampler.num_replicas))
    return replaced(sampler, total_size=size, num_samples=share)


def fit_to_its_dataset(sampler: Any) -> None:
    """These two work their length out once, and then leave out what a dataset gains."""
    if type(sampler) is DefaultSampler:
        size, ranks = len(sampler.dataset), sampler.world_size
        sampler.num_samples = math.ceil((size - (0 if sampler.round_up else sampler.rank)) / ranks)
        sampler.total_size = sampler.num_samples * ranks if sampler.round_up else size
    elif type(sampler) is DistributedSampler:
        share = len(sampler.dataset) / sampler.num_replicas  # type: ignore[arg-type]
        sampler.num_samples = math.floor(share) if sampler.drop_last else math.ceil(share)
        sampler.total_size = sampler.num_samples * sampler.num_replicas


def first_samples(dataset: Any, count: int) -> Any:
    """The start of a dataset, with the dataset's other attributes."""
    return _SlicedDataset(dataset, count)


def redirect_persistent_workers(loader: DataLoader[Any], indices: Iterable[Any]) -> None:
    """An iterator that is kept between epochs does not look at the loader's sampler again."""
    if loader._iterator is not None:
        loader._iterator._index_sampler = indices


def worker_pids(iterator: object) -> list[int]:
    return [worker.pid for worker in getattr(iterator, '_workers', ()) if worker.is_alive()]


def wait_for_a_dying_worker(iterator: object) -> None:
    """torch may raise its own error about the death meanwhile, from a signal handler."""
    workers = {worker.sentinel: worker for worker in getattr(iterator, '_workers', ())}
    for sentinel in connection.wait(workers, _DYING_S) if workers else ():
        workers[sentinel].join()


def dead_worker(iterator: object) -> tuple[int, int] | None:
    """The number and the exit code of one that has not ended well."""
    codes = [worker.exitcode for worker in getattr(iterator, '_workers', ())]
    return next(((number, code) for number, code in enumerate(codes) if code), None)


def restart_endless(sampler: object) -> None:
    """mmengine's InfiniteSampler keeps its place in a generator."""
    if isinstance(sampler, InfiniteSampler):
        sampler.indices = sampler._indices_of_rank()


def stop_workers(loader: Any, iterator: Any, *, at_once: bool) -> None:
    """End an iterator's workers, if it has any, and leave none behind even if one is stuck."""
    if private.WORKERS and getattr(iterator, '_workers', None):
        _end_workers(iterator, at_once=at_once)
    if iterator is not None and getattr(loader, '_iterator', None) is iterator:
        loader._iterator = None


def _end_pin_thread(iterator: Any) -> None:
    """While the workers live: it would wait for ever for the rest of a dead one's batch."""
    thread = vars(iterator).pop('_pin_memory_thread', None)  # so that torch does not join it too
    if thread is not None and thread.is_alive():
        iterator._pin_memory_thread_done_event.set()
        iterator._worker_result_queue.put((None, None))  # which wakes it
        iterator._worker_result_queue.cancel_join_thread()
        thread.join(_PIN_THREAD_PATIENCE_S)


def _end_workers(iterator: Any, *, at_once: bool) -> None:
    from torch.utils.data._utils import signal_handling

    if iterator._worker_pids_set:  # or torch would raise, on seeing them die
        signal_handling._remove_worker_pids(id(iterator))  # type: ignore[attr-defined]
        iterator._worker_pids_set = False
    _end_pin_thread(iterator)
    if at_once:
        for worker in iterator._workers:
            worker.kill()
        # A worker may die holding the lock of this event, which torch is about to set.
        iterator._workers_done_event = threading.Event()
    iterator._shutdown_workers()
    for worker in iterator._workers:
        if worker.is_alive():
            worker.kill()
            worker.join()


def with_options(loader: DataLoader[Any], **options: Any) -> DataLoader[Any]:
    """A copy with other attributes. A DataLoader refuses to change most once it is made."""
    other = copy.copy(loader)
    vars(other).update(options, _iterator=None)
    return other


def with_sampler(loader: DataLoader[Any], sampler: Any) -> DataLoader[Any]:
    batches: Any = loader.batch_sampler
    if batches is not None:
        batches = BatchSampler(sampler, batches.batch_size, batches.drop_last)
    return with_options(loader, sampler=sampler, batch_sampler=batches)


def with_batches(loader: DataLoader[Any], batches: Any, **options: Any) -> DataLoader[Any]:
    """A copy that takes the indices of its batches from `batches`."""
    slot = 'sampler' if loader.batch_sampler is None else 'batch_sampler'
    return with_options(loader, **{slot: batches}, **options)


@contextmanager
def beginning_with_worker(number: int) -> Iterator[None]:
    """Around `iter(loader)`, which would give the first batch to worker 0."""
    turns = list(range(number))

    def around(put_index: Callable[[Any], None]) -> Callable[[Any], None]:
        def put(iterator: Any) -> None:
            while turns:
                turns.pop()
                next(iterator._worker_queue_idx_cycle)
            put_index(iterator)

        return put

    is_needed = number and private.WORKER_TURNS
    with (
        wrapping(_MultiProcessingDataLoaderIter, '_try_put_index', around)
        if is_needed
        else nullcontext()
    ):
        yield
