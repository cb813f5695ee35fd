"""A loader's batches, with a place in them that can be saved and found again.

A loader is any iterable. Only torch's own over an indexed dataset is sought, by indexed.py. Any
other is read again, by streams.py.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, Literal

import torch

from runner_pkg.compat import loaders
from runner_pkg.data import workers
from runner_pkg.data.batches import count_samples, length_of
from runner_pkg.data.identity import DataCheck
from runner_pkg.data.indexed import IndexedReader
from runner_pkg.data.loader_objects import Elsewhere, LoaderObjects
from runner_pkg.data.loader_state import LoaderState
from runner_pkg.data.probe import END, LoaderProbe
from runner_pkg.data.samples import first_axis_grows
from runner_pkg.data.seeking import batch_size_of, can_seek, sampler_of, seek
from runner_pkg.data.skips import Skips
from runner_pkg.data.starting import WorkerPool
from runner_pkg.data.streams import StreamReader
from runner_pkg.distributed import comm, rng
from runner_pkg.errors import ResumeWarning, RunError
from runner_pkg.snapshot.records import Changes
from runner_pkg.snapshot.snapshot import Snapshot
from runner_pkg.timer import Phase, Timeline

ResumeData = Literal['exact', 'state_dict', 'new_pass']


class ResumableLoader:
    """`batch` counts the batches consumed, not prefetched, in the unfinished pass."""

    def __init__(
        self,
        dataloader: Any,
        name: str,
        seed: int,
        timeline: Timeline,
        call_hook: Callable[..., None],
    ) -> None:
        self.name, self.seed, self.timeline = name, seed, timeline
        self.epoch = self.batch = 0
        self.stand_ins = 0  # of those batches, the ones repeated after this rank's own had ended
        self.limit: int | None = None  # ends each pass early, for rehearsals
        self.most_samples: int | None = None  # of a pass; the rest is padding
        self.passes_begun = self.batches_read = self.samples_read = 0  # by this process
        self.skips = Skips()  # all that is passed over
        self.found_skips = Skips()  # those that the config did not name, which checkpoints keep
        self.steps_before_pass = 0
        self.resume_data: ResumeData = 'exact'
        # All ranks call it now and then while batches are read again, with how many more to read
        # before the next call, or None if they are done. It gives the fewest, and raises at a stop.
        self.while_reading_again: Callable[[int | None], int | None] = lambda batches: batches
        # What hooks may set before the workers start
        self.probe = LoaderProbe()
        self.stacks_path: str | None = None  # where a worker writes its stack on DUMP_SIGNAL
        self.fault_finder: workers.FaultFinder | None = None
        # A DataLoader draws a seed for its workers from torch's generator, but persistent ones
        # take one only once. While this is True, a restarted loader must not draw a second.
        self.seed_drawn = False
        self.elsewhere = Elsewhere()
        self.error: Exception | None = None  # that has ended the last pass
        self._before_hooks: tuple[dict[str, Any], Changes] | None = None
        self._call_hook = call_hook
        self._retries = self.is_replaced = False
        self._offset_samples = 0
        self._take(dataloader)

    def _take(self, dataloader: Any) -> None:
        self.dataloader, is_indexed = dataloader, can_seek(dataloader)
        self.objects = LoaderObjects(dataloader, self.elsewhere, is_stream=not is_indexed)
        workers.objects[id(self)] = self.objects
        self._are_samples_first: bool | None = None
        self.pool, self.check = WorkerPool(self), DataCheck(self)
        self._reader = IndexedReader(self) if is_indexed else StreamReader(self)

    def replace_loader(self, dataloader: Any) -> None:
        self.close()
        self.is_replaced = self.objects.is_watched
        self._take(dataloader)
        if self.is_replaced:
            self.objects.begin()

    def begin(self) -> list[ResumeWarning]:
        """Just before the first step. Returns the reasons, if any, why a resume may differ."""
        if not self.objects.is_watched:
            self.check.begin()
        reasons = self._reader.begin()
        before, now = self.check.size_before, self.dataset_size
        if self.check.is_due and self.is_indexed and before != now:
            self.check.difference = None  # which this says better
            reasons.append(ResumeWarning(f'the dataset had {before} samples and has {now}'))
        return reasons

    def catch_up(self) -> None:
        """After `begin`, on all ranks: read again what the passes before the next one need."""
        self._reader.catch_up()

    @property
    def is_indexed(self) -> bool:
        return isinstance(self._reader, IndexedReader)

    @property
    def is_reading(self) -> bool:
        """Whether a pass is under way, and not just about to be resumed."""
        return self.batch > 0 and not self._reader.is_waiting

    @property
    def workers(self) -> int:
        return int(getattr(self.dataloader, 'num_workers', 0))

    @property
    def samples_per_step(self) -> int:
        return (batch_size_of(self.dataloader) or 1) * comm.world_size()

    @property
    def dataset_size(self) -> int | None:
        return length_of(getattr(self.dataloader, 'dataset', None))

    def batches_left(self) -> int:
        """In this pass, by its length. With another batch size, the place may be inside a batch."""
        size = batch_size_of(self.dataloader)
        if not (self._offset_samples and size and self.is_indexed):
            return max(0, len(self.dataloader) - self.batch)
        samples = self._offset_samples + self.batch * self.samples_per_step
        with rng.preserved():
            return sum(
                1 for _ in seek(self.dataloader.batch_sampler, samples, size, comm.world_size())
            )

    def samples_in(self, batch: Any) -> int:
        """Of the batch that was handed out last. Its first axis may be another, such as time."""
        counted, indices = count_samples(batch), self.awaited_indices(in_step=True)
        if not hasattr(indices, '__len__') or self.dataloader.batch_sampler is None:
            return counted or count_samples(getattr(batch, '__dict__', None)) or 1
        # Collate may have dropped some, or have made several of each, as with crops.
        if not counted or counted == len(indices):
            return len(indices)
        may_be_time = _has_axis(batch, len(indices)) and not self._has_samples_first(indices)
        return len(indices) if may_be_time else counted

    def _has_samples_first(self, indices: Any) -> bool:
        """Shapes cannot tell 8 steps of time for 3 samples from 8 crops with 3 channels."""
        if self._are_samples_first is None:
            before = Snapshot(self.objects.content.walker, device=torch.device('cpu'))
            try:
                self._are_samples_first = first_axis_grows(self.dataloader, indices)
            finally:
                before.restore()
        return self._are_samples_first

    def batches(
        self, starting: Phase, waiting: Phase, *, with_all_ranks: bool = False
    ) -> Generator[Any, None, None]:
        """The rest of the current pass. The time that it takes goes to those two phases.

        `with_all_ranks` makes it last as long as any rank's: one that has run out repeats a batch,
        and counts it in `stand_ins`.
        """
        timeline, probe, check, has_workers = (
            self.timeline,
            self.probe,
            self.check,
            self.workers > 0,
        )
        outer = timeline.switch(starting)
        self.passes_begun += 1
        workers.probes_by_id[id(self)] = probe
        probe.begin_pass(
            self.workers, persistent=getattr(self.dataloader, 'persistent_workers', False)
        )
        iterator, spare = self._open(), END
        restarted, compute_before_s = has_workers and self.passes_begun > 1, timeline.compute_s()
        phase = starting if has_workers else waiting  # the first batch waits for the workers
        while True:
            timeline.switch(phase)
            if self.limit is not None and self.batch >= self.limit:
                break
            try:
                batch = probe.next_of(iterator)
            except Exception as error:
                if not self._tries_again(error):
                    self.error = error
                    raise
                assert isinstance(self._reader, IndexedReader)
                iterator = self._reader.try_again()
                continue
            phase = waiting
            if batch is not END:
                self.samples_read += self._reader.samples_of(batch, self.batch)
                if has_workers:
                    self.objects.note_taken(self.epoch, self.batch, self.batch % self.workers)
                if check.batches_wanted:
                    self._note_for_the_check(batch)
            elif with_all_ranks:
                iterator = iter(())
            if with_all_ranks:
                batch = spare = self._own_or_stand_in(batch, spare)
            if batch is END:
                break
            self.batch += 1
            self.batches_read += 1
            timeline.switch(outer)
            yield batch
            if restarted:
                probe.add_first_step(timeline.compute_s() - compute_before_s)
                restarted = False
        if has_workers:  # that last wait was for the workers to stop
            timeline.current = starting
        self._reader.end_pass()
        self.batch = self.stand_ins = self._offset_samples = 0
        timeline.switch(outer)

    def _open(self) -> Iterator[Any]:
        if self._reader.is_waiting:
            return self._reader.open()
        self.batch = self.stand_ins = self._offset_samples = 0
        try:
            return self._reader.open()
        except (EOFError, ConnectionError) as error:  # as when a worker is killed while it starts
            self.error = error if self.workers else None
            raise

    def _note_for_the_check(self, batch: Any) -> None:
        if self.check.wants_first_batch and self.batch:  # it begins with the next pass
            return
        if self.check.wants_first_batch and isinstance(self._reader, IndexedReader):
            self._reader.note_first_batch(batch)
        self.check.note(batch)

    def _own_or_stand_in(self, batch: Any, spare: Any) -> Any:
        """END once no rank has a batch. A rank that has had none at all borrows one."""
        with self.timeline.during(self.timeline.ranks):
            mine = [batch is not END and rank == comm.rank() for rank in range(comm.world_size())]
            *having, one_has_none = comm.any_rank([*mine, batch is END and spare is END])
            if not any(having):
                return END
            if one_has_none:
                borrowed = comm.broadcast(batch, source=having.index(True))
                spare = borrowed if spare is END else spare
        if batch is not END:
            return batch
        self.stand_ins += 1
        return spare

    # Samples that fail

    def skip(self, skips: Skips) -> None:
        """Pass over these from now on, after a resume too."""
        self.found_skips.add(skips)
        self.skips.add(skips)

    def retry_batch(self) -> None:
        """From `on_load_error`: load the failed batch again, less the samples that are skipped."""
        if not self.is_indexed:
            raise RunError(
                "retry_batch() needs torch's own DataLoader over an indexed dataset. Catch the "
                f'error inside {self.name}_dataloader.'
            )
        self._retries = True

    def _tries_again(self, error: Exception) -> bool:
        for iterator in self.pool.iterators if isinstance(error, loaders.BROKEN_LINK) else ():
            loaders.wait_for_a_dying_worker(iterator)
        self._retries = False
        self._call_hook('on_load_error', loader=self, error=error)
        return self._retries

    def _indices_of(self, number: int) -> Any:
        reader = self._reader
        return reader.indices.of(number) if isinstance(reader, IndexedReader) else None

    def awaited_indices(self, in_step: bool) -> Any:
        """What the sampler gave for the batch in the step, or else for the one being loaded."""
        return self._indices_of(self.batch - 1 if in_step else self.batch)

    def indices_of(self, number: int) -> list[Any] | None:
        """Of a recent batch of this pass, if it was asked for by its indices."""
        if (indices := self._indices_of(number)) is None:
            return None
        return [indices] if self.dataloader.batch_sampler is None else list(indices)

    def step_of(self, number: int) -> int:
        """The step that takes this batch of the pass."""
        return self.steps_before_pass + number + 1

    @property
    def has_skipped_the_whole_batch(self) -> bool:
        reader = self._reader
        return isinstance(reader, IndexedReader) and self.batch - 1 in reader.indices.emptied

    # State

    def before_epoch_hooks(self, device: torch.device, *, again: bool) -> None:
        """Hooks that are called `again` find the generators and the dataset's counters as they did
        the first time, so that what they put into the dataset comes out the same."""
        if not self.passes_begun:
            self.objects.note_loaded(nothing_else_ran=True)
        if not again:
            self._before_hooks = rng.capture(device), self.objects.content.changes()
        elif self._before_hooks:
            rng.restore(self._before_hooks[0], device)
            self.objects.content.restore(self._before_hooks[1])

    def undo_failed_load(self) -> None:
        """So that the state is as it was after the last step."""
        self._reader.undo_failed_load()

    def suspend(self) -> None:
        """Keep the place when the workers go, so that the next pass goes on from it."""
        self._reader.suspend()

    def reset(self) -> None:
        """Back to how it was built, so that any saved place can be loaded."""
        self.close(at_once=True)
        self.objects.reset()
        self._reader.reset()
        self.epoch = self.batch = self.stand_ins = 0

    def close(self, *, at_once: bool = False) -> None:
        """Stop the workers. `at_once` does not wait for the batches that they are making."""
        self._reader.close(at_once=at_once)

    def state_dict(self) -> LoaderState:
        common: LoaderState = {
            'seed': self.seed,
            'sampler_seed': getattr(sampler_of(self.dataloader), 'seed', None),
            'passes': self.epoch,
            'batch': self.batch,
            'stand_ins': self.stand_ins,
            'samples': self._offset_samples + self.batch * self.samples_per_step,
            'samples_per_step': self.samples_per_step,
            'dataset_size': self.dataset_size,
            'in_workers': self.workers > 0,
            'seed_drawn': self.seed_drawn,
            'identity': self.check.identity.copy(),
            'replaced': self.is_replaced,
        }
        state = self._reader.state_dict(common)
        if self.batch and self._before_hooks and 'objects' in state and state['objects']['set_up']:
            state['before_hooks'] = self._before_hooks
        return state

    def go_to(self, epoch: int, batch: int) -> None:
        """Go to a place of which no state was saved."""
        state = self.state_dict().copy()
        state.update({'passes': epoch, 'batch': batch, 'samples': batch * self.samples_per_step})
        state.update({'opening': None, 'kept': None, 'last_indices': None})
        state.pop('stream', None)
        self.load_state_dict(state)

    def load_state_dict(self, state: LoaderState) -> list[ResumeWarning]:
        """Go to a saved place. Returns the reasons, if any, why what follows will differ."""
        state, reasons, is_new_process = state.copy(), [], not self.objects.is_watched
        is_another_loader = bool(state.get('replaced')) and not self.is_replaced
        is_alike = state['samples_per_step'] == self.samples_per_step
        is_anew = is_new_process and self.resume_data == 'new_pass'
        if is_anew and state['batch']:
            state.update({'batch': 0, 'stand_ins': 0, 'samples': 0})
            reasons.append(ResumeWarning("resume_data='new_pass' starts the pass anew"))
        if is_another_loader:
            text = f'a hook replaced {self.name}_dataloader, and must do so again'
            reasons.append(ResumeWarning(text, certain=False))
            state.pop('objects', None)
        if is_anew or is_another_loader:
            state.update({'kept': None, 'identity': {}})
            state.pop('stream', None)
        self._before_hooks = state.get('before_hooks')
        self.seed, self.epoch, self.batch = state['seed'], state['passes'], state['batch']
        self.seed_drawn, self.stand_ins = state['seed_drawn'], state.get('stand_ins', 0)
        if state['sampler_seed'] is not None and hasattr(sampler_of(self.dataloader), 'seed'):
            sampler_of(self.dataloader).seed = state['sampler_seed']
        if not is_alike:
            whole, rest = divmod(state['samples'], self.samples_per_step)
            # A stream cannot begin inside a batch. It repeats a few samples, and loses none.
            self.batch, self.stand_ins = whole + bool(rest and self.is_indexed), 0
            reasons.append(
                ResumeWarning(
                    f'a step took {state["samples_per_step"]} samples and now takes '
                    f'{self.samples_per_step} (another batch size or world size)'
                )
            )
        if state['in_workers'] != (self.workers > 0):
            text = 'loading moved into or out of workers, so random transforms differ'
            reasons.append(ResumeWarning(text, certain=False))
        self._offset_samples = state['samples'] - self.batch * self.samples_per_step
        self._offset_samples *= self.is_indexed
        if is_new_process:
            self.check.load(state, is_due=not (is_anew or is_another_loader))
        return self._reader.load_state_dict(state, is_divided_alike=is_alike) + reasons


def _has_axis(data: Any, size: int) -> bool:
    if hasattr(data, 'shape'):
        return size in data.shape[:2]
    parts = list(data.values()) if isinstance(data, Mapping) else data
    if not isinstance(parts, list | tuple):
        return False
    if len(parts) == size and all(isinstance(part, Mapping) for part in parts):
        return True  # samples that were left unstacked
    return any(
        (isinstance(part, list | tuple) and len(part) == size) or _has_axis(part, size)
        for part in parts
    )
